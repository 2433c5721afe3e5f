//! `perf stat` against the text of a program, against the oracle, and against itself.

use std::process::Command;

use guest_tests::oracle::Trace;
use guest_tests::{Check, Guest, Kernel, Program, Result, Vmm, checks, files, run};

use super::Loop;

pub fn checks() -> Vec<Check> {
    let builds =
        [("unoptimised", "-O0"), ("vectorised", "-O3 -msse4.2"), ("32_bit", "-m32 -fno-pie")];
    let against_oracle = builds.map(|(name, flags)| {
        Check::new(&format!("{name}_c_matches_the_oracle"), |guest| {
            matches_the_oracle(guest, flags)
        })
    });
    [checks![a_loop_is_exact], against_oracle.into()].concat()
}

fn a_loop_is_exact(guest: &mut Guest) -> Result {
    let Loop { program, .. } = Loop::new(guest, 1_000_000)?;
    let stat = guest.run(format!("perf stat -x, -e instructions:u,branches:u,cycles {program}"))?;
    assert_eq!(stat.count("instructions:u")?, 6_000_004);
    assert_eq!(stat.count("branches:u")?, 3_000_001);
    assert!(stat.count("cycles")? > 0);
    Ok(())
}

fn matches_the_oracle(guest: &mut Guest, flags: &str) -> Result {
    const PAGES_TOUCHED: u64 = 23;
    let flags = format!("-nostdlib -ffreestanding -fno-stack-protector {flags}");
    let program = guest.program("mixed.c", &flags)?;
    let trace = Trace::of(&program)?;
    let stat = format!("perf stat -x, -e instructions:u,branches:u,faults {program}");
    // perf loses the status of a program that has ended before it waits.
    let [alone, stat] = guest.run_all([program.to_string(), stat])?;
    assert_eq!(alone.status, trace.exit_status);
    assert_eq!(stat.count("instructions:u")?, trace.instructions.len() as u64);
    assert_eq!(stat.count("branches:u")?, trace.branches().count() as u64);
    assert!(stat.count("faults")? >= PAGES_TOUCHED);
    Ok(())
}

pub fn the_demo_script() -> Result {
    // Without either, the test is skipped.
    let (kernel, _) = (Kernel::V6_12.path()?, Program::perf()?);
    let mut demo = Command::new(files::in_repository("scripts/demo"));
    let report = run(demo.arg(kernel).env("VMM", files::vmm()?))?.success()?.stderr();
    let has_row =
        |row: [&str; 2]| report.lines().any(|line| line.split_whitespace().take(2).eq(row));
    assert!(
        has_row(["6000004", "instructions:u"]) && has_row(["3000001", "branches:u"]),
        "{report}"
    );
    Ok(())
}

pub fn two_runs_count_the_same() -> Result {
    const EVENTS: [&str; 4] = ["instructions:k", "branches:k", "cycles:k", "cycles"];
    let (busybox, perf) = (Program::busybox()?, Program::perf()?);
    // Long enough for timer ticks, with two processes that the scheduler must choose between.
    let work = format!("{busybox} gzip <{busybox} | {busybox} wc -c; {busybox} sleep 1");
    let mut command = Vmm::linux(Kernel::V6_12)?
        .env("LD_LIBRARY_PATH", files::tool_libraries()?)
        .file("--with", &busybox.0)
        .file("--", perf.0)
        .args(["stat", "-x,", "-e", &EVENTS.join(",")])
        .args([&busybox.0])
        .args(["sh", "-c", &work])
        .command()?;
    let (first, second) = (run(&mut command)?.success()?, run(&mut command)?.success()?);
    for event in EVENTS {
        assert!(first.count(event)? > 0, "{event}");
        assert_eq!(first.count(event)?, second.count(event)?, "{event}");
    }
    Ok(())
}
