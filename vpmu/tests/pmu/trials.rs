//! Runs on trial.

use vpmu::{Access, AccessKind, Counts, Model};

use crate::rig::*;

const L1_MISSES: u64 = 0x08D1;
const INSTRUCTIONS: u64 = 0xC0;

/// Tries a run that loads from each of these lines.
fn try_loads(rig: &mut Rig, lines: std::ops::Range<u64>) -> bool {
    let count = lines.end - lines.start;
    let user = Counts { cycles: count, instructions: count, loads: count, ..Counts::default() };
    let rings = [Counts::default(), user];
    let (kind, user, first) = (AccessKind::Load, true, true);
    let loads =
        lines.map(|line| Access { linear: 64 * line, physical: 64 * line, kind, user, first });
    let is_kept = rig.pmu.try_run(&rings, |pmu| pmu.accesses(loads));
    if is_kept {
        rig.pmu.retire(&rings, 0, &mut rig.machine);
    }
    is_kept
}

#[test]
fn only_events_that_may_be_rare_are_left_out_of_the_demand() {
    for (event, cycles) in [(L1_MISSES, u64::MAX), (INSTRUCTIONS, 10)] {
        let mut rig = Rig::new(Model::Skylake);
        rig.write(PMC0, -10_i64 as u64);
        rig.select(0, event | ON);
        assert_eq!(rig.demand().cycles, 10);
        assert_eq!(rig.pmu.demand_on_trial(&mut rig.machine).cycles, cycles);
    }
}

#[test]
fn a_run_that_overflows_is_forgotten_with_all_that_it_has_cached() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(PMC0, -10_i64 as u64);
    rig.select(0, L1_MISSES | ON | INT);
    let start = rig.counter(0);
    assert!(try_loads(&mut rig, 0..4));
    assert!(!try_loads(&mut rig, 4..10_000), "this also displaces the first four lines");
    assert_eq!(rig.counter(0) - start, 4);
    assert!(try_loads(&mut rig, 0..9));
    assert_eq!(rig.counter(0) - start, 9);
    assert!(!try_loads(&mut rig, 9..10) && !rig.pmu.take_pmi());
}
