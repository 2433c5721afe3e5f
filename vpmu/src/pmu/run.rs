//! Watching a CPU that reports what it retires.

use super::nested::Held;
use super::{Active, Pmu, SLOTS_COUNTER, counters_in};
use crate::activity::{Activity, Records};
use crate::arithmetic::Arithmetic;
use crate::counter::{CounterId, Program};
use crate::cpu::{Access, Branch, BranchKind, Counts, Demand, Guest};
use crate::ds::pebs::{MemoryInfo, Sample};
use crate::ds::{Buffer, Loss, bts};
use crate::registers::{PebsDataCfg, status};
use crate::signal::{Signal, Signals};
use crate::topdown;
use crate::uarch::{DataSide, FetchSide, Predictor, Served};

/// How many branches the predictor sees before those that stay in the LBR, if nothing else needs it.
const PREDICTOR_WARM_UP: usize = 128;

impl Pmu {
    /// What the next run must do. Ask again after every run and every register write.
    pub fn demand(&self, guest: &mut impl Guest) -> Demand {
        self.demand_of(self.active.counters, guest)
    }

    /// With limits for these counters only.
    #[inline]
    pub(super) fn demand_of(&self, counters: u64, guest: &mut impl Guest) -> Demand {
        let mut demand = Demand {
            counting: self.active.counters != 0 || self.active.branches || self.is_skidding(),
            cycles: self.skid.left().unwrap_or(u64::MAX),
            branches: self.active.branches,
            accesses: self.active.accesses,
            branch_step: self.debugctl.btf(),
            ..Demand::NONE
        };
        let slots = self.config.model().spec().slots;
        for id in counters_in(counters) {
            let counter = &self.counters[id.index()];
            let events = counter.until_overflow(self.config.counter_mask());
            let cycles = match counter.program.fastest_rate(slots) {
                1 => events,
                rate => events.div_ceil(rate),
            };
            let (limit, cycles) = match counter.program.rings {
                _ if counter.program.needs_steps() => (&mut demand.cycles, 1),
                [true, false] => (&mut demand.ring_cycles[0], cycles),
                [false, true] => (&mut demand.ring_cycles[1], cycles),
                _ => (&mut demand.cycles, cycles),
            };
            *limit = cycles.min(*limit);
        }
        demand.counting |= self.is_tracing();
        if self.trace.follows_branches() {
            (demand.branches, demand.cycles) = (true, demand.cycles.min(self.trace.limit()));
        }
        if self.active.ibs {
            demand.cycles = demand.cycles.min(self.ibs.limit());
        }
        if self.active.bts != [false; 2] {
            let records = bts::records_until_threshold(guest, self.ds_area, !self.debugctl.btint());
            demand.cycles = demand.cycles.min(records.unwrap_or(u64::MAX));
        }
        demand
    }

    /// Reports branches of the current run, taken or not, in order.
    pub fn branches(
        &mut self,
        mut branches: impl DoubleEndedIterator<Item = Branch> + ExactSizeIterator + Clone,
    ) {
        self.trace.branches(branches.clone());
        if self.active.branch_kinds {
            branches.clone().for_each(|branch| self.note_kind(&branch));
        }
        if self.active.last_branch {
            branches.clone().for_each(|branch| self.note_last(&branch));
        }
        let Self { active, tallies, .. } = self;
        if active.fetches {
            let new = || FetchSide::new(self.config.caches());
            let fetch_side = self.fetch_side.get_or_insert_with(new);
            for branch in branches.clone() {
                fetch_side.fetch_through(&branch, &mut tallies[usize::from(branch.from_user)]);
            }
        }
        if active.bts != [false; 2] || active.ibs || active.lbr && active.misses {
            self.predict_and_record(branches);
        } else if active.misses {
            self.predictor.get_or_insert_with(Predictor::new).resolve_all(branches, tallies);
        } else if active.lbr {
            // Only the end of a run stays in the LBR, so only that needs predicting.
            let early = self.lbr.overwritten(branches.clone()).saturating_sub(PREDICTOR_WARM_UP);
            self.lbr.pass_over(branches.by_ref().take(early));
            self.predict_and_record(branches);
        }
    }

    #[inline]
    pub(super) fn note_kind(&mut self, branch: &Branch) {
        if let Some(signal) = retirement_signal(branch) {
            self.tallies[usize::from(branch.from_user)].note(signal);
        }
    }

    #[inline]
    pub(super) fn note_last(&mut self, branch: &Branch) {
        if self.active.last_branch && branch.taken {
            self.lbr.record_last(branch);
        }
    }

    fn predict_and_record(&mut self, branches: impl Iterator<Item = Branch>) {
        let mut predictor = self.predictor.take().unwrap_or_else(Predictor::new);
        for branch in branches {
            let missed = predictor.resolve(&branch, &mut self.tallies);
            self.record(&branch, missed);
        }
        self.predictor = Some(predictor);
    }

    #[inline]
    pub(super) fn record(&mut self, branch: &Branch, missed: bool) {
        let Active { lbr, bts, ibs, .. } = self.active;
        if ibs && branch.kind != BranchKind::Interrupt {
            self.ibs.last_branch = Some((*branch, missed));
        }
        if lbr && branch.taken {
            self.lbr.record(branch, missed);
        }
        // Linux expects a branch across rings to be stored whichever ring is traced, and perf's
        // decoder, which skips a buffer's last record, depends on it.
        let traced = bts[usize::from(branch.from_user)] || bts[usize::from(branch.to_user)];
        if traced && branch.taken {
            self.bts.record(branch, missed);
        }
    }

    /// Reports data accesses of the current run, in order.
    pub fn accesses(&mut self, accesses: impl Iterator<Item = Access>) {
        if !self.active.accesses {
            return;
        }
        let new = || DataSide::new(self.config.caches());
        let data_side = self.data_side.get_or_insert_with(new);
        if self.active.every_access {
            data_side.serve_all(accesses, self.pebs_load_latency, &mut self.tallies);
        } else {
            data_side.serve_misses(accesses, &mut self.tallies);
        }
    }

    /// Whether the next run must report to [`Self::arithmetic`]. Ask along with [`Self::demand`].
    #[inline]
    pub fn counts_arithmetic(&self) -> bool {
        self.active.arithmetic
    }

    /// Reports floating-point instructions of the current run, in any order.
    ///
    /// Call it even if there were none: until the first call, the floating-point events are taken
    /// to be unsupported.
    #[inline]
    pub fn arithmetic(&mut self, retired: impl Iterator<Item = Arithmetic>) {
        self.sees_arithmetic = true;
        if self.active.arithmetic {
            retired.for_each(|some| some.add_to(&mut self.tallies[usize::from(some.user)]));
        }
    }

    #[cold]
    fn note_unseen_arithmetic(&mut self) {
        let model = self.config.model();
        for (counter, &select) in self.counters.iter().zip(&self.selects) {
            if counter.program.signals.intersects(Signals::FROM_ARITHMETIC) {
                self.notices.unsupported(model, model.code(select));
            }
        }
    }

    #[inline]
    pub(super) fn set_totals(&mut self, rings: &[Counts; 2]) {
        let slots = self.config.model().spec().slots;
        for (tally, counts) in self.tallies.iter_mut().zip(rings) {
            tally.set_totals(counts, slots);
        }
    }

    /// Ends a run, of which all else has been reported, with its totals for each ring.
    ///
    /// `last_ip` is the linear address of its last instruction. It is used only if the run
    /// reached a limit of its [`Demand`], or ended with a WRMSR or a PTWRITE. A run that went past a
    /// limit loses no count, but its PMI is late and its PEBS records all describe that instruction.
    pub fn retire(&mut self, rings: &[Counts; 2], last_ip: u64, guest: &mut impl Guest) {
        self.set_totals(rings);
        // A PMI may freeze what was traced.
        let was_traced = self.active.branches || self.active.accesses || self.active.arithmetic;
        if self.active.ibs {
            self.fetch_up_to(rings, last_ip);
        }
        self.count(rings, None, last_ip, guest);
        if was_traced {
            self.tallies = Default::default();
        }
    }

    /// Moves the counters by the tallies. `last` has the last load and store, if the PMU's own
    /// models do not.
    #[inline]
    pub(super) fn count(
        &mut self,
        rings: &[Counts; 2],
        last: Option<[Served; 2]>,
        last_ip: u64,
        guest: &mut impl Guest,
    ) {
        if self.active.arithmetic && !self.sees_arithmetic {
            self.note_unseen_arithmetic();
        }
        let width = self.config.model().spec().slots;
        if self.active.slot_kinds {
            self.tallies.iter_mut().for_each(|tally| topdown::divide(tally, width));
        }
        if self.active.metrics {
            let counted = self.counters[SLOTS_COUNTER.index()].program.rings;
            for (tally, _) in self.tallies.iter().zip(counted).filter(|(_, counted)| *counted) {
                self.metrics.add(tally, width);
            }
        }

        let mut pmi = self.flush_bts(guest);
        if self.is_tracing() {
            let report = self.trace.retire(last_ip, guest);
            pmi |= self.note_trace(report);
        }
        pmi |= self.skid.pass(rings[0].instructions + rings[1].instructions);
        let mut overflow_interrupts = false;
        for id in counters_in(self.active.counters) {
            let counter = &mut self.counters[id.index()];
            let events = counter.increment(&self.tallies);
            let Some(excess) = counter.add(events, self.config.counter_mask()) else { continue };
            overflow_interrupts |= counter.program.interrupt;
            if self.active.pebs & id.bit() != 0 {
                let last = last.or(self.data_side.as_ref().map(DataSide::mark));
                pmi |= self.sample(id, excess, last_ip, last, guest);
            } else {
                self.overflow(id, excess);
            }
        }
        if self.active.ibs {
            self.count_ibs(last, last_ip, guest);
        }
        if pmi || overflow_interrupts && self.skid.start(self.config.skid()) {
            self.raise_pmi();
        }
    }

    /// The cycles for which storing BTS records, or a nearly full buffer of Processor Trace, has held
    /// the CPU up since the last call.
    ///
    /// No counter counts them. A VMM whose clock runs on retired cycles should add them to it, or
    /// the guest's buffers will fill before its scheduler gives their reader a turn.
    #[inline]
    pub fn take_stall(&mut self) -> u64 {
        std::mem::take(&mut self.bts.stall) + self.trace.take_stall()
    }

    /// Returns whether to interrupt.
    fn flush_bts(&mut self, guest: &mut impl Guest) -> bool {
        let flushed = self.bts.flush(guest, self.ds_area, !self.debugctl.btint());
        if let Some(loss) = flushed.loss {
            self.notices.lost(Buffer::Bts, loss);
        }
        if flushed.records != Records::default() {
            self.log.note(Activity::Bts(flushed.records));
        }
        flushed.records.reached_threshold
    }

    /// Writes the PEBS record of a counter that overflowed `excess` events ago, and reloads it.
    /// Returns whether to interrupt.
    ///
    /// The excess counts towards the next period, so an instruction that spans several periods
    /// gets a record for each. When a record is lost, the counter stays overflowed and runs on.
    pub(super) fn sample(
        &mut self,
        id: CounterId,
        mut excess: u64,
        ip: u64,
        last: Option<[Served; 2]>,
        guest: &mut impl Guest,
    ) -> bool {
        let Some(perfmon) = self.config.perfmon() else { return false };
        let mask = self.config.counter_mask();
        let counter = &mut self.counters[id.index()];
        let memory =
            last.map_or_else(MemoryInfo::default, |last| memory_info(&last, &counter.program));
        let sample = Sample {
            format: perfmon.pebs.format,
            groups: if counter.program.adaptive { self.pebs_data_cfg } else { PebsDataCfg::new() },
            counter: id,
            eventing_ip: ip,
            registers: guest.registers(),
            memory: if perfmon.pebs.instruction_latency {
                memory.with_instruction_latency()
            } else {
                memory
            },
            lbr: &self.lbr,
        };
        let mut records = Records::default();
        self.global_status |= id.bit();
        loop {
            match sample.write(guest, self.ds_area) {
                Ok(written) => {
                    records.written += 1;
                    records.reached_threshold |= written.reached_threshold;
                    counter.value = written.reset & mask;
                }
                Err(Loss::NoArea | Loss::Unmapped)
                    if self.ds_area != 0 && guest.exits_for_access() =>
                {
                    self.held[id.index()] = Some(Held { counter: id, ip, last });
                    self.global_status &= !id.bit();
                    break;
                }
                Err(loss) => {
                    self.notices.lost(Buffer::Pebs, loss);
                    records.lost = 1 + (excess >> self.config.width());
                    break;
                }
            }
            let Some(rest) = counter.add(excess, mask) else {
                self.global_status &= !id.bit();
                break;
            };
            excess = rest;
        }
        if let times @ 1.. = records.written + records.lost {
            self.log.note(Activity::Overflow { counter: id, times });
            self.log.note(Activity::Pebs { counter: id, records });
        }
        if records.reached_threshold {
            self.global_status |= status::OVF_BUF;
        }
        records.reached_threshold
    }
}

#[inline]
fn retirement_signal(branch: &Branch) -> Option<Signal> {
    Some(match branch.kind {
        BranchKind::Conditional if branch.taken => Signal::ConditionalTaken,
        BranchKind::Conditional => Signal::ConditionalNotTaken,
        BranchKind::Jump => Signal::Jump,
        BranchKind::IndirectJump => Signal::IndirectJump,
        BranchKind::Call => Signal::Call,
        BranchKind::IndirectCall => Signal::IndirectCall,
        BranchKind::Return => Signal::Return,
        BranchKind::Far => Signal::Far,
        BranchKind::Interrupt => return None,
    })
}

/// The memory fields for an event. They are zero unless it is of loads alone or stores alone.
fn memory_info([load, store]: &[Served; 2], program: &Program) -> MemoryInfo {
    let signals = program.signals;
    match (signals.intersects(Signals::OF_LOADS), signals.intersects(Signals::OF_STORES)) {
        (true, false) => MemoryInfo::of_load(load),
        (false, true) if program.store_latency => MemoryInfo::of_load(store),
        (false, true) => MemoryInfo::of_store(store),
        _ => MemoryInfo::default(),
    }
}
