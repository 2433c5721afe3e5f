//! Shifts and rotates. OF is defined for a count of one only, and a count of zero keeps the flags.

use iced_x86::{Instruction, Mnemonic, OpKind};
use x86::Gpr::RCX;

use super::operand_size;
use super::place::{Dst, First, Target};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, MEMORY, Op};
use crate::status::Status;
use crate::word::{Word, sized};

const ROL: u8 = 0;
const ROR: u8 = 1;
const RCL: u8 = 2;
const RCR: u8 = 3;
const SHL: u8 = 4;
const SHR: u8 = 5;
const SAR: u8 = 6;
const SHLD: u8 = 7;
const SHRD: u8 = 8;

/// In [`Op::aux`]: the count is in CL.
const BY_CL: u8 = 1;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    macro_rules! handler {
        ($operation:tt) => {
            if op.dst == MEMORY {
                sized!(operand_size(instruction, 0), shift, First, $operation)
            } else {
                sized!(operand_size(instruction, 0), shift, Dst, $operation)
            }
        };
    }
    let handler = match instruction.mnemonic() {
        Rol => handler!(ROL),
        Ror => handler!(ROR),
        Rcl => handler!(RCL),
        Rcr => handler!(RCR),
        Shl | Sal => handler!(SHL),
        Shr => handler!(SHR),
        Sar => handler!(SAR),
        Shld => handler!(SHLD),
        Shrd => handler!(SHRD),
        _ => return None,
    };
    if instruction.op_kind(instruction.op_count() - 1) == OpKind::Register {
        op.aux = BY_CL;
    }
    Some(handler)
}

fn shift<T: Word, D: Target, const OPERATION: u8>(core: &mut Core, op: &Op) -> Result {
    let count = if op.aux == BY_CL { core.arch.regs[RCX] } else { op.imm } as u32;
    let count = count & if T::BITS == 64 { 63 } else { 31 };
    let value = D::read_for_write::<T>(core, op)?;
    if count == 0 {
        return D::write::<T>(core, op, value);
    }
    let fill = if OPERATION == SHLD || OPERATION == SHRD { core.arch.gpr::<T>(op.src) } else { 0 };
    let (result, carry) = shifted::<T, OPERATION>(value, fill, count, core.arch.status.carry());
    D::write::<T>(core, op, result)?;
    let others = if OPERATION <= RCR { core.arch.status } else { Status::of_result::<T>(result) };
    let sign_changed = (value ^ result) & T::SIGN != 0;
    core.arch.status = others.with(Status::CF, carry).with(Status::OF, count == 1 && sign_changed);
    Ok(())
}

/// The result, perhaps with bits above `T`, and the new carry. `count` is not zero.
#[inline(always)]
fn shifted<T: Word, const OPERATION: u8>(
    value: u64,
    fill: u64,
    count: u32,
    carry: bool,
) -> (u64, bool) {
    let bits = T::BITS;
    match OPERATION {
        ROL | ROR => {
            let left = if OPERATION == ROL { count } else { 64 - count } % bits;
            let result = value << left | value >> ((bits - left) % bits);
            (result, result & if OPERATION == ROL { 1 } else { T::SIGN } != 0)
        }
        RCL | RCR => {
            let ring = u128::from(carry) << bits | u128::from(value);
            let count = count % (bits + 1);
            let left = if OPERATION == RCL { count } else { bits + 1 - count };
            let rotated = ring << left | ring >> (bits + 1 - left);
            (rotated as u64, rotated >> bits & 1 != 0)
        }
        SHL => (value << count, value << (count - 1) & T::SIGN != 0),
        SHR => (value >> count, value >> (count - 1) & 1 != 0),
        SAR => ((T::signed(value) >> count) as u64, T::signed(value) >> (count - 1) & 1 != 0),
        SHLD => {
            let pair = (u128::from(value) << bits | u128::from(fill)) << (count - 1);
            ((pair >> (bits - 1)) as u64, pair >> (2 * bits - 1) & 1 != 0)
        }
        _ => {
            let pair = (u128::from(fill) << bits | u128::from(value)) >> (count - 1);
            ((pair >> 1) as u64, pair & 1 != 0)
        }
    }
}
