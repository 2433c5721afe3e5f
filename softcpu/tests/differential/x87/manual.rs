//! What the host cannot show, or shows only if it is a recent Intel processor.

use iced_x86::Mnemonic;
use softcpu::{Cpu, Exit, Limits};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Cr0, Fpu, Gpr, Sreg, State, Vector};

use super::*;
use crate::case::Case;
use crate::forms::{self, Family};
use crate::manual::valid_case;
use crate::soft::Soft;

pub fn forms_obey_cr0() {
    let mut soft = Soft::new(true);
    let usual = soft.system.cr0 & !Cr0::MP;
    for code in forms::advertised(64).filter(|&code| forms::family(code) == Family::X87) {
        let case = valid_case(code, 64);
        for bits in [Cr0::NONE, Cr0::MP, Cr0::EM, Cr0::EM | Cr0::MP, Cr0::TS, Cr0::TS | Cr0::MP] {
            soft.system.cr0 = usual | bits;
            let expected = match code.mnemonic() {
                Mnemonic::Wait => bits == Cr0::TS | Cr0::MP,
                _ => bits.has_any(Cr0::EM | Cr0::TS),
            };
            let vector = soft.run(&case).unwrap().outcome.exception.vector;
            assert_eq!(vector == Vector::NM, expected, "CR0 bits {bits:?}: {case}");
        }
    }
}

/// FDIV DWORD PTR [RBX], with a segment prefix that changes nothing.
const DIVIDE_BY_MEMORY: [u8; 3] = [0x3E, 0xD8, 0x33];
const WAIT: u8 = 0x9B;

/// Divides one by zero, and then waits.
fn divide_by_zero(control: u16) -> Case {
    let mut case = Case::of_bytes(&[&DIVIDE_BY_MEMORY[..], &[WAIT]].concat());
    case.context.fpu = Fpu { registers: [ONE; 8], tags: 1, control, ..Fpu::default() };
    case
}

pub fn an_unmasked_exception_is_raised_by_the_next_wait() {
    let case = divide_by_zero(Fpu::default().control & !ZE);
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    assert_eq!(outcome.exception.vector, Vector::MF);
    assert_eq!(outcome.context.rip, case.context.rip + DIVIDE_BY_MEMORY.len() as u64);
    let expected = Fpu {
        status: ZE | ES | BUSY,
        last_opcode: 0x033,
        last_ip: case.context.rip,
        last_dp: case.context.gpr[Gpr::RBX],
        ..case.context.fpu
    };
    assert_eq!(outcome.context.fpu, expected);
}

pub fn a_masked_exception_records_only_the_instruction_pointer() {
    let case = divide_by_zero(Fpu::default().control);
    let outcome = Soft::new(true).run(&case).unwrap().outcome;
    let Fpu { status, last_opcode, last_ip, last_dp, .. } = outcome.context.fpu;
    assert_eq!(outcome.exception.vector, Vector::BP);
    assert_eq!((status, last_opcode, last_ip, last_dp), (ZE, 0, case.context.rip, 0));
}

pub fn real_mode_environments_hold_linear_addresses() {
    const CODE: u64 = 0x1_2340;
    const DATA: u64 = 0x5_6780;
    const PROGRAM: [&[u8]; 7] = [
        &[0xD8, 0x36, 0x02, 0x01],       // FDIV DWORD PTR [0x102]
        &[0x66, 0xD9, 0x36, 0x10, 0x00], // FNSTENV [0x10], 32 bits
        &[0xD9, 0x36, 0x00, 0x00],       // FNSTENV [0]
        &[0xDB, 0xE3],                   // FNINIT
        &[0xD9, 0x26, 0x00, 0x00],       // FLDENV [0]
        &[WAIT],
        &[0xF4], // HLT
    ];
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap();
    memory.write_slice(&PROGRAM.concat(), GuestAddress(CODE)).unwrap();
    let mut state = State { rip: 0, fpu: divide_by_zero(0x37B).context.fpu, ..State::reset() };
    state.system.segments[Sreg::CS].base = CODE;
    state.system.segments[Sreg::DS].base = DATA;
    let mut cpu = Cpu::new(memory.clone(), 1);
    cpu.set_state(&state);
    assert_eq!(cpu.run(&Limits::cycles(100)), Exit::Halted);

    let long: [u32; 7] = memory.read_obj(GuestAddress(DATA + 0x10)).unwrap();
    assert_eq!(
        long,
        [0xFFFF_037B, 0xFFFF_8084, 0xFFFF_FFFC, 0xFFFF_2340, 0x1036, 0xFFFF_6882, 0x5000]
    );
    // The first FNSTENV has masked the exception.
    let short: [u16; 7] = memory.read_obj(GuestAddress(DATA)).unwrap();
    assert_eq!(short, [0x037F, 0x0004, 0xFFFC, 0x2340, 0x1036, 0x6882, 0x5000]);
    let Fpu { last_opcode, last_ip, last_dp, .. } = cpu.state().fpu;
    assert_eq!((last_opcode, last_ip, last_dp), (0x036, CODE, DATA + 0x102));
}
