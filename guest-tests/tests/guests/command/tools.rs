//! Debian's own tools, run from the host's root.

use std::path::Path;

use guest_tests::{Guest, Kernel, Program, Result, Setup, Suite, checks, run, skip};

use crate::isa::require_v3;

pub fn register(suite: &mut Suite) {
    suite.boot(
        "command/tools",
        Setup::soft(Kernel::V6_12).options("--root / --memory 1G --cpus 2"),
        checks![
            rr_replays_the_time,
            rr_replays_racing_threads_and_signals,
            rr_hides_a_feature_from_what_it_records,
            papi_counts_three_events,
            papi_profiles_two_events_at_once,
            papi_counts_double_precision_operations,
            libpfm4_samples_a_precise_event_by_name,
            python_runs,
            numpy_multiplies_as_the_host_does,
            gcc_builds_a_program_that_runs,
            perf_passes_its_own_tests_of_the_pmu_and_the_cpu,
        ],
    );
}

/// Skips the test unless a package has installed `path`.
fn packaged(path: &str) -> Result<Program> {
    if Path::new(path).exists() { Ok(Program(path.into())) } else { skip(format!("no {path}")) }
}

/// The output of `command` as recorded, having checked that the replay gives the same.
fn record_and_replay(guest: &mut Guest, command: &str) -> Result<guest_tests::Output> {
    let rr = packaged("/usr/bin/rr")?;
    let [recorded, replayed] =
        guest.run_all([format!("{rr} record {command}"), format!("{rr} replay -a")])?;
    let (recorded, replayed) = (recorded.success()?, replayed.success()?);
    assert_eq!(replayed.stdout(), recorded.stdout());
    Ok(recorded)
}

fn rr_replays_the_time(guest: &mut Guest) -> Result {
    let nanoseconds = record_and_replay(guest, "/bin/date +%N")?.stdout();
    assert!(nanoseconds.trim_end().parse::<u32>()? < 1_000_000_000);
    Ok(())
}

fn rr_replays_racing_threads_and_signals(guest: &mut Guest) -> Result {
    let program = guest.program("racing_threads.c", "-lpthread")?;
    assert!(record_and_replay(guest, &program.to_string())?.number("signals")? >= 20);
    Ok(())
}

/// rr makes CPUID fault, and answers it itself.
fn rr_hides_a_feature_from_what_it_records(guest: &mut Guest) -> Result {
    require_v3()?;
    let program = guest.program("extensions.c", "")?;
    let rr = packaged("/usr/bin/rr")?;
    let outputs = guest.run_all([
        format!("{rr} record {program} avx2"),
        format!("{rr} record --disable-cpuid-features-ext 0x20 {program} avx2"),
        format!("{rr} replay -a"),
        format!("{rr} record {program} signal"),
        format!("{rr} replay -a"),
    ])?;
    let expected = ["avx2 1\n", "avx2 0\n", "avx2 0\n", "seen 1 kept 1\n", "seen 1 kept 1\n"];
    assert_eq!(outputs.map(|output| output.stdout()), expected);
    Ok(())
}

fn papi_counts_three_events(guest: &mut Guest) -> Result {
    let events = ["PAPI_TOT_INS", "PAPI_BR_CN", "PAPI_TOT_CYC"];
    let tool = packaged("/usr/bin/papi_command_line")?;
    let output = guest.run(format!("{tool} {}", events.join(" ")))?;
    let [instructions, branches, cycles] = events.map(|event| output.number(&format!("{event} :")));
    let (instructions, branches, cycles) = (instructions?, branches?, cycles?);
    assert!(0 < branches && branches < instructions && instructions <= 8 * cycles);
    Ok(())
}

fn papi_profiles_two_events_at_once(guest: &mut Guest) -> Result {
    const LAPS: u64 = 5_000_000;
    /// More than PAPI and the handler run for each overflow, and for the start and stop.
    const OVERHEAD: u64 = 2_000;
    let periods = [700_001, 130_003];
    packaged("/usr/include/papi.h")?;
    let [first, second] = periods;
    let flags =
        format!("-DLAPS={LAPS} -DINSTRUCTION_PERIOD={first} -DBRANCH_PERIOD={second} -lpapi");
    let program = guest.program("papi_profile.c", &flags)?;
    let output = guest.run(program.to_string())?;
    let all_overflows = 4 * LAPS / first + LAPS / second;
    for (event, in_loop, period) in [("instructions", 4 * LAPS, first), ("branches", LAPS, second)]
    {
        let (count, overflows) = (output.numbers(event)?[0], output.numbers(event)?[1]);
        assert!((in_loop..in_loop + (all_overflows + 2) * OVERHEAD).contains(&count), "{event}");
        assert_eq!(overflows, in_loop / period, "{event}");
    }
    Ok(())
}

fn papi_counts_double_precision_operations(guest: &mut Guest) -> Result {
    packaged("/usr/include/papi.h")?;
    let program = guest.program("papi_flops.c", "-DLAPS=1000000 -lpapi")?;
    let output = guest.run(program.to_string())?;
    assert_eq!([output.number("scalar")?, output.number("packed")?], [2_000_000; 2]);
    Ok(())
}

fn libpfm4_samples_a_precise_event_by_name(guest: &mut Guest) -> Result {
    const LAPS: u64 = 1_000_000;
    const PERIOD: u64 = 10_007;
    packaged("/usr/include/perfmon/pfmlib.h")?;
    let flags = format!("-DLAPS={LAPS} -DPERIOD={PERIOD} -lpfm");
    let program = guest.program("pfm_precise.c", &flags)?;
    let output = guest.run(format!("{program} BR_INST_RETIRED:NEAR_CALL:precise=2"))?;
    assert_eq!(output.number("precise")?, 2);
    assert_eq!([output.number("samples")?, output.number("exact")?], [LAPS / PERIOD; 2]);
    Ok(())
}

fn python_runs(guest: &mut Guest) -> Result {
    let python = packaged("/usr/bin/python3")?;
    let script =
        "import math, zlib; print(math.factorial(20), zlib.crc32(b\"123456789\"), 2 ** .5)";
    let output = guest.run(format!("{python} -c '{script}'"))?;
    assert_eq!(output.stdout(), "2432902008176640000 3421780262 1.4142135623730951\n");
    Ok(())
}

/// The order of the roundings depends on OpenBLAS's kernel, which the guest is left to choose.
fn numpy_multiplies_as_the_host_does(guest: &mut Guest) -> Result {
    const SCRIPT: &str = "import hashlib, numpy
a = 1 / numpy.arange(1, 1 + 150 * 150).reshape(150, 150)
b = a.astype(numpy.float32)
print(hashlib.sha256((a @ (a - 0.01)).tobytes() + (b @ (b - 0.01)).tobytes()).hexdigest())";
    require_v3()?;
    packaged("/usr/lib/python3/dist-packages/numpy")?;
    packaged("/usr/lib/x86_64-linux-gnu/libopenblas.so.0")?;
    let python = packaged("/usr/bin/python3")?;
    let on_host = |kernel| {
        let mut command = python.command();
        command.env("OPENBLAS_NUM_THREADS", "1").env("OPENBLAS_CORETYPE", kernel);
        Ok::<_, guest_tests::Stop>(run(command.args(["-c", SCRIPT]))?.success()?.stdout())
    };
    let output = guest.run(format!("OPENBLAS_NUM_THREADS=1 {python} -c '{SCRIPT}'"))?;
    assert_eq!(output.stdout(), on_host("Haswell")?);
    assert_ne!(output.stdout(), on_host("Nehalem")?);
    Ok(())
}

fn gcc_builds_a_program_that_runs(guest: &mut Guest) -> Result {
    let gcc = packaged("/usr/bin/gcc")?;
    let source = "#include <stdio.h>\nint main(void) { printf(\"%d\", 6 * 7); }";
    let output = guest.run(format!("echo '{source}' | {gcc} -O2 -xc - && ./a.out"))?;
    assert_eq!(output.stdout(), "42");
    Ok(())
}

/// The quick ones. docs/ci.md accounts for the whole of `perf test`.
fn perf_passes_its_own_tests_of_the_pmu_and_the_cpu(guest: &mut Guest) -> Result {
    const TESTS: [&str; 13] = [
        "mmap interface tests",
        "Parse event definition strings",
        "Simple expression parser",
        "PERF_RECORD_* events",
        "Breakpoint",
        "Watchpoint",
        "Object code reading",
        "Track with sched_switch",
        "Event times",
        "Convert perf time to TSC",
        "Sigtrap",
        "x86 bp modify",
        "perf stat tests",
    ];
    let perf = packaged("/usr/bin/perf")?;
    // By number, since a name selects none of a test's parts.
    let list = run(perf.command().args(["test", "list"]).current_dir("/"))?.stderr();
    let rows = list.lines().filter_map(|line| line.trim_start().split_once(": "));
    let rows = rows.filter(|(_, name)| TESTS.iter().any(|wanted| name.starts_with(wanted)));
    let numbers: Vec<_> = rows.map(|(number, _)| number).filter(|n| !n.contains(':')).collect();
    assert!(numbers.len() >= TESTS.len(), "{list}");
    let output = guest.run(format!("PATH=/usr/bin:/bin {perf} test {}", numbers.join(" ")))?;
    assert!(!output.stderr().contains("FAILED"));
    assert!(output.stderr().matches(": Ok").count() >= TESTS.len());
    Ok(())
}
