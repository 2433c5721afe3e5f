//! Tables of regions, and what happens when they fill.

use vpmu::Activity;

use super::*;

const END: u64 = 1 << 0;
const INTERRUPT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const TWO_PAGES: u64 = 1 << 6;
const ERROR: u64 = 1 << 4;
const TABLE: u64 = 0x1000;

fn with_a_table(entries: &[u64]) -> Rig {
    let mut rig = Rig::new(Model::Skylake);
    rig.machine.store_physical(TABLE, entries);
    rig.pmu.log_activity();
    rig.write(RTIT_OUTPUT_BASE, TABLE);
    rig.write(RTIT_CTL, USER_BRANCHES | TOPA | 5 << 24);
    rig
}

/// Each gives a TIP of three bytes.
fn jump(rig: &mut Rig, times: usize) {
    rig.run(vec![branch(IndirectJump, 0x1000, 0x1000); times]);
}

/// A PSB, a CBR, a PSBEND, a MODE and a TIP.PGE.
const START: usize = 16 + 4 + 2 + 2 + 7;

#[test]
fn packets_run_on_through_regions_and_tables() {
    let mut rig = with_a_table(&[0x8000 | INTERRUPT, 0x2000 | END]);
    rig.machine.store_physical(0x2000, &[0x4000 | TWO_PAGES, 0x6000, TABLE | END]);
    jump(&mut rig, 4200);
    let offset = START + 3 * 4200 - 0x3000;
    assert_eq!(rig.read(RTIT_OUTPUT_BASE), 0x2000);
    assert_eq!(rig.read(RTIT_OUTPUT_MASK_PTRS), (offset as u64) << 32 | 0xFF);
    let bytes =
        [&rig.machine.ram[0x8000..0x9000], &rig.machine.ram[0x4000..0x6000 + offset]].concat();
    assert_eq!(packets::decode(&bytes)[5..], [Tip(0x1000); 4200]);

    let full = (0x1000 - START as u64).div_ceil(3);
    assert!(matches!(rig.pmis[..], [at] if (full..full + 100).contains(&at)), "{:?}", rig.pmis);
    assert_eq!(rig.read(GLOBAL_STATUS), 1 << 55);
    rig.write(GLOBAL_STATUS_RESET, 1 << 55);
    assert_eq!(rig.read(GLOBAL_STATUS), 0);
}

#[test]
fn a_region_that_stops_keeps_what_follows_it() {
    let mut rig = with_a_table(&[0x4000 | STOP, 0x5000, TABLE | END]);
    jump(&mut rig, 3000);
    assert_eq!(rig.read(RTIT_STATUS) & 0x3F, STOPPED);
    assert_eq!(rig.read(RTIT_OUTPUT_MASK_PTRS), 0x1000 << 32 | 0x7F);
    assert!(rig.pmis.is_empty() && rig.machine.ram[0x5000..].iter().all(|&byte| byte == 0));
    assert_eq!(rig.notices(), ["Processor Trace has stopped: its buffer is full"]);
    let mut log = std::iter::from_fn(|| rig.pmu.take_activity());
    assert!(log.any(|it| matches!(it, Activity::Trace { bytes, .. } if bytes.written == 0x1000)));

    turn_off(&mut rig);
    rig.write(RTIT_CTL, USER_BRANCHES | TOPA);
    assert!(!rig.pmu.is_tracing(), "Stopped is still set");
}

#[test]
fn a_bad_table_is_an_error() {
    for (entries, reason) in [
        ([0x5000 | TWO_PAGES, 0], "malformed"),
        ([TABLE | END, 0], "malformed"),
        ([0x4000 | 1 << 1, 0], "malformed"),
        ([0x4000, TABLE | END | STOP], "malformed"),
        ([RAM_END, 0], "not in RAM"),
        ([0x4000, RAM_END | END], "not in RAM"),
    ] {
        let mut rig = with_a_table(&entries);
        jump(&mut rig, 2000);
        assert_eq!(rig.read(RTIT_STATUS) & 0x3F, ERROR, "{entries:x?}");
        assert!(rig.notices()[0].ends_with(reason), "{entries:x?}");
    }
}

#[test]
fn only_a_ring_that_is_half_unread_holds_the_cpu_up() {
    for (last, is_read) in [(STOP | INTERRUPT, true), (0, false)] {
        let mut rig = with_a_table(&[0x4000, 0x5000, 0x6000, 0x7000 | last, TABLE | END]);
        jump(&mut rig, 2700);
        assert_eq!(rig.pmu.take_stall(), 0);
        jump(&mut rig, 100);
        assert_eq!(rig.pmu.take_stall() != 0, is_read);
    }
}

#[test]
fn a_single_range_wraps() {
    let mut rig = Rig::new(Model::Skylake);
    rig.write(RTIT_OUTPUT_BASE, 0x4000);
    rig.write(RTIT_OUTPUT_MASK_PTRS, 0xFF);
    rig.write(RTIT_CTL, USER_BRANCHES);
    jump(&mut rig, 100);
    assert_eq!(rig.read(RTIT_OUTPUT_MASK_PTRS), (START as u64 + 300 - 256) << 32 | 0xFF);
    assert!(rig.machine.ram[0x4100..].iter().all(|&byte| byte == 0));
}
