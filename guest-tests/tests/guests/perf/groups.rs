//! Several events at once.

use guest_tests::{Check, Guest, Result, checks};

use super::Loop;

pub fn checks() -> Vec<Check> {
    checks![the_rings_add_up, a_group_read_keeps_values_with_their_ids, twelve_events_multiplex]
}

fn the_rings_add_up(guest: &mut Guest) -> Result {
    let Loop { program, instructions, .. } = Loop::new(guest, 10_000_000)?;
    let group = "'{instructions:u,instructions:k,instructions}'";
    let stat = guest.run(format!("perf stat -x, -e {group} {program}"))?;
    let (user, kernel) = (stat.count("instructions:u")?, stat.count("instructions:k")?);
    assert_eq!(user, instructions);
    assert!(kernel > 0);
    assert_eq!(user + kernel, stat.count("instructions")?);
    Ok(())
}

fn a_group_read_keeps_values_with_their_ids(guest: &mut Guest) -> Result {
    const LAPS: u64 = 100_000;
    let program = guest.program("group_read.c", "")?;
    let values = guest.run(format!("{program} {LAPS}"))?;
    assert_eq!(values.number("instructions")?, 3 * LAPS + 3);
    assert_eq!(values.number("branches")?, LAPS + 1);
    Ok(())
}

fn twelve_events_multiplex(guest: &mut Guest) -> Result {
    const COUNTERS: u64 = 4;
    // Linux rotates the events by one at each tick, and this takes some twenty ticks.
    let Loop { program, branches, .. } = Loop::new(guest, 40_000_000)?;
    let names: Vec<_> = (0..12).map(|number| format!("branches-{number}")).collect();
    let events: Vec<_> = names.iter().map(|name| format!("cpu/event=0xc4,name={name}/u")).collect();
    let stat = guest.run(format!("perf stat -x, --no-scale -e {} {program}", events.join(",")))?;
    let counts = names.iter().map(|name| stat.count(name)).collect::<Result<Vec<_>>>()?;
    assert!(counts.iter().all(|count| (1..branches).contains(count)), "{counts:?}");
    // Whichever events they serve, all the counters see every branch.
    assert_eq!(counts.iter().sum::<u64>(), COUNTERS * branches);
    Ok(())
}
