//! From bytes to [`Op`]s, and what each instruction costs and counts as.

pub(crate) mod missing;

use iced_x86::{
    CodeSize, Decoder, DecoderOptions, EncodingKind, Instruction, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};
use x86::{Feature, Features, MAX_INSTRUCTION_LENGTH, Sreg};

use crate::arch::{RIP, ZERO};
use crate::arithmetic::Arithmetic;
use crate::exec;
use crate::op::{HIGH_BYTE, IMMEDIATE, MEMORY, Op};

/// The most that this CPU can offer.
pub const IMPLEMENTED: Features = {
    use Feature::*;
    Features::V3
        .with(&[AESNI, PCLMULQDQ, SHA, ADX, RDRAND, RDSEED, FSGSBASE, RDPID])
        .with(&[XSAVEOPT, XSAVEC, CLFLUSHOPT, CLWB, PREFETCHW, PTWRITE])
};

/// A decoder of code that starts at `offset` in its page.
pub(crate) fn decoder(features: Features, bitness: u8, bytes: &[u8], offset: u64) -> Decoder<'_> {
    // Without their features, TZCNT and LZCNT are BSF and BSR with a prefix that is ignored.
    let unless = |feature, option| if features.has(feature) { 0 } else { option };
    let options = unless(Feature::BMI1, DecoderOptions::NO_MPFX_0FBC)
        | unless(Feature::LZCNT, DecoderOptions::NO_MPFX_0FBD);
    Decoder::with_ip(bitness.into(), bytes, offset, options)
}

/// Turns instructions into [`Op`]s.
pub(crate) struct OpMaker {
    pub features: Features,
    factory: InstructionInfoFactory,
    met_lzcnt: bool,
}

impl OpMaker {
    pub fn new(features: Features) -> Self {
        Self { features, factory: InstructionInfoFactory::new(), met_lzcnt: false }
    }

    pub fn make(&mut self, instruction: &Instruction) -> Op {
        let mut op = Op {
            handler: exec::invalid_opcode,
            imm: 0,
            displacement: 0,
            base: ZERO as u8,
            index: ZERO as u8,
            scale: 0,
            segment: Sreg::SS,
            address_size: 8,
            dst: 0,
            src: 0,
            aux: 0,
            length: instruction.len() as u8,
            cycles: cycles(instruction),
            traits: Op::ALONE,
            branch: None,
        };
        if is_undefined(instruction) {
            // The decoder gives up at the longest length.
            if instruction.is_invalid() && instruction.len() == MAX_INSTRUCTION_LENGTH {
                op.handler = exec::too_long;
            } else if instruction.mnemonic() == Mnemonic::Rsm {
                op.handler = exec::rsm;
            }
            return op;
        }
        if !instruction.cpuid_features().iter().all(|&feature| self.features.decodes(feature))
            && !exec::is_hint(instruction)
        {
            return Op { handler: exec::missing_extension, ..op };
        }
        self.met_lzcnt |= instruction.mnemonic() == Mnemonic::Bsr && instruction.has_rep_prefix();
        op.traits = self.memory_traits(instruction) | flag_traits(instruction);
        if op.is(Op::LOADS | Op::STORES) && !exec::is_hint(instruction) {
            op.traits |= Op::REACHES_MEMORY;
        }
        fill_operands(instruction, &mut op);
        op.handler = exec::decode(instruction, &mut op).unwrap_or_else(|| {
            op.traits |= Op::ALONE;
            exec::unimplemented
        });
        if let Some(class) = Arithmetic::of(instruction) {
            op.set_arithmetic(class);
        }
        op
    }

    fn memory_traits(&mut self, instruction: &Instruction) -> u8 {
        let info =
            self.factory.info_options(instruction, InstructionInfoOptions::NO_REGISTER_USAGE);
        info.used_memory().iter().fold(0, |traits, memory| {
            traits
                | match memory.access() {
                    OpAccess::Read | OpAccess::CondRead => Op::LOADS,
                    OpAccess::Write | OpAccess::CondWrite => Op::STORES,
                    OpAccess::ReadWrite | OpAccess::ReadCondWrite => Op::LOADS | Op::STORES,
                    _ => 0,
                }
        })
    }
}

fn flag_traits(instruction: &Instruction) -> u8 {
    use Mnemonic::*;
    let is_plain = |operand| match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).is_gpr(),
        kind => kind != OpKind::Memory,
    };
    match instruction.mnemonic() {
        Nop | Endbr64 => Op::PASSES_FLAGS,
        Lea if instruction.code_size() == CodeSize::Code64
            && !instruction.op0_register().is_gpr16() =>
        {
            Op::PASSES_FLAGS
        }
        _ if !(0..instruction.op_count()).all(is_plain) => 0,
        Add | Sub | And | Or | Xor | Cmp | Test | Neg => Op::REPLACES_FLAGS,
        Mov | Movzx | Movsx | Cdqe | Not => Op::PASSES_FLAGS,
        Movsxd if !instruction.op0_register().is_gpr16() => Op::PASSES_FLAGS,
        _ => 0,
    }
}

/// Whether the instruction raises #UD on every processor, outside system-management mode.
fn is_undefined(instruction: &Instruction) -> bool {
    use Mnemonic::{INVALID, Rsm, Ud0, Ud1, Ud2};
    matches!(instruction.mnemonic(), INVALID | Ud0 | Ud1 | Ud2 | Rsm)
}

/// The cycle model: a fixed cost for each instruction, which is 1 for all but the slowest.
fn cycles(instruction: &Instruction) -> u8 {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Divss | Divsd | Divps | Divpd | Sqrtss | Sqrtsd | Sqrtps | Sqrtpd => 8,
        Vdivss | Vdivsd | Vdivps | Vdivpd | Vsqrtss | Vsqrtsd | Vsqrtps | Vsqrtpd => 8,
        Fdiv | Fdivp | Fdivr | Fdivrp | Fidiv | Fidivr | Fsqrt => 8,
        Div | Idiv | Rdtsc | Rdtscp => 16,
        Fsin | Fcos | Fsincos | Fptan | Fpatan | F2xm1 | Fyl2x | Fyl2xp1 => 64,
        Pause => 128,
        _ => 1,
    }
}

/// The number of a register in an [`Op`].
pub(crate) fn register_number(register: Register) -> u8 {
    match register {
        Register::AH | Register::CH | Register::DH | Register::BH => {
            register.full_register().number() as u8 | HIGH_BYTE
        }
        _ if register.is_gpr() => register.full_register().number() as u8,
        _ => register.number() as u8,
    }
}

pub(crate) fn segment_register(register: Register) -> Sreg {
    Sreg::ALL[register.number()]
}

fn fill_operands(instruction: &Instruction, op: &mut Op) {
    let mut further = [0; 3];
    for operand in 0..instruction.op_count() {
        let place = match instruction.op_kind(operand) {
            OpKind::Register => register_number(instruction.op_register(operand)),
            OpKind::Memory => {
                fill_memory_operand(instruction, op);
                MEMORY
            }
            kind @ (OpKind::MemorySegDI | OpKind::MemorySegEDI | OpKind::MemorySegRDI) => {
                op.base = register_number(Register::RDI);
                op.segment = segment_register(instruction.memory_segment());
                op.address_size = 2 << (kind as u8 - OpKind::MemorySegDI as u8);
                MEMORY
            }
            OpKind::Immediate8_2nd => IMMEDIATE,
            _ => {
                op.imm = instruction.try_immediate(operand).unwrap_or(op.imm);
                IMMEDIATE
            }
        };
        match operand {
            0 => op.dst = place,
            1 => op.src = place,
            _ if instruction.encoding() == EncodingKind::VEX => {
                further[operand as usize - 2] = place
            }
            _ => {}
        }
    }
    if instruction.encoding() == EncodingKind::VEX {
        op.imm = u32::from_le_bytes([op.imm as u8, further[0], further[1], further[2]]).into();
    }
}

fn fill_memory_operand(instruction: &Instruction, op: &mut Op) {
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let mut displacement = instruction.memory_displacement64();
    if base.is_ip() {
        op.base = RIP as u8;
        displacement = displacement.wrapping_sub(instruction.next_ip());
    } else if base != Register::None {
        op.base = register_number(base);
    }
    if index != Register::None {
        op.index = register_number(index);
        op.scale = instruction.memory_index_scale().ilog2() as u8;
    }
    op.displacement = displacement as i32;
    op.address_size = match (base, index) {
        (Register::None, _) if !index.is_gpr() => instruction.memory_displ_size() as u8,
        (Register::None, register) | (register, _) => register.size() as u8,
    };
    op.segment = segment_register(instruction.memory_segment());
    let unbased = !op.segment.keeps_base();
    if instruction.code_size() == CodeSize::Code64 && op.address_size == 8 && unbased {
        op.traits |= Op::FLAT;
    }
}
