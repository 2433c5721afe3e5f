//! Counting with counts that come from elsewhere, such as the host's own counters.

use super::{Pmu, counters_in};
use crate::counter::{CounterId, Program};
use crate::events::quantity;
use crate::signal::{Signal, Signals};

/// What an event measures, whatever the model calls it. Any host's PMU has these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meaning {
    /// Unhalted core cycles.
    Cycles,
    /// Unhalted cycles at the rate of the time-stamp counter.
    ReferenceCycles,
    /// Retired instructions.
    Instructions,
    /// Retired branches.
    Branches,
    /// Retired branches that were mispredicted.
    BranchMisses,
    /// Requests that reached the last-level cache.
    CacheReferences,
    /// Requests that missed the last-level cache.
    CacheMisses,
}

/// Retired instructions that only some hosts' PMUs can tell from the rest.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionKind {
    ConditionalBranch,
    Load,
    Store,
}

/// A counter that is counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Armed {
    /// Which counter it is.
    pub id: CounterId,
    /// What it counts, or `None` if only [`Pmu::retire`] can move it rightly.
    pub meaning: Option<Meaning>,
    /// What it counts, where [`Pmu::add`] would do and it has no meaning.
    #[doc(hidden)]
    pub kind: Option<InstructionKind>,
    /// Whether it counts in ring 0, and in the outer rings.
    pub rings: [bool; 2],
    /// The number of events that will overflow it. Never 0.
    pub until_overflow: u64,
    /// Whether the overflow raises a PMI.
    pub interrupt: bool,
}

impl Pmu {
    /// The counters that are counting now. One whose event never occurs is not among them.
    pub fn armed(&self) -> impl Iterator<Item = Armed> {
        counters_in(self.active.counters).map(|id| {
            let counter = &self.counters[id.index()];
            let precise = self.active.pebs & id.bit() != 0;
            Armed {
                id,
                meaning: meaning(&counter.program).filter(|_| !precise),
                kind: kind(&counter.program).filter(|_| !precise),
                rings: counter.program.rings,
                until_overflow: counter.until_overflow(self.config.counter_mask()),
                interrupt: counter.program.interrupt,
            }
        })
    }

    /// Whether something is on that [`add`](Self::add) cannot serve: PEBS, BTS, the LBR, IBS,
    /// Processor Trace, branch single-stepping, an event with no [`Meaning`], or an interrupt that
    /// must skid.
    pub fn needs_every_instruction(&self) -> bool {
        self.needs_more_than_counts() || self.armed().any(|armed| armed.meaning.is_none())
    }

    /// The same, whatever the events are.
    #[doc(hidden)]
    pub fn needs_more_than_counts(&self) -> bool {
        let skids = *self.config.skid().end() != 0;
        self.active.lbr
            || self.active.last_branch
            || self.active.ibs
            || self.is_tracing()
            || self.active.bts != [false; 2]
            || self.debugctl.btf()
            || self.is_skidding()
            || self.armed().any(|armed| armed.interrupt && skids)
    }

    /// Adds events to a counter, with the overflow and PMI that follow but no PEBS record or
    /// skid. The counter need not still be armed, since a PMI may have frozen it meanwhile.
    ///
    /// # Panics
    ///
    /// If the model has no such counter.
    pub fn add(&mut self, id: CounterId, events: u64) {
        assert!(counters_in(self.config.counter_bits()).any(|ours| ours == id), "there is no {id}");
        let counter = &mut self.counters[id.index()];
        let interrupt = counter.program.interrupt;
        if let Some(excess) = counter.add(events, self.config.counter_mask()) {
            self.overflow(id, excess);
            if interrupt {
                self.raise_pmi();
            }
        }
    }
}

fn kind(program: &Program) -> Option<InstructionKind> {
    const KINDS: [(Signals, InstructionKind); 3] = [
        (Signals::of(&[Signal::Conditional]), InstructionKind::ConditionalBranch),
        (Signals::of(&[Signal::Load]), InstructionKind::Load),
        (Signals::of(&[Signal::Store]), InstructionKind::Store),
    ];
    let found = KINDS.iter().find(|(signals, _)| *signals == program.signals);
    found.filter(|_| program.filter.is_none()).map(|&(_, kind)| kind)
}

fn meaning(program: &Program) -> Option<Meaning> {
    const MEANINGS: [(Signals, Meaning); 7] = [
        (Signals::of(&[Signal::Cycle]), Meaning::Cycles),
        (Signals::of(&[Signal::ReferenceCycle]), Meaning::ReferenceCycles),
        (Signals::of(&[Signal::Instruction]), Meaning::Instructions),
        (Signals::of(&[Signal::Branch]), Meaning::Branches),
        (Signals::FROM_PREDICTOR, Meaning::BranchMisses),
        (quantity::LLC_REFERENCES.signals, Meaning::CacheReferences),
        (quantity::LLC_MISSES.signals, Meaning::CacheMisses),
    ];
    // An offcore event can ask for the same without the timing model's prefetches and code.
    let demanded =
        |all: Signals| all.without(Signals::range(Signal::StreamedLlc, Signal::FetchRam));
    let found =
        MEANINGS.iter().find(|(signals, _)| demanded(*signals) == demanded(program.signals));
    found.filter(|_| program.filter.is_none()).map(|&(_, meaning)| meaning)
}
