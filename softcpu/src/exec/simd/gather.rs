//! Gathers. They load from the lowest element up, and count as one load when they retire.
//!
//! At a fault, the elements before it are in the destination and have left the mask, so that the
//! instruction goes on from there. Nothing else has changed.

use iced_x86::Instruction;
use x86::Dr6;

use super::masked::{trace_nothing, without_alignment_check};
use super::operand::{set_ymm, ymm};
use super::vector::Vector;
use crate::arch::ZERO;
use crate::core::Core;
use crate::fault::{Fault, Result};
use crate::op::{Handler, Op};
use crate::retired::AccessKind;
use crate::word::{Word, mask};

/// [`Op::aux`] is the number of elements.
pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Handler {
    let index = if instruction.is_vsib64() { 8 } else { 4 };
    let element = instruction.memory_size().size();
    let room = instruction.op0_register().size() / element;
    op.aux = room.min(instruction.memory_index().size() / index) as u8;
    match (index, element) {
        (4, 4) => gather::<u32, u32>,
        (4, _) => gather::<u32, u64>,
        (_, 4) => gather::<u64, u32>,
        _ => gather::<u64, u64>,
    }
}

/// A YMM register's bytes.
struct Lanes([[u8; 16]; 2]);

impl Lanes {
    fn of(core: &Core, number: u8) -> Self {
        Self(ymm(core, number).map(Vector::bytes))
    }

    fn write_to(self, core: &mut Core, number: u8) {
        set_ymm(core, number, self.0.map(Vector::from));
    }

    fn signed<T: Word>(&self, lane: usize) -> i64 {
        let mut bytes = [0; 8];
        bytes[..T::BYTES].copy_from_slice(&self.0.as_flattened()[lane * T::BYTES..][..T::BYTES]);
        T::signed(u64::from_le_bytes(bytes))
    }

    fn set<T: Word>(&mut self, lane: usize, value: u64) {
        let bytes = &mut self.0.as_flattened_mut()[lane * T::BYTES..][..T::BYTES];
        bytes.copy_from_slice(&value.to_le_bytes()[..T::BYTES]);
    }
}

fn gather<Index: Word, Element: Word>(core: &mut Core, op: &Op) -> Result {
    core.arch.require_avx()?;
    let unindexed = Op { index: ZERO as u8, ..*op };
    let count = usize::from(op.aux);
    let [mut data, indexes, mut selected] =
        [op.dst, op.index, op.third()].map(|number| Lanes::of(core, number));
    let mut began = false;
    let result = without_alignment_check(core, |core| {
        for lane in 0..count {
            if selected.signed::<Element>(lane) < 0 {
                let distance = indexes.signed::<Index>(lane) << op.scale;
                let offset = core.offset(&unindexed).wrapping_add_signed(distance);
                let offset = offset & mask(op.address_size);
                let linear = core.segmented(op.segment, offset, Element::BYTES, false)?;
                data.set::<Element>(lane, core.read::<Element>(linear)?.zero_extend());
                selected.set::<Element>(lane, 0);
                began = true;
            }
        }
        Ok(())
    });
    match result {
        Ok(()) => {
            data.0.as_flattened_mut()[count * Element::BYTES..].fill(0);
            selected = Lanes([[0; 16]; 2]);
            if !began {
                trace_nothing(core, &unindexed, AccessKind::Load);
            }
        }
        // The instruction is about to be tried again from its start, or has done nothing.
        Err(fault) if fault == Fault::Wait || !core.run.stepping || !began => return result,
        Err(_) => keep_accesses(core),
    }
    data.write_to(core, op.dst);
    selected.write_to(core, op.third());
    // A watchpoint on an element that is done traps in place of the fault (SDM 2, VGATHERDPS).
    let trapped = core.arch.sys.pending_debug != Dr6::NONE;
    result.map_err(|fault| if trapped { Fault::Unfinished } else { fault })
}

/// The loads so far stay in the trace. The first that counts is that of the attempt that retires.
fn keep_accesses(core: &mut Core) {
    for access in &mut core.records.trace.accesses[core.flight.first_access..] {
        access.first = false;
    }
    core.commit_progress();
}
