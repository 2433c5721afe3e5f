//! The instruction cache and TLB, fed with the straight-line code between traced branches.
//! Both are linearly addressed, and share nothing with the data side.

use super::cache::{Cache, LINE_SHIFT, PAGE_SHIFT, Tlb, Translation};
use crate::cpu::Branch;
use crate::model::Caches;
use crate::signal::{Signal, Tally};

/// A longer stretch with no branch is taken for a gap in the trace.
const LONGEST_STRETCH: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct FetchSide {
    l1: Cache,
    tlb: Tlb,
    /// The first line of the current stretch that has not been fetched, if the trace is unbroken.
    next_line: Option<u64>,
}

impl FetchSide {
    pub fn new(caches: Caches) -> Self {
        Self { l1: Cache::new(caches.l1i), tlb: Tlb::new(), next_line: None }
    }

    /// All its state but its [`Self::caches`].
    pub fn mark(&self) -> Option<u64> {
        self.next_line
    }

    pub fn at(self, mark: Option<u64>) -> Self {
        Self { next_line: mark, ..self }
    }

    pub fn caches(&mut self) -> impl Iterator<Item = &mut Cache> {
        self.tlb.caches().into_iter().chain([&mut self.l1])
    }

    /// Some code is about to run unseen.
    pub fn lose_track(&mut self) {
        self.next_line = None;
    }

    /// Fetches the lines up to and including `branch`.
    pub fn fetch_through(&mut self, branch: &Branch, tally: &mut Tally) {
        let last = branch.from.saturating_add(branch.length.saturating_sub(1).into()) >> LINE_SHIFT;
        let in_reach = |next: &u64| (last + 1).wrapping_sub(*next) <= LONGEST_STRETCH >> LINE_SHIFT;
        for line in self.next_line.filter(in_reach).unwrap_or(last)..=last {
            tally.note(if self.l1.touch(line) { Signal::FetchHit } else { Signal::FetchMiss });
            match self.tlb.translate(line >> (PAGE_SHIFT - LINE_SHIFT)) {
                Translation::FirstLevel => {}
                Translation::SecondLevel => tally.note(Signal::FetchStlbHit),
                Translation::Walk => tally.note(Signal::FetchWalk),
            }
        }
        self.next_line = Some(if branch.taken { branch.to >> LINE_SHIFT } else { last + 1 });
    }
}
