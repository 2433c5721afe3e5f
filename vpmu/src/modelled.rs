//! What passes between the PMU and vmm's timing model.
//!
//! **None of this is released.** It changes with that model, and other programs must not use it.

use crate::events::Event;
use crate::model::Model;
pub use crate::signal::{Signal, Signals, Tally};
pub use crate::uarch::{Cache, LINE_SHIFT, Level, PAGE_SHIFT, Served, Tlb, Translation};

/// A report has no more pending misses for each of its cycles.
pub const MOST_PENDING: u64 = 32;

/// The issue slots in a cycle.
pub fn slots(model: Model) -> u64 {
    model.spec().slots
}

/// The events that a model has only under the timing model.
pub fn timed_events(model: Model) -> impl Iterator<Item = &'static Event> {
    model.spec().events.timed_events()
}

/// What the model must do in a run. That ends with the instruction that reaches a limit.
#[derive(Clone, Copy)]
pub struct Budget {
    /// The limits on its cycles, as in a `Demand`.
    pub cycles: u64,
    pub ring_cycles: [u64; 2],
    /// The limit on the watched signals of both rings together.
    pub events: u64,
    pub watched: [Signals; 2],
    /// Say when each branch retired, and whether it was mispredicted.
    pub describes_branches: bool,
    /// Keep [`Report::last`], and count the loads that take more cycles than `slow_above`.
    pub describes_accesses: bool,
    pub slow_above: u64,
    /// Some counter must not move by more than one instruction's worth at a time.
    pub counts_singly: bool,
}

impl Budget {
    pub const NONE: Self = Self {
        cycles: u64::MAX,
        ring_cycles: [u64::MAX; 2],
        events: u64::MAX,
        watched: [Signals::NONE; 2],
        describes_branches: false,
        describes_accesses: false,
        slow_above: u64::MAX,
        counts_singly: false,
    };

    /// Whether the model may not let one instruction stand for others.
    pub fn needs_every_instruction(&self) -> bool {
        self.describes_branches || self.describes_accesses || self.counts_singly
    }
}

/// What the model has made of a run, for each ring.
#[derive(Clone, Default)]
pub struct Report {
    pub cycles: [u64; 2],
    pub tallies: [Tally; 2],
    /// The last load and the last store.
    pub last: [Served; 2],
}
