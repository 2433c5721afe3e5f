//! The instructions between an overflow and its PMI.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use vpmu::{Config, ConfigError, Model};

use crate::rig::*;

/// Counter 0 overflows on the tenth instruction in ring 3.
fn skidding(skid: RangeInclusive<u32>) -> Rig {
    let mut rig = Rig::with(Config::new(Model::Skylake).with_skid(skid).unwrap());
    rig.write(PMC0, -10_i64 as u64);
    rig.select(0, 0xC0 | EN | USR | INT);
    rig
}

#[test]
fn the_status_is_set_at_once_and_the_pmi_comes_later() {
    let mut rig = skidding(3..=3);
    rig.run(nops(12));
    assert_eq!((rig.pmis.len(), rig.read(GLOBAL_STATUS)), (0, 1));
    rig.run(nops(12));
    assert_eq!((rig.pmis.as_slice(), rig.counter(0)), (&[13][..], 14));
}

#[test]
fn it_is_of_instructions_in_any_ring_even_with_the_counter_stopped() {
    let mut rig = skidding(3..=3);
    rig.run(nops(10));
    rig.write(GLOBAL_CTRL, 0);
    rig.run([Instruction { user: false, cycles: 7, ..NOP }; 5]);
    assert_eq!(rig.pmis, [13]);
}

#[test]
fn counters_freeze_at_the_pmi() {
    let mut rig = skidding(4..=4);
    rig.write(DEBUGCTL, 1 << 12);
    rig.run(nops(100));
    assert_eq!(rig.counter(0), 4);
}

#[test]
fn one_pmi_serves_the_overflows_on_its_way() {
    for (second, pmis) in [(12, &[15][..]), (15, &[15]), (16, &[15, 21])] {
        let mut rig = skidding(5..=5);
        rig.write(PMC0 + 1, 0_u64.wrapping_sub(second));
        rig.select(1, 0xC0 | ON | INT);
        rig.run(nops(100));
        assert_eq!(rig.pmis, pmis);
    }
}

#[test]
fn a_halt_delivers_it_and_an_acknowledgement_cancels_it() {
    let (mut halted, mut acknowledged) = (skidding(5..=5), skidding(5..=5));
    halted.run(nops(11));
    halted.pmu.halt();
    assert!(halted.pmu.take_pmi() && !halted.pmu.is_skidding());

    acknowledged.run(nops(11));
    acknowledged.write(GLOBAL_STATUS_RESET, 1);
    acknowledged.run(nops(100));
    assert_eq!(acknowledged.pmis, []);
}

#[test]
fn a_seed_chooses_from_the_whole_range() {
    let landing = |seed| {
        let mut rig = skidding(0..=3);
        rig.pmu.seed(seed);
        rig.run(nops(100));
        rig.pmis[0]
    };
    assert_eq!((0..100).map(landing).collect::<BTreeSet<_>>(), [10, 11, 12, 13].into());
    assert!((0..100).all(|seed| landing(seed) == landing(seed)));
}

#[test]
fn host_counters_cannot_serve_it() {
    let mut rig = skidding(0..=1);
    assert!(rig.pmu.needs_every_instruction());
    rig.select(0, 0xC0 | ON);
    assert!(!rig.pmu.needs_every_instruction());
}

#[test]
fn half_a_lap_earns_a_warning_and_nonsense_is_refused() {
    let narrow = Config::new(Model::Skylake).with_width(16).unwrap();
    assert_eq!(narrow.with_skid(0..=32_767).unwrap().warnings(), [""; 0]);
    assert!(narrow.with_skid(0..=32_768).unwrap().warnings()[0].contains("lose counts"));
    assert_eq!(narrow.with_skid(RangeInclusive::new(5, 2)), Err(ConfigError::EmptySkid(5, 2)));
    assert_eq!(narrow.with_skid(0..=1_000_001), Err(ConfigError::LongSkid(1_000_001)));
}

#[test]
fn acknowledging_the_last_overflow_withdraws_a_held_pmi() {
    const GLOBAL_STATUS_RESET: u32 = 0x390;
    let mut rig = skidding(0..=0);
    rig.run(nops(10));
    rig.write(GLOBAL_STATUS_RESET, 0b10);
    assert!(!rig.pmu.take_withdrawal());
    rig.write(GLOBAL_STATUS_RESET, 0b01);
    assert!(rig.pmu.take_withdrawal() && !rig.pmu.take_withdrawal());
}
