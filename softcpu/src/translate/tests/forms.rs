//! Instances of every instruction form that iced knows in 64-bit mode.

use iced_x86::{
    Code, Encoder, EncodingKind, Instruction, Mnemonic, OpCodeOperandKind, OpKind, Register,
};

use crate::translate::operands::host_register;

/// Less Knights Corner's, which this build of iced can neither decode nor encode.
pub fn all() -> impl Iterator<Item = Code> {
    Code::values().filter(|code| {
        let form = code.op_code();
        form.is_instruction() && form.mode64() && form.encoding() != EncodingKind::MVEX
    })
}

pub fn encode(instruction: &Instruction) -> Option<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, 0).ok().map(|_| encoder.take_buffer())
}

/// A form with registers of these numbers, and memory at `base` wherever it may have memory.
/// Not every choice can be encoded.
pub fn instance(code: Code, numbers: [u8; 5], base: Option<Register>) -> Instruction {
    let mut instruction = Instruction::default();
    instruction.set_code(code);
    for (operand, &kind) in (0..).zip(code.op_code().op_kinds()) {
        let (name, number) = (format!("{kind:?}"), numbers[operand as usize]);
        let only_memory = name.starts_with("mem") || name == "sibmem";
        if kind == OpCodeOperandKind::mem_offs {
            instruction.set_op_kind(operand, OpKind::Memory);
            instruction.set_memory_displ_size(8);
        } else if only_memory || base.is_some() && name.contains("_or_mem") {
            instruction.set_op_kind(operand, OpKind::Memory);
            let base = base.unwrap_or(Register::R11);
            let narrow = code.op_code().address_size() == 32;
            instruction.set_memory_base(if narrow { base.full_register32() } else { base });
            if name.contains("vsib") {
                let file = &name[name.len() - 1..];
                instruction.set_memory_index(register(&format!("{file}mm"), 13).unwrap());
            }
        } else if let Some(register) = register(&name, number) {
            instruction.set_op_register(operand, register);
        } else {
            instruction.set_op_kind(operand, other_kind(&name, &instruction));
            if name.starts_with("imm") {
                instruction.set_immediate_u32(operand, 1);
            } else if name == "seg_rBX_al" {
                instruction.set_memory_base(Register::RBX);
                instruction.set_memory_index(Register::AL);
            }
        }
    }
    if code.op_code().require_op_mask_register() {
        instruction.set_op_mask(Register::K1);
    }
    instruction
}

fn register(kind: &str, number: u8) -> Option<Register> {
    use Register::*;
    let (first, count) = match kind.split('_').next()? {
        "r8" => return Some(host_register(number, 1)),
        "r16" => (AX, 16),
        "r32" => (EAX, 16),
        "r64" => (RAX, 16),
        "xmm" | "xmmp3" => (XMM0, 16),
        "ymm" => (YMM0, 16),
        "zmm" | "zmmp3" => (ZMM0, 16),
        "mm" => (MM0, 8),
        "tmm" => (TMM0, 8),
        "k" | "kp1" => (K0, 8),
        "bnd" => (BND0, 4),
        "cr" => (CR2, 3),
        "dr" => (DR0, 8),
        "sti" => (ST0, 8),
        "seg" if kind == "seg_reg" => (SS, 4),
        _ => {
            let fixed = [ES, CS, SS, DS, FS, GS, AL, CL, AX, DX, EAX, RAX, ST0];
            return fixed.into_iter().find(|one| format!("{one:?}").eq_ignore_ascii_case(kind));
        }
    };
    Some(first + u32::from(number % count))
}

fn other_kind(name: &str, so_far: &Instruction) -> OpKind {
    match name {
        "imm8" if so_far.mnemonic() == Mnemonic::Enter => OpKind::Immediate8_2nd,
        "imm8" if so_far.op_kinds().any(|kind| kind == OpKind::Immediate8) => {
            OpKind::Immediate8_2nd
        }
        "imm8" | "imm8_const_1" | "imm4_m2z" => OpKind::Immediate8,
        "imm8sex16" => OpKind::Immediate8to16,
        "imm8sex32" => OpKind::Immediate8to32,
        "imm8sex64" => OpKind::Immediate8to64,
        "imm16" => OpKind::Immediate16,
        "imm32" => OpKind::Immediate32,
        "imm32sex64" => OpKind::Immediate32to64,
        "imm64" => OpKind::Immediate64,
        "seg_rSI" => OpKind::MemorySegRSI,
        "es_rDI" => OpKind::MemoryESRDI,
        "seg_rDI" => OpKind::MemorySegRDI,
        "seg_rBX_al" => OpKind::Memory,
        "br16_1" | "br16_2" => OpKind::NearBranch16,
        "br64_1" | "br64_4" | "xbegin_2" | "xbegin_4" => OpKind::NearBranch64,
        _ => panic!("operands of kind {name} are unknown"),
    }
}
