//! Linux folds a narrow counter into 64 bits, with a PMI for each half lap.

use guest_tests::{Check, Guest, Result, checks};

use super::{Loop, the_kernel_has_no_complaint};

/// The checks for a machine whose counters are `width` bits wide.
pub fn checks(width: u32) -> Vec<Check> {
    let mut checks =
        vec![Check::new("folding_is_exact", move |guest| folds(guest, width, 10_000_000))];
    if width == 32 {
        checks.push(Check::new("folding_past_31_bits", move |guest| {
            folds(guest, width, 400_000_000)
        }));
    }
    [checks, checks![a_counting_event_yields_no_samples, the_kernel_has_no_complaint]].concat()
}

fn folds(guest: &mut Guest, width: u32, laps: u64) -> Result {
    const PMIS: &str =
        "awk '/PMI:/ { for (i = 2; i <= NF; i++) n += $i } END { print n + 0 }' /proc/interrupts";
    let Loop { program, instructions, .. } = Loop::new(guest, laps)?;
    let stat = guest.run(format!(
        "before=$({PMIS}) && perf stat -x, -e instructions:u {program} &&
         echo pmis $(($({PMIS}) - before))"
    ))?;
    assert_eq!(stat.count("instructions:u")?, instructions);
    let half_lap = (1 << (width - 1)) - 1;
    assert_eq!(stat.number("pmis")?, instructions / half_lap);
    Ok(())
}

fn a_counting_event_yields_no_samples(guest: &mut Guest) -> Result {
    const LAPS: u64 = 6_000_000; // More instructions than 24 bits hold.
    let program = guest.program("own_ring.c", "")?;
    let output = guest.run(format!("{program} 0 1 {LAPS}"))?;
    assert_eq!(output.number("count")?, 3 * LAPS + 3);
    assert_eq!(output.numbers("heads")?, [0]);
    Ok(())
}
