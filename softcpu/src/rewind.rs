//! Taking a run back, so that the embedder can look ahead.

use crate::arch::Arch;
use crate::core::Flight;
use crate::cpu::Cpu;
use crate::retired::{Records, Retired};

/// What a run changes besides RAM and the TLB.
pub(crate) struct Checkpoint {
    arch: Arch,
    retired: Retired,
    translated: u64,
}

impl Cpu {
    /// Lets the next run be undone, unless a debugger could see it. Returns whether it can be.
    /// [`Self::commit`] or [`Self::rewind`] must follow that run, before all else.
    ///
    /// Traces and arithmetic must have been drained.
    pub fn checkpoint(&mut self) -> bool {
        let core = &mut *self.core;
        if core.run.debugger.traps != Default::default() {
            return false;
        }
        core.tlb.untag_writes();
        core.ram.keep_originals();
        self.checkpoint = Some(Checkpoint {
            arch: core.arch.clone(),
            retired: core.records.retired,
            translated: self.statistics.translated,
        });
        true
    }

    pub fn commit(&mut self) {
        self.checkpoint = None;
        self.core.ram.drop_originals();
    }

    /// Goes back to the checkpoint, with an empty TLB. An instruction that waits does so no more.
    ///
    /// # Panics
    ///
    /// If there is none.
    pub fn rewind(&mut self) {
        let Checkpoint { arch, retired, translated } =
            self.checkpoint.take().expect("there is a checkpoint");
        self.clear_arithmetic();
        let core = &mut *self.core;
        core.ram.restore_originals();
        core.tlb.flush_all();
        (core.arch, core.flight) = (arch, Flight::default());
        let Records { retired: counts, trace, missing, .. } = &mut core.records;
        (*counts, *missing, self.statistics.translated) = (retired, None, translated);
        trace.branches.clear();
        trace.accesses.clear();
    }
}
