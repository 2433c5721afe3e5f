//! The feature set, the system's switches for the extensions, and the results that come from
//! outside the general registers.

use softcpu::{Exit, IMPLEMENTED, Limits, Reply, Request, Translation};
use x86::Gpr::{RAX, RBX, RCX, RDX};
use x86::{Cr0, Cr4, Efer, Features, Rflags, Sreg, State, Vector, Xcr0};

use crate::machine::{MAIN, Machine, PAGE, state};

const IDT: u64 = 8 * PAGE;
const GDT: u64 = 9 * PAGE;
const TSS: u64 = 10 * PAGE;
const HANDLERS: u64 = 11 * PAGE;

/// A system that has turned every extension on.
pub fn enabled(ring: u64, bitness: u32) -> State {
    let mut state = state(ring, bitness);
    state.system.cr4 |= Cr4::OSXSAVE | Cr4::FSGSBASE;
    state.system.xcr0 = Xcr0(7);
    state
}

/// A machine with every extension, whose exceptions each have a handler of their own.
pub fn machine(translation: Translation) -> Machine {
    let mut machine = Machine::new(translation);
    machine.cpu.set_features(IMPLEMENTED);
    machine.put(GDT + 8, &0xAF_9B00_0000_FFFFu64.to_le_bytes());
    machine.put(TSS + 4, &IDT.to_le_bytes());
    for vector in 0..32 {
        let gate = 0x8E00_0008_0000 | (HANDLERS + vector);
        machine.put(IDT + 16 * vector, &gate.to_le_bytes());
        machine.put(HANDLERS + vector, &code!(; hlt));
    }
    machine
}

/// The state after one instruction, or the exception that it raises.
pub fn step(machine: &mut Machine, state: &State, instruction: &[u8]) -> Result<State, Vector> {
    let mut state = state.clone();
    let system = &mut state.system;
    (system.idtr.base, system.idtr.limit) = (IDT, 0xFFF);
    (system.gdtr.base, system.tr.base) = (GDT, TSS);
    machine.put(MAIN, instruction);
    machine.cpu.set_state(&state);
    machine.cpu.run(&Limits::cycles(1));
    let after = machine.cpu.state();
    if after.rip == MAIN + instruction.len() as u64 {
        return Ok(after);
    }
    Err(Vector((after.rip - 1 - HANDLERS).try_into().expect("a handler has halted")))
}

pub fn with(mut state: State, change: impl FnOnce(&mut State)) -> State {
    change(&mut state);
    state
}

const LZCNT_EAX_EBX: [u8; 4] = [0xF3, 0x0F, 0xBD, 0xC3];
const ANDN_EAX_EBX_ECX: [u8; 5] = [0xC4, 0xE2, 0x60, 0xF2, 0xC1];
const RDPID_RAX: [u8; 4] = [0xF3, 0x0F, 0xC7, 0xF8];

#[test]
fn the_set_decides_what_an_encoding_means() {
    let mut machine = machine(Translation::Off);
    let start = with(enabled(3, 64), |state| state.gpr[RBX] = 1);
    assert_eq!(step(&mut machine, &start, &LZCNT_EAX_EBX).unwrap().gpr[RAX], 31);
    assert!(step(&mut machine, &start, &ANDN_EAX_EBX_ECX).is_ok());
    assert!(!machine.cpu.has_met_lzcnt());

    machine.cpu.set_features(Features::V2);
    assert_eq!(step(&mut machine, &start, &LZCNT_EAX_EBX).unwrap().gpr[RAX], 0);
    assert!(machine.cpu.has_met_lzcnt());
    assert_eq!(step(&mut machine, &start, &ANDN_EAX_EBX_ECX), Err(Vector::UD));
    assert_eq!(machine.cpu.take_missing_instruction().unwrap().extension, "BMI1");
}

#[test]
fn cr4_takes_only_the_bits_of_the_set() {
    for bit in [16, 18] {
        let mut machine = machine(Translation::Off);
        let start = with(state(0, 64), |state| state.gpr[RAX] = state.system.cr4.0 | 1 << bit);
        assert!(step(&mut machine, &start, &code!(; mov cr4, rax)).is_ok());
        machine.cpu.set_features(Features::V2);
        assert_eq!(step(&mut machine, &start, &code!(; mov cr4, rax)), Err(Vector::GP));
    }
}

#[test]
fn bmi_needs_protected_mode_and_nothing_else() {
    let mut machine = machine(Translation::Off);
    let switched = with(state(3, 64), |state| state.system.cr0 |= Cr0::TS | Cr0::EM);
    assert!(step(&mut machine, &switched, &ANDN_EAX_EBX_ECX).is_ok());

    let mut real = State::start_up((MAIN / PAGE) as u8);
    (real.system.idtr.limit, real.system.efer) = (0, Efer::NONE);
    machine.cpu.set_state(&real);
    assert_eq!(machine.cpu.run(&Limits::cycles(1)), Exit::Shutdown);
    assert_eq!(machine.cpu.rip(), 0);
}

#[test]
fn a_new_segment_base_holds_from_the_next_instruction() {
    const WRFSBASE_RCX: [u8; 5] = [0xF3, 0x48, 0x0F, 0xAE, 0xD1];
    const RDFSBASE_EDX: [u8; 4] = [0xF3, 0x0F, 0xAE, 0xC2];
    for mut machine in Machine::each() {
        machine.cpu.set_features(IMPLEMENTED);
        machine.cpu.set_state(&enabled(0, 64));
        machine.put(2 * MAIN, &(0..=100).collect::<Vec<u8>>());
        let program = code!(
            ; mov ecx, 100
            ; lap:
            ; .bytes WRFSBASE_RCX
            ; fs movzx ebx, BYTE [2 * MAIN as i32]
            ; .bytes RDFSBASE_EDX
            ; add eax, ebx
            ; add eax, edx
            ; dec ecx
            ; jnz <lap
            ; hlt
        );
        machine.put(MAIN, &program);
        assert_eq!(machine.result(), 2 * 5050);
    }
}

#[test]
fn a_segment_base_must_be_enabled_and_canonical() {
    const WRGSBASE_RAX: [u8; 5] = [0xF3, 0x48, 0x0F, 0xAE, 0xD8];
    const WRGSBASE_EAX: [u8; 4] = [0xF3, 0x0F, 0xAE, 0xD8];
    let mut machine = machine(Translation::Off);
    let start = with(enabled(3, 64), |state| state.gpr[RAX] = 1 << 47 | 5);
    assert_eq!(step(&mut machine, &start, &WRGSBASE_RAX), Err(Vector::GP));
    let after = step(&mut machine, &start, &WRGSBASE_EAX).unwrap();
    assert_eq!(after.system.segments[Sreg::GS].base, 5);
    assert_eq!(step(&mut machine, &state(3, 64), &WRGSBASE_EAX), Err(Vector::UD));
    assert_eq!(step(&mut machine, &enabled(3, 32), &WRGSBASE_EAX), Err(Vector::UD));
}

#[test]
fn rdpid_reads_tsc_aux_even_where_rdtscp_may_not() {
    let mut start = state(3, 64);
    (start.system.tsc_aux, start.gpr[RAX]) = (0x1003, u64::MAX);
    start.system.cr4 |= Cr4::TSD;
    assert_eq!(step(&mut machine(Translation::Off), &start, &RDPID_RAX).unwrap().gpr[RAX], 0x1003);
}

#[test]
fn random_numbers_are_the_embedders() {
    let rdrand_ax = [0x66, 0x0F, 0xC7, 0xF0];
    let rdseed_rax = [0x48, 0x0F, 0xC7, 0xF8];
    for (instruction, expected) in [(rdrand_ax, !0xFFFF | 0x5678), (rdseed_rax, 0x1234_5678)] {
        let mut machine = machine(Translation::Off);
        machine.put(MAIN, &instruction);
        let start = State { gpr: [u64::MAX; 16], rflags: Rflags::STATUS, ..state(3, 64) };
        machine.cpu.set_state(&start);
        assert_eq!(machine.run(), Exit::Request(Request::Random));
        machine.cpu.reply(Reply::Value(0x1234_5678));
        let after = machine.cpu.state();
        assert_eq!((after.gpr[RAX], after.rflags & Rflags::STATUS), (expected, Rflags::CF));
    }
}

#[test]
fn cpuid_faults_outside_ring_0_once_it_is_told_to() {
    let mut machine = machine(Translation::Off);
    machine.cpu.offer_cpuid_faulting();
    let writing =
        |value| with(state(0, 64), |state| state.gpr[..2].copy_from_slice(&[value, 0x140]));
    assert_eq!(step(&mut machine, &writing(2), &code!(; wrmsr)), Err(Vector::GP));
    let told = step(&mut machine, &writing(1), &code!(; wrmsr)).unwrap();
    let kernel = State { rip: MAIN, ..told };
    let read =
        step(&mut machine, &with(kernel.clone(), |state| state.gpr[RAX] = 9), &code!(; rdmsr));
    assert_eq!(read.map(|after| [RAX, RDX, RCX].map(|gpr| after.gpr[gpr])), Ok([1, 0, 0x140]));

    let user = with(kernel.clone(), |user| user.system.segments = state(3, 64).system.segments);
    assert_eq!(step(&mut machine, &user, &code!(; cpuid)), Err(Vector::GP));
    machine.cpu.set_state(&kernel);
    assert!(matches!(machine.run(), Exit::Request(Request::Cpuid { .. })));
}
