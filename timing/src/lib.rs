//! A model of where an out-of-order x86 processor spends its cycles.
//!
//! It observes the instructions that the software CPU retires, works out when each would have, and
//! tells the PMU what happened on the way. It aims to rank code as silicon does, and repeatably.
//! `docs/timing.md` says what it charges for, and what it cannot see.
//!
//! Time is counted in issue slots, of which a cycle has as many as the processor is wide.
//!
//! This crate is a part of vmm, and its interface is not meant for other programs.

#![forbid(unsafe_code)]

mod coherence;
mod costs;
mod figures;
mod ledger;
mod memory;
mod pipeline;
mod predictor;
mod prefetch;

use softcpu::{Observer, Stretch};
use vpmu::Config;
use vpmu::modelled::{Budget, Report};

use figures::Figures;
pub use ledger::Resolved;
use memory::Shared;
use pipeline::Pipeline;

/// Figures that take the place of a model's own, in cycles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Departures {
    pub memory_latency: Option<u32>,
    pub misprediction_penalty: Option<u32>,
}

/// The model of a whole machine.
pub struct Machine {
    config: Config,
    figures: Figures,
    shared: Shared,
    /// Each is made when it first runs.
    processors: Vec<Option<Box<Pipeline>>>,
}

/// One processor, for the software CPU to run before.
pub struct Processor<'a> {
    pipeline: &'a mut Pipeline,
    shared: &'a mut Shared,
}

impl Machine {
    pub fn new(config: &Config, departures: Departures, processors: usize) -> Self {
        let own = Figures::of(config.model());
        let figures = Figures {
            memory: departures.memory_latency.map_or(own.memory, u64::from),
            misprediction: departures.misprediction_penalty.map_or(own.misprediction, u64::from),
            ..own
        };
        let shared = Shared::new(config.caches(), &figures, processors);
        Self {
            config: *config,
            figures,
            shared,
            processors: (0..processors).map(|_| None).collect(),
        }
    }

    #[inline]
    pub fn processor(&mut self, number: usize) -> Processor<'_> {
        let new = || Box::new(Pipeline::new(number, self.config.caches(), &self.figures));
        Processor {
            pipeline: self.processors[number].get_or_insert_with(new),
            shared: &mut self.shared,
        }
    }
}

impl Processor<'_> {
    /// Call before a run, with the machine clock and this processor's time-stamp counter.
    pub fn begin(&mut self, budget: &Budget, now: u64, tsc: u64) {
        self.pipeline.ledger.begin(budget, now, tsc);
    }

    /// What has happened since the last call. The run may go on.
    pub fn take_report(&mut self) -> Report {
        self.pipeline.ledger.take_report()
    }

    /// The same, and it can still be taken.
    pub fn report(&self) -> Report {
        self.pipeline.ledger.clone().take_report()
    }

    /// The branches so far, if the budget asked for them, for the caller to drain.
    pub fn branches(&mut self) -> &mut Vec<Resolved> {
        &mut self.pipeline.ledger.branches
    }
}

impl Observer for Processor<'_> {
    fn observe(&mut self, stretch: Stretch) -> Option<usize> {
        self.pipeline.observe(stretch, self.shared)
    }

    fn tsc(&self) -> u64 {
        self.pipeline.ledger.tsc()
    }
}
