//! XCR0, and saving and restoring the components that it enables (SDM 1, chapter 13).
//!
//! A component counts as in use exactly when it differs from its initial configuration, and
//! XSAVEOPT never skips one for being unmodified. So no hidden state shows in what is saved.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr::{RAX, RCX, RDX};
use x86::xsave::{COMPACTED, HEADER, MXCSR, SIZE, X87_REGISTERS, X87_WORDS, XMM, YMM_HI128};
use x86::{Cr0, Cr4, Feature, Fpu, Linear, Xcr0, mxcsr};

use super::alone;
use super::x87::{FloatUnit, narrow_pointers, vector_count};
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};

const ALIGNMENT: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Save {
    Plain,
    Optimized,
    Compacted,
}

/// [`Op::aux`] says whether the x87 pointers have 64 bits.
pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let mnemonic = instruction.mnemonic();
    let handler: Handler = match mnemonic {
        Xgetbv => xgetbv,
        Xsetbv => alone(op, xsetbv),
        Xsave | Xsave64 => |core, op| save(core, op, Save::Plain),
        Xsaveopt | Xsaveopt64 => |core, op| save(core, op, Save::Optimized),
        Xsavec | Xsavec64 => |core, op| save(core, op, Save::Compacted),
        Xrstor | Xrstor64 => restore,
        _ => return None,
    };
    op.aux = matches!(mnemonic, Xsave64 | Xsaveopt64 | Xsavec64 | Xrstor64).into();
    Some(handler)
}

fn require_enabled(core: &Core) -> Result {
    require(core.arch.sys.cr4.has(Cr4::OSXSAVE), Fault::InvalidOpcode)
}

fn edx_eax(core: &Core) -> Xcr0 {
    Xcr0(core.arch.regs[RDX] << 32 | core.arch.gpr::<u32>(RAX as u8))
}

fn xgetbv(core: &mut Core, _: &Op) -> Result {
    require_enabled(core)?;
    require(core.arch.gpr::<u32>(RCX as u8) == 0, GP)?;
    super::external::set_edx_eax(core, core.arch.sys.xcr0.0)
}

fn xsetbv(core: &mut Core, _: &Op) -> Result {
    require_enabled(core)?;
    core.arch.require_ring_0()?;
    core.intercept_instruction(Mnemonic::Xsetbv)?;
    let value = edx_eax(core);
    require(core.arch.gpr::<u32>(RCX as u8) == 0 && core.features.components().has(value), GP)?;
    require(value.has(Xcr0::X87 | Xcr0::SSE.when(value.has(Xcr0::AVX))), GP)?;
    core.arch.sys.xcr0 = value;
    Ok(())
}

/// The requested-feature bitmap, once the instruction may run.
fn requested(core: &Core) -> Result<Xcr0> {
    require_enabled(core)?;
    require(!core.arch.sys.cr0.has(Cr0::TS), Fault::DeviceNotAvailable)?;
    Ok(core.arch.sys.xcr0 & edx_eax(core))
}

/// The address of a part of the area, if its segment reaches that far.
fn locate(core: &Core, op: &Op, part: &Range<usize>, write: bool) -> Result<Linear> {
    let area = core.address(op, part.end, write)?;
    require(area.0.is_multiple_of(ALIGNMENT), GP)?;
    let linear = area + part.start as u64;
    Ok(if core.arch.bitness() == 64 { linear } else { linear.wrapped_to_32_bits() })
}

/// The parts of the area that hold these components in this mode, with or without MXCSR.
fn parts(
    core: &Core,
    components: Xcr0,
    with_mxcsr: bool,
) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
    let vectors = |all: Range<usize>| all.start..all.start + 16 * vector_count(core);
    let parts = [
        (components.has(Xcr0::X87), X87_WORDS),
        (with_mxcsr, MXCSR),
        (components.has(Xcr0::X87), X87_REGISTERS),
        (components.has(Xcr0::SSE), vectors(XMM)),
        (components.has(Xcr0::AVX), vectors(YMM_HI128)),
    ];
    parts.into_iter().filter_map(|(wanted, part)| wanted.then_some(part))
}

fn save(core: &mut Core, op: &Op, kind: Save) -> Result {
    let requested = requested(core)?;
    let compacted = kind == Save::Compacted;
    // Only the compacted format takes MXCSR as a part of the SSE component.
    let in_use = core.arch.fpu.in_use(vector_count(core))
        | Xcr0::SSE.when(compacted && core.arch.fpu.mxcsr != mxcsr::MASKS);
    let saved = if kind == Save::Plain { requested } else { requested & in_use };
    let with_mxcsr =
        if compacted { saved.has(Xcr0::SSE) } else { requested.has_any(Xcr0::SSE | Xcr0::AVX) };
    let header = HEADER.start..HEADER.start + if compacted { 16 } else { 8 };
    let parts = parts(core, saved, with_mxcsr).chain([header.clone()]);
    for part in parts.clone() {
        core.probe_write(locate(core, op, &part, true)?, part.len())?;
    }

    let old = if compacted { 0 } else { core.read_for_write(locate(core, op, &header, true)?)? };
    let mut area = core.arch.fpu.to_xsave(Xcr0(old) & !requested | in_use & requested);
    area[HEADER][8..16].copy_from_slice(&(requested.0 | COMPACTED).to_le_bytes());
    if op.aux == 0 {
        narrow_pointers(&mut area);
    }
    for part in parts {
        core.write_bytes(locate(core, op, &part, true)?, &area[part])?;
    }
    Ok(())
}

fn restore(core: &mut Core, op: &Op) -> Result {
    let requested = requested(core)?;
    let header = core.read::<[u64; 8]>(locate(core, op, &HEADER, false)?)?;
    let [xstate_bv, xcomp_bv, reserved @ ..] = header;
    let (present, enabled) = (Xcr0(xstate_bv), core.arch.sys.xcr0);
    let compacted = xcomp_bv & COMPACTED != 0 && core.features.has(Feature::XSAVEC);
    let valid = if compacted {
        let format = Xcr0(xcomp_bv & !COMPACTED);
        enabled.has(format) && format.has(present) && reserved == [0; 6]
    } else {
        enabled.has(present) && xcomp_bv == 0 && reserved[0] == 0
    };
    require(valid, GP)?;

    let mut area = core.arch.fpu.to_xsave(Xcr0::NONE);
    let initial: [u8; SIZE] = Fpu::default().to_xsave(Xcr0::NONE);
    let (loaded, cleared) = (requested & present, requested & !present);
    for part in parts(core, cleared, cleared.has(Xcr0::SSE) && compacted) {
        area[part.clone()].copy_from_slice(&initial[part]);
    }
    let with_mxcsr =
        if compacted { loaded.has(Xcr0::SSE) } else { requested.has_any(Xcr0::SSE | Xcr0::AVX) };
    for part in parts(core, loaded, with_mxcsr) {
        core.read_bytes(locate(core, op, &part, false)?, &mut area[part])?;
    }
    require(u32::from_le_bytes(area[MXCSR].as_chunks().0[0]) & !mxcsr::WRITABLE == 0, GP)?;
    if op.aux == 0 && loaded.has(Xcr0::X87) {
        narrow_pointers(&mut area);
    }
    core.arch.fpu = FloatUnit(Fpu::from_xsave(&area));
    if loaded.has(Xcr0::X87) {
        let control = core.arch.fpu.control;
        core.arch.fpu.set_control(control);
    }
    Ok(())
}
