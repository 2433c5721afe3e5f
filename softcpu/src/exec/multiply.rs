//! Multiplication and division.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::{RAX, RDX};

use super::operand_size;
use super::place::{Dst, First, Second, Source, Target};
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::op::{HIGH_BYTE, Handler, Op};
use crate::status::Status;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, _: &mut Op) -> Option<Handler> {
    let size = || operand_size(instruction, 0);
    Some(match (instruction.mnemonic(), instruction.op_count()) {
        (Mnemonic::Mul, _) => sized!(size(), widening, false),
        (Mnemonic::Imul, 1) => sized!(size(), widening, true),
        (Mnemonic::Imul, 2) => sized!(size(), truncating, false),
        (Mnemonic::Imul, _) => sized!(size(), truncating, true),
        (Mnemonic::Div, _) => sized!(size(), div),
        (Mnemonic::Idiv, _) => sized!(size(), idiv),
        _ => return None,
    })
}

/// The register with the upper half of a double-width value: AH or a part of RDX.
fn upper<T: Word>() -> u8 {
    if T::BYTES == 1 { RAX as u8 | HIGH_BYTE } else { RDX as u8 }
}

fn set_halves<T: Word>(core: &mut Core, low: u64, high: u64) {
    core.arch.set_gpr::<T>(RAX as u8, low);
    core.arch.set_gpr::<T>(upper::<T>(), high);
}

fn signed_product<T: Word>(a: u64, b: u64) -> (u128, bool) {
    let product = i128::from(T::signed(a)) * i128::from(T::signed(b));
    (product as u128, product != T::signed(product as u64).into())
}

fn widening<T: Word, const SIGNED: bool>(core: &mut Core, op: &Op) -> Result {
    let (a, b) = (First::read::<T>(core, op)?, core.arch.gpr::<T>(RAX as u8));
    let (product, overflow) = if SIGNED {
        signed_product::<T>(a, b)
    } else {
        let product = u128::from(a) * u128::from(b);
        (product, product >> T::BITS != 0)
    };
    set_halves::<T>(core, product as u64, (product >> T::BITS) as u64);
    core.arch.status = Status(0).with(Status::CF | Status::OF, overflow);
    Ok(())
}

fn truncating<T: Word, const BY_IMMEDIATE: bool>(core: &mut Core, op: &Op) -> Result {
    let a = Second::read::<T>(core, op)?;
    let b = if BY_IMMEDIATE { op.imm } else { core.arch.gpr::<T>(op.dst) };
    let (product, overflow) = signed_product::<T>(a, b);
    core.arch.status = Status(0).with(Status::CF | Status::OF, overflow);
    Dst::write::<T>(core, op, product as u64)
}

fn div<T: Word>(core: &mut Core, op: &Op) -> Result {
    let divisor = First::read::<T>(core, op)?;
    let high = core.arch.gpr::<T>(upper::<T>());
    require(high < divisor, Fault::DivideError)?;
    let dividend = u128::from(high) << T::BITS | u128::from(core.arch.gpr::<T>(RAX as u8));
    let divisor = u128::from(divisor);
    set_halves::<T>(core, (dividend / divisor) as u64, (dividend % divisor) as u64);
    core.arch.status = Status(0);
    Ok(())
}

fn idiv<T: Word>(core: &mut Core, op: &Op) -> Result {
    let divisor = i128::from(T::signed(First::read::<T>(core, op)?));
    let high = i128::from(T::signed(core.arch.gpr::<T>(upper::<T>())));
    let dividend = high << T::BITS | i128::from(core.arch.gpr::<T>(RAX as u8));
    let quotient = dividend.checked_div(divisor).ok_or(Fault::DivideError)?;
    require(quotient == T::signed(quotient as u64).into(), Fault::DivideError)?;
    set_halves::<T>(core, quotient as u64, (dividend % divisor) as u64);
    core.arch.status = Status(0);
    Ok(())
}
