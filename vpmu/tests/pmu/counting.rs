//! Counters: rings, overflow, filters, freezing, topdown and counts from the host.

use vpmu::{Config, CounterId, Counts, Demand, Meaning, Model};

use crate::rig::*;

const KERNEL_NOP: Instruction = Instruction { user: false, ..NOP };
const SLOW: Instruction = Instruction { cycles: 4, ..NOP };

#[test]
fn a_counter_needs_its_own_and_the_global_enable() {
    let mut rig = Rig::new(Model::Skylake);
    assert_eq!(rig.demand(), Demand::NONE);
    rig.select(0, 0xC0 | OS | USR);
    rig.select(1, 0xC0 | ON);
    rig.select(2, 0xC0 | ON);
    rig.write(GLOBAL_CTRL, 0b011);
    rig.run(nops(5));
    assert_eq!([0, 1, 2].map(|n| rig.counter(n)), [0, 5, 0]);
}

#[test]
fn rings_filter_general_and_fixed_counters() {
    let mut rig = Rig::new(Model::Skylake);
    rig.select(0, 0xC0 | EN | USR);
    rig.select(1, 0xC0 | EN | OS);
    rig.write(FIXED_CTR_CTRL, 0x123);
    rig.write(GLOBAL_CTRL, 0x7_0000_0003);
    rig.run([NOP, SLOW, KERNEL_NOP, NOP, KERNEL_NOP]);
    assert_eq!([0, 1].map(|n| rig.counter(n)), [3, 2]);
    assert_eq!([0, 1, 2].map(|n| rig.read(FIXED_CTR0 + n)), [5, 6, 2]);
}

#[test]
fn an_overflow_interrupts_once_on_its_own_instruction_at_every_width() {
    for width in 16..=63 {
        let mut rig = Rig::with(Config::new(Model::Skylake).with_width(width).unwrap());
        rig.write(PMC0, -100_i64 as u64);
        rig.select(0, 0xC0 | ON | INT);
        rig.run(nops(200));
        assert_eq!((rig.pmis.as_slice(), rig.counter(0)), (&[100][..], 100), "width {width}");
        assert_eq!(rig.read(GLOBAL_STATUS), 1);
        rig.write(GLOBAL_STATUS_RESET, 1);
        assert_eq!(rig.read(GLOBAL_STATUS), 0);
    }
}

#[test]
fn a_narrow_counter_overflows_on_every_lap() {
    let mut rig = Rig::with(Config::new(Model::Zen2).with_width(16).unwrap());
    rig.select(5, 0xC0 | ON | INT);
    rig.run(nops(200_000));
    assert_eq!(rig.pmis, [65_536, 131_072, 196_608]);
    assert_eq!(rig.counter(5), 200_000 - 196_608);
}

#[test]
fn an_overflow_without_int_only_sets_its_status_bit() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(FIXED_CTR0, 0xFFFF_FFFF_FFFF);
    rig.write(FIXED_CTR_CTRL, 3);
    rig.write(GLOBAL_CTRL, 1 << 32);
    rig.run(nops(2));
    assert_eq!((rig.read(GLOBAL_STATUS), rig.pmis.len()), (1 << 32, 0));
}

#[test]
fn a_run_past_its_limit_loses_no_count() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(PMC0, -10_i64 as u64);
    rig.select(0, 0xC0 | ON | INT);
    let counts = Counts { cycles: 50, instructions: 50, ..Counts::default() };
    rig.pmu.retire(&[counts; 2], 0, &mut rig.machine);
    assert_eq!((rig.counter(0), rig.pmu.take_pmi()), (90, true));
}

#[test]
fn cmask_inv_and_edge_look_at_single_cycles() {
    // Instructions retire in cycles 1, 2, 6, 7 and 11.
    let counted = |select| count(Model::Skylake, select | ON, [NOP, NOP, SLOW, NOP, SLOW]);
    assert_eq!(counted(0xC0 | CMASK), 5);
    assert_eq!(counted(0xC0 | (2 * CMASK)), 0);
    assert_eq!(counted(0xC0 | INV), 5);
    assert_eq!(counted(0xC0 | CMASK | INV), 6);
    assert_eq!(counted(0xC0 | (16 * CMASK) | INV), 11);
    assert_eq!(counted(0xC0 | CMASK | EDGE), 3);
    assert_eq!(counted(0xC0 | CMASK | INV | EDGE), 2);
    assert_eq!(counted(0x3C | CMASK | EDGE), 1);
}

#[test]
fn edge_on_kernel_cycles_counts_entries_to_the_kernel() {
    let program = [NOP, KERNEL_NOP, KERNEL_NOP, NOP, KERNEL_NOP];
    assert_eq!(count(Model::Skylake, 0x3C | EN | OS | CMASK | EDGE, program), 2);
}

#[test]
fn common_events_demand_no_trace_and_no_short_runs() {
    // Instructions, cycles, branches, precise cycles as Linux encodes them, and rr's ticks.
    let selects: [(Model, &[u64]); 6] = [
        (Model::Core2, &[0xC0, 0x3C, 0xC4, 0x1080_00C0]),
        (Model::Nehalem, &[0xC0, 0x3C, 0xC4, 0x1080_00C0, 0x01C4, 0x0180_010E, 0x0180_3FB1]),
        (Model::Haswell, &[0xC0, 0x3C, 0xC4, 0x1080_01C2, 0x1080_01C0, 0x01C4]),
        (Model::Skylake, &[0xC0, 0x3C, 0xC4, 0x1080_00C0, 0x1080_01C0, 0x01C4]),
        (Model::Icelake, &[0xC0, 0x3C, 0xC4, 0x11C4]),
        (Model::Zen2, &[0xC0, 0x76, 0xC2, 0xD1]),
    ];
    for (model, selects) in selects {
        for select in selects {
            let mut rig = Rig::new(model);
            rig.select(0, select | ON);
            if model != Model::Zen2 {
                rig.write(PEBS_ENABLE, 1);
            }
            let lap = 1 << rig.pmu.config().width();
            let expected = Demand { counting: true, cycles: lap, ..Demand::NONE };
            assert_eq!(rig.demand(), expected, "{model} {select:#x}");
        }
    }
}

#[test]
fn freezing_counters_on_a_pmi_depends_on_the_version() {
    for (model, control, status) in [(Model::Haswell, 0, 1), (Model::Skylake, 0xF, 1 << 59 | 1)] {
        let mut rig = Rig::new(model);
        rig.write(DEBUGCTL, 1 << 12);
        rig.write(PMC0, -3_i64 as u64);
        rig.select(0, 0xC0 | ON | INT);
        rig.select(1, 0xC0 | ON);
        rig.run(nops(10));
        assert_eq!(rig.counter(1), 3);
        assert_eq!([rig.read(GLOBAL_CTRL), rig.read(GLOBAL_STATUS)], [control, status]);
        rig.write(GLOBAL_STATUS_RESET, status);
        rig.write(GLOBAL_CTRL, 0xF);
        rig.run(nops(10));
        assert_eq!(rig.counter(1), 13);
    }
}

#[test]
fn an_amd_guest_only_counter_stays_still() {
    let counts = [0, 1, 2, 3].map(|mode| count(Model::Zen2, mode << 40 | 0xC0 | ON, nops(4)));
    assert_eq!(counts, [4, 0, 4, 4]);
}

#[test]
fn topdown_shares_add_up_and_survive_a_context_switch() {
    let mut rig = Rig::new(Model::Icelake);
    rig.write(FIXED_CTR_CTRL, 0x3000);
    rig.write(GLOBAL_CTRL, 1 << 48 | 1 << 35);
    rig.run(nops(100));
    // One slot of five retires: 51 of 255.
    let (slots, metrics) = (rig.counter(0x4000_0003), rig.counter(0x2000_0000));
    assert_eq!((slots, metrics), (500, 204 << 24 | 51));

    rig.write(FIXED_CTR0 + 3, 0);
    rig.write(0x329, 0);
    assert_eq!(rig.read(0x329), 0);
    rig.write(FIXED_CTR0 + 3, slots);
    rig.write(0x329, metrics);
    assert_eq!(rig.read(0x329), metrics);
    // Now 150 slots of 1,500 have retired: 25.5 of 255.
    rig.run([SLOW; 50]);
    assert_eq!(rig.read(0x329), 229 << 24 | 26);
}

#[test]
fn a_host_sees_events_by_meaning_and_can_add_to_them() {
    let mut rig = Rig::new(Model::Zen2);
    rig.write(AMD_CTR0 + 4, -5_i64 as u64);
    rig.select(2, 0xC3 | EN | USR | INT);
    let [armed] = rig.pmu.armed().collect::<Vec<_>>()[..] else { panic!("one counter is armed") };
    assert_eq!((armed.id, armed.meaning), (CounterId::General(2), Some(Meaning::BranchMisses)));
    assert_eq!((armed.rings, armed.until_overflow, armed.interrupt), ([false, true], 5, true));
    assert!(!rig.pmu.needs_every_instruction());
    rig.pmu.add(armed.id, 4);
    assert!(!rig.pmu.take_pmi());
    rig.pmu.add(armed.id, 8);
    assert_eq!((rig.pmu.take_pmi(), rig.counter(2)), (true, 7));
}

#[test]
fn a_host_cannot_serve_records_filters_or_rare_events() {
    let writes = [
        (PEBS_ENABLE, 1),
        (DEBUGCTL, 1),
        (DEBUGCTL, 2),
        (DEBUGCTL, 0xC0),
        (PERFEVTSEL0, 0xC0 | ON | CMASK),
        (PERFEVTSEL0, 0x02C4 | ON),
    ];
    for (msr, value) in writes {
        let mut rig = Rig::new(Model::Skylake);
        rig.select(0, 0xC0 | ON);
        assert!(!rig.pmu.needs_every_instruction());
        rig.write(msr, value);
        assert!(rig.pmu.needs_every_instruction(), "{value:#x} in {msr:#x}");
    }
}

#[test]
fn the_metrics_of_level_2_are_restored_and_shrink_with_their_wholes() {
    const SAVED: u64 = u64::from_le_bytes([0x20, 0x40, 0x60, 0x3F, 0x10, 0x40, 0x30, 0x20]);
    let mut rig = Rig::new(Model::SapphireRapids);
    rig.write(FIXED_CTR0 + 3, 600);
    rig.write(0x329, SAVED);
    assert_eq!(rig.read(0x329), SAVED);
    rig.write(FIXED_CTR_CTRL, 0x3000);
    rig.write(GLOBAL_CTRL, 1 << 48 | 1 << 35);
    // As many slots again, none of them at level 2.
    rig.run(nops(100));
    assert_eq!(rig.read(0x329).to_le_bytes()[4..], [0x08, 0x20, 0x18, 0x10]);
}
