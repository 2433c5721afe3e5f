//! Taking a run back, so that the embedder can look ahead.

use crate::arch::Arch;
use crate::arithmetic::Totals;
use crate::core::Flight;
use crate::cpu::Cpu;
use crate::retired::Retired;
use crate::traps::Stop;

/// What a run changes besides RAM and the TLB.
pub(crate) struct Checkpoint {
    arch: Arch,
    retired: Retired,
    translated: u64,
    iterations: u64,
    branches: usize,
    marks: usize,
    legs: usize,
    stop: Option<Stop>,
    /// Only if it is being counted.
    arithmetic: Option<Totals>,
}

impl Cpu {
    /// Lets the next run be undone, unless a debugger could see it. Returns whether it can be.
    /// [`Self::commit`] or [`Self::rewind`] must follow that run, before all else.
    pub fn checkpoint(&mut self) -> bool {
        let is_unseen = self.core.run.debugger.traps == Default::default();
        if is_unseen {
            self.begin_undo();
        }
        is_unseen
    }

    pub(crate) fn begin_undo(&mut self) {
        let core = &mut *self.core;
        core.tlb.untag_writes();
        core.ram.keep_originals();
        self.checkpoint = Some(Checkpoint {
            arch: core.arch.clone(),
            retired: core.records.retired,
            translated: self.statistics.translated,
            iterations: core.run.iterations,
            stop: core.run.debugger.stop,
            branches: core.records.trace.branches.len(),
            marks: core.records.trace.marks.len(),
            legs: core.records.trace.legs.len(),
            arithmetic: core.run.limits.count_arithmetic.then(|| core.records.arithmetic.clone()),
        });
    }

    pub fn commit(&mut self) {
        self.checkpoint = None;
        self.core.ram.drop_originals();
        self.core.displaced.clear();
    }

    /// Goes back to the checkpoint, with an empty TLB and no traced accesses. An instruction that
    /// waits does so no more.
    ///
    /// # Panics
    ///
    /// If there is none.
    pub fn rewind(&mut self) {
        // The run may have flushed the TLB, and then its old entries cannot be put back.
        self.core.displaced.clear();
        self.undo_exactly();
        let core = &mut *self.core;
        core.tlb.flush_all();
        (core.flight, core.records.missing) = (Flight::default(), None);
        core.records.trace.accesses.clear();
        self.clear_arithmetic();
    }

    /// For a stay in translated code, which can change the TLB only by filling it with data.
    pub(crate) fn undo_exactly(&mut self) {
        let checkpoint = self.checkpoint.take().expect("there is a checkpoint");
        let core = &mut *self.core;
        core.ram.restore_originals();
        while let Some(displaced) = core.displaced.pop() {
            core.tlb.put_back(displaced);
        }
        (core.arch, core.records.retired) = (checkpoint.arch, checkpoint.retired);
        (core.run.iterations, self.statistics.translated) =
            (checkpoint.iterations, checkpoint.translated);
        core.run.debugger.stop = checkpoint.stop;
        core.records.trace.branches.truncate(checkpoint.branches);
        core.records.trace.marks.truncate(checkpoint.marks);
        core.records.trace.legs.truncate(checkpoint.legs);
        if let Some(totals) = checkpoint.arithmetic {
            core.records.arithmetic = totals;
        }
    }
}
