//! Far jumps, calls and returns, software interrupts and IRET.
//!
//! Call gates and task switches are not implemented, and say so.

use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use x86::Gpr::RSP;
use x86::selector::{rpl, without_rpl};
use x86::{Attributes, Dr6, Kind, Linear, Rflags, Segment, Sreg, Vector};

use super::alone;
use super::flags::restore_flags;
use crate::arch::RIP;
use crate::core::Core;
use crate::descriptor::bad_selector;
use crate::fault::{Fault, GP, Result, require};
use crate::interrupt::{Event, Origin};
use crate::nested::{Cause, TaskSource};
use crate::op::{Handler, MEMORY, Op};
use crate::retired::{BranchKind, Effect};
use crate::status::Status;
use crate::virtual_8086::DATA_SEGMENTS;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let handler: Handler = match instruction.mnemonic() {
        Jmp | Call => {
            let size = match instruction.op0_kind() {
                OpKind::FarBranch16 => 2,
                OpKind::FarBranch32 => 4,
                _ => instruction.memory_size().size() - size_of::<u16>(),
            };
            if instruction.op0_kind() != OpKind::Memory {
                let selector = u64::from(instruction.far_branch_selector());
                op.imm = selector << 32 | u64::from(instruction.far_branch32());
            }
            match instruction.mnemonic() {
                Jmp => sized!(size, transfer, false),
                _ => sized!(size, transfer, true),
            }
        }
        Retf => sized!((instruction.stack_pointer_increment() - op.imm as i32) / 2, retf),
        Iret => iret::<u16>,
        Iretd => iret::<u32>,
        Iretq => iret::<u64>,
        Int => int,
        Int3 => |core, _| trap(core, Event::new(Vector::BP, Origin::Trap)),
        Into => into,
        _ if instruction.code() == Code::Int1 => int1,
        _ => return None,
    };
    op.branch = Some(BranchKind::Far);
    Some(alone(op, handler))
}

/// The selector and offset in a memory operand.
pub(super) fn far_pointer<T: Word>(core: &mut Core, op: &Op) -> Result<(u16, u64)> {
    let mut bytes = [0; 16];
    core.load_bytes(op, &mut bytes[..T::BYTES + 2])?;
    let pointer = u128::from_le_bytes(bytes);
    Ok(((pointer >> T::BITS) as u16, pointer as u64 & T::MASK))
}

fn transfer<T: Word, const CALL: bool>(core: &mut Core, op: &Op) -> Result {
    let (selector, offset) = if op.dst == MEMORY {
        far_pointer::<T>(core, op)?
    } else {
        ((op.imm >> 32) as u16, op.imm & T::MASK)
    };
    let code = if core.arch.protected_mode() {
        let target = core.descriptor(selector)?;
        let source = if CALL { TaskSource::Call } else { TaskSource::Jump };
        match target.kind() {
            _ if !target.is_visible(core.arch.cpl()) => {}
            Kind::CALL_GATE => return Err(Fault::Unimplemented),
            _ if core.arch.long_mode() => {}
            Kind::CALL_GATE_16 => return Err(Fault::Unimplemented),
            Kind::TASK_GATE => {
                let absent = Fault::SegmentNotPresent(without_rpl(selector));
                require(target.has(Attributes::P), absent)?;
                // A task gate has its selector where a segment has its base.
                return core.switch_task(target.base as u16, source);
            }
            Kind::TSS | Kind::TSS_16 => return core.switch_task(selector, source),
            _ => {}
        }
        require(
            target.is_conforming() || rpl(selector) <= core.arch.cpl(),
            bad_selector(selector),
        )?;
        core.code_segment(target, core.arch.cpl())?
    } else {
        core.arch.sys.segments[Sreg::CS].in_real_mode(selector)
    };
    let offset = core.entry_point(&code, offset)?;
    if CALL {
        let mut pointer = core.arch.regs[RSP];
        core.push_at::<T>(&mut pointer, core.arch.sys.segments[Sreg::CS].selector.into())?;
        core.push_at::<T>(&mut pointer, core.arch.regs[RIP])?;
        core.set_stack_pointer(pointer);
    }
    core.enter_code(code, offset);
    Ok(())
}

fn retf<T: Word>(core: &mut Core, op: &Op) -> Result {
    far_return::<T>(core, false, op.imm)
}

fn iret<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Iret)?;
    // Even an IRET that faults ends NMI blocking.
    core.flight.unblocked_nmis =
        core.iret_unblocks_nmis() && std::mem::take(&mut core.arch.sys.nmi_blocked);
    if core.arch.protected_mode() && core.arch.rflags.has(Rflags::NT) {
        require(!core.arch.long_mode(), GP)?;
        let link = core.read_system::<u16>(Linear(core.arch.sys.tr.base))?;
        return core.switch_task(link, TaskSource::Iret);
    }
    core.arch.require_flags(T::BYTES)?;
    far_return::<T>(core, true, 0).map(|()| core.flight.unblocked_nmis = false)
}

/// RETF, which drops `released` bytes of parameters, or IRET.
fn far_return<T: Word>(core: &mut Core, is_iret: bool, released: u64) -> Result {
    let mut pointer = core.arch.regs[RSP];
    let offset = core.pop_at::<T>(&mut pointer)?;
    let selector = core.pop_at::<T>(&mut pointer)? as u16;
    let flags = if is_iret { Some(Rflags(core.pop_at::<T>(&mut pointer)?)) } else { None };
    pointer = pointer.wrapping_add(released);

    let (mut code, mut stack) = (core.arch.sys.segments[Sreg::CS].in_real_mode(selector), None);
    let old_cpl = core.arch.cpl();
    let is_monitor = core.arch.protected_mode() && old_cpl == 0;
    if let Some(flags) = flags.filter(|flags| flags.has(Rflags::VM))
        && is_monitor
        && !core.arch.long_mode()
    {
        return core.return_to_virtual_8086((selector, offset), flags, pointer);
    }
    if core.arch.protected_mode() {
        let cpl = rpl(selector);
        require(cpl >= old_cpl, bad_selector(selector))?;
        let target = core.descriptor(selector)?;
        code = core.code_segment(target, cpl)?;
        if cpl > old_cpl || is_iret && core.arch.bitness() == 64 {
            let outer_pointer = core.pop_at::<T>(&mut pointer)?;
            let selector = core.pop_at::<T>(&mut pointer)? as u16;
            stack = Some(core.stack_segment(selector, cpl, core.is_64_bit_code(&code))?);
            pointer = outer_pointer.wrapping_add(released);
        }
    }
    let offset = core.entry_point(&code, offset)?;

    if let Some(flags) = flags {
        core.arch.check_popped_flags(flags)?;
        restore_flags(core, flags, T::MASK);
        let monitors = (Rflags::VIF | Rflags::VIP).when(is_monitor) & Rflags(T::MASK);
        core.arch.rflags = core.arch.rflags & !monitors | flags & monitors;
    }
    let Some(stack) = stack else {
        core.set_stack_pointer(pointer);
        core.enter_code(code, offset);
        return Ok(());
    };
    core.arch.sys.segments[Sreg::SS] = stack;
    core.enter_code(code, offset);
    core.set_stack_pointer(pointer);
    if core.arch.cpl() > old_cpl {
        drop_inner_segments(core);
    }
    Ok(())
}

fn drop_inner_segments(core: &mut Core) {
    let cpl = core.arch.cpl();
    for register in DATA_SEGMENTS {
        let segment = &mut core.arch.sys.segments[register];
        if segment.has(Attributes::P) && !segment.is_conforming() && segment.dpl() < cpl {
            *segment = Segment { base: segment.base, ..Segment::null(0, 0) };
        }
    }
}

fn int(core: &mut Core, op: &Op) -> Result {
    core.intercept_instruction(Mnemonic::Int)?;
    let vector = Vector(op.imm as u8);
    require(!core.arch.is_iopl_sensitive() || core.redirects(vector)?, GP)?;
    software_interrupt(core, Event::new(vector, Origin::Int))
}

fn trap(core: &mut Core, event: Event) -> Result {
    core.intercept(Cause::Exception(event))?;
    software_interrupt(core, event)
}

fn software_interrupt(core: &mut Core, event: Event) -> Result {
    core.vector_to(event)?;
    (core.flight.single_step, core.records.effect) = (false, Some(Effect::SoftwareInterrupt));
    Ok(())
}

fn into(core: &mut Core, _: &Op) -> Result {
    core.flight.taken = core.arch.status.has(Status::OF);
    if core.flight.taken { trap(core, Event::new(Vector::OF, Origin::Trap)) } else { Ok(()) }
}

/// Unlike the others, it ignores the gate's DPL, and its #DB stands for any that a load of SS has
/// put off. A second would overwrite the first one's frame on an interrupt stack.
fn int1(core: &mut Core, _: &Op) -> Result {
    trap(core, Event::new(Vector::DB, Origin::Int1)).map_err(Fault::external)?;
    core.arch.sys.pending_debug = Dr6::NONE;
    Ok(())
}
