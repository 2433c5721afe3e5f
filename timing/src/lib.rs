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

mod bursts;
mod coherence;
mod costs;
mod figures;
mod ledger;
mod memory;
mod milestone;
mod pipeline;
mod predictor;
mod prefetch;
mod processor;
mod readings;
mod thinning;

use vpmu::Config;

use figures::Figures;
pub use ledger::Resolved;
use memory::Shared;
pub use milestone::Milestone;
pub use processor::Processor;
use processor::State;
pub use readings::Incident;
pub use thinning::Thinning;

/// It rises with each change that moves a modelled count, so that baselines can tell.
pub const REVISION: u32 = 1;

/// Figures that take the place of a model's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Departures {
    /// These two are in cycles.
    pub memory_latency: Option<u32>,
    pub misprediction_penalty: Option<u32>,
    /// The most instructions that one which the model looks at may stand for.
    pub thinning: Option<u32>,
}

/// The model of a whole machine.
pub struct Machine {
    config: Config,
    figures: Figures,
    thinning: u64,
    shared: Shared,
    /// Each is made when it first runs.
    processors: Vec<Option<Box<State>>>,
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
            thinning: departures.thinning.map_or(thinning::MOST, u64::from),
            shared,
            processors: (0..processors).map(|_| None).collect(),
        }
    }

    /// Has it keep milestones, and place data in its caches by linear address, so that it does not
    /// matter which frames the kernel hands out.
    pub fn for_baselines(mut self) -> Self {
        self.shared.serves_baselines = true;
        self
    }

    #[inline]
    pub fn processor(&mut self, number: usize) -> Processor<'_> {
        let new = || State::boxed(number, self.config.caches(), &self.figures, self.thinning);
        Processor::new(self.processors[number].get_or_insert_with(new), &mut self.shared)
    }

    /// IA32_PRED_CMD.IBPB, after which every branch is new to the processor.
    pub fn forget_branches(&mut self, number: usize) {
        self.processors[number].iter_mut().for_each(|state| state.pipeline.forget_branches());
    }

    /// That of a processor which has run before the model.
    #[inline]
    pub fn thinning(&mut self, number: usize) -> Option<&mut Thinning> {
        self.processors[number].as_mut().map(|state| &mut state.thinning)
    }
}
