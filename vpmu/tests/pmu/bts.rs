//! The branch trace store.

use vpmu::BranchKind::{Far, Interrupt, Jump, Return};
use vpmu::Model;

use crate::rig::*;

const STORE: u64 = 0xC0;
const BTINT: u64 = 1 << 8;
const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;

/// The buffer's size and threshold are in records.
fn tracing(debugctl: u64, base: u64, size: u64, threshold: u64) -> Rig {
    let mut rig = Rig::new(Model::Skylake);
    let fields = [0, 0, size, threshold].map(|records| base.wrapping_add(24 * records));
    rig.machine.store(BTS_FIELDS, &fields);
    rig.write(DS_AREA, AREA);
    rig.write(DEBUGCTL, debugctl);
    rig
}

fn jumps(count: u64) -> impl Iterator<Item = Instruction> {
    (1..=count).flat_map(|n| [NOP, branch(Jump, n, 0x1000)])
}

fn sources(rig: &mut Rig) -> Vec<u64> {
    rig.machine.records(BTS_FIELDS, 24).iter().map(|record| record[0]).collect()
}

#[test]
fn a_record_holds_source_target_and_prediction() {
    let mut rig = tracing(STORE | BTINT, BTS_BUFFER, 10, 10);
    rig.run([branch(Jump, 1, 2), not_taken(3), branch(Return, 4, 5)]);
    assert_eq!(rig.machine.records(BTS_FIELDS, 24), [[1, 2, 0x10], [4, 5, 0]]);
}

#[test]
fn storing_needs_both_tr_and_bts() {
    for debugctl in [0x40, 0x80] {
        let mut rig = tracing(debugctl, BTS_BUFFER, 10, 10);
        rig.run(jumps(3));
        assert_eq!(sources(&mut rig), []);
    }
}

#[test]
fn a_branch_across_rings_belongs_to_both() {
    let program = [
        branch(Jump, 1, 2),
        branch(Interrupt, 2, KERNEL),
        branch(Jump, KERNEL, KERNEL + 8),
        branch(Far, KERNEL + 8, 2),
    ];
    for (off, expected) in [(1 << 9, [1, 2, KERNEL + 8]), (1 << 10, [2, KERNEL, KERNEL + 8])] {
        let mut rig = tracing(STORE | off, BTS_BUFFER, 10, 11);
        rig.run(program);
        assert_eq!(sources(&mut rig), expected);
    }
}

#[test]
fn the_threshold_interrupts_once_and_a_full_buffer_stops() {
    let mut rig = tracing(STORE | BTINT, BTS_BUFFER, 5, 4);
    rig.run(jumps(20));
    assert_eq!(rig.pmis, [8]);
    assert_eq!(sources(&mut rig), [1, 2, 3, 4, 5]);
    assert_eq!(rig.read(GLOBAL_STATUS), 0);
    assert_eq!(rig.notices(), ["BTS records were lost: the buffer is full"]);
}

#[test]
fn each_record_stalls_the_cpu() {
    let mut rig = tracing(STORE | BTINT, BTS_BUFFER, 10, 11);
    rig.run(jumps(5).chain([branch(Jump, KERNEL, KERNEL)]));
    assert_eq!([rig.pmu.take_stall(), rig.pmu.take_stall()], [5 * 2500 + 128, 0]);
}

#[test]
fn without_btint_the_buffer_is_circular() {
    let mut rig = tracing(STORE, BTS_BUFFER, 3, 4);
    rig.run(jumps(7));
    assert_eq!(sources(&mut rig), [7]);
    assert_eq!([1, 2].map(|n| rig.machine.load(BTS_BUFFER + 24 * n, 1)[0]), [5, 6]);
    assert!(rig.pmis.is_empty() && rig.notices().is_empty());
}

#[test]
fn records_stop_at_a_hole_in_the_buffer() {
    let mut rig = tracing(STORE | BTINT, MEMORY_END - 24 * 3 - 8, 50, 50);
    rig.run(jumps(20));
    assert_eq!(sources(&mut rig), [1, 2, 3]);
    assert!(rig.notices()[0].contains("not mapped"));
}

#[test]
fn a_nonsensical_buffer_loses_records_and_is_reported_once() {
    let cases = [
        (0, [BTS_BUFFER, BTS_BUFFER, MEMORY_END, 0], "IA32_DS_AREA"),
        (MEMORY_END - 8, [BTS_BUFFER, BTS_BUFFER, MEMORY_END, 0], "IA32_DS_AREA"),
        (AREA, [BTS_BUFFER, BTS_BUFFER - 24, MEMORY_END, 0], "outside"),
        (AREA, [u64::MAX - 8, u64::MAX - 8, 0x100, 0], "outside"),
        (AREA, [u64::MAX - 8, u64::MAX - 8, u64::MAX, 0], "full"),
        (AREA, [0, 0, u64::MAX, u64::MAX], "not mapped"),
    ];
    for (area, fields, cause) in cases {
        for mode in [0, BTINT] {
            let mut rig = tracing(STORE | mode, 0, 0, 0);
            rig.machine.store(BTS_FIELDS, &fields);
            rig.write(DS_AREA, area);
            rig.run(jumps(3));
            rig.run(jumps(3));
            let notices = rig.notices();
            assert!(notices.len() == 1 && notices[0].contains(cause), "{notices:?}");
            assert_eq!(rig.machine.load(BTS_FIELDS, 4), fields);
            assert!(rig.pmis.is_empty());
        }
    }
}
