//! Segment registers, descriptor-table registers, and questions about descriptors.

use iced_x86::{Code, Instruction, MemorySize, Mnemonic, Register};
use x86::Gpr::RSP;
use x86::selector::{self, is_null, rpl, without_rpl};
use x86::{Attributes, DescriptorTable, Kind, Linear, Segment, Shadow, Sreg};

use super::far::far_pointer;
use super::place::{First, Second, Source, Target};
use super::{alone, operand_size};
use crate::core::Core;
use crate::descriptor::bad_selector;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};
use crate::privilege::Privilege;
use crate::status::Status;
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || operand_size(instruction, 0);
    let stack_size = || instruction.stack_pointer_increment().abs();
    let mut far_load = |register: Register| {
        op.aux = register.number() as u8;
        sized!(size(), load_far_pointer)
    };
    let handler: Handler = match instruction.mnemonic() {
        Swapgs => return Some(swapgs),
        Mov if instruction.op1_register().is_segment_register() => {
            return Some(sized!(size(), store_selector));
        }
        Mov => mov_to_segment,
        Push => sized!(stack_size(), push_selector),
        Pop => sized!(stack_size(), pop_segment),
        Lds => far_load(Register::DS),
        Les => far_load(Register::ES),
        Lfs => far_load(Register::FS),
        Lgs => far_load(Register::GS),
        Lss => far_load(Register::SS),
        Lgdt | Lidt | Sgdt | Sidt => {
            let narrow = matches!(instruction.code(), Code::Lgdt_m1632_16 | Code::Lidt_m1632_16);
            op.imm = if narrow { 0xFF_FFFF } else { u64::MAX };
            op.aux = if instruction.memory_size() == MemorySize::Fword10 { 10 } else { 6 };
            match instruction.mnemonic() {
                Lgdt => {
                    |core, op| load_table(core, op, Lgdt).map(|table| core.arch.sys.gdtr = table)
                }
                Lidt => {
                    |core, op| load_table(core, op, Lidt).map(|table| core.arch.sys.idtr = table)
                }
                Sgdt => |core, op| store_table(core, op, Sgdt, core.arch.sys.gdtr),
                _ => |core, op| store_table(core, op, Sidt, core.arch.sys.idtr),
            }
        }
        Lldt => lldt,
        Ltr => ltr,
        Sldt => sized!(size(), store_system_selector, false),
        Str => sized!(size(), store_system_selector, true),
        Lar => sized!(size(), lar),
        Lsl => sized!(size(), lsl),
        Verr => |core, op| verify(core, op, Segment::is_readable),
        Verw => |core, op| verify(core, op, Segment::is_writable),
        Arpl => {
            // Whether it stores depends on its operands, so the handler reports that.
            op.traits &= !Op::STORES;
            arpl
        }
        _ => return None,
    };
    Some(alone(op, handler))
}

fn swapgs(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    std::mem::swap(&mut core.arch.sys.segments[Sreg::GS].base, &mut core.arch.sys.kernel_gs_base);
    Ok(())
}

fn numbered(register: u8) -> Sreg {
    Sreg::ALL[usize::from(register)]
}

fn selector(core: &Core, register: u8) -> u64 {
    core.arch.sys.segments[numbered(register)].selector.into()
}

fn store_selector<T: Word>(core: &mut Core, op: &Op) -> Result {
    First::write::<T>(core, op, selector(core, op.src))
}

fn push_selector<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.push::<T>(selector(core, op.dst))
}

/// After MOV SS or POP SS, events wait for the instruction that loads the stack pointer.
fn load_with_shadow(core: &mut Core, register: Sreg, segment: Segment) {
    core.arch.sys.segments[register] = segment;
    if register == Sreg::SS {
        core.arch.sys.shadow = Shadow::MovSs;
    }
}

fn mov_to_segment(core: &mut Core, op: &Op) -> Result {
    let selector = Second::read::<u16>(core, op)? as u16;
    let segment = core.data_segment(numbered(op.dst), selector)?;
    load_with_shadow(core, numbered(op.dst), segment);
    Ok(())
}

fn pop_segment<T: Word>(core: &mut Core, op: &Op) -> Result {
    let mut pointer = core.arch.regs[RSP];
    let selector = core.pop_at::<T>(&mut pointer)? as u16;
    let segment = core.data_segment(numbered(op.dst), selector)?;
    core.set_stack_pointer(pointer);
    load_with_shadow(core, numbered(op.dst), segment);
    Ok(())
}

fn load_far_pointer<T: Word>(core: &mut Core, op: &Op) -> Result {
    let (selector, offset) = far_pointer::<T>(core, op)?;
    core.arch.sys.segments[numbered(op.aux)] = core.data_segment(numbered(op.aux), selector)?;
    core.arch.set_gpr::<T>(op.dst, offset);
    Ok(())
}

/// The operand is `aux` bytes long, and `imm` masks its base.
fn load_table(core: &mut Core, op: &Op, mnemonic: Mnemonic) -> Result<DescriptorTable> {
    core.arch.require_ring_0()?;
    core.intercept_instruction(mnemonic)?;
    let mut bytes = [0; 16];
    core.load_bytes(op, &mut bytes[..op.aux.into()])?;
    let operand = u128::from_le_bytes(bytes);
    let base = (operand >> 16) as u64 & op.imm;
    require(Linear(base).is_canonical(), GP)?;
    Ok(DescriptorTable { base, limit: operand as u16 })
}

fn store_table(core: &mut Core, op: &Op, mnemonic: Mnemonic, table: DescriptorTable) -> Result {
    core.intercept_instruction(mnemonic)?;
    let operand = u128::from(table.base) << 16 | u128::from(table.limit);
    core.store_bytes(op, &operand.to_le_bytes()[..op.aux.into()])
}

fn require_protected_mode(core: &Core) -> Result {
    require(core.arch.protected_mode(), Fault::InvalidOpcode)
}

fn privileged_selector(core: &mut Core, op: &Op, mnemonic: Mnemonic) -> Result<u16> {
    require_protected_mode(core)?;
    core.arch.require_ring_0()?;
    core.intercept_instruction(mnemonic)?;
    Ok(First::read::<u16>(core, op)? as u16)
}

/// An LDT or TSS descriptor from the GDT, where long mode doubles its size, and its address.
fn system_segment(core: &mut Core, selector: u16, kinds: &[Kind]) -> Result<(Segment, Linear)> {
    require(selector & selector::TI == 0, bad_selector(selector))?;
    let address = core.descriptor_address(selector, if core.arch.long_mode() { 16 } else { 8 })?;
    let mut segment = core.descriptor(selector)?;
    if core.arch.long_mode() {
        segment.base |= u64::from(core.read_system::<u32>(address + 8)?) << 32;
    }
    require(
        kinds.contains(&segment.kind()) && Linear(segment.base).is_canonical(),
        bad_selector(selector),
    )?;
    require(segment.has(Attributes::P), Fault::SegmentNotPresent(without_rpl(selector)))?;
    Ok((segment, address))
}

fn lldt(core: &mut Core, op: &Op) -> Result {
    let selector = privileged_selector(core, op, Mnemonic::Lldt)?;
    core.arch.sys.ldtr = if is_null(selector) {
        Segment::null(selector, 0)
    } else {
        system_segment(core, selector, &[Kind::LDT])?.0
    };
    Ok(())
}

fn ltr(core: &mut Core, op: &Op) -> Result {
    let selector = privileged_selector(core, op, Mnemonic::Ltr)?;
    let kinds: &[Kind] =
        if core.arch.long_mode() { &[Kind::TSS] } else { &[Kind::TSS, Kind::TSS_16] };
    let (mut tss, address) = system_segment(core, selector, kinds)?;
    tss.attributes |= Attributes::BUSY;
    core.write_system(
        address + Attributes::ACCESS_BYTE,
        &[tss.attributes.0 as u8],
        Privilege::Kernel,
    )?;
    core.arch.sys.tr = tss;
    Ok(())
}

fn store_system_selector<T: Word, const TASK: bool>(core: &mut Core, op: &Op) -> Result {
    require_protected_mode(core)?;
    core.intercept_instruction(if TASK { Mnemonic::Str } else { Mnemonic::Sldt })?;
    let register = if TASK { core.arch.sys.tr } else { core.arch.sys.ldtr };
    First::write::<T>(core, op, register.selector.into())
}

/// The descriptor, if the current ring may see it and it is `wanted`. ZF says whether.
fn inspect<S: Source>(
    core: &mut Core,
    op: &Op,
    wanted: impl Fn(&Segment) -> bool,
) -> Result<Option<Segment>> {
    require_protected_mode(core)?;
    let selector = S::read::<u16>(core, op)? as u16;
    let found = match core.descriptor(selector) {
        Err(Fault::GeneralProtection(_)) => None,
        other => Some(other?).filter(|found| found.is_visible(core.arch.cpl()) && wanted(found)),
    };
    core.arch.status = core.arch.status.with(Status::ZF, found.is_some());
    Ok(found)
}

fn has_limit(segment: &Segment, long_mode: bool) -> bool {
    match segment.kind() {
        Kind::LDT | Kind::TSS | Kind::BUSY_TSS => true,
        Kind::TSS_16 | Kind::BUSY_TSS_16 => !long_mode,
        _ => segment.has(Attributes::S),
    }
}

fn lar<T: Word>(core: &mut Core, op: &Op) -> Result {
    let long_mode = core.arch.long_mode();
    let has_rights = |segment: &Segment| match segment.kind() {
        Kind::CALL_GATE => true,
        Kind::CALL_GATE_16 | Kind::TASK_GATE => !long_mode,
        _ => has_limit(segment, long_mode),
    };
    if let Some(segment) = inspect::<Second>(core, op, has_rights)? {
        core.arch.set_gpr::<T>(op.dst, u64::from(segment.attributes.0) << 8);
    }
    Ok(())
}

fn lsl<T: Word>(core: &mut Core, op: &Op) -> Result {
    let long_mode = core.arch.long_mode();
    if let Some(segment) = inspect::<Second>(core, op, |segment| has_limit(segment, long_mode))? {
        core.arch.set_gpr::<T>(op.dst, segment.limit.into());
    }
    Ok(())
}

fn verify(core: &mut Core, op: &Op, allowed: fn(&Segment) -> bool) -> Result {
    inspect::<First>(core, op, allowed).map(drop)
}

fn arpl(core: &mut Core, op: &Op) -> Result {
    require_protected_mode(core)?;
    let selector = First::read::<u16>(core, op)? as u16;
    let floor = rpl(core.arch.gpr::<u16>(op.src) as u16);
    let raised = rpl(selector) < floor;
    if raised {
        First::write::<u16>(core, op, u64::from(without_rpl(selector)) | u64::from(floor))?;
        core.records.retired.rings[core.arch.privilege()].stores += u64::from(op.has_memory());
    }
    core.arch.status = core.arch.status.with(Status::ZF, raised);
    Ok(())
}
