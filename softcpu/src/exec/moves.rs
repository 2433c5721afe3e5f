//! Moves, exchanges, conversions, and the hints that do nothing here.

use iced_x86::{Code, ConditionCode, FlowControl, Instruction, Mnemonic, OpKind};
use x86::Gpr::{RAX, RDX};
use x86::{Linear, Sreg};

use super::place::{Dst, First, Mem, Second, Source, Src, Target, two_operands};
use super::{condition, nothing, operand_size};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, MEMORY, Op};
use crate::retired::AccessKind;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || operand_size(instruction, 0);
    Some(match instruction.mnemonic() {
        Mov if names_system_register(instruction) => return None,
        Mov if instruction.memory_displ_size() == 8 && op.base == crate::arch::ZERO as u8 => {
            return Some(decode_absolute(instruction, op));
        }
        Mov | Movnti => two_operands!(op, size(), mov),
        Movzx | Movsx | Movsxd => {
            let signed = instruction.mnemonic() != Movzx;
            match (operand_size(instruction, 1), signed) {
                (1, false) => sized!(size(), extend, u8, false),
                (1, true) => sized!(size(), extend, u8, true),
                (2, false) => sized!(size(), extend, u16, false),
                (2, true) => sized!(size(), extend, u16, true),
                _ => sized!(size(), extend, u32, true),
            }
        }
        Lea => sized!(size(), lea),
        Xchg => sized!(size(), xchg),
        Bswap => sized!(size(), bswap),
        Movbe => sized!(size(), movbe),
        Cbw => widen_accumulator::<u16, u8>,
        Cwde => widen_accumulator::<u32, u16>,
        Cdqe => widen_accumulator::<u64, u32>,
        Cwd => spread_sign::<u16>,
        Cdq => spread_sign::<u32>,
        Cqo => spread_sign::<u64>,
        Xlatb => xlat,
        // CLWB may keep the line, but does not on the first processors that have it.
        Clflush | Clflushopt | Clwb => {
            op.traits &= !Op::LOADS;
            clflush
        }
        Lfence | Mfence | Sfence => nothing,
        _ if is_hint(instruction) => nothing,
        _ if instruction.condition_code() != ConditionCode::None
            && instruction.flow_control() == FlowControl::Next =>
        {
            op.aux = condition(instruction);
            match instruction.op_count() {
                1 => setcc,
                _ if instruction.op0_register().is_gpr() => sized!(size(), cmovcc),
                _ => return None,
            }
        }
        _ => return None,
    })
}

/// Whether this lies in the opcode space that a processor without the feature runs as a NOP.
pub(crate) fn is_hint(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Nop | Reservednop
            | Endbr32
            | Endbr64
            | Rdsspd
            | Rdsspq
            | Cldemote
            | Prefetch
            | Prefetchw
            | Prefetchwt1
            | Prefetchnta
            | Prefetcht0
            | Prefetcht1
            | Prefetcht2
            | Prefetchit0
            | Prefetchit1
    )
}

fn names_system_register(instruction: &Instruction) -> bool {
    (0..2)
        .any(|i| instruction.op_kind(i) == OpKind::Register && !instruction.op_register(i).is_gpr())
}

/// Only the accumulator's forms of MOV can have an offset too wide for [`Op::displacement`].
fn decode_absolute(instruction: &Instruction, op: &mut Op) -> Handler {
    use Code::*;
    let size = operand_size(instruction, 0);
    match instruction.code() {
        Mov_AL_moffs8 | Mov_AX_moffs16 | Mov_EAX_moffs32 | Mov_RAX_moffs64 | Mov_moffs8_AL
        | Mov_moffs16_AX | Mov_moffs32_EAX | Mov_moffs64_RAX => {
            op.imm = instruction.memory_displacement64();
            sized!(size, mov_absolute)
        }
        _ => two_operands!(op, size, mov),
    }
}

fn mov<T: Word, D: Target, S: Source>(core: &mut Core, op: &Op) -> Result {
    let value = S::read::<T>(core, op)?;
    D::write::<T>(core, op, value)
}

fn mov_absolute<T: Word>(core: &mut Core, op: &Op) -> Result {
    let linear = core.segmented(op.segment, op.imm, T::BYTES, op.dst == MEMORY)?;
    if op.dst == MEMORY {
        return core.write(linear, T::truncate(core.arch.regs[RAX]));
    }
    let value = core.read::<T>(linear)?;
    Dst::write::<T>(core, op, value.zero_extend())
}

fn extend<T: Word, From: Word, const SIGNED: bool>(core: &mut Core, op: &Op) -> Result {
    let value =
        if op.src == MEMORY { Mem::read::<From>(core, op)? } else { Src::read::<From>(core, op)? };
    Dst::write::<T>(core, op, if SIGNED { From::signed(value) as u64 } else { value })
}

fn lea<T: Word>(core: &mut Core, op: &Op) -> Result {
    Dst::write::<T>(core, op, core.offset(op))
}

fn xchg<T: Word>(core: &mut Core, op: &Op) -> Result {
    let old = First::read_for_write::<T>(core, op)?;
    First::write::<T>(core, op, core.arch.gpr::<T>(op.src))?;
    core.arch.set_gpr::<T>(op.src, old);
    Ok(())
}

/// The result for 16 bits is undefined, and zero on real processors.
fn bswap<T: Word>(core: &mut Core, op: &Op) -> Result {
    let swapped = core.arch.gpr::<T>(op.dst).swap_bytes() >> (64 - T::BITS);
    Dst::write::<T>(core, op, if T::BYTES == 2 { 0 } else { swapped })
}

fn movbe<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = Second::read::<T>(core, op)?;
    First::write::<T>(core, op, value.swap_bytes() >> (64 - T::BITS))
}

fn widen_accumulator<T: Word, From: Word>(core: &mut Core, _: &Op) -> Result {
    core.arch.set_gpr::<T>(RAX as u8, From::signed(core.arch.regs[RAX]) as u64);
    Ok(())
}

fn spread_sign<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.arch.set_gpr::<T>(RDX as u8, (T::signed(core.arch.regs[RAX]) >> 63) as u64);
    Ok(())
}

fn xlat(core: &mut Core, op: &Op) -> Result {
    let displacement = core.arch.gpr::<u8>(RAX as u8) as i32;
    let value = core.load::<u8>(&Op { index: crate::arch::ZERO as u8, displacement, ..*op })?;
    core.arch.set_gpr::<u8>(RAX as u8, value.into());
    Ok(())
}

fn clflush(core: &mut Core, op: &Op) -> Result {
    // Unlike a load, it may name an execute-only segment.
    let (code, offset) = (&core.arch.sys.segments[Sreg::CS], core.offset(op));
    let in_code = core.arch.bitness() != 64 && op.segment == Sreg::CS;
    let linear = if in_code && code.contains(offset, 1) {
        (Linear(code.base) + offset).wrapped_to_32_bits()
    } else {
        core.address(op, 1, false)?
    };
    let physical = core.data_address(linear, false, core.arch.privilege())?;
    core.trace_access(linear, physical, AccessKind::Flush);
    Ok(())
}

fn setcc(core: &mut Core, op: &Op) -> Result {
    First::write::<u8>(core, op, core.arch.status.holds(op.aux).into())
}

/// The source is read and the destination written, whatever the condition.
fn cmovcc<T: Word>(core: &mut Core, op: &Op) -> Result {
    let source = Second::read::<T>(core, op)?;
    let value = if core.arch.status.holds(op.aux) { source } else { core.arch.gpr::<T>(op.dst) };
    Dst::write::<T>(core, op, value)
}
