//! The fast system calls. Both pairs work in 64-bit and in compatibility mode.

use iced_x86::{Code, Instruction};
use x86::Gpr::{R11, RCX, RDX};
use x86::selector::{is_null, without_rpl};
use x86::{Attributes, Cr0, Efer, Rflags, Segment, Sreg};

use super::alone;
use crate::arch::RIP;
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};
use crate::retired::BranchKind;
use crate::word::Word;

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    let handler: Handler = match instruction.code() {
        Code::Syscall => syscall,
        Code::Sysretd => sysret::<u32>,
        Code::Sysretq => sysret::<u64>,
        Code::Sysenter => sysenter,
        Code::Sysexitd => sysexit::<u32>,
        Code::Sysexitq => sysexit::<u64>,
        _ => return None,
    };
    op.branch = Some(BranchKind::Far);
    Some(alone(op, handler))
}

/// Loads flat segments, as these instructions do without reading the GDT.
fn enter(core: &mut Core, [code, stack]: [u16; 2], cpl: u8, is_64_bit: bool, rip: u64) -> Result {
    let flat = |selector: u16, attributes| Segment {
        selector: without_rpl(selector) | u16::from(cpl),
        base: 0,
        limit: u32::MAX,
        attributes: attributes
            | Attributes::G
            | Attributes::P
            | Attributes::of_dpl(cpl)
            | Attributes::S
            | Attributes::READ_WRITE
            | Attributes::ACCESSED,
    };
    let code =
        flat(code, Attributes::CODE | if is_64_bit { Attributes::L } else { Attributes::DB });
    let rip = core.entry_point(&code, rip)?;
    core.arch.sys.segments[Sreg::SS] = flat(stack, Attributes::DB);
    core.enter_code(code, rip);
    Ok(())
}

fn require_enabled(core: &Core) -> Result {
    require(core.arch.long_mode() && core.arch.sys.efer.has(Efer::SCE), Fault::InvalidOpcode)
}

/// For SYSCALL and SYSRET the new TF decides on a single-step trap, not the old.
fn set_flags(core: &mut Core, flags: Rflags) {
    core.arch.set_rflags(flags);
    core.flight.single_step = flags.has(Rflags::TF);
}

fn syscall(core: &mut Core, _: &Op) -> Result {
    core.records.switched = false;
    require_enabled(core)?;
    let (back, flags) = (core.arch.regs[RIP], core.arch.full_rflags());
    let entry = if core.arch.bitness() == 64 { core.arch.sys.lstar } else { core.arch.sys.cstar };
    // Intel's processors refuse it in compatibility mode, so on them Linux leaves CSTAR zero.
    require(core.arch.bitness() == 64 || entry != 0, Fault::InvalidOpcode)?;
    let selector = (core.arch.sys.star >> 32) as u16;
    enter(core, [selector, selector.wrapping_add(8)], 0, true, entry)?;
    (core.arch.regs[RCX], core.arch.regs[R11]) = (back, flags.0);
    set_flags(core, flags & !Rflags(core.arch.sys.fmask));
    Ok(())
}

fn sysret<T: Word>(core: &mut Core, _: &Op) -> Result {
    require_enabled(core)?;
    core.arch.require_ring_0()?;
    let is_64_bit = T::BYTES == 8;
    let base = (core.arch.sys.star >> 48) as u16;
    let selectors = [if is_64_bit { 16 } else { 0 }, 8].map(|offset| base.wrapping_add(offset));
    enter(core, selectors, 3, is_64_bit, core.arch.regs[RCX])?;
    set_flags(core, Rflags(core.arch.regs[R11]) & !(Rflags::RESERVED | Rflags::RF | Rflags::VM));
    Ok(())
}

fn sysenter_selector(core: &Core) -> Result<u16> {
    let selector = core.arch.sys.sysenter_cs as u16;
    require(core.arch.sys.cr0.has(Cr0::PE) && !is_null(selector), GP).map(|()| selector)
}

fn sysenter(core: &mut Core, _: &Op) -> Result {
    let selector = sysenter_selector(core)?;
    enter(
        core,
        [selector, selector.wrapping_add(8)],
        0,
        core.arch.long_mode(),
        core.arch.sys.sysenter_eip,
    )?;
    core.set_stack_pointer(core.arch.sys.sysenter_esp);
    core.arch.rflags &= !(Rflags::IF | Rflags::VM);
    Ok(())
}

fn sysexit<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    let is_64_bit = T::BYTES == 8;
    let selector = sysenter_selector(core)?.wrapping_add(if is_64_bit { 32 } else { 16 });
    enter(core, [selector, selector.wrapping_add(8)], 3, is_64_bit, core.arch.regs[RDX])?;
    core.set_stack_pointer(core.arch.regs[RCX]);
    Ok(())
}
