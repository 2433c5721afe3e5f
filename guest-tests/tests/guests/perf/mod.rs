//! The architectural PMU, as Debian's kernels and perf use it.
//!
//! The checks hold on any engine whose counters are exact. They assume the default model's four
//! general counters.

mod arithmetic;
mod counting;
pub mod folding;
mod groups;
mod rdpmc;
mod sampling;

use guest_tests::{Check, Guest, Kernel, Program, Result, Setup, Suite};

pub fn register(suite: &mut Suite) {
    for kernel in [&Kernel::BOTH[..], &[Kernel::LATEST], &Kernel::OTHER_FLAVOURS].concat() {
        suite.boot(&format!("perf/{kernel}"), Setup::soft(kernel), checks());
    }
    for width in [20, 24, 32] {
        let setup = Setup::soft(Kernel::V6_12).options(&format!("--pmu width={width}"));
        suite.boot(&format!("perf/width-{width}"), setup, folding::checks(width));
    }
    arithmetic::register(suite);
    suite.test("perf/the_demo_script", counting::the_demo_script);
    suite.test("perf/a_storm_of_pmis_ends", sampling::a_storm_of_pmis_ends);
    suite.test("perf/two_runs_count_the_same", counting::two_runs_count_the_same);
    suite.test(
        "perf/the_watchdog_cannot_lower_the_sample_rate",
        sampling::the_watchdog_cannot_lower_the_sample_rate,
    );
}

/// The checks for a machine with the default PMU.
pub fn checks() -> Vec<Check> {
    let parts = [counting::checks(), sampling::checks(), groups::checks(), rdpmc::checks()];
    [parts.concat(), folding::checks(48)].concat()
}

/// `loop.S`, and what its text says that it retires in ring 3.
struct Loop {
    program: Program,
    instructions: u64,
    branches: u64,
}

impl Loop {
    fn new(guest: &mut Guest, laps: u64) -> Result<Self> {
        let program = guest.program("loop.S", &format!("-DN={laps}"))?;
        Ok(Self { program, instructions: 6 * laps + 4, branches: 3 * laps + 1 })
    }
}

/// This goes last in a boot, to see what the other checks made the kernel say.
pub fn the_kernel_has_no_complaint(guest: &mut Guest) -> Result {
    const COMPLAINTS: [&str; 9] = [
        "WARNING",
        "BUG",
        "Call Trace",
        "unchecked MSR access",
        "Firmware Bug",
        "Broken BIOS",
        "NMI received for unknown reason",
        "irq loop stuck",
        "interrupt took too long",
    ];
    let log = guest.run("dmesg")?.stdout();
    assert!(log.contains(" PMU driver"));
    let is_complaint = |line: &&str| COMPLAINTS.iter().any(|complaint| line.contains(complaint));
    assert_eq!(log.lines().filter(is_complaint).collect::<Vec<_>>(), [""; 0]);
    Ok(())
}
