//! The last branch records.

use vpmu::BranchKind::*;
use vpmu::{Branch, Model};

use crate::rig::*;

const SELECT: u32 = 0x1C8;
const TOS: u32 = 0x1C9;
const FROM: u32 = 0x680;
const TO: u32 = 0x6C0;
const INFO: u32 = 0xDC0;
const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;

fn recording(model: Model) -> Rig {
    let mut rig = Rig::new(model);
    rig.write(DEBUGCTL, 1);
    rig
}

/// The sources in a stack that has not wrapped, oldest first.
fn sources(rig: &Rig) -> Vec<u64> {
    (1..=rig.read(TOS) as u32).map(|index| rig.read(FROM + index)).collect()
}

#[test]
fn the_ring_holds_the_newest_branches_to_the_models_depth() {
    for (model, depth) in INTEL.into_iter().zip([4, 16, 16, 32, 32]) {
        let (from, to) = if model == Model::Core2 { (0x40, 0x60) } else { (FROM, TO) };
        let mut rig = recording(model);
        rig.run((1..=101).flat_map(|n| [branch(Jump, n, n + 0x100), not_taken(0x999)]));
        assert_eq!(rig.read(TOS), 101 % depth);
        for n in 102 - depth..=101 {
            let index = (n % depth) as u32;
            assert_eq!([rig.read(from + index), rig.read(to + index)], [n, n + 0x100], "{model}");
        }
        assert!(rig.pmu.read_msr(from + depth as u32).is_err());
    }
}

#[test]
fn each_format_keeps_its_flags_in_its_own_place() {
    // A direct jump is always predicted, and a return with no call never is.
    let program = [branch(Jump, KERNEL, KERNEL), branch(Return, 0x1000, 0x2000)];
    let expected = [
        (Model::Core2, 0x40, [KERNEL, 0x1000]),
        (Model::Nehalem, FROM, [0x7FFF_FFFF_8100_0000, 1 << 63 | 0x1000]),
        (Model::Haswell, FROM, [0x1FFF_FFFF_8100_0000, 1 << 63 | 0x1000]),
        (Model::Skylake, FROM, [KERNEL, 0x1000]),
        (Model::Skylake, INFO, [1, 1 << 63 | 1]),
    ];
    for (model, bank, values) in expected {
        let mut rig = recording(model);
        rig.run(program);
        assert_eq!([rig.read(bank + 1), rig.read(bank + 2)], values, "{model}");
    }
}

#[test]
fn info_has_the_cycles_since_the_last_entry_up_to_a_ceiling() {
    let mut rig = recording(Model::Skylake);
    for gap in [0, 9, 70_000] {
        rig.run(nops(gap).chain([branch(Jump, 1, 2)]));
    }
    assert_eq!([rig.read(INFO + 2), rig.read(INFO + 3)], [10, 0xFFFF]);
}

#[test]
fn each_select_bit_suppresses_its_own_branches() {
    // Each branch's source is the number of the bit that suppresses its kind.
    let kinds = [Conditional, Call, IndirectCall, Return, IndirectJump, Jump, Far, Interrupt];
    let all = [2, 3, 4, 5, 6, 7, 8, 8];
    for bit in 2..=8 {
        let mut rig = recording(Model::Skylake);
        rig.write(SELECT, 1 << bit);
        rig.run(kinds.into_iter().zip(all).map(|(kind, from)| branch(kind, from, 0x100)));
        assert_eq!(sources(&rig), all.into_iter().filter(|&n| n != bit).collect::<Vec<_>>());
    }
    for (select, kept) in [(1, KERNEL), (2, 0x1000)] {
        let mut rig = recording(Model::Skylake);
        rig.write(SELECT, select);
        rig.run([branch(Far, 0x1000, KERNEL), branch(Far, KERNEL, 0x1002)]);
        assert_eq!(sources(&rig), [kept]);
    }
}

#[test]
fn in_call_stack_mode_returns_pop_and_empty_calls_are_ignored() {
    let mut rig = recording(Model::Skylake);
    rig.write(SELECT, 0x3C4);
    rig.run([
        branch(Call, 0x100, 0x200),
        branch(Call, 0x200, 0x202),
        branch(IndirectCall, 0x210, 0x300),
        branch(Call, 0x300, 0x400),
        branch(Jump, 0x400, 0x410),
        branch(Return, 0x410, 0x302),
    ]);
    assert_eq!(sources(&rig), [0x100, 0x210]);
    assert_eq!(rig.read(FROM + 3), 0);
}

#[test]
fn a_long_batch_leaves_what_single_branches_do() {
    let kinds = [Call, Conditional, Call, Return, Jump, Conditional, Return];
    let branches = (0..2001_u64).map(|n| {
        let kind = kinds[n as usize % kinds.len()];
        let (taken, user) = (kind != Conditional || n % 3 == 0, n % 100 < 70);
        Branch {
            from: n,
            to: n + 9,
            tsc: n * n / 8,
            kind,
            taken,
            length: 5,
            from_user: user,
            to_user: user,
        }
    });
    let branches: Vec<_> = branches.collect();
    for select in [0, 0x001, 0x1F4, 0x3C4] {
        let [single, batched] = [1, branches.len()].map(|size| {
            let mut rig = recording(Model::Skylake);
            rig.write(SELECT, select);
            branches.chunks(size).for_each(|batch| rig.pmu.branches(batch.iter().copied()));
            let entry = |n| [rig.read(FROM + n), rig.read(TO + n), rig.read(INFO + n) & 0xFFFF];
            (rig.read(TOS), (0..32).map(entry).collect::<Vec<_>>())
        });
        assert_eq!(single, batched, "{select:#x}");
    }
}

#[test]
fn freezing_on_a_pmi_depends_on_the_version() {
    for (model, debugctl, status) in
        [(Model::Haswell, 0x800, 1), (Model::Skylake, 0x801, 1 << 58 | 1)]
    {
        let mut rig = Rig::new(model);
        rig.write(DEBUGCTL, 0x801);
        rig.write(PMC0, -2_i64 as u64);
        rig.select(0, 0xC4 | ON | INT);
        rig.run((1..=5).map(|n| branch(Jump, n, 0x100)));
        assert_eq!([rig.read(DEBUGCTL), rig.read(GLOBAL_STATUS)], [debugctl, status]);
        rig.write(GLOBAL_STATUS_RESET, status);
        rig.write(DEBUGCTL, 0x801);
        rig.run([branch(Jump, 6, 0x100)]);
        assert_eq!(sources(&rig), [1, 2, 6]);
    }
}

#[test]
fn the_last_exception_record_is_the_branch_before_an_interrupt() {
    let mut rig = recording(Model::Skylake);
    rig.run([branch(Jump, 1, 2), branch(Interrupt, 2, KERNEL), branch(Jump, KERNEL, KERNEL)]);
    assert_eq!([rig.read(0x1DD), rig.read(0x1DE)], [1, 2]);
}

#[test]
fn amds_stack_has_its_own_switch_and_filter_and_goes_by_age() {
    let mut rig = recording(Model::Zen4);
    let stack = |rig: &Rig| [0, 1, 2, 3, 4, 5].map(|n| rig.read(0xC001_0300 + n));
    let program =
        [branch(Jump, KERNEL, KERNEL), branch(Call, 1, 2), branch(Return, 0x1000, 0x2000)];
    rig.run(program);
    assert_eq!(stack(&rig), [0; 6]);
    rig.write(0xC000_010E, 1 << 3);
    rig.write(AMD_DBG_EXTN_CFG, 1 << 6);
    rig.run(program);
    let (mispredicted, valid) = (1 << 63, 1 << 63);
    let jump = [0x7FFF_FFFF_8100_0000, 0x9FFF_FFFF_8100_0000];
    assert_eq!(stack(&rig), [mispredicted | 0x1000, valid | 0x2000, jump[0], jump[1], 0, 0]);
}

/// APM 2, 13.1.1.9: an interrupt moves the last branch to the second pair of registers.
#[test]
fn amd_keeps_the_last_branch_and_the_one_before_an_interrupt() {
    for model in [Model::Zen2, Model::Zen4] {
        let last = |rig: &Rig| [0x1DB, 0x1DC, 0x1DD, 0x1DE].map(|msr| rig.read(msr));
        let mut rig = recording(model);
        rig.run([branch(Jump, 1, 2), branch(Call, 3, 4), not_taken(5)]);
        assert_eq!(last(&rig), [3, 4, 0, 0]);
        rig.run([branch(Interrupt, 6, KERNEL)]);
        rig.write(DEBUGCTL, 0);
        rig.run([branch(Jump, KERNEL, KERNEL)]);
        assert_eq!(last(&rig), [6, KERNEL, 3, 4]);
        assert!(rig.pmu.write_msr(0x1DB, 0).is_err());
    }
}
