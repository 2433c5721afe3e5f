//! What the CPU tells Processor Trace.

use softcpu::{Effect, End, Exit, IMPLEMENTED, Limits};

use crate::machine::{MAIN, Machine, state};

#[test]
fn a_run_ends_with_each_effect_only_when_asked() {
    let program = code!(
        ; mov rax, -2 ; .u32 0xE0AE_0FF3 // ptwrite eax
        ; .u8 0xF3 ; .u32 0xE0AE_0F48 // ptwrite rax
        ; mov rax, cr3 ; mov cr3, rax ; hlt
    );
    let written = |payload, size| Some(Effect::Ptwrite { payload, size });
    let effects = [written(0xFFFF_FFFE, 4), written(u64::MAX - 1, 8), Some(Effect::MoveToCr3)];
    for mut machine in Machine::each() {
        machine.cpu.set_features(IMPLEMENTED);
        machine.put(MAIN, &program);
        machine.cpu.set_state(&state(0, 64));
        let limits = Limits { yield_on_context: true, ..Limits::cycles(u64::MAX) };
        for effect in effects {
            assert_eq!(
                (machine.cpu.run(&limits), machine.cpu.context().effect),
                (Exit::Yield, effect)
            );
        }
        assert_eq!((machine.cpu.run(&limits), machine.cpu.context().effect), (Exit::Halted, None));
        machine.cpu.set_state(&state(0, 64));
        assert_eq!(machine.cpu.run(&Limits::cycles(u64::MAX)), Exit::Halted);
    }
}

#[test]
fn legs_have_every_outcome_and_each_address_that_is_not_in_the_code() {
    const LAPS: u32 = 100;
    const LEAF: u64 = MAIN + 0x100;
    let program = code!(
        ; mov ebx, LEAF as i32 ; mov ecx, LAPS as i32
        ; lap: ; call rbx ; test cl, 1 ; jz >even ; even: ; jmp >on ; on: ; dec ecx ; jnz <lap
        ; hlt
    );
    let mut expected = (Vec::new(), Vec::new());
    for lap in 0..LAPS {
        let (back, cycles, goes_on) = (MAIN + 12, 3 + 7 * lap, lap + 1 < LAPS);
        expected.0.extend([(LAPS - lap).is_multiple_of(2), goes_on]);
        let call = [(End::Call, back, cycles), (End::Jump, LEAF, cycles)];
        expected.1.extend(call.into_iter().chain([(End::Return, back, cycles + 1)]));
        expected.1.extend(goes_on.then_some((End::Loop, 0, cycles + 6)));
    }
    for mut machine in Machine::each() {
        machine.put(MAIN, &program);
        machine.put(LEAF, &code!(; ret));
        machine.cpu.set_state(&state(0, 64));
        let limits = Limits { trace_branches: true, as_legs: true, ..Limits::cycles(u64::MAX) };
        assert_eq!(machine.cpu.run(&limits), Exit::Halted);
        machine.assert_translated();
        let mut found = (Vec::new(), Vec::new());
        for leg in &machine.cpu.trace().legs {
            found.0.extend((0..leg.count).rev().map(|bit| leg.outcomes >> bit & 1 != 0));
            let address = if leg.end == End::Loop { 0 } else { leg.address };
            found.1.extend((leg.end != End::Open).then_some((leg.end, address, leg.cycles)));
        }
        assert_eq!(found, expected);
    }
}
