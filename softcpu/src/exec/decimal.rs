//! Decimal arithmetic and the other instructions that 64-bit mode dropped.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::RAX;

use super::operand_size;
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::op::{HIGH_BYTE, Handler, Op};
use crate::status::Status;
use crate::word::Word;

const AL: u8 = RAX as u8;
const AH: u8 = AL | HIGH_BYTE;

pub(super) fn decode(instruction: &Instruction, _: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        Daa => adjust_packed::<true>,
        Das => adjust_packed::<false>,
        Aaa => adjust_unpacked::<true>,
        Aas => adjust_unpacked::<false>,
        Aam => aam,
        Aad => aad,
        Salc => salc,
        Bound if operand_size(instruction, 0) == 2 => bound::<u16>,
        Bound => bound::<u32>,
        _ => return None,
    })
}

fn low_digit_is_off(core: &Core) -> bool {
    core.arch.gpr::<u8>(AL) & 0xF > 9 || core.arch.status.has(Status::AF)
}

fn apply<const ADD: bool>(value: u64, correction: u64) -> u64 {
    if ADD { value + correction } else { value.wrapping_sub(correction) }
}

fn adjust_packed<const ADD: bool>(core: &mut Core, _: &Op) -> Result {
    let value = core.arch.gpr::<u8>(AL);
    let (low, high) = (low_digit_is_off(core), value > 0x99 || core.arch.status.carry());
    let result = apply::<ADD>(value, u64::from(low) * 0x06 + u64::from(high) * 0x60);
    core.arch.set_gpr::<u8>(AL, result);
    let carry = high || !ADD && low && value < 6;
    core.arch.status =
        Status::of_result::<u8>(result).with(Status::AF, low).with(Status::CF, carry);
    Ok(())
}

fn adjust_unpacked<const ADD: bool>(core: &mut Core, _: &Op) -> Result {
    let off = low_digit_is_off(core);
    let result = apply::<ADD>(core.arch.gpr::<u16>(AL), u64::from(off) * 0x106);
    core.arch.set_gpr::<u16>(AL, result & 0xFF0F);
    core.arch.status = Status(0).with(Status::AF | Status::CF, off);
    Ok(())
}

fn aam(core: &mut Core, op: &Op) -> Result {
    let (value, base) = (core.arch.gpr::<u8>(AL), op.imm);
    require(base != 0, Fault::DivideError)?;
    core.arch.set_gpr::<u16>(AL, (value / base) << 8 | (value % base));
    core.arch.status = Status::of_result::<u8>(value % base);
    Ok(())
}

fn aad(core: &mut Core, op: &Op) -> Result {
    let result = (core.arch.gpr::<u8>(AL) + core.arch.gpr::<u8>(AH) * op.imm) & 0xFF;
    core.arch.set_gpr::<u16>(AL, result);
    core.arch.status = Status::of_result::<u8>(result);
    Ok(())
}

fn salc(core: &mut Core, _: &Op) -> Result {
    core.arch.set_gpr::<u8>(AL, u64::from(core.arch.status.carry()) * 0xFF);
    Ok(())
}

fn bound<T: Word>(core: &mut Core, op: &Op) -> Result
where
    [T; 2]: vm_memory::ByteValued,
{
    let [low, high] = core.load::<[T; 2]>(op)?.map(|bound| T::signed(bound.zero_extend()));
    require((low..=high).contains(&T::signed(core.arch.gpr::<T>(op.dst))), Fault::BoundRange)
}
