//! Control and debug registers, and the TLB and cache instructions.

use iced_x86::{Instruction, Mnemonic};

use super::place::{First, Source, Target};
use super::{alone, operand_size};
use crate::core::Core;
use crate::debug::{dr6, dr7};
use crate::exit::Request;
use crate::fault::{Fault, GP, Result, require};
use crate::memory::PHYSICAL_BITS;
use crate::op::{Handler, Op};
use crate::state::{Segment, cr0, cr4, efer, sreg};
use crate::word::{Word, sized};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    let handler: Handler = match instruction.mnemonic() {
        Mov if second.is_cr() => return Some(sized!(first.size(), read_control)),
        Mov if first.is_cr() => sized!(second.size(), write_control),
        Mov if second.is_dr() => sized!(first.size(), read_debug),
        Mov if first.is_dr() => sized!(second.size(), write_debug),
        Smsw => sized!(operand_size(instruction, 0), smsw),
        Lmsw => lmsw,
        Clts => clts,
        Invlpg => invlpg,
        Invd | Wbinvd | Wbnoinvd => |core, _| core.require_ring_0(),
        _ => return None,
    };
    Some(alone(op, handler))
}

fn read_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.require_ring_0()?;
    let value = match op.src {
        0 => core.sys.cr0,
        2 => core.sys.cr2,
        3 => core.sys.cr3,
        4 => core.sys.cr4,
        _ => core.ask_value(Request::ReadCr8)?,
    };
    core.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.require_ring_0()?;
    let value = core.gpr::<T>(op.src);
    match op.dst {
        0 => write_cr0(core, value)?,
        2 => core.sys.cr2 = value,
        3 => write_cr3(core, value)?,
        4 => write_cr4(core, value)?,
        _ => {
            require(value < 16, GP)?;
            core.ask(Request::WriteCr8 { value: value as u8 })?;
        }
    }
    Ok(())
}

pub(crate) fn write_cr0(core: &mut Core, value: u64) -> Result {
    use cr0::*;
    let needs = |bit, other| value & bit == 0 || value & other != 0;
    require(value >> 32 == 0 && needs(PG, PE) && needs(NW, CD), GP)?;
    let changed = value ^ core.sys.cr0;
    if changed & PG != 0 && core.sys.efer & efer::LME != 0 {
        let entering = value & PG != 0;
        require(!core.sys.segments[sreg::CS].has(Segment::L), GP)?;
        require(!entering || core.sys.cr4 & cr4::PAE != 0, GP)?;
        core.sys.efer = core.sys.efer & !efer::LMA | if entering { efer::LMA } else { 0 };
    }
    core.sys.cr0 = value & (PE | MP | EM | TS | NE | WP | AM | NW | CD | PG) | ET;
    if changed & (PG | WP) != 0 {
        core.tlb.flush_all();
    }
    core.mode_changed();
    Ok(())
}

pub(crate) fn write_cr3(core: &mut Core, value: u64) -> Result {
    require(value >> PHYSICAL_BITS == 0, GP)?;
    core.sys.cr3 = value;
    core.tlb.flush_local();
    Ok(())
}

pub(crate) fn write_cr4(core: &mut Core, value: u64) -> Result {
    use cr4::*;
    let changed = value ^ core.sys.cr4;
    let known = TSD | DE | PSE | PAE | MCE | PGE | PCE | OSFXSR | OSXMMEXCPT;
    require(changed & value & !known == 0 && (value & PAE != 0 || !core.long_mode()), GP)?;
    core.sys.cr4 = value;
    if changed & (PSE | PAE | PGE) != 0 {
        core.tlb.flush_all();
    }
    Ok(())
}

fn smsw<T: Word>(core: &mut Core, op: &Op) -> Result {
    First::write::<T>(core, op, core.sys.cr0)
}

/// It can set PE, but not clear it.
fn lmsw(core: &mut Core, op: &Op) -> Result {
    core.require_ring_0()?;
    let word = First::read::<u16>(core, op)?;
    write_cr0(core, core.sys.cr0 & !(cr0::MP | cr0::EM | cr0::TS) | word & 0xF)
}

fn clts(core: &mut Core, _: &Op) -> Result {
    core.require_ring_0()?;
    core.sys.cr0 &= !cr0::TS;
    Ok(())
}

fn invlpg(core: &mut Core, op: &Op) -> Result {
    core.require_ring_0()?;
    if let Ok(linear) = core.address(op, 1, false) {
        core.tlb.flush_page(linear);
    }
    Ok(())
}

/// The register that `number` names, if it may be touched. DR4 and DR5 are aliases.
fn debug_register(core: &Core, number: u8) -> Result<usize> {
    core.require_ring_0()?;
    let alias = matches!(number, 4 | 5);
    require(!alias || core.sys.cr4 & cr4::DE == 0, Fault::InvalidOpcode)?;
    require(core.sys.dr7 & dr7::GD == 0, Fault::GeneralDetect)?;
    Ok(usize::from(if alias { number + 2 } else { number }))
}

fn read_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = match debug_register(core, op.src)? {
        number @ 0..4 => core.sys.dr[number],
        6 => core.sys.dr6,
        _ => core.sys.dr7,
    };
    core.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = core.gpr::<T>(op.src);
    match debug_register(core, op.dst)? {
        number @ 0..4 => core.sys.dr[number] = value,
        _ if value >> 32 != 0 => return Err(GP),
        6 => core.sys.dr6 = value & (dr6::BREAKPOINTS | dr6::BD | dr6::BS | dr6::BT) | dr6::FIXED,
        _ => core.sys.dr7 = value & dr7::WRITABLE | dr7::FIXED,
    }
    Ok(())
}
