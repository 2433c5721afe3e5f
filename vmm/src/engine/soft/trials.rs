//! When to run ahead on trial.
//!
//! A counter that is a few events from overflow allows only runs of a few cycles, however rare its
//! event. So once many such runs have passed, a long one is tried, and taken back if it overflows.

use std::ops::RangeInclusive;

use vpmu::Demand;

/// A run of fewer cycles costs more to start and to report than to run.
const SHORT: u64 = 256;
/// The short runs before a first trial, which together cost about as much as one that fails.
const PATIENCE: u32 = 32;
const STRIDES: RangeInclusive<u64> = SHORT..=1 << 16;

/// The cycles for which a demand is sure to let the CPU run.
pub fn allowance(demand: &Demand) -> u64 {
    demand.ring_cycles.into_iter().fold(demand.cycles, u64::min)
}

/// Those of one processor.
#[derive(Clone, Copy)]
pub struct Trials {
    short_runs: u32,
    stride: u64,
}

impl Default for Trials {
    fn default() -> Self {
        Self { short_runs: 0, stride: *STRIDES.start() }
    }
}

impl Trials {
    /// The cycles to try in place of a run under this demand.
    #[inline]
    pub fn stride(&mut self, demand: &Demand) -> Option<u64> {
        self.short_runs =
            if allowance(demand) < SHORT { self.short_runs.saturating_add(1) } else { 0 };
        (self.short_runs > PATIENCE).then_some(self.stride)
    }

    pub fn note(&mut self, kept: bool) {
        let stride = if kept { self.stride * 2 } else { self.stride / 4 };
        if stride < *STRIDES.start() {
            self.short_runs = 0;
        }
        self.stride = stride.clamp(*STRIDES.start(), *STRIDES.end());
    }
}
