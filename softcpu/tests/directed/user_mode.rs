//! An unprivileged program must not be able to stop the machine.

use std::collections::HashSet;

use iced_x86::{Decoder, DecoderOptions};
use softcpu::{Exit, Limits, Translation};
use x86::{Cr0, Efer, Rflags, Sreg, State};

use crate::machine::{MAIN, Machine, state};

/// One encoding of each instruction without a VEX or later prefix.
fn encodings(bitness: u32) -> impl Iterator<Item = Vec<u8>> {
    const PREFIXES: [&[u8]; 9] = [
        &[],
        &[0x66],
        &[0x67],
        &[0xF2],
        &[0xF3],
        &[0x48],
        &[0x66, 0x48],
        &[0xF2, 0x48],
        &[0xF3, 0x48],
    ];
    const MAPS: [&[u8]; 4] = [&[], &[0x0F], &[0x0F, 0x38], &[0x0F, 0x3A]];
    let mut seen = HashSet::new();
    let heads = PREFIXES.into_iter().flat_map(|prefix| MAPS.map(|map| [prefix, map].concat()));
    let all = heads.flat_map(|head| {
        let modrms = || (0..0x40).step_by(8).chain(0xC0..=0xFF);
        let tails = (0..=0xFF).flat_map(move |opcode| modrms().map(move |modrm| [opcode, modrm]));
        tails.map(move |tail| [&head[..], &tail, &[0; 10]].concat())
    });
    all.filter(move |bytes| {
        seen.insert(Decoder::new(bitness, bytes, DecoderOptions::NONE).decode().code())
    })
}

/// The fault ends the run, in ring 3 and at the instruction.
fn assert_faults(state: &State, instruction: &[u8]) {
    let mut machine = Machine::new(Translation::Off);
    machine.put(MAIN, instruction);
    machine.cpu.set_state(state);
    assert_eq!(machine.cpu.run(&Limits::cycles(1)), Exit::Shutdown);
    let after = machine.cpu.state();
    assert_eq!(after.rip, MAIN);
    assert_eq!(after.system.segments[Sreg::CS], state.system.segments[Sreg::CS]);
}

#[test]
fn every_instruction_runs_or_faults() {
    let mut machine = Machine::new(Translation::Off);
    for bitness in [32, 64] {
        let start = State { gpr: [0x8_0000; 16], ..state(3, bitness) };
        let encodings: Vec<_> = encodings(bitness).collect();
        assert!(encodings.len() > 1000);
        for bytes in encodings {
            machine.put(MAIN, &bytes);
            machine.cpu.set_state(&start);
            let exit = machine.cpu.run(&Limits::cycles(1));
            assert!(!matches!(exit, Exit::Unimplemented { .. }), "{bitness} bits: {exit:x?}");
        }
    }
}

#[test]
fn syscall_in_compatibility_mode_needs_an_entry_point() {
    let mut state = state(3, 32);
    assert_faults(&state, &code!(; syscall));

    state.system.cstar = 2 * MAIN;
    let mut machine = Machine::new(Translation::Off);
    machine.put(MAIN, &code!(; syscall));
    machine.cpu.set_state(&state);
    assert_eq!(machine.cpu.run(&Limits::cycles(1)), Exit::Yield);
    assert_eq!(machine.cpu.state().rip, 2 * MAIN);
}

#[test]
fn iret_to_a_task_that_does_not_exist_faults() {
    const IRET: u8 = 0xCF;
    let mut state = state(3, 32);
    (state.system.cr0, state.system.efer) = (Cr0::PE, Efer::NONE);
    state.system.tr.base = 2 * MAIN;
    state.rflags |= Rflags::NT;
    assert_faults(&state, &[IRET]);
}
