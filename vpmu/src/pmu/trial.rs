//! Runs on trial, for a CPU that can take a run back.

use super::{Active, Pmu, counters_in};
use crate::cpu::{Counts, Demand, Guest};
use crate::uarch::{Cache, DataSide, FetchSide};

impl Pmu {
    /// [`Self::demand`], as if no event that may be rare could overflow its counter.
    ///
    /// A short period of a rare event makes every run short. A CPU that can undo a run may make a
    /// long one under this demand, and report it through [`Self::try_run`].
    pub fn demand_on_trial(&self, guest: &mut impl Guest) -> Demand {
        self.demand_of(self.active.counters & !self.tried_counters(), guest)
    }

    /// Calls `report` to pass on the branches, accesses and arithmetic of a run with these totals.
    ///
    /// If that keeps within the counters, this returns true and [`Self::retire`] must follow.
    /// Otherwise the PMU forgets the run, and so must the CPU.
    pub fn try_run(&mut self, rings: &[Counts; 2], report: impl FnOnce(&mut Self)) -> bool {
        let before = (self.predictor.clone(), self.lbr.clone());
        let (fetches, accesses) = (self.fetch_side.as_ref(), self.data_side.as_ref());
        let marks = (fetches.map(FetchSide::mark), accesses.map(DataSide::mark));
        self.caches().for_each(Cache::begin_journal);
        report(self);
        self.set_totals(rings);
        let is_kept = counters_in(self.tried_counters()).all(|id| {
            let mut counter = self.counters[id.index()];
            counter.increment(&self.tallies) < counter.until_overflow(self.config.counter_mask())
        });
        self.caches().for_each(|cache| cache.end_journal(!is_kept));
        if !is_kept {
            (self.predictor, self.lbr) = before;
            self.fetch_side = self.fetch_side.take().zip(marks.0).map(|(side, mark)| side.at(mark));
            self.data_side = self.data_side.take().zip(marks.1).map(|(side, mark)| side.at(mark));
            self.tallies = Default::default();
        }
        is_kept
    }

    /// There are none with BTS, IBS or Processor Trace, which cannot be taken back, nor with an
    /// LBR whose predictions depend on where runs end.
    fn tried_counters(&self) -> u64 {
        let may_be_rare = |id: &crate::CounterId| self.counters[id.index()].program.may_be_rare();
        let tried = counters_in(self.active.counters).filter(may_be_rare).map(|id| id.bit()).sum();
        let Active { bts, lbr, ibs, misses, .. } = self.active;
        if bts != [false; 2] || ibs || self.is_tracing() || lbr && !misses { 0 } else { tried }
    }

    fn caches(&mut self) -> impl Iterator<Item = &mut Cache> {
        let fetches = self.fetch_side.iter_mut().flat_map(FetchSide::caches);
        fetches.chain(self.data_side.iter_mut().flat_map(DataSide::caches))
    }
}
