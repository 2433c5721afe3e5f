//! The floating-point events, against the text of `arithmetic.S`.

use guest_tests::{Check, Guest, Kernel, Result, Setup, Suite, files, run};

const LAPS: u64 = 1_000_000;

/// A part of the program, and what one lap of it adds to each event.
type Lap = (&'static str, &'static [(&'static str, u64)]);

const INTEL: [Lap; 3] = [
    ("SCALAR", &[("r01c7:u", 2), ("r02c7:u", 0), ("rfcc7:u", 0), ("r01c7:k", 0)]),
    ("SSE", &[("r01c7:u", 1), ("r02c7:u", 1), ("r04c7:u", 3), ("r08c7:u", 2)]),
    ("AVX", &[("r03c7:u", 3), ("r0cc7:u", 2), ("r10c7:u", 3), ("r20c7:u", 1)]),
];

/// Linux gives each of these a pair of counters, so three fit.
const AMD: [Lap; 3] = [
    ("SCALAR", &[("r0103:u", 1), ("r0203:u", 1), ("rff03:u", 2)]),
    ("SSE", &[("r0103:u", 7), ("r0203:u", 4), ("r0c03:u", 4)]),
    ("AVX", &[("r0303:u", 9), ("r0403:u", 4), ("r0803:u", 18)]),
];

pub fn register(suite: &mut Suite) {
    for (model, laps) in [("skylake", INTEL), ("zen2", AMD)] {
        let mut checks = Vec::from(laps.map(|lap| {
            Check::new(&format!("{}_is_exact", lap.0.to_lowercase()), move |guest| {
                is_exact(guest, lap)
            })
        }));
        let samples = |name: &str, event: &'static str, labels: [&'static str; 2]| {
            Check::new(name, move |guest| {
                samples_are_exact(guest, event, labels, [LAPS, 100_003], "")?;
                // So rare an event is run ahead of, on trial.
                samples_are_exact(guest, event, labels, [200, 7], "-DGAP=5000")
            })
        };
        if model == "skylake" {
            checks.push(samples("a_pmi_follows_its_instruction", "r01c7:u", ["second", "last"]));
            checks.push(samples("pebs_names_its_instruction", "r01c7:upp", ["first", "second"]));
        } else {
            checks.push(samples("a_pmi_follows_its_instruction", "rff03:u", ["second", "last"]));
        }
        let setup = Setup::soft(Kernel::V6_12).options(&format!("--cpu {model}"));
        suite.boot(&format!("perf/arithmetic/{model}"), setup, checks);
    }
}

fn is_exact(guest: &mut Guest, (part, counts): Lap) -> Result {
    if part == "AVX" {
        crate::isa::require_v3()?;
    }
    let program = guest.program("arithmetic.S", &format!("-DN={LAPS} -D{part}"))?;
    let events: Vec<_> = counts.iter().map(|&(event, _)| event).collect();
    let stat = guest.run(format!("perf stat -x, -e {} {program}", events.join(",")))?;
    for &(event, each_lap) in counts {
        assert_eq!(stat.count(event)?, each_lap * LAPS, "{event}");
    }
    Ok(())
}

/// With an odd period, the samples fall on the lap's two instructions in turn.
fn samples_are_exact(
    guest: &mut Guest,
    event: &str,
    labels: [&str; 2],
    [laps, period]: [u64; 2],
    flags: &str,
) -> Result {
    let program = guest.program("arithmetic.S", &format!("-DN={laps} -DSCALAR {flags}"))?;
    let record = format!("perf record -q -e {event} -c {period} {program} && cat perf.data");
    let data = files::new_file("perf.data", guest.run(record)?.stdout)?;
    let script = run(files::host_perf()?.args(["script", "-F", "ip", "-i"]).arg(&data))?;
    let sampled = script.success()?.stdout();
    let sampled = sampled.split_whitespace().map(|ip| u64::from_str_radix(ip, 16));
    let places = [program.symbol(labels[0])?, program.symbol(labels[1])?];
    let expected = places.into_iter().cycle().take((2 * laps / period) as usize);
    assert_eq!(sampled.collect::<Result<Vec<_>, _>>()?, expected.collect::<Vec<_>>());
    Ok(())
}
