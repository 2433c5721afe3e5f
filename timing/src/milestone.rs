//! What a run has cost up to one of its branches, for a profile by function.

use softcpu::Counts;
use vpmu::modelled::{Signal, Signals, Tally};

const DATA_MISSES: Signals = Signals::range(Signal::LoadL2, Signal::LoadRam)
    .with(Signals::range(Signal::FurtherLoadL2, Signal::FurtherLoadRam))
    .with(Signals::range(Signal::StoreL2, Signal::StoreRam));
const LAST_LEVEL_MISSES: Signals = Signals::of(&[
    Signal::LoadRam,
    Signal::FurtherLoadRam,
    Signal::StoreRam,
    Signal::StreamedRam,
    Signal::FetchRam,
]);

/// All count from the last report.
#[derive(Clone, Copy, Debug, Default)]
pub struct Milestone {
    pub instructions: u64,
    pub slots: u64,
    pub data_misses: u64,
    pub fetch_misses: u64,
    pub last_level_misses: u64,
    pub mispredictions: u64,
}

impl Milestone {
    pub(crate) fn new(instructions: u64, slots: u64, tally: &Tally) -> Self {
        Self {
            instructions,
            slots,
            data_misses: tally.sum(DATA_MISSES),
            fetch_misses: tally.get(Signal::FetchMiss),
            last_level_misses: tally.sum(LAST_LEVEL_MISSES),
            mispredictions: tally.sum(Signals::FROM_PREDICTOR),
        }
    }

    /// An instruction that the model has not looked at costs its first micro-op.
    #[inline(always)]
    pub fn of_skimmed(counts: &Counts) -> Self {
        let slots = counts.instructions - counts.conditional_branches;
        Self { instructions: counts.instructions, slots, ..Self::default() }
    }
}
