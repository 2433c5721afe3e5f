//! The VEX instructions on general registers: BMI1 and BMI2.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::RDX;

use super::operand_size;
use super::place::{Dst, Mem, Second, Source, Target};
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::op::{Handler, MEMORY, Op};
use crate::status::Status;
use crate::word::Word;

/// The handler `$name::<T>` for the size of the destination.
macro_rules! wide {
    ($instruction:expr, $name:ident) => {
        if operand_size($instruction, 0) == 8 { $name::<u64> } else { $name::<u32> }
    };
}

pub(super) fn decode(instruction: &Instruction, _: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        Andn => wide!(instruction, andn),
        Bextr => wide!(instruction, bextr),
        Blsi => wide!(instruction, blsi),
        Blsmsk => wide!(instruction, blsmsk),
        Blsr => wide!(instruction, blsr),
        Bzhi => wide!(instruction, bzhi),
        Mulx => wide!(instruction, mulx),
        Pdep => wide!(instruction, pdep),
        Pext => wide!(instruction, pext),
        Rorx => wide!(instruction, rorx),
        Sarx => wide!(instruction, sarx),
        Shlx => wide!(instruction, shlx),
        Shrx => wide!(instruction, shrx),
        _ => return None,
    })
}

/// The second operand. Real mode has no VEX prefix.
fn source<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
    require(core.arch.protected_mode(), Fault::InvalidOpcode)?;
    Second::read::<T>(core, op)
}

/// The second and third operands.
fn sources<T: Word>(core: &mut Core, op: &Op) -> Result<(u64, u64)> {
    let second = source::<T>(core, op)?;
    let third = match op.third() {
        MEMORY => Mem::read::<T>(core, op)?,
        register => core.arch.gpr::<T>(register),
    };
    Ok((second, third))
}

/// Writes the result, with SF and ZF to match.
fn finish<T: Word>(core: &mut Core, op: &Op, result: u64, carry: bool) -> Result {
    core.arch.status =
        Status::of_result::<T>(result).with(Status::PF, false).with(Status::CF, carry);
    Dst::write::<T>(core, op, result)
}

fn low_bits(value: u64, count: u8) -> u64 {
    value & !u64::MAX.unbounded_shl(count.into())
}

fn andn<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (inverted, other) = sources::<T>(core, op)?;
    finish::<T>(core, op, !inverted & other, false)
}

fn bextr<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, control) = sources::<T>(core, op)?;
    let [start, length, ..] = control.to_le_bytes();
    let field = low_bits(value.unbounded_shr(start.into()), length);
    core.arch.status = Status(0).with(Status::ZF, field == 0);
    Dst::write::<T>(core, op, field)
}

fn blsi<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = source::<T>(core, op)?;
    finish::<T>(core, op, value & value.wrapping_neg(), value != 0)
}

fn blsmsk<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = source::<T>(core, op)?;
    finish::<T>(core, op, value ^ value.wrapping_sub(1), value == 0)
}

fn blsr<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = source::<T>(core, op)?;
    finish::<T>(core, op, value & value.wrapping_sub(1), value == 0)
}

fn bzhi<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, index) = sources::<T>(core, op)?;
    let index = index as u8;
    finish::<T>(core, op, low_bits(value, index), u32::from(index) >= T::BITS)
}

/// If both destinations are one register, it gets the high half.
fn mulx<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (_, factor) = sources::<T>(core, op)?;
    let product = u128::from(factor) * u128::from(core.arch.gpr::<T>(RDX as u8));
    core.arch.set_gpr::<T>(op.src, product as u64);
    Dst::write::<T>(core, op, (product >> T::BITS) as u64)
}

/// The positions of the bits that are set, lowest first.
fn positions(mut mask: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros());
        mask &= mask.wrapping_sub(1);
        position
    })
}

fn pdep<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, mask) = sources::<T>(core, op)?;
    let bits = positions(mask).enumerate().map(|(from, to)| ((value >> from) & 1) << to);
    Dst::write::<T>(core, op, bits.sum())
}

fn pext<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, mask) = sources::<T>(core, op)?;
    let bits = positions(mask).enumerate().map(|(to, from)| ((value >> from) & 1) << to);
    Dst::write::<T>(core, op, bits.sum())
}

fn rorx<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, count) = (source::<T>(core, op)?, op.imm as u32 % T::BITS);
    Dst::write::<T>(core, op, value >> count | value.unbounded_shl(T::BITS - count))
}

fn sarx<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, count) = sources::<T>(core, op)?;
    Dst::write::<T>(core, op, (T::signed(value) >> (count as u32 % T::BITS)) as u64)
}

fn shlx<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, count) = sources::<T>(core, op)?;
    Dst::write::<T>(core, op, value << (count as u32 % T::BITS))
}

fn shrx<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (value, count) = sources::<T>(core, op)?;
    Dst::write::<T>(core, op, value >> (count as u32 % T::BITS))
}
