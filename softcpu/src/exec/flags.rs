//! The instructions that work on RFLAGS itself.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::{RAX, RSP};
use x86::{Rflags, Shadow};

use super::alone;
use crate::core::Core;
use crate::fault::{GP, Result, require};
use crate::op::{HIGH_BYTE, Handler, Op};
use crate::status::Status;
use crate::word::{Word, sized};

const AH: u8 = RAX as u8 | HIGH_BYTE;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || instruction.stack_pointer_increment().abs();
    Some(match instruction.mnemonic() {
        Clc => |core, _| set_carry(core, false),
        Stc => |core, _| set_carry(core, true),
        Cmc => |core, _| set_carry(core, !core.arch.status.carry()),
        Cld => set_direction::<false>,
        Std => set_direction::<true>,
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
    core.arch.status = core.arch.status.with(Status::CF, carry);
    Ok(())
}

fn set_direction<const SET: bool>(core: &mut Core, _: &Op) -> Result {
    core.arch.rflags = core.arch.rflags & !Rflags::DF | Rflags::DF.when(SET);
    Ok(())
}

fn cli(core: &mut Core, _: &Op) -> Result {
    core.arch.rflags &= !core.arch.interrupt_flag()?;
    Ok(())
}

fn sti(core: &mut Core, _: &Op) -> Result {
    let flag = core.arch.interrupt_flag()?;
    if flag == Rflags::VIF {
        require(!core.arch.rflags.has(Rflags::VIP), GP)?;
    } else if !core.arch.rflags.has(Rflags::IF) {
        core.arch.sys.shadow = Shadow::Sti;
    }
    core.arch.rflags |= flag;
    Ok(())
}

fn lahf(core: &mut Core, _: &Op) -> Result {
    core.arch.set_gpr::<u8>(AH, core.arch.full_rflags().0);
    Ok(())
}

fn sahf(core: &mut Core, _: &Op) -> Result {
    core.arch.status = Status::from_rflags(
        Rflags(core.arch.gpr::<u8>(AH)) | core.arch.status.to_rflags() & Rflags::OF,
    );
    Ok(())
}

fn pushf<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Pushf)?;
    core.arch.require_flags(T::BYTES)?;
    core.push::<T>(core.arch.pushed_flags().0)
}

fn popf<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Popf)?;
    core.arch.require_flags(T::BYTES)?;
    let mut pointer = core.arch.regs[RSP];
    let value = Rflags(core.pop_at::<T>(&mut pointer)?);
    core.arch.check_popped_flags(value)?;
    core.set_stack_pointer(pointer);
    restore_flags(core, value & !Rflags::RF, T::MASK);
    Ok(())
}

/// Takes from `value` those flags within `width` that the current ring may change.
pub(super) fn restore_flags(core: &mut Core, value: Rflags, width: u64) {
    let mut changeable = Rflags::STATUS
        | Rflags::TF
        | Rflags::DF
        | Rflags::NT
        | Rflags::RF
        | Rflags::AC
        | Rflags::ID;
    if core.arch.cpl() <= core.arch.rflags.iopl() {
        changeable |= Rflags::IF;
    }
    if core.arch.cpl() == 0 {
        changeable |= Rflags::IOPL;
    }
    changeable &= Rflags(width);
    core.arch.set_rflags(core.arch.full_rflags() & !changeable | value & changeable);
    if core.arch.is_iopl_sensitive() {
        let flags = &mut core.arch.rflags;
        *flags = *flags & !Rflags::VIF | Rflags::VIF.when(value.has(Rflags::IF));
    }
}
