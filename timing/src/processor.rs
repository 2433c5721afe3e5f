//! One processor's part of the model, from the start of a run to its report.

use std::ops::RangeInclusive;

use softcpu::{Cpu, Footprint, Limits, Observer, Retired, Stretch, Trail};
use vpmu::Caches;
use vpmu::modelled::{Budget, Level, Report};

use crate::figures::Figures;
use crate::ledger::{Ledger, Resolved};
use crate::memory::Shared;
use crate::milestone::Milestone;
use crate::pipeline::Pipeline;
use crate::thinning::{Attention, Thinning};

/// The CPU's own cycles after which its footprints are taken, before too many are overwritten.
const TRAILS: RangeInclusive<u64> = 1 << 12..=1 << 19;
const FOOTPRINTS_WANTED: u64 = Footprint::SLOTS as u64 / 8;

pub(crate) struct State {
    pub pipeline: Pipeline,
    pub thinning: Thinning,
    attention: Attention,
    /// The cycles that have been skimmed since the footprints were taken, and how many may be.
    skimmed: u64,
    longest_trail: u64,
    /// So many replace all that the second level holds, though most of their lines recur.
    trails_in_l2: u64,
    handovers: u64,
    /// The one ring that has run untimed since the other last ran.
    unseen: Option<usize>,
}

impl State {
    /// Its callers would otherwise need room for it on their stacks.
    #[inline(never)]
    pub fn boxed(number: usize, caches: Caches, figures: &Figures, thinning: u64) -> Box<Self> {
        Box::new(Self {
            pipeline: Pipeline::new(number, caches, figures),
            thinning: Thinning::new(thinning),
            attention: Attention::FULL,
            skimmed: 0,
            longest_trail: *TRAILS.start(),
            trails_in_l2: 4 * u64::from(caches.l2.sets * caches.l2.ways) / FOOTPRINTS_WANTED,
            handovers: 0,
            unseen: None,
        })
    }

    /// The next run is part of so many cycles that get the same attention. Returns whether a burst of
    /// misses has begun.
    fn catch_up(
        &mut self,
        trail: &mut Trail,
        (attention, length): (Attention, u64),
        shared: &mut Shared,
    ) -> bool {
        let (skimmed, found) = (std::mem::take(&mut self.skimmed), trail.data.len() as u64);
        let suitable = (skimmed * FOOTPRINTS_WANTED).checked_div(found);
        let suitable = suitable.unwrap_or(u64::MAX).min(2 * self.longest_trail);
        self.longest_trail = suitable.clamp(*TRAILS.start(), *TRAILS.end());
        let nearest = match () {
            () if attention != Attention::Skims => Level::L1,
            () if length / self.longest_trail < self.trails_in_l2 => Level::L2,
            () => Level::Llc,
        };
        let begins_burst = self.pipeline.catch_up(trail, skimmed, nearest, shared);
        trail.data.clear();
        trail.code.clear();
        begins_burst
    }
}

/// One processor, for the software CPU to run before.
pub struct Processor<'a> {
    state: &'a mut State,
    shared: &'a mut Shared,
}

impl<'a> Processor<'a> {
    pub(crate) fn new(state: &'a mut State, shared: &'a mut Shared) -> Self {
        Self { state, shared }
    }

    /// Call before a run, with the machine clock and this processor's time-stamp counter. The limit
    /// on cycles is in the model's, and the result has the CPU's own.
    pub fn begin(
        &mut self,
        cpu: &mut Cpu,
        mut budget: Budget,
        limits: Limits,
        [now, tsc]: [u64; 2],
    ) -> Limits {
        let (state, shared) = (&mut *self.state, &mut *self.shared);
        // A line is contested only if the model sees both sides.
        if std::mem::replace(&mut state.handovers, shared.handovers) != shared.handovers {
            state.thinning.start_afresh();
        }
        let ring = usize::from(cpu.is_in_user_mode());
        let mut rings = state.thinning.next(&budget);
        let trail = state.longest_trail.min(state.thinning.longest_blindness());
        if state.skimmed >= if rings[ring].0 == Attention::Skims { trail } else { 1 }
            && state.catch_up(cpu.trail(), rings[ring], shared)
        {
            state.thinning.start_afresh();
            rings = state.thinning.next(&budget);
        }
        let (attention, skims) = (rings[ring].0, rings[ring].0 == Attention::Skims);
        state.attention = attention;
        if matches!(attention, Attention::Weighs(_)) && state.unseen.take() == Some(1 - ring) {
            state.pipeline.settle();
        }

        budget.cycles = budget.cycles.min(limits.cycles);
        state.pipeline.ledger.begin(&budget, now, tsc);
        state.pipeline.set_clock();
        let ledger = &mut state.pipeline.ledger;
        let mut own = Limits {
            // A limit of 1 is a single step, which the model's cycles would not promise.
            cycles: if limits.cycles == 1 { 1 } else { u64::MAX },
            ring_cycles: [0, 1].map(|ring| rings[ring].1.min(limits.ring_cycles[ring])),
            yield_on_ring_change: limits.yield_on_ring_change
                || state.thinning.awaits_return()
                || rings[0].0 != rings[1].0,
            yield_before_long_string: attention != Attention::FULL,
            footprints: skims,
            ..limits
        };
        ledger.weight = if let Attention::Weighs(weight) = attention { weight } else { 0 };
        if ledger.weight == 0 {
            // An instruction then costs at most a slot.
            own.cycles = own.cycles.min(ledger.slots_in(budget.cycles));
            for (own, cycles) in own.ring_cycles.iter_mut().zip(budget.ring_cycles) {
                *own = ledger.slots_in(cycles).min(*own);
            }
        }
        if skims {
            own.cycles =
                own.cycles.min(state.longest_trail.min(trail).saturating_sub(state.skimmed).max(1));
        }
        own
    }

    /// What the CPU is to run before.
    #[inline]
    pub fn observer(&mut self) -> Option<&mut dyn Observer> {
        (self.state.attention != Attention::Skims).then_some(self)
    }

    /// What has happened since the last call, while these retired. The run may go on.
    pub fn take_report(&mut self, retired: &Retired) -> Report {
        let State { pipeline, attention, skimmed, unseen, .. } = self.state;
        match retired.rings.map(|ring| ring.instructions != 0) {
            [false, false] => {}
            [kernel, user] => {
                *unseen = (pipeline.ledger.weight == 0 && kernel != user).then_some(user.into())
            }
        }
        if *attention == Attention::Skims {
            *skimmed += retired.rings[0].cycles + retired.rings[1].cycles;
        }
        report(&mut pipeline.ledger, retired)
    }

    /// Call it before [`Self::take_report`]. There are none unless the model has timed the run, and
    /// otherwise they go from its start, by each taken branch, to its end.
    pub fn take_milestones(&mut self) -> Vec<Milestone> {
        let ledger = &mut self.state.pipeline.ledger;
        if ledger.weight != 0 && self.shared.serves_baselines {
            ledger.milestones.insert(0, Milestone::default());
            ledger.note_milestone(0, ledger.now);
        }
        std::mem::take(&mut ledger.milestones)
    }

    /// What [`Self::take_report`] would give.
    pub fn report(&self, retired: &Retired) -> Report {
        report(&mut self.state.pipeline.ledger.clone(), retired)
    }

    /// The branches so far, if the budget asked for them, for the caller to drain.
    pub fn branches(&mut self) -> &mut Vec<Resolved> {
        &mut self.state.pipeline.ledger.branches
    }
}

fn report(ledger: &mut Ledger, Retired { rings: [kernel, user], .. }: &Retired) -> Report {
    if ledger.weight == 0 {
        ledger.skim(false, kernel);
        ledger.skim(true, user);
    }
    ledger.take_report()
}

impl Observer for Processor<'_> {
    fn observe(&mut self, stretch: Stretch) -> Option<usize> {
        if self.state.attention == Attention::WarmsUp {
            self.state.pipeline.warm_up(stretch, self.shared);
            return None;
        }
        self.state.pipeline.observe(stretch, self.shared)
    }

    fn may_end_run(&self) -> bool {
        self.state.pipeline.ledger.weight != 0
    }
}
