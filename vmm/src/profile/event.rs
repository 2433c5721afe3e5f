//! What `vmm stat` can count.

use std::ops::{AddAssign, Index, IndexMut, Sub};

use timing::Milestone;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Event {
    Instructions,
    #[value(alias = "branch-instructions")]
    Branches,
    #[value(alias = "L1-dcache-loads")]
    Loads,
    #[value(alias = "L1-dcache-stores")]
    Stores,
    #[value(alias = "cpu-cycles")]
    Cycles,
    #[value(alias = "llc-misses")]
    CacheMisses,
    #[value(alias = "mispredictions")]
    BranchMisses,
    #[value(alias = "L1-dcache-misses")]
    L1dMisses,
    #[value(alias = "L1-icache-load-misses")]
    L1iMisses,
}

impl Event {
    const COUNT: usize = Self::L1iMisses as usize + 1;

    pub fn name(self) -> &'static str {
        match self {
            Self::Instructions => "instructions",
            Self::Branches => "branches",
            Self::Loads => "loads",
            Self::Stores => "stores",
            Self::Cycles => "cycles",
            Self::CacheMisses => "cache-misses",
            Self::BranchMisses => "branch-misses",
            Self::L1dMisses => "l1d-misses",
            Self::L1iMisses => "l1i-misses",
        }
    }

    pub fn is_exact(self) -> bool {
        matches!(self, Self::Instructions | Self::Branches | Self::Loads | Self::Stores)
    }
}

/// A number for each event. Until a profile is finished, cycles are in the model's slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals([u64; Event::COUNT]);

impl Totals {
    /// With no milestone, the model has only skimmed these instructions.
    #[inline(always)]
    pub(super) fn new(counts: &softcpu::Counts, modelled: Option<&Milestone>) -> Self {
        let skimmed = Milestone::of_skimmed(counts);
        let modelled = modelled.unwrap_or(&skimmed);
        Self([
            counts.instructions,
            counts.branches,
            counts.loads,
            counts.stores,
            modelled.slots,
            modelled.last_level_misses,
            modelled.mispredictions,
            modelled.data_misses,
            modelled.fetch_misses,
        ])
    }
}

impl Index<Event> for Totals {
    type Output = u64;

    fn index(&self, event: Event) -> &u64 {
        &self.0[event as usize]
    }
}

impl IndexMut<Event> for Totals {
    fn index_mut(&mut self, event: Event) -> &mut u64 {
        &mut self.0[event as usize]
    }
}

/// Wrapping lets the compiler use vectors. No run comes near 2^64.
impl AddAssign for Totals {
    #[inline(always)]
    fn add_assign(&mut self, more: Self) {
        *self = Self(std::array::from_fn(|event| self.0[event].wrapping_add(more.0[event])));
    }
}

impl Sub for Totals {
    type Output = Self;

    #[inline(always)]
    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|event| self.0[event].wrapping_sub(earlier.0[event])))
    }
}
