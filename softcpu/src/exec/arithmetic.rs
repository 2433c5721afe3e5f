//! Addition, subtraction, comparison and logic.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::{RAX, RBX, RCX, RDX};

use super::operand_size;
use super::place::{Dst, First, Mem, Source, Target, two_operands};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, MEMORY, Op};
use crate::status::Status;
use crate::word::{Word, sized};

const ADD: u8 = 0;
const OR: u8 = 1;
const ADC: u8 = 2;
const SBB: u8 = 3;
const AND: u8 = 4;
const SUB: u8 = 5;
const XOR: u8 = 6;
const CMP: u8 = 7;
const TEST: u8 = 8;
const INC: u8 = 9;
const DEC: u8 = 10;
const NEG: u8 = 11;
const NOT: u8 = 12;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || operand_size(instruction, 0);
    macro_rules! one_operand {
        ($operation:tt) => {
            if op.dst == MEMORY {
                sized!(size(), unary, Mem, $operation)
            } else {
                sized!(size(), unary, Dst, $operation)
            }
        };
    }
    Some(match instruction.mnemonic() {
        Add => two_operands!(op, size(), binary, ADD),
        Or => two_operands!(op, size(), binary, OR),
        Adc => two_operands!(op, size(), binary, ADC),
        Sbb => two_operands!(op, size(), binary, SBB),
        And => two_operands!(op, size(), binary, AND),
        Sub => two_operands!(op, size(), binary, SUB),
        Xor => two_operands!(op, size(), binary, XOR),
        Cmp => two_operands!(op, size(), binary, CMP),
        Test => two_operands!(op, size(), binary, TEST),
        Inc => one_operand!(INC),
        Dec => one_operand!(DEC),
        Neg => one_operand!(NEG),
        Not => one_operand!(NOT),
        Xadd => sized!(size(), xadd),
        Cmpxchg => sized!(size(), cmpxchg),
        Cmpxchg8b => cmpxchg_pair::<u32>,
        Cmpxchg16b => cmpxchg_pair::<u64>,
        _ => return None,
    })
}

#[inline(always)]
fn add<T: Word>(a: u64, b: u64, carry: bool) -> (u64, Status) {
    let sum = a.wrapping_add(b).wrapping_add(carry.into());
    let status = Status::of_result::<T>(sum)
        .with(Status::CF, (a & b | (a | b) & !sum) & T::SIGN != 0)
        .with(Status::OF, (a ^ sum) & (b ^ sum) & T::SIGN != 0)
        .with(Status::AF, (a ^ b ^ sum) & 0x10 != 0);
    (sum, status)
}

#[inline(always)]
pub(super) fn subtract<T: Word>(a: u64, b: u64, borrow: bool) -> (u64, Status) {
    let difference = a.wrapping_sub(b).wrapping_sub(borrow.into());
    let status = Status::of_result::<T>(difference)
        .with(Status::CF, (!a & b | (!a | b) & difference) & T::SIGN != 0)
        .with(Status::OF, (a ^ b) & (a ^ difference) & T::SIGN != 0)
        .with(Status::AF, (a ^ b ^ difference) & 0x10 != 0);
    (difference, status)
}

fn binary<T: Word, D: Target, S: Source, const OPERATION: u8>(core: &mut Core, op: &Op) -> Result {
    let writes = OPERATION != CMP && OPERATION != TEST;
    let a = if writes { D::read_for_write::<T>(core, op)? } else { D::read::<T>(core, op)? };
    let b = S::read::<T>(core, op)?;
    let carry = (OPERATION == ADC || OPERATION == SBB) && core.arch.status.has(Status::CF);
    let logical = |result| (result, Status::of_result::<T>(result));
    let (result, status) = match OPERATION {
        ADD | ADC => add::<T>(a, b, carry),
        SUB | SBB | CMP => subtract::<T>(a, b, carry),
        OR => logical(a | b),
        XOR => logical(a ^ b),
        _ => logical(a & b),
    };
    if writes {
        D::write::<T>(core, op, result)?;
    }
    core.arch.status = status;
    Ok(())
}

fn unary<T: Word, D: Target, const OPERATION: u8>(core: &mut Core, op: &Op) -> Result {
    let value = D::read_for_write::<T>(core, op)?;
    let keep_carry = |(result, status): (u64, Status)| {
        (result, status.with(Status::CF, core.arch.status.carry()))
    };
    let (result, status) = match OPERATION {
        INC => keep_carry(add::<T>(value, 1, false)),
        DEC => keep_carry(subtract::<T>(value, 1, false)),
        NEG => subtract::<T>(0, value, false),
        _ => (!value, core.arch.status),
    };
    D::write::<T>(core, op, result)?;
    core.arch.status = status;
    Ok(())
}

fn xadd<T: Word>(core: &mut Core, op: &Op) -> Result {
    let old = First::read_for_write::<T>(core, op)?;
    let (sum, status) = add::<T>(old, core.arch.gpr::<T>(op.src), false);
    First::write::<T>(core, op, sum)?;
    if op.src != op.dst {
        core.arch.set_gpr::<T>(op.src, old);
    }
    core.arch.status = status;
    Ok(())
}

/// Memory is written either way. A register is written only if it changes hands.
fn cmpxchg<T: Word>(core: &mut Core, op: &Op) -> Result {
    let old = First::read_for_write::<T>(core, op)?;
    let (_, status) = subtract::<T>(core.arch.gpr::<T>(RAX as u8), old, false);
    if status.has(Status::ZF) {
        First::write::<T>(core, op, core.arch.gpr::<T>(op.src))?;
    } else {
        if op.dst == MEMORY {
            Mem::write::<T>(core, op, old)?;
        }
        core.arch.set_gpr::<T>(RAX as u8, old);
    }
    core.arch.status = status;
    Ok(())
}

/// CMPXCHG8B and CMPXCHG16B, whose operand is two `T`.
fn cmpxchg_pair<T: Word>(core: &mut Core, op: &Op) -> Result
where
    [T; 2]: vm_memory::ByteValued,
{
    let linear = if T::BYTES == 8 {
        core.aligned_address(op, 16, true)?
    } else {
        core.address(op, 8, true)?
    };
    let old = core.read_for_write::<[T; 2]>(linear)?;
    let [low, high] = old.map(T::zero_extend);
    let equal = low == core.arch.gpr::<T>(RAX as u8) && high == core.arch.gpr::<T>(RDX as u8);
    core.write(
        linear,
        if equal { [core.arch.regs[RBX], core.arch.regs[RCX]].map(T::truncate) } else { old },
    )?;
    if !equal {
        core.arch.set_gpr::<T>(RAX as u8, low);
        core.arch.set_gpr::<T>(RDX as u8, high);
    }
    core.arch.status = core.arch.status.with(Status::ZF, equal);
    Ok(())
}
