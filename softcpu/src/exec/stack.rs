//! Pushes, pops and stack frames.

use iced_x86::{Code, Instruction, Mnemonic};
use x86::Gpr::{RBP, RSP};

use super::place::{Dst, Imm, Mem, Source, Target};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, IMMEDIATE, MEMORY, Op};
use crate::word::{Word, mask, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || instruction.stack_pointer_increment().abs();
    Some(match instruction.mnemonic() {
        Push | Pop if instruction.op0_register().is_segment_register() => return None,
        Push => match op.dst {
            MEMORY => sized!(size(), push, Mem),
            IMMEDIATE => sized!(size(), push, Imm),
            _ => sized!(size(), push, Dst),
        },
        Pop if op.dst == MEMORY => sized!(size(), pop_memory),
        Pop => sized!(size(), pop),
        Pusha | Pushad => sized!(size() / 8, push_all),
        Popa | Popad => sized!(size() / 8, pop_all),
        Enter => {
            op.aux = instruction.immediate8_2nd() % 32;
            if op.aux > 1 {
                // It may overwrite the links that it copies, so a fault must not run it twice.
                op.traits |= Op::ALONE;
            }
            sized!(frame_pointer_size(instruction), enter)
        }
        Leave => sized!(frame_pointer_size(instruction), leave),
        _ => return None,
    })
}

/// Not from `Instruction::op_code`, whose first call spends milliseconds on a table.
fn frame_pointer_size(instruction: &Instruction) -> u8 {
    match instruction.code() {
        Code::Enterw_imm16_imm8 | Code::Leavew => 2,
        Code::Enterd_imm16_imm8 | Code::Leaved => 4,
        _ => 8,
    }
}

fn push<T: Word, S: Source>(core: &mut Core, op: &Op) -> Result {
    let value = S::read::<T>(core, op)?;
    core.push::<T>(value)
}

fn pop<T: Word>(core: &mut Core, op: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    let value = core.pop_at::<T>(&mut pointer)?;
    core.set_stack_pointer(pointer);
    Dst::write::<T>(core, op, value)
}

/// An address based on the stack pointer sees it after the pop.
fn pop_memory<T: Word>(core: &mut Core, op: &Op) -> Result {
    let before = core.arch.regs[RSP];
    let mut pointer = before;
    let value = core.pop_at::<T>(&mut pointer)?;
    core.set_stack_pointer(pointer);
    Mem::write::<T>(core, op, value).inspect_err(|_| core.arch.regs[RSP] = before)
}

fn push_all<T: Word>(core: &mut Core, _: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    for number in 0..8 {
        core.push_at::<T>(&mut pointer, core.arch.regs[number])?;
    }
    core.set_stack_pointer(pointer);
    Ok(())
}

fn pop_all<T: Word>(core: &mut Core, _: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    let mut values = [0; 8];
    for value in values.iter_mut().rev() {
        *value = core.pop_at::<T>(&mut pointer)?;
    }
    for number in (0..8).filter(|&number| number != RSP as usize) {
        core.arch.set_gpr::<T>(number as u8, values[number]);
    }
    core.set_stack_pointer(pointer);
    Ok(())
}

fn enter<T: Word>(core: &mut Core, op: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    core.push_at::<T>(&mut pointer, core.arch.regs[RBP])?;
    let stack_mask = mask(core.stack_size());
    let frame = core.arch.regs[RSP] & !stack_mask | pointer & stack_mask;
    for level in 1..op.aux {
        let mut outer = core.arch.regs[RBP].wrapping_sub(u64::from(level) * T::BYTES as u64);
        let link = core.pop_at::<T>(&mut outer)?;
        core.push_at::<T>(&mut pointer, link)?;
    }
    if op.aux > 0 {
        core.push_at::<T>(&mut pointer, frame)?;
    }
    let pointer = pointer.wrapping_sub(op.imm);
    core.probe_write(core.stack_address::<T>(pointer, true)?, T::BYTES)?;
    core.arch.set_gpr::<T>(RBP as u8, frame);
    core.set_stack_pointer(pointer);
    Ok(())
}

fn leave<T: Word>(core: &mut Core, _: &Op) -> Result {
    let mut pointer = core.arch.regs[RBP];
    let frame = core.pop_at::<T>(&mut pointer)?;
    core.set_stack_pointer(pointer);
    core.arch.set_gpr::<T>(RBP as u8, frame);
    Ok(())
}
