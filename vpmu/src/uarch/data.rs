//! The data caches and TLB. The caches are physically addressed and allocate on loads and stores
//! alike. A miss in the last level also brings the page's next line into that level.
//!
//! Left out: write-backs, coherence, fill buffers and TLB flushes.

use super::cache::{Cache, LINE_SHIFT, PAGE_SHIFT, Tlb, Translation};
use crate::cpu::{Access, AccessKind};
use crate::model::Caches;
use crate::signal::{Signal, Tally};

const LINES_PER_PAGE: u64 = 1 << (PAGE_SHIFT - LINE_SHIFT);
/// The bits in the number of a linear page.
const PAGE_NUMBER_BITS: u32 = 48 - PAGE_SHIFT;

/// Where data was found. A model with two levels has no `L2`: its second level is the `Llc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    L1,
    L2,
    Llc,
    Ram,
}

impl Level {
    /// The signal for a load or store that is served from here.
    #[inline]
    pub fn signal(self, is_store: bool, is_first: bool) -> Signal {
        use Signal::*;
        /// For further loads, first loads and stores.
        const BY_LEVEL: [[Signal; 4]; 3] = [
            [FurtherLoadL1, FurtherLoadL2, FurtherLoadLlc, FurtherLoadRam],
            [LoadL1, LoadL2, LoadLlc, LoadRam],
            [StoreL1, StoreL2, StoreLlc, StoreRam],
        ];
        let row = if is_store { 2 } else { usize::from(is_first) };
        BY_LEVEL[row][self as usize]
    }
}

/// How one access went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Served {
    pub linear: u64,
    pub level: Level,
    pub translation: Translation,
    /// In cycles.
    pub latency: u64,
    /// The line came from another processor's cache.
    pub is_modified: bool,
}

#[inline]
pub fn latency(level: Level, translation: Translation) -> u64 {
    let data = match level {
        Level::L1 => 4,
        Level::L2 => 12,
        Level::Llc => 40,
        Level::Ram => 200,
    };
    data + match translation {
        Translation::FirstLevel => 0,
        Translation::SecondLevel => 8,
        Translation::Walk => 30,
    }
}

#[derive(Clone, Debug)]
pub struct DataSide {
    l1: Cache,
    l2: Option<Cache>,
    llc: Cache,
    tlb: Tlb,
    /// The first load of the last instruction that had one, and likewise the first store.
    pub last_load: Served,
    pub last_store: Served,
}

impl DataSide {
    pub fn new(caches: Caches) -> Self {
        Self {
            l1: Cache::new(caches.l1d),
            l2: caches.l3.map(|_| Cache::new(caches.l2)),
            llc: Cache::new(caches.l3.unwrap_or(caches.l2)),
            tlb: Tlb::new(),
            last_load: Served::default(),
            last_store: Served::default(),
        }
    }

    /// All its state but its [`Self::caches`].
    pub fn mark(&self) -> [Served; 2] {
        [self.last_load, self.last_store]
    }

    pub fn at(self, [last_load, last_store]: [Served; 2]) -> Self {
        Self { last_load, last_store, ..self }
    }

    pub fn caches(&mut self) -> impl Iterator<Item = &mut Cache> {
        self.tlb.caches().into_iter().chain([&mut self.l1, &mut self.llc]).chain(&mut self.l2)
    }

    /// Takes accesses through the caches and the TLB. A load is slow if its latency is above
    /// `slow_above`.
    pub fn serve_all(
        &mut self,
        accesses: impl Iterator<Item = Access>,
        slow_above: u64,
        tallies: &mut [Tally; 2],
    ) {
        for access in accesses {
            let tally = &mut tallies[usize::from(access.user)];
            let line = access.physical >> LINE_SHIFT;
            if access.kind == AccessKind::Flush {
                self.flush(line);
                continue;
            }
            let level = if self.l1.touch(line) { Level::L1 } else { self.fill(line, tally) };
            tally.note(level.signal(access.kind == AccessKind::Store, access.first));
            self.translate(&access, level, slow_above, tally);
        }
    }

    /// Takes accesses through the caches alone, and tallies only those that miss the first level.
    #[inline(never)]
    pub fn serve_misses(
        &mut self,
        accesses: impl Iterator<Item = Access>,
        tallies: &mut [Tally; 2],
    ) {
        for access in accesses {
            let line = access.physical >> LINE_SHIFT;
            if access.kind == AccessKind::Flush {
                self.flush(line);
            } else if !self.l1.touch(line) {
                let tally = &mut tallies[usize::from(access.user)];
                let level = self.fill(line, tally);
                tally.note(level.signal(access.kind == AccessKind::Store, access.first));
            }
        }
    }

    #[inline]
    fn translate(&mut self, access: &Access, level: Level, slow_above: u64, tally: &mut Tally) {
        use Signal::*;
        // The frame is part of the tag, which keeps address spaces apart without any flush.
        let page = (access.linear >> PAGE_SHIFT) % (1 << PAGE_NUMBER_BITS);
        let frame = access.physical >> PAGE_SHIFT;
        let translation = self.tlb.translate(frame << PAGE_NUMBER_BITS | page);
        let load = access.kind == AccessKind::Load;
        if translation != Translation::FirstLevel {
            tally.note(translation.signal(!load));
        }
        let latency = latency(level, translation);
        let served =
            Served { linear: access.linear, level, translation, latency, is_modified: false };
        if access.first && load {
            self.last_load = served;
            if latency > slow_above {
                tally.note(SlowLoad);
            }
        } else if access.first {
            self.last_store = served;
        }
    }

    /// Serves a first-level miss.
    fn fill(&mut self, line: u64, tally: &mut Tally) -> Level {
        if self.l2.as_mut().is_some_and(|l2| l2.touch(line)) {
            Level::L2
        } else if self.llc.touch(line) {
            Level::Llc
        } else {
            let next = line + 1;
            if !next.is_multiple_of(LINES_PER_PAGE) && !self.llc.touch(next) {
                tally.note(Signal::Prefetch);
            }
            Level::Ram
        }
    }

    fn flush(&mut self, line: u64) {
        for cache in [&mut self.l1, &mut self.llc].into_iter().chain(&mut self.l2) {
            cache.evict(line);
        }
    }
}
