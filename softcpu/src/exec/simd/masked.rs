//! Loads and stores of the elements that a mask selects. Each counts as one load or store, and has
//! a record in a trace, even if it selects nothing.

use std::ops::Range;

use iced_x86::Mnemonic;
use x86::{Linear, Physical, Rflags};

use super::form::{Form, is_mmx, places};
use super::operand::{self, Inputs};
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, MEMORY, Op};
use crate::retired::AccessKind;

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    Some(match (mnemonic, op.dst == MEMORY) {
        (Maskmovq | Maskmovdqu, _) => store_bytes,
        (Vmaskmovps | Vpmaskmovd, false) => load::<HALVES, 4>,
        (Vmaskmovpd | Vpmaskmovq, false) => load::<HALVES, 8>,
        (Vmaskmovps | Vpmaskmovd, true) => store::<HALVES, 4>,
        (Vmaskmovpd | Vpmaskmovq, true) => store::<HALVES, 8>,
        _ => return None,
    })
}

/// The whole operand must be writable, whatever the mask.
fn store_bytes(core: &mut Core, op: &Op) -> Result {
    let [Inputs { b: mask, .. }] = operand::read(core, op)?;
    let data = operand::register(core, places(op)[1], Form::of(op).a);
    let size = if is_mmx(op) { size_of::<u64>() } else { size_of::<Vector>() };
    let linear = core.address(op, size, true)?;
    core.probe_write(linear, size)?;
    let selected = Vector::signs([mask], 1);
    for i in (0..size).filter(|i| selected >> i & 1 != 0) {
        let at = linear + i as u64;
        core.write(
            if core.arch.bitness() == 64 { at } else { at.wrapped_to_32_bits() },
            data.bytes()[i],
        )?;
    }
    if selected == 0 {
        trace_nothing(core, op, AccessKind::Store);
    }
    if is_mmx(op) {
        operand::enter_mmx(core);
    }
    Ok(())
}

/// The bytes of each run of adjacent elements that the mask selects. Each run is one access.
fn runs<const HALVES: usize>(
    core: &Core,
    op: &Op,
    element: usize,
) -> impl Iterator<Item = Range<usize>> + Clone + use<HALVES> {
    let mask = operand::ymm(core, Form::of(op).a);
    let mut selected = Vector::signs::<HALVES>(std::array::from_fn(|half| mask[half]), element);
    std::iter::from_fn(move || {
        let start = (selected != 0).then(|| selected.trailing_zeros())?;
        let end = start + (selected >> start).trailing_ones();
        selected &= u32::MAX << end;
        Some(start as usize * element..end as usize * element)
    })
}

fn address(core: &Core, op: &Op, run: &Range<usize>, write: bool) -> Result<Linear> {
    core.segmented(op.segment, core.offset(op).wrapping_add(run.start as u64), run.len(), write)
}

fn load<const HALVES: usize, const ELEMENT: usize>(core: &mut Core, op: &Op) -> Result {
    core.arch.require_avx()?;
    let mut runs = runs::<HALVES>(core, op, ELEMENT).peekable();
    if runs.peek().is_none() {
        trace_nothing(core, op, AccessKind::Load);
    }
    let mut halves = [[0; 16]; 2];
    without_alignment_check(core, |core| {
        runs.try_for_each(|run| {
            core.read_bytes(address(core, op, &run, false)?, &mut halves.as_flattened_mut()[run])
        })
    })?;
    operand::set_ymm(core, op.dst, halves.map(Vector::from));
    Ok(())
}

/// Stores nothing if any element faults.
fn store<const HALVES: usize, const ELEMENT: usize>(core: &mut Core, op: &Op) -> Result {
    core.arch.require_avx()?;
    let mut runs = runs::<HALVES>(core, op, ELEMENT).peekable();
    if runs.peek().is_none() {
        trace_nothing(core, op, AccessKind::Store);
    }
    for run in runs.clone() {
        core.probe_write(address(core, op, &run, true)?, run.len())?;
    }
    let halves = operand::ymm(core, op.src).map(Vector::bytes);
    without_alignment_check(core, |core| {
        runs.try_for_each(|run| {
            core.write_bytes(address(core, op, &run, true)?, &halves.as_flattened()[run])
        })
    })
}

/// Masked moves and gathers never raise #AC (SDM 2, VMASKMOV and VGATHERDPS).
pub(super) fn without_alignment_check(
    core: &mut Core,
    accesses: impl FnOnce(&mut Core) -> Result,
) -> Result {
    let checking = core.arch.rflags & Rflags::AC;
    core.arch.rflags &= !Rflags::AC;
    let result = accesses(core);
    core.arch.rflags |= checking;
    result
}

/// Records the operand of an instruction that selects nothing. It need not be mapped, and then
/// has the physical address 0.
pub(super) fn trace_nothing(core: &mut Core, op: &Op, kind: AccessKind) {
    if core.run.limits.trace_accesses {
        let linear = core.address(op, 1, false).unwrap_or_default();
        let physical = core.look_up(linear).unwrap_or(Physical(0));
        core.trace_access(linear, physical, kind);
    }
}
