//! Virtual-8086 mode, by SDM 3B, "8086 Emulation". A monitor enters it with IRETD, and each of its
//! handlers is a HLT.

use softcpu::{Exit, Translation};
use x86::{Cr0, Cr4, DescriptorTable, Efer, Gpr, Rflags, Segment, Sreg, State, Vector};

use crate::machine::{MAIN, Machine, state};

const GDT: u64 = 0x5000;
const IDT: u64 = 0x6000;
const TSS: u64 = 0x7000;
const IO_MAP: u64 = 0x88;
const RING_0_STACK: u64 = 0xF000;
const HANDLERS: u64 = 0x1_1000;
const CODE: u32 = 0x2000;
/// SS, ES, DS, FS and GS.
const SEGMENTS: [u32; 5] = [0x3000, 0x4000, 0x5000, 0x6000, 0x7000];
const SP: u32 = 0x100;

const IOPL_3: Rflags = Rflags::IOPL;
const HLT: u8 = 0xF4;
const CLI: u8 = 0xFA;
const STI: u8 = 0xFB;
const PUSHF: u8 = 0x9C;
const POPF: u8 = 0x9D;
const POP_AX: u8 = 0x58;
const PUSH: u8 = 0x68;
const INT: u8 = 0xCD;
const IRET: u8 = 0xCF;

/// How the monitor has got control back.
struct Ending {
    vector: Vector,
    /// EIP, CS, EFLAGS, ESP and the other segments.
    frame: Vec<u32>,
    state: State,
}

impl Ending {
    fn fault(&self) -> (Vector, u32) {
        (self.vector, self.frame[0])
    }

    fn flags(&self) -> Rflags {
        Rflags(self.frame[2].into())
    }

    fn ax(&self) -> u64 {
        self.state.gpr[Gpr::RAX] & 0xFFFF
    }
}

fn bytes_of(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// INT 0x20 may be redirected, to the program's offset 0x10. No other may, and only port 0 is open.
fn run(cr4: Cr4, flags: Rflags, program: &[u8]) -> Ending {
    let mut machine = Machine::new(Translation::Eager);
    machine
        .put(GDT + 8, &[Segment::FLAT_CODE_32, Segment::FLAT_DATA].map(u64::to_le_bytes).concat());
    for vector in 0..256 {
        let handler = (HANDLERS + vector) as u32;
        let gate = [8 << 16 | handler & 0xFFFF, handler & !0xFFFF | 0xEE00];
        machine.put(IDT + 8 * vector, &bytes_of(&gate));
    }
    machine.put(HANDLERS, &[HLT; 256]);
    machine.put(TSS + 4, &bytes_of(&[RING_0_STACK as u32, 0x10]));
    machine.put(TSS + 0x66, &[IO_MAP as u8]);
    machine.put(TSS + IO_MAP - 32, &[0xFF; 64]);
    [IO_MAP - 32 + 0x20 / 8, IO_MAP].into_iter().for_each(|at| machine.put(TSS + at, &[0xFE]));
    machine.put(4 * 0x20, &bytes_of(&[CODE << 16 | 0x10]));
    machine.put(u64::from(CODE) << 4, program);
    machine.put(u64::from(SEGMENTS[2]) << 4, &[0x34, 0x12]);

    let mut start = state(0, 32);
    let entry = [0, CODE, (flags | Rflags::VM | Rflags::FIXED).0 as u32, SP];
    start.gpr[Gpr::RSP] = RING_0_STACK;
    machine.put(RING_0_STACK, &bytes_of(&[&entry[..], &SEGMENTS].concat()));
    machine.put(MAIN, &[IRET]);
    let system = &mut start.system;
    (system.cr0, system.cr4, system.efer) = (Cr0::PE, cr4, Efer::NONE);
    system.gdtr = DescriptorTable { base: GDT, limit: 0x17 };
    system.idtr = DescriptorTable { base: IDT, limit: 0x7FF };
    system.tr = Segment::from_descriptor(0x18, 0x8B00_0000_00FF | TSS << 16);
    machine.cpu.set_state(&start);
    assert_eq!(machine.run(), Exit::Halted);

    let (state, ram) = (machine.cpu.state(), machine.ram());
    let frame = ram[RING_0_STACK as usize - 36..RING_0_STACK as usize].as_chunks().0;
    let frame = frame.iter().map(|&word| u32::from_le_bytes(word)).collect();
    Ending { vector: Vector((state.rip - 1 - HANDLERS) as u8), frame, state }
}

#[test]
fn an_interrupt_saves_and_clears_the_segments() {
    // mov ax, [0]; mov es, ax; int 0x21
    let ending = run(Cr4::NONE, IOPL_3, &[0xA1, 0, 0, 0x8E, 0xC0, INT, 0x21]);
    let flags = (IOPL_3 | Rflags::VM | Rflags::FIXED).0 as u32;
    assert_eq!(ending.vector, Vector(0x21));
    assert_eq!(ending.frame, [7, CODE, flags, SP, 0x3000, 0x1234, 0x5000, 0x6000, 0x7000]);
    let selector = |register: Sreg| ending.state.system.segments[register].selector;
    assert_eq!(Sreg::ALL.map(selector), [0, 8, 0x10, 0, 0, 0]);
    assert!(!ending.state.rflags.has(Rflags::VM));
}

#[test]
fn sensitive_instructions_need_iopl_3() {
    for program in [&[CLI][..], &[STI], &[PUSHF], &[POPF], &[INT, 0x20], &[IRET]] {
        assert_eq!(run(Cr4::NONE, Rflags::NONE, program).fault(), (Vector::GP, 0), "{program:x?}");
    }
    let ending = run(Cr4::NONE, IOPL_3, &[STI, PUSHF, POP_AX, PUSH, 0, 0, POPF, HLT]);
    assert_eq!((ending.fault(), ending.ax()), ((Vector::GP, 7), 0x3202));
    assert_eq!(ending.flags() & (Rflags::IOPL | Rflags::IF), IOPL_3);
}

#[test]
fn ports_go_by_the_map_and_descriptors_do_not_exist() {
    // in al, 1
    assert_eq!(run(Cr4::NONE, IOPL_3, &[0xE4, 1]).fault(), (Vector::GP, 0));
    // sldt ax
    assert_eq!(run(Cr4::NONE, IOPL_3, &[0x0F, 0, 0xC0]).fault(), (Vector::UD, 0));
    // mov ax, [0xFFFF]
    assert_eq!(run(Cr4::NONE, IOPL_3, &[0xA1, 0xFF, 0xFF]).fault(), (Vector::GP, 0));
}

#[test]
fn the_extensions_put_vif_in_the_place_of_if() {
    let both = Rflags::IF | Rflags::VIF;
    let ending = run(Cr4::VME, Rflags::NONE, &[STI, PUSHF, POP_AX, HLT]);
    assert_eq!((ending.ax(), ending.flags() & both), (0x3202, Rflags::VIF));
    for program in [&[CLI, HLT][..], &[PUSH, 0, 0, POPF, HLT]] {
        assert_eq!(run(Cr4::VME, both, program).flags() & both, Rflags::IF);
    }
    assert_eq!(run(Cr4::VME, Rflags::NONE, &[0x66, PUSHF]).fault(), (Vector::GP, 0));
    assert_eq!(run(Cr4::VME, Rflags::NONE, &[PUSH, 0, 1, POPF, HLT]).fault(), (Vector::GP, 3));
}

#[test]
fn a_pending_virtual_interrupt_faults_once_it_is_let_in() {
    assert_eq!(run(Cr4::VME, Rflags::VIP, &[CLI, STI, HLT]).fault(), (Vector::GP, 1));
    assert_eq!(run(Cr4::VME, Rflags::VIP, &[PUSH, 0, 2, POPF, HLT]).fault(), (Vector::GP, 3));
    assert_eq!(run(Cr4::VME, Rflags::VIP | Rflags::VIF, &[CLI, HLT]).fault(), (Vector::GP, 0));
}

#[test]
fn the_tss_redirects_software_interrupts() {
    // The handler reads its own flags, and returns.
    let mut program = [HLT; 0x13];
    program[..2].copy_from_slice(&[INT, 0x20]);
    program[0x10..].copy_from_slice(&[PUSHF, POP_AX, IRET]);
    for (flags, enabling) in [(Rflags::NONE, Rflags::VIF), (IOPL_3, Rflags::IF)] {
        let ending = run(Cr4::VME, flags | enabling, &program);
        assert_eq!((ending.fault(), ending.ax()), ((Vector::GP, 2), 0x3002));
        assert!(ending.flags().has(enabling) && ending.frame[3] == SP);
    }
    assert_eq!(run(Cr4::NONE, IOPL_3, &program).fault(), (Vector(0x20), 2));
    assert_eq!(run(Cr4::VME, IOPL_3, &[INT, 0x21]).fault(), (Vector(0x21), 2));
    assert_eq!(run(Cr4::VME, Rflags::NONE, &[INT, 0x21]).fault(), (Vector::GP, 0));
}
