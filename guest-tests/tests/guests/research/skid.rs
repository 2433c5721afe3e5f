//! `--pmu skid`, as perf sees it.

use guest_tests::oracle::Trace;
use guest_tests::{Check, Guest, Kernel, Program, Result, Setup, Suite, checks};

use crate::perf::the_kernel_has_no_complaint;
use crate::records::recording::{Recording, assert_same};

const LAPS: u64 = 2_000_000;
const PERIOD: u64 = 10_007;

pub fn register(suite: &mut Suite) {
    for (model, least, most) in [("skylake", 2, 2), ("zen2", 2, 2), ("icelake", 10, 900)] {
        let mut checks = checks![counts_are_exact, the_kernel_has_no_complaint];
        if least == most {
            checks
                .insert(0, Check::new("samples_land_later", move |guest| land_later(guest, most)));
        }
        if model != "zen2" {
            checks
                .insert(0, Check::new("precise_samples_do_not_move", precise_samples_do_not_move));
        }
        let options = format!("--cpu {model} --pmu skid={least}..{most}");
        suite.boot(
            &format!("research/skid/{model}"),
            Setup::soft(Kernel::V6_12).options(&options),
            checks,
        );
    }
}

/// Checks that the n-th sample of `loop.S` is of its instruction number `n * PERIOD + offset`.
fn assert_samples(guest: &mut Guest, event: &str, offset: u64) -> Result {
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let samples =
        Recording::make(guest, &format!("-e {event} -c {PERIOD}"), &program)?.samples()?;
    let one_lap = Trace::of(&Program::build("loop.S", "-DN=1")?)?.instructions;
    let address = |number: u64| one_lap[1 + (number as usize - 2) % 6];
    let expected: Vec<_> = (1..=6 * LAPS / PERIOD).map(|n| address(n * PERIOD + offset)).collect();
    assert_same(&samples.iter().map(|sample| sample.ip).collect::<Vec<_>>(), &expected);
    Ok(())
}

/// With no skid, a PMI comes just before the instruction after the period's last.
fn land_later(guest: &mut Guest, skid: u64) -> Result {
    assert_samples(guest, "instructions:u", 1 + skid)
}

fn precise_samples_do_not_move(guest: &mut Guest) -> Result {
    assert_samples(guest, "instructions:upp", 0)
}

fn counts_are_exact(guest: &mut Guest) -> Result {
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let stat = guest.run(format!("perf stat -x, -e instructions/period={PERIOD}/u {program}"))?;
    assert_eq!(stat.count(&format!("instructions/period={PERIOD}/u"))?, 6 * LAPS + 4);
    Ok(())
}
