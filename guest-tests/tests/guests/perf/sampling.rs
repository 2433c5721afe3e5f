//! Sampling by PMI.

use guest_tests::oracle::Trace;
use guest_tests::{Check, Guest, Kernel, Program, Result, Vmm, checks, files, run};

use super::Loop;
use crate::command::Shell;

pub fn checks() -> Vec<Check> {
    checks![record_takes_a_sample_each_period, data_head_advances_with_each_sample]
}

fn record_takes_a_sample_each_period(guest: &mut Guest) -> Result {
    const PERIOD: u64 = 100_003;
    let Loop { program, instructions, .. } = Loop::new(guest, 10_000_000)?;
    let record = format!("perf record -q -e instructions:u -c {PERIOD} {program} && cat perf.data");
    let data = files::new_file("perf.data", guest.run(record)?.stdout)?;
    let read = |arguments: &str| {
        run(files::host_perf()?.args(arguments.split(' ')).arg("-i").arg(&data))?.success()
    };

    let kinds = read("report --stats")?.stdout();
    assert!(kinds.contains("SAMPLE"), "{kinds}");
    assert!(!kinds.contains("THROTTLE") && !kinds.contains("LOST"), "{kinds}");

    let sampled = read("script -F ip")?.stdout();
    let sampled = sampled.split_whitespace().map(|ip| u64::from_str_radix(ip, 16));
    let sampled = sampled.collect::<Result<Vec<_>, _>>()?;
    assert_eq!((sampled.len(), instructions / PERIOD), (599, 599));

    // With no skid, each PMI comes just before the instruction after the period's last.
    let one_lap = Trace::of(&Program::build("loop.S", "-DN=1")?)?.instructions;
    let after = |retired: u64| one_lap[1 + (retired as usize - 1) % 6];
    assert_eq!(sampled, (1..=599).map(|sample| after(sample * PERIOD)).collect::<Vec<_>>());
    Ok(())
}

fn data_head_advances_with_each_sample(guest: &mut Guest) -> Result {
    const LAPS: u64 = 10_000;
    const PERIOD: u64 = 3 * LAPS + 3 - 1; // So that no overflow falls on a step's closing SYSCALL.
    const RECORD_SIZE: u64 = 16; // A header and an address.
    const STEPS: u64 = 300; // One page of records, and part of another.
    let program = guest.program("own_ring.c", "")?;
    let heads = guest.run(format!("{program} {PERIOD} {STEPS} {LAPS}"))?.numbers("heads")?;
    assert_eq!(heads, (1..=STEPS).map(|step| step * RECORD_SIZE).collect::<Vec<_>>());
    Ok(())
}

/// A narrow counter and a slow console make most boots take a PMI while init changes the settings.
pub fn the_watchdog_cannot_lower_the_sample_rate() -> Result {
    const READ: &str = "cd /proc/sys/kernel
        cat perf_event_max_sample_rate perf_cpu_time_max_percent nmi_watchdog";
    for (seed, watchdog) in [(1, 1), (2, 1), (3, 1), (4, 1), (1, 0)] {
        let vmm = Vmm::linux(Kernel::V6_12)?
            .options(&format!("--pmu width=16 --seed {seed}"))
            .args(["--append", &format!("ignore_loglevel nmi_watchdog={watchdog}")]);
        let output = vmm.sh(READ).run()?.success()?;
        assert_eq!(output.stdout(), format!("10000000\n0\n{watchdog}\n"), "seed {seed}");
    }
    Ok(())
}

/// The handler runs more than 100 instructions after it has started the counter again. In user mode
/// alone a far shorter period is no storm, and must lose nothing, before one or after it.
pub fn a_storm_of_pmis_ends() -> Result {
    const LAPS: u64 = 20_000;
    const PERIOD: u64 = 5;
    let (perf, program) = (Program::perf()?, Program::build("loop.S", &format!("-DN={LAPS}"))?);
    let record = format!("{perf} record --no-bpf-event -N -o /tmp/p");
    let short = format!("{record} -m 1024 -e instructions:u -c {PERIOD} {program}");
    let script =
        format!("{short} && {record} -q -e instructions -c 100 true && sleep 1 && {short}");
    let vmm = Vmm::linux(Kernel::V6_12)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let output = vmm.file("--with", &program.0).sh(&script).run()?.success()?;
    let samples = format!("({} samples)", (6 * LAPS + 4) / PERIOD);
    assert_eq!(output.stderr().matches(&samples).count(), 2, "{output}");
    Ok(())
}
