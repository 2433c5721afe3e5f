//! Watching a CPU whose cycles, misses and mispredictions come from vmm's timing model.
//!
//! The PMU's own small models then stand idle. See [`crate::modelled`] for who may call this.

use super::{Pmu, counters_in};
use crate::cpu::{Branch, Counts, Demand, Guest};
use crate::modelled::{Budget, MOST_PENDING, Report};
use crate::signal::{Signal, Signals};

/// More first-level hits than the model reports of any one run.
const FAR_FROM_OVERFLOW: u64 = 1 << 28;

#[doc(hidden)]
impl Pmu {
    /// Whether a counter or a PEBS record depends on the model.
    #[inline]
    pub fn wants_timing(&self) -> bool {
        self.active.timed
    }

    /// [`Self::demand`], for the CPU by its own cycles, and for the model.
    pub fn timed_demand(&self, guest: &mut impl Guest) -> (Demand, Budget) {
        let (active, slots) = (&self.active, self.config.model().spec().slots);
        let records = active.lbr || active.last_branch || active.ibs || active.bts != [false; 2];
        let describes_branches = records || self.trace.follows_branches();
        let branches = describes_branches || active.branch_kinds;
        let mut budget = Budget {
            describes_branches,
            describes_accesses: active.every_access,
            slow_above: self.pebs_load_latency,
            ..Budget::NONE
        };
        if active.ibs && self.ibs.counts_cycles() {
            budget.cycles = self.ibs.until_op().unwrap_or(u64::MAX);
        }
        let mut by_instruction = 0;
        for id in counters_in(active.counters) {
            let counter = &self.counters[id.index()];
            let (program, events) =
                (&counter.program, counter.until_overflow(self.config.counter_mask()));
            let has = |signals| program.signals.intersects(signals);
            if program.needs_steps() || !program.depends_on_timing() {
                budget.counts_singly |= program.depends_on_timing();
                by_instruction |= id.bit();
            } else if program.filter.is_some() || has(Signals::OF_CYCLES.with(Signals::OF_SLOTS)) {
                let rate = match program.filter {
                    None if has(Signals::OF_SLOTS) => slots,
                    None if program.signals.contains(Signal::PendingMiss) => MOST_PENDING,
                    _ => 1,
                };
                let limit = match program.rings {
                    [true, false] => &mut budget.ring_cycles[0],
                    [false, true] => &mut budget.ring_cycles[1],
                    _ => &mut budget.cycles,
                };
                *limit = events.div_ceil(rate).min(*limit);
            } else if has(Signals::FIRST_LEVEL_HITS) {
                budget.counts_singly |= events < FAR_FROM_OVERFLOW;
                by_instruction |= id.bit();
            } else {
                budget.events = events.min(budget.events);
                for (watched, _) in
                    budget.watched.iter_mut().zip(program.rings).filter(|(_, on)| *on)
                {
                    *watched = watched.with(program.signals);
                }
            }
        }
        (Demand { branches, accesses: false, ..self.demand_of(by_instruction, guest) }, budget)
    }

    /// [`Self::branches`], each with whether it was mispredicted.
    pub fn timed_branches(&mut self, branches: impl Iterator<Item = (Branch, bool)>) {
        for (branch, missed) in branches {
            self.note_kind(&branch);
            self.note_last(&branch);
            self.record(&branch, missed);
            self.trace.branches(std::iter::once(branch));
        }
    }

    /// [`Self::retire`], with the model's cycles in place of the CPU's.
    pub fn timed_retire(
        &mut self,
        rings: &[Counts; 2],
        report: &Report,
        last_ip: u64,
        guest: &mut impl Guest,
    ) {
        self.set_totals(rings);
        let slots = self.config.model().spec().slots;
        for (ring, tally) in self.tallies.iter_mut().enumerate() {
            tally.take_modelled(&report.tallies[ring], report.cycles[ring], slots);
        }
        self.count(rings, Some(report.last), last_ip, guest);
        self.tallies = Default::default();
    }
}
