//! Instruction-based sampling.

use vpmu::BranchKind::*;
use vpmu::MsrError::GeneralProtection;
use vpmu::{Config, Model, Pmu};

use crate::rig::*;

const FETCH_LINADDR: u32 = IBS_FETCH_CTL + 1;
const FETCH_PHYSADDR: u32 = IBS_FETCH_CTL + 2;
const OP_RIP: u32 = IBS_OP_CTL + 1;
const OP_DATA: u32 = IBS_OP_CTL + 2;
const OP_DATA2: u32 = IBS_OP_CTL + 3;
const OP_DATA3: u32 = IBS_OP_CTL + 4;
const DC_LINADDR: u32 = IBS_OP_CTL + 5;
const DC_PHYSADDR: u32 = IBS_OP_CTL + 6;
const CONTROL: u32 = 0xC001_103A;
const BRANCH_TARGET: u32 = 0xC001_103B;

const EVERY_16_OPS: u64 = IBS_OP_EN | IBS_OP_CNT_CTL | 1;
const OP_VAL: u64 = 1 << 18;
const L3_MISS_ONLY: u64 = 1 << 16;
const ADDRESSES_VALID: u64 = 0b11 << 17;

/// Makes `last` the 16th op of a period, and `before` the ones ahead of it.
fn sample(rig: &mut Rig, before: &[Instruction], last: Instruction) {
    rig.write(IBS_OP_CTL, EVERY_16_OPS);
    rig.run(nops(15 - before.len() as u64).chain(before.iter().copied()).chain([last]));
    assert_eq!((rig.read(IBS_OP_CTL), rig.read(OP_RIP)), (EVERY_16_OPS | OP_VAL, last.ip));
}

#[test]
fn it_is_there_only_for_an_embedder_that_asks() {
    for (model, capabilities) in [(Model::Zen2, 0x3FF), (Model::Zen4, 0xBFF)] {
        let (plain, whole) = (Config::new(model), Config::new(model).with_ibs());
        assert_eq!([plain, whole].map(|it| it.cpuid(0x8000_0001)[2] >> 10 & 1), [0, 1]);
        assert_eq!([plain, whole].map(|it| it.cpuid(0x8000_001B)[0]), [0, capabilities]);
        let controls = [plain, whole].map(|it| Pmu::new(&it).read_msr(CONTROL));
        assert_eq!(controls, [Err(GeneralProtection), Ok(0x100)]);
    }
    assert!(!Config::new(Model::Skylake).with_ibs().has_ibs());
}

#[test]
fn a_long_period_takes_its_upper_bits_and_resumes_from_a_written_count() {
    let mut rig = Rig::new(Model::Zen2);
    rig.write(IBS_OP_CTL, IBS_OP_EN | IBS_OP_CNT_CTL | 0x30_0000 | 2 | 0x2F_FFF0 << 32);
    assert!(rig.pmu.needs_every_instruction());
    rig.run(nops(100));
    assert_eq!(rig.ibs_interrupts, [0x30_0020 - 0x2F_FFF0]);
    assert!(rig.pmis.is_empty() && !rig.pmu.needs_every_instruction());
}

#[test]
fn a_branch_has_its_outcome_and_its_target() {
    const BRANCH: u64 = 0b1000;
    const MISPREDICTED: u64 = 0b100;
    const TAKEN: u64 = 0b10;
    const RETURN: u64 = 1;
    let mut rig = Rig::new(Model::Zen4);
    for (last, flags, target) in [
        (branch(Jump, 0x2000, 0x3000), BRANCH | TAKEN, 0x3000),
        (not_taken(0x2000), BRANCH, 0x2002),
        (branch(Return, 0x2000, 0x4000), BRANCH | MISPREDICTED | TAKEN | RETURN, 0x4000),
        (NOP, 0, 0),
    ] {
        sample(&mut rig, &[branch(Jump, 0x5000, last.ip)], last);
        assert_eq!((rig.read(OP_DATA) >> 34, rig.read(BRANCH_TARGET)), (flags, target));
    }
}

#[test]
fn an_access_has_its_addresses_and_its_source() {
    const COLD: u64 = 1 << 20 | 1 << 7 | 0b1100 | 30 << 48;
    for (model, from_l3) in [(Model::Zen2, 0x22), (Model::Zen4, 0x21)] {
        let mut rig = Rig::new(model);
        // The first miss also brings the next line into the last level.
        for (last, address, data2, data3) in [
            (load(0x8008), 0x8008, 3, 1 | COLD | 230 << 32),
            (load(0x8010), 0x8010, 0, 1),
            (load(0x8040), 0x8040, from_l3, 1 | 1 << 20 | 1 << 7 | 40 << 32),
            (store(0x20_0000), 0x20_0000, 0, 2 | COLD),
            (Instruction { store: Some(0x8008), ..load(0x8008) }, 0x8008, 0, 3),
            (Instruction { store: Some(0x8000), ..load(0x8008) }, 0x8008, 0, 1),
        ] {
            sample(&mut rig, &[], last);
            let found = [OP_DATA2, OP_DATA3, DC_LINADDR, DC_PHYSADDR].map(|msr| rig.read(msr));
            assert_eq!(
                found,
                [data2, data3 | ADDRESSES_VALID, address, address ^ MAPPING],
                "{model}"
            );
        }
        sample(&mut rig, &[load(0x9000), store(0x9000)], NOP);
        assert_eq!([OP_DATA2, OP_DATA3].map(|msr| rig.read(msr)), [0; 2]);
    }
}

#[test]
fn zen_4_can_pass_over_all_but_l3_misses() {
    let mut rig = Rig::new(Model::Zen4);
    rig.write(IBS_OP_CTL, EVERY_16_OPS | L3_MISS_ONLY);
    for last in [NOP, store(0x8000), load(0x8000), load(0x9000)] {
        rig.run(nops(15).chain([last]));
    }
    assert_eq!((&rig.ibs_interrupts[..], rig.read(DC_LINADDR)), (&[64][..], 0x9000));
    let zen2 = Rig::new(Model::Zen2).pmu;
    assert_eq!(zen2.check_write(IBS_OP_CTL, L3_MISS_ONLY), Err(GeneralProtection));
}

#[test]
fn a_fetch_misses_only_if_it_is_the_first_in_its_line() {
    const SAMPLED: u64 = IBS_FETCH_EN | 0b1011 << 49 | 1 << 16 | 1;
    const IC_MISS: u64 = 1 << 51;
    for (last, flags) in [(0x1040, IC_MISS | 12 << 32), (0x1042, 4 << 32)] {
        let mut rig = Rig::new(Model::Zen4);
        rig.write(IBS_FETCH_CTL, IBS_FETCH_EN | 1);
        rig.run((0..30).map(|n| Instruction { ip: last - 30 + 2 * n, ..NOP }));
        assert_eq!(rig.ibs_interrupts, [16]);
        let found = [IBS_FETCH_CTL, FETCH_LINADDR, FETCH_PHYSADDR].map(|msr| rig.read(msr));
        assert_eq!(found, [SAMPLED | flags, last, last ^ MAPPING]);
    }
}
