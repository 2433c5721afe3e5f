//! The fast system calls. Both pairs work in 64-bit and in compatibility mode.

use iced_x86::{Code, Instruction};

use super::alone;
use crate::core::{Core, RIP};
use crate::descriptor::{is_null, without_rpl};
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};
use crate::retired::BranchKind;
use crate::state::gpr::{R11, RCX, RDX};
use crate::state::{Segment, efer, rflags, sreg};
use crate::word::Word;

/// The flags that SYSRET takes from R11.
const SYSRET_FLAGS: u64 = 0x3C_7FD7;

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
fn enter(core: &mut Core, [code, stack]: [u16; 2], cpl: u16, is_64_bit: bool, rip: u64) -> Result {
    let flat = |selector: u16, attributes| Segment {
        selector: without_rpl(selector) | cpl,
        base: 0,
        limit: u32::MAX,
        attributes: attributes
            | Segment::G
            | Segment::P
            | cpl << 5
            | Segment::S
            | Segment::READ_WRITE
            | Segment::ACCESSED,
    };
    let code = flat(code, Segment::CODE | if is_64_bit { Segment::L } else { Segment::DB });
    let rip = core.entry_point(&code, rip)?;
    core.sys.segments[sreg::SS] = flat(stack, Segment::DB);
    core.enter_code(code, rip);
    Ok(())
}

fn require_enabled(core: &Core) -> Result {
    require(core.long_mode() && core.sys.efer & efer::SCE != 0, Fault::InvalidOpcode)
}

/// For SYSCALL and SYSRET the new TF decides on a single-step trap, not the old.
fn set_flags(core: &mut Core, flags: u64) {
    core.set_rflags(flags);
    core.flight.single_step = flags & rflags::TF != 0;
}

fn syscall(core: &mut Core, _: &Op) -> Result {
    require_enabled(core)?;
    let (back, flags) = (core.regs[RIP], core.full_rflags());
    let entry = if core.bitness == 64 { core.sys.lstar } else { core.sys.cstar };
    // Intel's processors refuse it in compatibility mode, so on them Linux leaves CSTAR zero.
    require(core.bitness == 64 || entry != 0, Fault::InvalidOpcode)?;
    let selector = (core.sys.star >> 32) as u16;
    enter(core, [selector, selector.wrapping_add(8)], 0, true, entry)?;
    (core.regs[RCX], core.regs[R11]) = (back, flags);
    set_flags(core, flags & !core.sys.fmask);
    Ok(())
}

fn sysret<T: Word>(core: &mut Core, _: &Op) -> Result {
    require_enabled(core)?;
    core.require_ring_0()?;
    let is_64_bit = T::BYTES == 8;
    let base = (core.sys.star >> 48) as u16;
    let selectors = [if is_64_bit { 16 } else { 0 }, 8].map(|offset| base.wrapping_add(offset));
    enter(core, selectors, 3, is_64_bit, core.regs[RCX])?;
    set_flags(core, core.regs[R11] & SYSRET_FLAGS);
    Ok(())
}

fn sysenter_selector(core: &Core) -> Result<u16> {
    let selector = core.sys.sysenter_cs as u16;
    require(core.protected_mode() && !is_null(selector), GP).map(|()| selector)
}

fn sysenter(core: &mut Core, _: &Op) -> Result {
    let selector = sysenter_selector(core)?;
    enter(core, [selector, selector.wrapping_add(8)], 0, core.long_mode(), core.sys.sysenter_eip)?;
    core.set_stack_pointer(core.sys.sysenter_esp);
    core.rflags &= !rflags::IF;
    Ok(())
}

fn sysexit<T: Word>(core: &mut Core, _: &Op) -> Result {
    core.require_ring_0()?;
    let is_64_bit = T::BYTES == 8;
    let selector = sysenter_selector(core)?.wrapping_add(if is_64_bit { 32 } else { 16 });
    enter(core, [selector, selector.wrapping_add(8)], 3, is_64_bit, core.regs[RDX])?;
    core.set_stack_pointer(core.regs[RCX]);
    Ok(())
}
