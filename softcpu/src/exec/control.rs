//! Control and debug registers, and the TLB and cache instructions.

use iced_x86::{Instruction, Mnemonic};
use x86::{Attributes, Cr0, Cr4, Dr6, Dr7, Efer, Feature, PHYSICAL_BITS, Sreg};

use super::place::{First, Source, Target};
use super::{alone, operand_size};
use crate::core::Core;
use crate::exit::Request;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};
use crate::retired::Effect;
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
        Invd | Wbinvd | Wbnoinvd => |core, _| core.arch.require_ring_0(),
        _ => return None,
    };
    Some(alone(op, handler))
}

fn read_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.arch.require_ring_0()?;
    let value = match op.src {
        0 => core.arch.sys.cr0.0,
        2 => core.arch.sys.cr2,
        3 => core.arch.sys.cr3,
        4 => core.arch.sys.cr4.0,
        _ => core.ask_value(Request::ReadCr8)?,
    };
    core.arch.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_control<T: Word>(core: &mut Core, op: &Op) -> Result {
    core.arch.require_ring_0()?;
    let value = core.arch.gpr::<T>(op.src);
    match op.dst {
        0 => write_cr0(core, Cr0(value))?,
        2 => core.arch.sys.cr2 = value,
        3 => {
            write_cr3(core, value)?;
            core.records.effect = Some(Effect::MoveToCr3);
        }
        4 => write_cr4(core, Cr4(value))?,
        _ => {
            require(value < 16, GP)?;
            core.ask(Request::WriteCr8 { value: value as u8 })?;
        }
    }
    Ok(())
}

pub(crate) fn write_cr0(core: &mut Core, value: Cr0) -> Result {
    let needs = |bit, other| !value.has(bit) || value.has(other);
    require(value.0 >> 32 == 0 && needs(Cr0::PG, Cr0::PE) && needs(Cr0::NW, Cr0::CD), GP)?;
    let changed = value ^ core.arch.sys.cr0;
    if changed.has(Cr0::PG) && core.arch.sys.efer.has(Efer::LME) {
        let entering = value.has(Cr0::PG);
        require(!core.arch.sys.segments[Sreg::CS].has(Attributes::L), GP)?;
        require(!entering || core.arch.sys.cr4.has(Cr4::PAE), GP)?;
        core.arch.sys.efer = core.arch.sys.efer & !Efer::LMA | Efer::LMA.when(entering);
    }
    core.arch.sys.cr0 = value
        & (Cr0::PE
            | Cr0::MP
            | Cr0::EM
            | Cr0::TS
            | Cr0::NE
            | Cr0::WP
            | Cr0::AM
            | Cr0::NW
            | Cr0::CD
            | Cr0::PG)
        | Cr0::ET;
    if changed.has_any(Cr0::PG | Cr0::WP) {
        core.tlb.flush_all();
    }
    core.arch.mode_changed();
    Ok(())
}

pub(crate) fn write_cr3(core: &mut Core, value: u64) -> Result {
    require(value >> PHYSICAL_BITS == 0, GP)?;
    core.arch.sys.cr3 = value;
    if core.run.limits.footprints {
        core.gather_footprints();
    }
    core.records.switched = true;
    core.tlb.flush_local();
    Ok(())
}

pub(crate) fn write_cr4(core: &mut Core, value: Cr4) -> Result {
    let changed = value ^ core.arch.sys.cr4;
    let known = Cr4::TSD
        | Cr4::DE
        | Cr4::PSE
        | Cr4::PAE
        | Cr4::MCE
        | Cr4::PGE
        | Cr4::PCE
        | Cr4::OSFXSR
        | Cr4::OSXMMEXCPT
        | Cr4::FSGSBASE.when(core.features.has(Feature::FSGSBASE))
        | Cr4::OSXSAVE.when(core.features.has(Feature::XSAVE));
    require(known.has(changed & value) && (value.has(Cr4::PAE) || !core.arch.long_mode()), GP)?;
    core.arch.sys.cr4 = value;
    if changed.has_any(Cr4::PSE | Cr4::PAE | Cr4::PGE) {
        core.tlb.flush_all();
    }
    Ok(())
}

fn smsw<T: Word>(core: &mut Core, op: &Op) -> Result {
    First::write::<T>(core, op, core.arch.sys.cr0.0)
}

/// It can set PE, but not clear it.
fn lmsw(core: &mut Core, op: &Op) -> Result {
    core.arch.require_ring_0()?;
    let word = First::read::<u16>(core, op)?;
    write_cr0(core, core.arch.sys.cr0 & !(Cr0::MP | Cr0::EM | Cr0::TS) | Cr0(word & 0xF))
}

fn clts(core: &mut Core, _: &Op) -> Result {
    core.arch.require_ring_0()?;
    core.arch.sys.cr0 &= !Cr0::TS;
    Ok(())
}

fn invlpg(core: &mut Core, op: &Op) -> Result {
    core.arch.require_ring_0()?;
    if let Ok(linear) = core.address(op, 1, false) {
        core.tlb.flush_page(linear);
    }
    Ok(())
}

/// The register that `number` names, if it may be touched. DR4 and DR5 are aliases.
fn debug_register(core: &Core, number: u8) -> Result<usize> {
    core.arch.require_ring_0()?;
    let alias = matches!(number, 4 | 5);
    require(!alias || !core.arch.sys.cr4.has(Cr4::DE), Fault::InvalidOpcode)?;
    require(!core.arch.sys.dr7.has(Dr7::GD), Fault::GeneralDetect)?;
    Ok(usize::from(if alias { number + 2 } else { number }))
}

fn read_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = match debug_register(core, op.src)? {
        number @ 0..4 => core.arch.sys.dr[number],
        6 => core.arch.sys.dr6.0,
        _ => core.arch.sys.dr7.0,
    };
    core.arch.set_gpr::<T>(op.dst, value);
    Ok(())
}

fn write_debug<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = core.arch.gpr::<T>(op.src);
    match debug_register(core, op.dst)? {
        number @ 0..4 => core.arch.sys.dr[number] = value,
        _ if value >> 32 != 0 => return Err(GP),
        6 => {
            core.arch.sys.dr6 =
                Dr6(value) & (Dr6::BREAKPOINTS | Dr6::BD | Dr6::BS | Dr6::BT) | Dr6::FIXED
        }
        _ => core.arch.sys.dr7 = Dr7(value) & Dr7::WRITABLE | Dr7::FIXED,
    }
    core.breakpoints_changed();
    Ok(())
}
