//! What perf programs by default on each model.

use guest_tests::{Check, Guest, Result, checks};

use super::recording::{self, Recording};

/// `loop.S` has 6 instructions, 3 branches and 2 loads in a lap, and 4 instructions besides.
const LAPS: u64 = 100_000;

pub fn checks(model: &'static str) -> Vec<Check> {
    let mut checks = checks![detailed_stat_counts, plain_record_finds_the_loop];
    checks.push(Check::new("rrs_ticks_are_exact", move |guest| rrs_ticks_are_exact(guest, model)));
    checks.extend(match model {
        "core2" => checks![a_count_folds_through_a_31_bit_period],
        "icelake" | "sapphirerapids" => checks![topdown_shares_add_up],
        "zen2" | "zen4" => checks![sampling_goes_on_after_the_first_pmi],
        _ => Vec::new(),
    });
    checks
}

/// For sapphirerapids, under the timing model.
pub fn timed_checks() -> Vec<Check> {
    checks![level_2_of_topdown_names_the_cause]
}

fn the_loop(guest: &mut Guest, laps: u64) -> Result<guest_tests::Program> {
    guest.program("loop.S", &format!("-DN={laps}"))
}

/// A closing check sees to it that vmm called none of these events unsupported.
fn detailed_stat_counts(guest: &mut Guest) -> Result {
    // Long enough for every event to get its turn on a counter.
    let (long, short) = (the_loop(guest, 300 * LAPS)?, the_loop(guest, LAPS)?);
    let [detailed, exact] = guest.run_all([
        format!("perf stat -x, -ddd {long}"),
        format!("perf stat -x, -e instructions:u,branches:u,branch-misses:u {short}"),
    ])?;
    for event in ["cycles", "instructions", "branches", "L1-dcache-loads"] {
        assert!(detailed.count(event)? > 0, "{event}");
    }
    assert_eq!(exact.count("instructions:u")?, 6 * LAPS + 4);
    assert_eq!(exact.count("branches:u")?, 3 * LAPS + 1);
    // The loop's end is always a surprise, and its laps soon are not.
    assert!((1..LAPS / 1000).contains(&exact.count("branch-misses:u")?));
    Ok(())
}

fn plain_record_finds_the_loop(guest: &mut Guest) -> Result {
    let program = the_loop(guest, 400 * LAPS)?;
    let recording =
        Recording::from(guest.run(format!("perf record -q {program} && cat perf.data"))?)?;
    let samples = recording.samples()?;
    let start = program.symbol("_start")?;
    let inside = samples.iter().filter(|sample| (start..start + 0x40).contains(&sample.ip)).count();
    assert!(inside >= 50 && inside > samples.len() / 2, "{inside} of {}", samples.len());
    Ok(())
}

/// rr does not know core2, which has conditional branches under another encoding.
fn rrs_ticks_are_exact(guest: &mut Guest, model: &str) -> Result {
    let event = match model {
        "core2" => "r8b:u",
        "icelake" | "sapphirerapids" => "r11c4:u",
        "zen2" | "zen4" => "rd1:u",
        _ => "r1c4:u",
    };
    let program = the_loop(guest, LAPS)?;
    assert_eq!(guest.run(format!("perf stat -x, -e {event} {program}"))?.count(event)?, LAPS);
    Ok(())
}

fn a_count_folds_through_a_31_bit_period(guest: &mut Guest) -> Result {
    let program = the_loop(guest, 400_000_000)?;
    let output = guest.run(format!("perf stat -x, -e instructions:u {program}"))?;
    assert_eq!(output.count("instructions:u")?, 2_400_000_004);
    Ok(())
}

fn topdown_shares_add_up(guest: &mut Guest) -> Result {
    let program = the_loop(guest, 10 * LAPS)?;
    let output = guest.run(format!("perf stat -x, {program}"))?;
    let (slots, instructions) = (output.count("slots")?, output.count("instructions")?);
    let mut shares = Vec::new();
    for share in ["retiring", "bad-spec", "fe-bound", "be-bound"] {
        shares.push(output.count(&format!("topdown-{share}"))?);
    }
    // Each share is a number of 255ths, which Linux rounds down. If one seems to have shrunk since a
    // switch of tasks, `__icl_update_topdown_event` keeps the larger count.
    let slack = 4 + output.count("context-switches")? * 3 * slots / 255;
    assert!(slots.abs_diff(shares.iter().sum()) <= slack, "{shares:?} of {slots}");
    assert!(
        shares[0].abs_diff(instructions * 5 / 6) <= slots / 100 + slack,
        "each instruction but the conditional branch retires in one slot"
    );
    Ok(())
}

fn level_2_of_topdown_names_the_cause(guest: &mut Guest) -> Result {
    const WHOLES: [&str; 4] = ["retiring", "bad-spec", "fe-bound", "be-bound"];
    const PARTS: [&str; 4] = ["heavy-ops", "br-mispredict", "fetch-lat", "mem-bound"];
    let program = guest.program("pairs.c", "-O1 -fno-if-conversion")?;
    let events = [WHOLES, PARTS].concat().join(",topdown-");
    let stat = |work| format!("perf stat -x, -e '{{slots,topdown-{events}}}' {program} {work}");
    let outputs = guest.run_all(["chasing", "guessing"].map(stat))?;
    for (output, cause) in outputs.into_iter().zip(["mem-bound", "br-mispredict"]) {
        let count = |share| output.count(&format!("topdown-{share}"));
        for (whole, part) in WHOLES.into_iter().zip(PARTS) {
            assert!(count(part)? <= count(whole)?.min(count(cause)?), "{part}");
        }
        assert!(count(cause)? > output.count("slots")? / 4);
    }
    Ok(())
}

fn sampling_goes_on_after_the_first_pmi(guest: &mut Guest) -> Result {
    const PERIOD: u64 = 10_007;
    let program = the_loop(guest, 10 * LAPS)?;
    let command = recording::command(&format!("record -e instructions:u -c {PERIOD}"), &program);
    let samples = Recording::from(guest.run(command)?)?.samples()?;
    assert_eq!(samples.len() as u64, (60 * LAPS + 4) / PERIOD);
    Ok(())
}
