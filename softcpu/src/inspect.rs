//! A debugger's access to any processor, between two instructions or during a stop.
//!
//! Looking changes nothing: no TLB entry, no accessed or dirty bit, and no device.

use std::ops::Range;

use x86::{Linear, Physical, Rflags, Sreg, State};

use crate::core::Core;
use crate::cpu::{Cpu, Unmapped};
use crate::exec::control;
use crate::fault::{GP, Result, require};
use crate::retired::{AccessKind, Retired};

/// A register cannot have that value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidState;

impl Cpu {
    /// [`Self::state`] of any processor.
    pub fn state_of(&self, processor: usize) -> State {
        self.parked[processor].as_ref().unwrap_or(&self.core).arch.state()
    }

    /// Changes registers, where [`Self::set_state`] starts afresh: pending events and the TLB stay.
    ///
    /// Of [`State::system`], it takes the control registers, EFER and the bases of FS and GS, with
    /// the checks of MOV and WRMSR. It refuses any other change there, and then changes nothing.
    pub fn edit_state(
        &mut self,
        processor: usize,
        state: &State,
    ) -> std::result::Result<(), InvalidState> {
        let core = self.parked[processor].as_mut().unwrap_or(&mut self.core);
        let before = core.arch.sys.clone();
        if core.edit_system(state).is_err() {
            core.arch.sys = before;
            core.arch.mode_changed();
            return Err(InvalidState);
        }
        let mode = core.arch.rflags & Rflags::VM;
        core.arch.set_registers(state);
        core.arch.rflags = core.arch.rflags & !Rflags::VM | mode;
        Ok(())
    }

    /// What [`Self::take_retired`] would give.
    pub fn retired(&self) -> Retired {
        self.core.records.retired
    }

    /// Whether the last instruction that was stepped has traced an access of this kind. The one that
    /// reaches a limit always is.
    pub fn has_accessed(&self, kind: AccessKind) -> bool {
        self.core.flight.accessed & 1 << kind as u8 != 0
    }

    /// Where the selected processor's page tables lead.
    pub fn translate(&mut self, address: Linear) -> Option<Physical> {
        self.core.look_up(address)
    }

    /// Reads through a processor's page tables, as far as they lead to RAM. Returns how many bytes.
    pub fn peek(&mut self, processor: usize, address: Linear, bytes: &mut [u8]) -> usize {
        let pieces = self.locate(processor, address, bytes.len());
        for (physical, part) in &pieces {
            self.core.ram.read(*physical, &mut bytes[part.clone()]);
        }
        pieces.last().map_or(0, |(_, part)| part.end)
    }

    /// Where the selected processor's page tables lead, if that is RAM.
    pub fn physical_of(&mut self, address: Linear) -> Option<Physical> {
        Some(self.locate(self.selected, address, 1).first()?.0)
    }

    /// Writes all of `bytes` or none through a processor's page tables, read-only pages included.
    pub fn poke(
        &mut self,
        processor: usize,
        address: Linear,
        bytes: &[u8],
    ) -> std::result::Result<(), Unmapped> {
        let pieces = self.locate(processor, address, bytes.len());
        if pieces.last().map_or(0, |(_, part)| part.end) < bytes.len() {
            return Err(Unmapped);
        }
        pieces.into_iter().for_each(|(physical, part)| self.core.ram.write(physical, &bytes[part]));
        Ok(())
    }

    /// The physical address and the part of `size` bytes in each page, up to one that is not RAM.
    fn locate(
        &mut self,
        processor: usize,
        linear: Linear,
        size: usize,
    ) -> Vec<(Physical, Range<usize>)> {
        let selected = self.selected;
        self.select(processor);
        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < size
            && let Some(at) = linear.0.checked_add(done as u64).map(Linear)
            && let Some(physical) = self.core.look_up(at)
            && self.core.ram.host_address(physical).is_some()
        {
            let end = size.min(done + at.left_in_page());
            pieces.push((physical, done..end));
            done = end;
        }
        self.select(selected);
        pieces
    }
}

impl Core {
    fn edit_system(&mut self, State { system, .. }: &State) -> Result {
        let mut wanted = system.clone();
        self.write_efer(wanted.efer)?;
        control::write_cr4(self, wanted.cr4)?;
        control::write_cr0(self, wanted.cr0)?;
        if wanted.cr3 != self.arch.sys.cr3 {
            control::write_cr3(self, wanted.cr3)?;
        }
        self.arch.sys.cr2 = wanted.cr2;
        let bases =
            [wanted.segments[Sreg::FS].base, wanted.segments[Sreg::GS].base, wanted.kernel_gs_base];
        require(bases.into_iter().all(|base| Linear(base).is_canonical()), GP)?;
        let sys = &mut self.arch.sys;
        [sys.segments[Sreg::FS].base, sys.segments[Sreg::GS].base, sys.kernel_gs_base] = bases;
        // These have bits that the processor keeps for itself.
        (wanted.cr0, wanted.efer) = (sys.cr0, sys.efer);
        require(*sys == wanted, GP)
    }
}
