//! Near jumps, calls and returns.

use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use x86::Gpr::{RCX, RSP};
use x86::{Linear, Sreg};

use super::place::{First, Source};
use super::{condition, operand_size};
use crate::arch::RIP;
use crate::core::Core;
use crate::fault::{GP, Result, require};
use crate::op::{Handler, Op};
use crate::retired::BranchKind;
use crate::status::Status;
use crate::word::{Word, mask, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    let size = match instruction.op0_kind() {
        OpKind::NearBranch16 => 2,
        OpKind::NearBranch32 => 4,
        OpKind::NearBranch64 => 8,
        _ => return decode_indirect(instruction, op),
    };
    op.imm = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
    let (kind, handler) = match instruction.mnemonic() {
        Mnemonic::Jmp => (BranchKind::Jump, sized!(size, jump, false)),
        Mnemonic::Call => (BranchKind::Call, sized!(size, call, false)),
        _ => (BranchKind::Conditional, decode_conditional(instruction, op, size)?),
    };
    op.branch = Some(kind);
    Some(handler)
}

fn decode_indirect(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    let (kind, handler) = if instruction.mnemonic() == Mnemonic::Ret {
        let size = instruction.stack_pointer_increment() - op.imm as i32;
        (BranchKind::Return, sized!(size, ret))
    } else if instruction.is_jmp_near_indirect() {
        (BranchKind::IndirectJump, sized!(operand_size(instruction, 0), jump, true))
    } else if instruction.is_call_near_indirect() {
        (BranchKind::IndirectCall, sized!(operand_size(instruction, 0), call, true))
    } else {
        return None;
    };
    op.branch = Some(kind);
    Some(handler)
}

fn decode_conditional(instruction: &Instruction, op: &mut Op, size: u8) -> Option<Handler> {
    if instruction.is_jcc_short_or_near() {
        op.aux = condition(instruction);
        macro_rules! by_condition {
            ($($condition:literal)*) => { [$(jcc_64::<$condition> as Handler),*] };
        }
        let in_64_bit_mode = by_condition!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        return Some(if size == 8 { in_64_bit_mode[op.aux as usize] } else { sized!(size, jcc) });
    }
    let handler = match instruction.mnemonic() {
        Mnemonic::Loop => sized!(size, count_down, true, true),
        Mnemonic::Loope => sized!(size, count_down, true, false),
        Mnemonic::Loopne => sized!(size, count_down, false, true),
        _ if instruction.is_jcx_short() => sized!(size, jrcxz),
        _ => return None,
    };
    op.address_size = counter_size(instruction.code());
    Some(handler)
}

/// Whether a LOOP or JRCXZ looks at CX, ECX or RCX, in bytes.
fn counter_size(code: Code) -> u8 {
    use Code::*;
    match code {
        Loop_rel8_16_CX | Loope_rel8_16_CX | Loopne_rel8_16_CX | Jcxz_rel8_16 => 2,
        Loop_rel8_32_CX | Loope_rel8_32_CX | Loopne_rel8_32_CX | Jcxz_rel8_32 => 2,
        Loop_rel8_16_RCX | Loope_rel8_16_RCX | Loopne_rel8_16_RCX | Jrcxz_rel8_16 => 8,
        Loop_rel8_64_RCX | Loope_rel8_64_RCX | Loopne_rel8_64_RCX | Jrcxz_rel8_64 => 8,
        _ => 4,
    }
}

/// Faults unless `offset` can be fetched from. A relative 64-bit branch faults on the fetch.
#[inline(always)]
fn checked<T: Word, const INDIRECT: bool>(core: &Core, offset: u64) -> Result<u64> {
    let valid = if T::BYTES == 8 {
        !INDIRECT || Linear(offset).is_canonical()
    } else {
        core.arch.bitness() == 64 || offset <= core.arch.sys.segments[Sreg::CS].limit.into()
    };
    require(valid, GP).map(|()| offset)
}

#[inline(always)]
fn target<T: Word, const INDIRECT: bool>(core: &mut Core, op: &Op) -> Result<u64> {
    let offset = if INDIRECT {
        First::read::<T>(core, op)?
    } else {
        core.arch.regs[RIP].wrapping_add(op.imm) & T::MASK
    };
    checked::<T, INDIRECT>(core, offset)
}

#[inline(always)]
fn jump<T: Word, const INDIRECT: bool>(core: &mut Core, op: &Op) -> Result {
    core.arch.regs[RIP] = target::<T, INDIRECT>(core, op)?;
    Ok(())
}

fn call<T: Word, const INDIRECT: bool>(core: &mut Core, op: &Op) -> Result {
    let target = target::<T, INDIRECT>(core, op)?;
    core.push::<T>(core.arch.regs[RIP])?;
    core.arch.regs[RIP] = target;
    Ok(())
}

fn ret<T: Word>(core: &mut Core, op: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    let target = core.pop_at::<T>(&mut pointer)?;
    core.arch.regs[RIP] = checked::<T, true>(core, target)?;
    core.set_stack_pointer(pointer.wrapping_add(op.imm));
    Ok(())
}

#[inline(always)]
fn jump_if<T: Word>(core: &mut Core, op: &Op, taken: bool) -> Result {
    core.flight.taken = taken;
    if taken { jump::<T, false>(core, op) } else { Ok(()) }
}

fn jcc_64<const CONDITION: u8>(core: &mut Core, op: &Op) -> Result {
    jump_if::<u64>(core, op, core.arch.status.holds(CONDITION))
}

fn jcc<T: Word>(core: &mut Core, op: &Op) -> Result {
    jump_if::<T>(core, op, core.arch.status.holds(op.aux))
}

fn jrcxz<T: Word>(core: &mut Core, op: &Op) -> Result {
    jump_if::<T>(core, op, core.arch.regs[RCX] & mask(op.address_size) == 0)
}

/// LOOP, LOOPE and LOOPNE, by the values of ZF for which they go on.
fn count_down<T: Word, const IF_ZF: bool, const IF_NZ: bool>(core: &mut Core, op: &Op) -> Result {
    let count = core.arch.regs[RCX].wrapping_sub(1) & mask(op.address_size);
    let goes_on = if core.arch.status.has(Status::ZF) { IF_ZF } else { IF_NZ };
    jump_if::<T>(core, op, count != 0 && goes_on)?;
    core.arch.set_gpr_sized(RCX, op.address_size, count);
    Ok(())
}
