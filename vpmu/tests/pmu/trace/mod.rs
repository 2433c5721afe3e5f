//! Processor Trace.

pub mod naive;
mod output;
mod packets;

use vpmu::BranchKind::*;
use vpmu::MsrError::GeneralProtection;
use vpmu::{Config, Effect, Model, Pmu};

use crate::rig::*;
use packets::Packet::{self, *};

const TRACE_EN: u64 = 1 << 0;
const CYC_EN: u64 = 1 << 1;
const KERNEL_ON: u64 = 1 << 2;
const USER_ON: u64 = 1 << 3;
const FUP_ON_PTW: u64 = 1 << 5;
const CR3_FILTER: u64 = 1 << 7;
const TOPA: u64 = 1 << 8;
const MTC_EN: u64 = 1 << 9;
const TSC_EN: u64 = 1 << 10;
const DIS_RETC: u64 = 1 << 11;
const PTW_EN: u64 = 1 << 12;
const BRANCH_EN: u64 = 1 << 13;
const FILTER_0: u64 = 1 << 32;
const STOP_1: u64 = 2 << 36;
const USER_BRANCHES: u64 = TRACE_EN | BRANCH_EN | USER_ON;
const STOPPED: u64 = 1 << 5;

const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;

fn with_effect(effect: Effect) -> Instruction {
    Instruction { effect: Some(effect), ..NOP }
}

fn move_to_cr3(cr3: u64) -> Instruction {
    Instruction { cr3, ip: KERNEL, user: false, ..with_effect(Effect::MoveToCr3) }
}

/// The output is all of RAM.
fn with_a_range() -> Rig {
    let mut rig = Rig::new(Model::SapphireRapids);
    rig.write(RTIT_OUTPUT_MASK_PTRS, RAM_END - 1);
    rig
}

fn set_range(rig: &mut Rig, number: u32, ends: [u64; 2]) {
    (0..).zip(ends).for_each(|(end, address)| rig.write(RTIT_ADDR0_A + 2 * number + end, address));
}

fn turn_off(rig: &mut Rig) {
    rig.write(RTIT_CTL, rig.read(RTIT_CTL) & !TRACE_EN);
    rig.pmu.sync_trace(&mut rig.machine);
    assert!(!rig.pmu.is_tracing());
}

fn finish(rig: &mut Rig) -> Vec<Packet> {
    turn_off(rig);
    packets::decode(&rig.machine.ram[..(rig.read(RTIT_OUTPUT_MASK_PTRS) >> 32) as usize])
}

/// What follows the first PSB+.
fn trace(mut rig: Rig, control: u64, program: &[Instruction]) -> Vec<Packet> {
    rig.write(RTIT_CTL, control);
    rig.run(program.iter().copied());
    finish(&mut rig).into_iter().skip_while(|&packet| packet != PsbEnd).skip(1).collect()
}

fn system_call(ip: u64) -> Instruction {
    branch(Far, ip, KERNEL)
}

#[test]
fn it_is_there_only_if_the_model_has_it_and_the_embedder_offers_it() {
    let offered = |model| Config::new(model).with_trace(BUS_RATIO, true);
    for config in [Config::new(Model::Skylake), offered(Model::Haswell), offered(Model::Zen4)] {
        assert_eq!((config.cpuid(7)[1], config.cpuid(0x14)), (0, [0; 4]));
        assert_eq!(Pmu::new(&config).read_msr(RTIT_CTL), Err(GeneralProtection));
    }
    for (model, features) in
        [(Model::Skylake, 0xF), (Model::Icelake, 0xF), (Model::SapphireRapids, 0x1F)]
    {
        assert_eq!(
            [offered(model).cpuid(7)[1], offered(model).cpuid(0x14)[1]],
            [1 << 25, features]
        );
        assert_eq!(offered(model).cpuid_subleaf(0x14, 1), [0x249_0002, 0x3F_3FFF, 0, 0]);
        assert_eq!(Rig::new(model).pmu.check_write(RTIT_CTL, PTW_EN).is_ok(), features == 0x1F);
    }
}

#[test]
fn reserved_encodings_and_changes_while_tracing_fault() {
    let mut rig = with_a_range();
    for (msr, value) in
        [(RTIT_CTL, 1 << 14), (RTIT_CTL, 3 << 32), (RTIT_CTL, 6 << 24), (RTIT_ADDR0_A, 1 << 47)]
    {
        assert_eq!(rig.pmu.write_msr(msr, value), Err(GeneralProtection), "{value:#x}");
    }
    rig.write(RTIT_CTL, USER_BRANCHES);
    for msr in [RTIT_OUTPUT_BASE, RTIT_OUTPUT_MASK_PTRS, RTIT_STATUS, RTIT_CR3_MATCH, RTIT_ADDR0_A]
    {
        assert_eq!(rig.pmu.write_msr(msr, 0), Err(GeneralProtection), "{msr:#x}");
    }
    assert_eq!(rig.pmu.write_msr(RTIT_CTL, USER_BRANCHES | KERNEL_ON), Err(GeneralProtection));
    rig.write(RTIT_CTL, USER_BRANCHES);
    assert!(rig.pmu.needs_every_instruction() && !rig.pmu.wants_timing());
    rig.write(RTIT_CTL, KERNEL_ON);
    assert!(!rig.pmu.needs_every_instruction());
}

#[test]
fn a_return_is_one_bit_only_if_it_goes_back_to_its_call() {
    let program = [
        branch(Call, 0x1000, 0x2000),
        not_taken(0x2000),
        branch(Return, 0x2002, 0x1002),
        branch(IndirectCall, 0x1002, 0x7_0000_3000),
        branch(Return, 0x7_0000_3000, 0x4000),
        system_call(0x4000),
    ];
    for (control, first) in [(0, Taken(true)), (DIS_RETC, Tip(0x1002))] {
        for has_legs in [false, true] {
            assert_eq!(
                trace(Rig { has_legs, ..with_a_range() }, USER_BRANCHES | control, &program),
                [
                    Mode(1),
                    Pge(0x1000),
                    Taken(false),
                    first,
                    Tip(0x7_0000_3000),
                    Tip(0x4000),
                    Pgd(None)
                ]
            );
        }
    }
}

#[test]
fn only_the_last_64_calls_are_known() {
    let calls = (0..70).map(|_| branch(Call, 0x1000, 0x1000));
    let program = Vec::from_iter(calls.chain((0..70).map(|_| branch(Return, 0x1002, 0x1002))));
    let packets = trace(with_a_range(), USER_BRANCHES, &program);
    assert_eq!(packets[2..72], [&[Taken(true); 64][..], &[Tip(0x1002); 6]].concat());
}

#[test]
fn an_event_names_its_source_and_a_new_mode_comes_before_its_target() {
    let mut rig = with_a_range();
    rig.write(RTIT_CTL, USER_BRANCHES | KERNEL_ON);
    let int3 =
        Instruction { effect: Some(Effect::SoftwareInterrupt), ..branch(Far, KERNEL, KERNEL + 64) };
    rig.run([branch(Interrupt, 0x1000, KERNEL), int3]);
    rig.pmu.sync_trace(&mut rig.machine);
    rig.machine.registers.code_64 = false;
    rig.machine.registers.rip = 0x1000;
    rig.pmu.sync_trace(&mut rig.machine);
    assert_eq!(
        finish(&mut rig)[5..13],
        [
            Pge(0x1000),
            Fup(0x1000),
            Tip(KERNEL),
            Fup(KERNEL),
            Tip(KERNEL + 64),
            Fup(KERNEL + 64),
            Mode(2),
            Tip(0x1000)
        ]
    );
}

#[test]
fn the_cr3_filter_follows_each_move() {
    let mut rig = with_a_range();
    rig.write(RTIT_CR3_MATCH, 0x5000);
    let back = branch(Jump, KERNEL + 2, KERNEL);
    let program = [move_to_cr3(0x6000), back, move_to_cr3(0x5018), back, move_to_cr3(0x6000)];
    let packets = trace(rig, TRACE_EN | BRANCH_EN | KERNEL_ON | CR3_FILTER, &program);
    assert_eq!(packets, [Pip(0x5000), Mode(1), Pge(KERNEL + 2), Pgd(None)]);
}

#[test]
fn one_range_filters_and_another_stops() {
    let mut rig = with_a_range();
    set_range(&mut rig, 0, [0x2000, 0x2FFF]);
    set_range(&mut rig, 1, [0x4000, 0x4000]);
    rig.write(RTIT_CTL, USER_BRANCHES | FILTER_0 | STOP_1);
    let hops = [0x1000, 0x2000, 0x2FFF, 0x3000, 0x2000, 0x4000, 0x2000];
    rig.run(hops.windows(2).map(|hop| branch(IndirectJump, hop[0], hop[1])));
    assert_eq!(rig.read(RTIT_STATUS) & 0x3F, STOPPED);
    assert_eq!(
        finish(&mut rig)[3..],
        [
            Mode(1),
            Pge(0x2000),
            Tip(0x2FFF),
            Pgd(Some(0x3000)),
            Pge(0x2000),
            Pgd(Some(0x4000)),
            TraceStop
        ]
    );
}

#[test]
fn ptwrite_needs_no_branches() {
    let second = Instruction { ip: 0x1002, ..with_effect(Effect::Ptwrite64(u64::MAX)) };
    let program = [with_effect(Effect::Ptwrite32(7)), second];
    let run = |control| trace(with_a_range(), TRACE_EN | USER_ON | control, &program);
    assert_eq!(run(0), []);
    assert_eq!(run(PTW_EN), [Ptw(7, 4), Ptw(u64::MAX, 8)]);
    assert_eq!(run(PTW_EN | FUP_ON_PTW), [Ptw(7, 4), Fup(0x1000), Ptw(u64::MAX, 8), Fup(0x1002)]);
}

#[test]
fn timing_packets_place_each_branch() {
    let mut rig = with_a_range();
    rig.machine.registers.tsc = 5 * 1024 + 130;
    rig.write(RTIT_CTL, USER_BRANCHES | TSC_EN | MTC_EN | 3 << 14 | CYC_EN);
    let slow = |cycles| Instruction { cycles, ..branch(IndirectJump, 0x1000, 0x1000) };
    rig.run([slow(9), slow(900), system_call(0x1000)]);
    // A halt, too long for MTC's eight bits.
    rig.machine.registers.tsc = 300 * 1024;
    rig.pmu.sync_trace(&mut rig.machine);
    let start = [Psb, Tsc(5250), Tma(41, 2), Cbr(BUS_RATIO.into()), PsbEnd, Mode(1), Pge(0x1000)];
    let jumps = [Cyc(9), Tip(0x1000), Cyc(885), Mtc(6), Cyc(15), Tip(0x1000), Cyc(1), Pgd(None)];
    assert_eq!(finish(&mut rig), [&start[..], &jumps, &[Tsc(300 * 1024), Tma(2400, 0)]].concat());
}

#[test]
fn a_decoder_can_start_every_two_kilobytes() {
    for has_legs in [false, true] {
        let mut rig = Rig { has_legs, ..with_a_range() };
        rig.write(RTIT_CTL, USER_BRANCHES);
        rig.run(vec![branch(IndirectJump, 0x1000, 0x1000); 5000]);
        let packets = finish(&mut rig);
        let parts = Vec::from_iter(packets.split(|&packet| packet == Psb).skip(2));
        assert_eq!(parts.len(), 5000 * 3 / 2048);
        for part in parts {
            assert_eq!(part[..4], [Cbr(BUS_RATIO.into()), Mode(1), Fup(0x1000), PsbEnd]);
        }
    }
}

#[test]
fn no_psb_passes_the_instruction_that_ends_the_trace() {
    for count in 190..210 {
        let at =
            |it: Instruction| Instruction { ip: 2 * it.ip, ..with_effect(Effect::Ptwrite64(0)) };
        let program = Vec::from_iter(nops(count).map(at));
        let packets = trace(with_a_range(), USER_BRANCHES | PTW_EN, &program);
        assert!(packets.ends_with(&[Ptw(0, 8), Fup(program[program.len() - 1].ip), Pgd(None)]));
    }
}
