//! Long random programs that seldom fault, so that flags, registers and records are carried
//! through whole regions, their side exits and their links.

use fastrand::Rng;
use iced_x86::EncodingKind::{Legacy, VEX};
use iced_x86::{
    CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess, Register,
};
use softcpu::{Cpu, Exit, Limits, Translation};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Cr0, Cr4, Dr7, Efer, Gpr, Physical, Rflags, Segment, Sreg, State, Xcr0};

use crate::debugger::Debugger;
use crate::transcript::{Step, Transcript};
use crate::{forms, machine, program};

const PAGE: u64 = 4096;
const RAM_SIZE: usize = 16 * PAGE as usize;
/// Four page tables come first. Every 2 MiB of linear addresses then shows the same pages.
const CODE_FRAME: u64 = 4;
const DATA_FRAMES: std::ops::Range<u64> = 6..16;
/// The code straddles two pages.
const CODE: u64 = 0x7_FE00;
pub const CODE_SIZE: usize = 0x400;

/// Any linear address is mapped, so what must be kept in range is little.
fn is_tame(instruction: &Instruction, info: &mut InstructionInfoFactory) -> bool {
    use CpuidFeature::*;
    let info = info.info(instruction);
    let moves_stack = info.used_registers().iter().any(|used| {
        used.register().full_register() == Register::RSP && used.access() != OpAccess::Read
    });
    let features = instruction.cpuid_features();
    instruction.flow_control() == FlowControl::Next
        && (!moves_stack || matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop))
        && !instruction.is_privileged()
        && !instruction.is_string_instruction()
        && !instruction.op0_register().is_segment_register()
        && matches!(
            features,
            [INTEL8086 | INTEL186 | INTEL386 | INTEL486 | X64 | CMOV | POPCNT | TSC]
                | [SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2]
                | [AVX | AVX2 | FMA | F16C | AES | PCLMULQDQ | SHA, ..]
                | [FPU | FPU387, ..]
                | [BMI1 | BMI2 | LZCNT | MOVBE | ADX]
        )
}

/// The bytes of 64-bit or 32-bit code.
pub struct Program {
    pub bitness: u32,
    pub code: Vec<u8>,
}

/// A few accesses with one base, which may share a check, and may cross into another page.
fn neighbours(bitness: u32, rng: &mut Rng) -> Vec<u8> {
    const MOV_CMP_ADD_AND_TEST: [u8; 7] = [0x8B, 0x89, 0x3B, 0x01, 0x03, 0x21, 0x85];
    const DISPLACEMENT_8: u8 = 0x40;
    const STACK: [u8; 2] = [4, 0x24];
    let base = *rng.choice([&[3][..], &[5], &[6], &STACK].iter()).unwrap();
    let prefix = (bitness == 64 && base != STACK).then_some(0x67);
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(2..6) {
        let rex = (bitness == 64).then(|| 0x40 | rng.u8(..) & 0xC);
        let register = rng.choice([0, 1, 2, 3, 7]).unwrap();
        bytes.extend(prefix.into_iter().chain(rex).chain(rng.choice(MOV_CMP_ADD_AND_TEST)));
        bytes.push(DISPLACEMENT_8 | register << 3 | base[0]);
        bytes.extend(base[1..].iter().copied().chain([rng.i8(-24..24) as u8]));
    }
    bytes
}

pub fn program(rng: &mut Rng) -> Program {
    const ADDRESS_SIZE: u8 = 0x67;
    const DEC_CL_TEST_7_JNZ: [u8; 7] = [0xFE, 0xC9, 0xF6, 0xC1, 7, 0x0F, 0x85];
    const CMP_EAX_EBX: [u8; 2] = [0x39, 0xD8];
    const VZEROUPPER: [u8; 3] = [0xC5, 0xF8, 0x77];
    let bitness = if rng.u8(..4) == 0 { 32 } else { 64 };
    let is_x87 = |one: &Instruction| one.cpuid_features().contains(&CpuidFeature::FPU);
    let only_x87 = rng.u8(..4) == 0;
    let mut info = InstructionInfoFactory::new();
    let mut pieces = Vec::<Vec<u8>>::new();
    // Vector code is dense in some programs, so that it runs out of host registers.
    let vectors_in_8 = rng.choice([0, 0, 3, 8]).unwrap();
    let encodings = [&[Legacy][..], &[VEX], &[Legacy, VEX]][rng.usize(..3)];
    while pieces.iter().map(Vec::len).sum::<usize>() < CODE_SIZE {
        let is_vector = rng.u8(..8) < vectors_in_8;
        let mut bytes = if is_vector { forms::any(rng) } else { program::candidate(bitness, rng) };
        if bitness == 64 && rng.u8(..4) != 0 {
            bytes.insert(0, ADDRESS_SIZE);
        }
        let instruction = Decoder::new(bitness, &bytes, DecoderOptions::NONE).decode();
        if !is_tame(&instruction, &mut info)
            || is_vector && only_x87 && !is_x87(&instruction)
            || is_vector && !only_x87 && !encodings.contains(&instruction.encoding())
        {
            continue;
        }
        bytes.truncate(instruction.len());
        let length = bytes.len() as u8;
        let jcc = 0x70 + rng.u8(..16);
        let back = pieces.last().map_or(0, Vec::len) as u8 + length + 2;
        pieces.push(match rng.u8(..24) {
            // Perhaps skip it; perhaps do it and the last again; jump over a call to it.
            0..5 => [&[jcc, length], &bytes[..]].concat(),
            5 => [&bytes[..], &[jcc, back.wrapping_neg()]].concat(),
            6 if !instruction.is_stack_instruction() => {
                let call = (-i32::from(length) - 6).to_le_bytes();
                [&[0xEB, length + 1], &bytes[..], &[0xC3, 0xE8], &call].concat()
            }
            // A loop of up to 16 pieces, on CL.
            7 => {
                let lap: usize = pieces.iter().rev().take(rng.usize(..16)).map(Vec::len).sum();
                let back = -(lap as i32) - i32::from(length) - 11;
                [&bytes[..], &DEC_CL_TEST_7_JNZ, &back.to_le_bytes()].concat()
            }
            // ADD or SUB of a constant, and then a comparison, which hides its flags unless the
            // instruction between them faults.
            9 | 10 => {
                let modrm =
                    0xC0 | rng.choice([0, 5]).unwrap() << 3 | rng.choice([0, 1, 2, 3, 6]).unwrap();
                let stride = [0x40 | rng.u8(..) & 9, 0x83, modrm, rng.u8(..)];
                [&stride[..], &bytes, &CMP_EAX_EBX].concat()
            }
            11 | 12 => neighbours(bitness, rng),
            8 if encodings.contains(&VEX) && rng.u8(..4) == 0 => VZEROUPPER.into(),
            _ => bytes,
        });
    }
    Program { bitness, code: pieces.concat() }
}

/// The contents of RAM, less the code.
pub fn image(rng: &mut Rng) -> Vec<u8> {
    const USER_READABLE: u64 = 5;
    const USER_WRITABLE: u64 = 7;
    let mut words: Vec<_> = (0..RAM_SIZE / 8).map(|_| machine::value(rng)).collect();
    for (index, entry) in (0u64..).zip(&mut words[..4 * 512]) {
        let (table, page) = (index / 512, index % 512);
        *entry = match page.checked_sub(CODE / PAGE) {
            _ if table < 3 => (table + 1) * PAGE + USER_WRITABLE,
            Some(number @ 0..2) => (CODE_FRAME + number) * PAGE + USER_READABLE,
            _ => rng.u64(DATA_FRAMES) * PAGE + USER_WRITABLE,
        };
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// With no IDT, a fault ends the run.
fn state(bitness: u32, rng: &mut Rng) -> State {
    let mut state = State::reset();
    let ring = rng.choice([0, 3]).unwrap();
    let system = &mut state.system;
    (system.cr0, system.cr3) = (Cr0::PE | Cr0::PG | Cr0::WP, 0);
    (system.cr4, system.efer) = (Cr4::PAE | Cr4::OSFXSR, Efer::LME | Efer::LMA);
    system.cr4 |= Cr4::OSXSAVE | Cr4::FSGSBASE;
    system.xcr0 = Xcr0::X87 | Xcr0::SSE | Xcr0::AVX;
    system.idtr.limit = 0;
    system.segments = [Segment::from_descriptor(0x10, 0xCF_9300_0000_FFFF | ring << 45); 6];
    let code = if bitness == 64 { 0xAF_9B00_0000_FFFF } else { 0xCF_9B00_0000_FFFF };
    system.segments[Sreg::CS] = Segment::from_descriptor(8, code | ring << 45);
    system.segments[Sreg::FS].base = rng.u32(..).into();
    state.gpr = [0; 16].map(|_| machine::value(rng));
    state.gpr[Gpr::RSP] = 0x4010_0000;
    state.fpu.ymm = [0; 16].map(|_| [machine::vector(rng), machine::vector(rng)]);
    state.fpu.registers = [0; 8].map(|_| machine::vector(rng) % (1 << 80));
    state.fpu.tags = rng.choice([0x0F, 0x3F, 0xFF, rng.clone().u8(..)]).unwrap();
    if rng.u8(..3) == 0 {
        state.fpu.mxcsr ^= rng.u32(..) & rng.u32(..) & 0xFFFF;
    }
    if rng.u8(..4) == 0 {
        state.system.dr =
            [state.gpr[3], state.gpr[6], state.gpr[Gpr::RSP] - 16, CODE + rng.u64(..400)];
        state.system.dr7 |= Dr7(rng.u64(..) & 0x0FFF_0055);
    }
    state.rip = CODE;
    state
}

/// Runs `code` in an endless loop, until that many runs have ended without a fault.
pub fn play(
    image: &[u8],
    &Program { bitness, ref code }: &Program,
    runs: usize,
    mut rng: Rng,
    translation: Translation,
    debugger: &mut Debugger,
) -> Transcript {
    const JMP: u8 = 0xE9;
    let rng = &mut rng;
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
    let code = [code, &[JMP][..], &(-5 - code.len() as i32).to_le_bytes()].concat();
    let mut image = image.to_vec();
    image[(CODE_FRAME * PAGE + CODE % PAGE) as usize..][..code.len()].copy_from_slice(&code);
    memory.write_slice(&image, GuestAddress(0)).unwrap();
    let mut cpu = Cpu::new(memory.clone(), 1);
    cpu.set_features(machine::most_features());
    cpu.set_translation(translation).unwrap();
    cpu.set_state(&state(bitness, rng));
    let (trace_branches, trace_accesses) = (rng.u8(..3) == 0, rng.u8(..3) == 0);
    let (count_arithmetic, footprints, marks) = (rng.bool(), rng.bool(), rng.bool());
    let mut steps = Vec::new();
    let mut done = 0;
    while done < runs && steps.len() < 20 * runs {
        let limits = Limits {
            trace_branches,
            as_legs: trace_branches && count_arithmetic,
            trace_accesses,
            count_arithmetic,
            footprints,
            marks,
            ..Limits::cycles(rng.u64(1..2000))
        };
        let step = Step::after(debugger.run(&mut cpu, &limits), &limits, &mut cpu);
        let mut state = step.state.clone();
        if step.exit == Exit::Shutdown {
            // The instruction that faulted becomes NOPs, so the program grows tamer as it runs.
            let Some(offset) = state.rip.checked_sub(CODE).filter(|&at| at < 2 * CODE_SIZE as u64)
            else {
                break;
            };
            let at = CODE_FRAME * PAGE + CODE % PAGE + offset;
            let bytes = memory.read_obj::<[u8; 15]>(GuestAddress(at)).unwrap();
            let length = Decoder::new(bitness, &bytes, DecoderOptions::NONE).decode().len();
            memory.write_slice(&[0x90; 15][..length], GuestAddress(at)).unwrap();
            cpu.memory_changed(Physical(at)..Physical(at) + length as u64);
        } else {
            // New flags and operands end any loop that has got stuck.
            state.rflags ^= Rflags(rng.u64(..)) & Rflags::STATUS;
            state.gpr[rng.usize(5..16)] = machine::value(rng);
            state.fpu.ymm[rng.usize(..16)] = [machine::vector(rng), machine::vector(rng)];
            // Accesses near this one cross into another page.
            state.gpr[rng.usize(5..7)] = rng.u64(1..64) * PAGE - rng.u64(..32);
            state.rip = if rng.bool() { CODE } else { state.rip };
            done += 1;
        }
        cpu.set_state(&state);
        steps.push(step);
    }
    memory.read_slice(&mut image, GuestAddress(0)).unwrap();
    Transcript { steps, memory: image, statistics: cpu.statistics() }
}
