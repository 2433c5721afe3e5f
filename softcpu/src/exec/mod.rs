//! The instructions, by family. Each family's `decode` gives the handler of one of its own.

mod arithmetic;
mod bits;
mod bmi;
mod branch;
pub(crate) mod control;
mod decimal;
mod external;
mod far;
mod flags;
mod moves;
mod multiply;
mod place;
mod segment;
mod shift;
mod simd;
mod stack;
mod string;
mod svm;
mod syscall;
mod vmx;
mod x87;
mod xsave;

use iced_x86::{Instruction, Mnemonic, OpKind};

pub(crate) use self::moves::is_hint;
pub(crate) use self::x87::FloatUnit;
use crate::core::Core;
use crate::fault::{Fault, Result};
use crate::op::{Handler, Op};

/// Completes `op`, whose operands are filled in, and returns its handler.
pub(crate) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    // The commonest first.
    const FAMILIES: [fn(&Instruction, &mut Op) -> Option<Handler>; 21] = [
        moves::decode,
        arithmetic::decode,
        branch::decode,
        stack::decode,
        shift::decode,
        bits::decode,
        multiply::decode,
        bmi::decode,
        flags::decode,
        string::decode,
        external::decode,
        control::decode,
        segment::decode,
        far::decode,
        syscall::decode,
        decimal::decode,
        xsave::decode,
        simd::decode,
        x87::decode,
        svm::decode,
        vmx::decode,
    ];
    FAMILIES.iter().find_map(|family| family(instruction, op))
}

pub(crate) fn invalid_opcode(_: &mut Core, _: &Op) -> Result {
    Err(Fault::InvalidOpcode)
}

/// There is no system-management mode to return from.
pub(crate) fn rsm(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Rsm).and(Err(Fault::InvalidOpcode))
}

pub(crate) fn missing_extension(_: &mut Core, _: &Op) -> Result {
    Err(Fault::MissingExtension)
}

pub(crate) fn too_long(_: &mut Core, _: &Op) -> Result {
    Err(Fault::GeneralProtection(0))
}

pub(crate) fn unimplemented(_: &mut Core, _: &Op) -> Result {
    Err(Fault::Unimplemented)
}

fn nothing(_: &mut Core, _: &Op) -> Result {
    Ok(())
}

/// The size in bytes of a register or memory operand.
pub(crate) fn operand_size(instruction: &Instruction, operand: u32) -> usize {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        _ => instruction.memory_size().size(),
    }
}

/// Marks `op` as [`Op::ALONE`].
fn alone(op: &mut Op, handler: Handler) -> Handler {
    op.traits |= Op::ALONE;
    handler
}

/// The four bits that encode the condition of a Jcc, SETcc or CMOVcc.
pub(crate) fn condition(instruction: &Instruction) -> u8 {
    instruction.condition_code() as u8 - iced_x86::ConditionCode::o as u8
}
