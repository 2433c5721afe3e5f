//! The KVM engine, and what sets the two engines apart.

mod choice;
mod host_counters;
mod hosts;
mod nested;
mod on_counters;

use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, thread};

use guest_tests::{Engine, Output, Result, Suite, Vmm, fail, files, skip, statistic};

/// The test kernel that checks moves.
const KERNEL: Option<&str> = Some("engines");

pub fn register(suite: &mut Suite) {
    suite.bare_metal_if("engines", KERNEL, "--cpus 2", crate::cpu::host_is_faithful);
    suite.test("engines/a_clock_interrupts_without_a_move", a_clock_interrupts_without_a_move);
    suite.test("engines/rdpmc_needs_no_move", rdpmc_needs_no_move);
    suite.test("engines/a_mixed_counter_is_announced", a_mixed_counter_is_announced);
    suite.test("engines/forced_moves_go_unnoticed", forced_moves_go_unnoticed);
    suite.test("engines/one_cpu_runs_while_another_waits_for_the_host", one_cpu_runs_on);
    for engine in Engine::BOTH {
        for test in ["with_nothing_set", "with_a_timer_that_it_cannot_hear"] {
            suite.test(format!("engines/{engine}/halted_{test}"), move || {
                a_halted_guest_sleeps(engine, test)
            });
        }
    }
    choice::register(suite);
    host_counters::register(suite);
    hosts::register(suite);
    nested::register(suite);
    on_counters::register(suite);
}

fn on_kvm(tests: &str) -> Result<Output> {
    let output =
        Vmm::bare_metal(Engine::Kvm, KERNEL)?.args(["--stats", "--append", tests]).run()?;
    output.verdict()?;
    Ok(output)
}

fn a_clock_interrupts_without_a_move() -> Result {
    let report = on_kvm("clock/cycles_interrupt")?.stderr();
    assert_eq!(statistic(&report, "moves to the software CPU")?, 0.0, "{report}");
    assert_eq!(statistic(&report, "PMIs")?, 10.0, "{report}");
    if report.contains("reference cycles in all rings, from the machine clock") {
        return skip("it passed, but not on a source of the host's, which forbids perf");
    }
    Ok(())
}

fn rdpmc_needs_no_move() -> Result {
    let report = on_kvm("rdpmc/changes_only_its_own_registers")?.stderr();
    assert_eq!(statistic(&report, "moves to the software CPU")?, 0.0, "{report}");
    assert_eq!(statistic(&report, "exits for RDPMC or #GP")?, 2.0, "{report}");
    Ok(())
}

fn a_mixed_counter_is_announced() -> Result {
    let report = on_kvm("moves/a_running_counter")?.stderr();
    assert_eq!(report.matches("cycles in all rings have been counted by").count(), 1, "{report}");
    assert_eq!(statistic(&report, "moves back to KVM")?, 1.0, "{report}");
    Ok(())
}

fn forced_moves_go_unnoticed() -> Result {
    let vmm = Vmm::bare_metal(Engine::Kvm, KERNEL)?.env("VMM_FORCE_MOVES", "1000000,1");
    let output = vmm.options("--cpus 2 --stats --append").args(["moves processors"]).run()?;
    output.verdict()?;
    assert!(statistic(&output.stderr(), "moves back to KVM")? > 100.0, "{output}");
    Ok(())
}

/// Nobody reads vmm's output, so the CPU that writes it gets stuck. The other still takes its timer's
/// interrupts, and then goes on to write to a PMU register, which the trace shows.
fn one_cpu_runs_on() -> Result {
    const TIME_LIMIT: Duration = Duration::from_secs(120);
    let trace = files::new_folder()?.join("trace");
    let vmm = Vmm::bare_metal(Engine::Kvm, Some("stalled"))?.file("--pmu-trace", &trace);
    let mut command = vmm.options("--cpus 2 --append blocked").command()?;
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let has_gone_on = || fs::read_to_string(&trace).is_ok_and(|text| text.contains("0x600d"));
    let start = Instant::now();
    while !has_gone_on() && start.elapsed() < TIME_LIMIT {
        thread::sleep(Duration::from_millis(50));
    }
    child.kill()?;
    child.wait()?;
    assert!(has_gone_on());
    Ok(())
}

fn a_halted_guest_sleeps(engine: Engine, test: &str) -> Result {
    const TIMED_OUT: i32 = 124;
    const SECONDS: i64 = 3;
    let vmm = Vmm::bare_metal(engine, Some("stalled"))?;
    let mut command =
        vmm.options(&format!("--timeout {SECONDS}s --append halted/{test}")).command()?;
    let pid =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.id();
    let mut status = 0;
    // SAFETY: `rusage` is plain data, and both pointers are to live values.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        usage
    };
    assert_eq!(libc::WEXITSTATUS(status), TIMED_OUT);
    let times = [usage.ru_utime, usage.ru_stime];
    match times.iter().map(|time| time.tv_sec * 1000 + time.tv_usec / 1000).sum::<i64>() {
        used if used > SECONDS * 1000 / 10 => fail(format!("vmm ran for {used} ms of {SECONDS} s")),
        _ => Ok(()),
    }
}
