//! Architectural last branch records.

use vpmu::BranchKind::*;
use vpmu::{Config, Model};

use crate::rig::*;

const DEPTH: u32 = 0x14CF;
const FROM: u32 = 0x1500;
const TO: u32 = 0x1600;
const INFO: u32 = 0x1200;
const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;

const ALL_RINGS: u64 = 0b110;
const ALL_KINDS: u64 = 0x7F << 16;

fn recording(filters: u64) -> Rig {
    let mut rig = Rig::new(Model::SapphireRapids);
    rig.write(LBR_CTL, filters | 1);
    rig
}

/// Newest first, up to the first that is empty.
fn sources(rig: &Rig) -> Vec<u64> {
    (FROM..FROM + 32).map(|msr| rig.read(msr)).take_while(|&from| from != 0).collect()
}

#[test]
fn cpuid_names_the_depths_and_a_write_of_one_clears_the_stack() {
    let config = Config::new(Model::SapphireRapids);
    assert_eq!([config.cpuid(7)[3], config.cpuid_subleaf(7, 1)[3]], [1 << 19, 0]);
    let mut rig = recording(ALL_RINGS | ALL_KINDS);
    for depth in 0..=40_u64 {
        let is_named =
            depth != 0 && depth % 8 == 0 && config.cpuid(0x1C)[0] >> (depth / 8 - 1) & 1 != 0;
        assert_eq!(rig.pmu.write_msr(DEPTH, depth).is_ok(), is_named, "{depth}");
        if is_named {
            assert_eq!((rig.read(DEPTH), sources(&rig)), (depth, vec![]));
            rig.run((1..=101).map(|n| branch(Jump, n, 0x100)));
            assert!(sources(&rig).into_iter().eq((102 - depth..=101).rev()));
        }
    }
}

#[test]
fn each_kind_has_its_filter_and_its_type() {
    let kinds = [Conditional, Jump, IndirectJump, Call, IndirectCall, Return, Far];
    for ((number, kind), code) in (0..).zip(kinds).zip([0, 2, 1, 4, 3, 5, 8]) {
        let mut rig = recording(ALL_RINGS | 1 << (16 + number));
        rig.run((1..).zip(kinds).map(|(from, kind)| branch(kind, from, 0x100)));
        assert_eq!(
            (sources(&rig), rig.read(INFO) >> 56 & 0xF),
            (vec![number + 1], code),
            "{kind:?}"
        );
    }
}

#[test]
fn only_the_first_entry_has_no_time() {
    let mut rig = recording(ALL_RINGS | ALL_KINDS);
    rig.run([branch(Conditional, 1, 2), NOP, NOP, branch(Jump, 3, 4)]);
    assert_eq!([rig.read(INFO + 1), rig.read(INFO)], [1 << 63, 1 << 60 | 2 << 56 | 3]);
}

#[test]
fn a_ring_that_is_not_recorded_shows_no_address() {
    let mut rig = recording(0b100 | ALL_KINDS);
    rig.run([
        branch(Far, 0x1000, KERNEL),
        branch(Jump, KERNEL, KERNEL),
        branch(Far, KERNEL, 0x1002),
    ]);
    assert_eq!((sources(&rig), rig.read(TO)), (vec![u64::MAX], 0x1002));
}

#[test]
fn a_call_stack_pops_and_can_be_restored() {
    let mut rig = recording(ALL_RINGS | 1 << 3 | 0b111 << 19);
    rig.run([1, 2, 3].map(|from| branch(Call, from, 0x100)));
    rig.run([branch(Return, 0x100, 5), branch(Call, 7, 9)]);
    assert_eq!(sources(&rig), [2, 1]);
    rig.write(DEPTH, 32);
    (0..2).for_each(|age| rig.write(FROM + age, 20 - u64::from(age)));
    rig.run([branch(Return, 0x100, 22), branch(IndirectCall, 30, 0x100)]);
    assert_eq!(sources(&rig), [30, 19]);
}

#[test]
fn debugctl_cannot_start_it_and_a_debug_exception_stops_it() {
    let mut rig = recording(ALL_RINGS | ALL_KINDS);
    rig.pmu.debug_exception();
    rig.write(DEBUGCTL, 0x801);
    assert_eq!([rig.read(LBR_CTL), rig.read(DEBUGCTL)], [ALL_RINGS | ALL_KINDS, 0x800]);
    assert!(!rig.demand().branches);
}
