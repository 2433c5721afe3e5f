//! The instructions that work on RFLAGS itself.

use iced_x86::{Instruction, Mnemonic};

use super::alone;
use crate::core::Core;
use crate::fault::{GP, Result, require};
use crate::op::{HIGH_BYTE, Handler, Op};
use crate::state::gpr::{RAX, RSP};
use crate::state::rflags::{AC, DF, ID, IF, IOPL, NT, OF, RF, STATUS, TF, VM};
use crate::status::Status;
use crate::word::{Word, sized};

const AH: u8 = RAX as u8 | HIGH_BYTE;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || instruction.stack_pointer_increment().abs();
    Some(match instruction.mnemonic() {
        Clc => |core, _| set_carry(core, false),
        Stc => |core, _| set_carry(core, true),
        Cmc => |core, _| set_carry(core, !core.status.carry()),
        Cld => set_direction::<0>,
        Std => set_direction::<DF>,
        Cli => cli,
        Sti => alone(op, sti),
        Lahf => lahf,
        Sahf => sahf,
        Pushf | Pushfd | Pushfq => sized!(size(), pushf),
        Popf | Popfd | Popfq => alone(op, sized!(size(), popf)),
        _ => return None,
    })
}

fn set_carry(core: &mut Core, carry: bool) -> Result {
    core.status = core.status.with(Status::CF, carry);
    Ok(())
}

fn set_direction<const VALUE: u64>(core: &mut Core, _: &Op) -> Result {
    core.rflags = core.rflags & !DF | VALUE;
    Ok(())
}

fn cli(core: &mut Core, _: &Op) -> Result {
    require(core.cpl() <= core.iopl(), GP)?;
    core.rflags &= !IF;
    Ok(())
}

fn sti(core: &mut Core, _: &Op) -> Result {
    require(core.cpl() <= core.iopl(), GP)?;
    core.sys.interrupt_shadow = core.rflags & IF == 0;
    core.rflags |= IF;
    Ok(())
}

fn lahf(core: &mut Core, _: &Op) -> Result {
    core.set_gpr::<u8>(AH, core.full_rflags());
    Ok(())
}

fn sahf(core: &mut Core, _: &Op) -> Result {
    core.status = Status::from_rflags(core.gpr::<u8>(AH) | core.status.to_rflags() & OF);
    Ok(())
}

fn pushf<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.push::<T>(core.full_rflags() & !(RF | VM))
}

fn popf<T: Word>(core: &mut Core, _: &Op) -> Result {
    let mut pointer = core.regs[RSP];
    let value = core.pop_at::<T>(&mut pointer)?;
    core.set_stack_pointer(pointer);
    restore_flags(core, value & !RF, T::MASK);
    Ok(())
}

/// Takes from `value` those flags within `width` that the current ring may change.
pub(super) fn restore_flags(core: &mut Core, value: u64, width: u64) {
    let mut changeable = STATUS | TF | DF | NT | RF | AC | ID;
    if core.cpl() <= core.iopl() {
        changeable |= IF;
    }
    if core.cpl() == 0 {
        changeable |= IOPL;
    }
    changeable &= width;
    core.set_rflags(core.full_rflags() & !changeable | value & changeable);
}
