//! A set-associative store of tags with least-recently-used replacement, and the two-level TLB
//! made of it.

use crate::model::CacheGeometry;
use crate::signal::Signal;

pub const LINE_SHIFT: u32 = CacheGeometry::LINE.trailing_zeros();
/// The TLBs treat every page as a small one.
pub const PAGE_SHIFT: u32 = 12;

const EMPTY: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct Cache {
    set_mask: usize,
    ways: usize,
    /// Each set's tags, most recently used first. A tag's low bits are its set's number.
    tags: Box<[u64]>,
    /// While changes may be undone: before each, the tags of its set and then one that names the set.
    journal: Option<Vec<u64>>,
}

impl Cache {
    pub fn new(geometry: CacheGeometry) -> Self {
        let (sets, ways) = (geometry.sets as usize, geometry.ways as usize);
        Self { set_mask: sets - 1, ways, tags: vec![EMPTY; sets * ways].into(), journal: None }
    }

    /// Makes `tag` the most recently used of its set. Returns whether it was there.
    #[inline]
    pub fn touch(&mut self, tag: u64) -> bool {
        self.tags[(tag as usize & self.set_mask) * self.ways] == tag || self.promote(tag)
    }

    fn promote(&mut self, tag: u64) -> bool {
        let mut displaced = tag;
        for way in self.set_to_change(tag) {
            displaced = std::mem::replace(way, displaced);
            if displaced == tag {
                return true;
            }
        }
        false
    }

    /// Has the host fetch the sets of these tags together, which are about to be touched.
    #[inline]
    pub fn prefetch(&self, tags: &[u64]) {
        let sets = tags.iter().map(|&tag| (tag as usize & self.set_mask) * self.ways);
        let ends = sets.map(|set| self.tags[set] ^ self.tags[set + self.ways - 1]);
        std::hint::black_box(ends.fold(0, u64::wrapping_add));
    }

    pub fn evict(&mut self, tag: u64) {
        let set = self.set_to_change(tag);
        if let Some(way) = set.iter().position(|&held| held == tag) {
            set[way] = EMPTY;
            set[way..].rotate_left(1);
        }
    }

    pub fn begin_journal(&mut self) {
        self.journal = Some(Vec::new());
    }

    pub fn end_journal(&mut self, undo: bool) {
        let journal = self.journal.take().filter(|_| undo).unwrap_or_default();
        for entry in journal.rchunks(self.ways + 1) {
            let (tags, set) = entry.split_at(self.ways);
            self.set(set[0]).copy_from_slice(tags);
        }
    }

    #[inline]
    fn set_to_change(&mut self, tag: u64) -> &mut [u64] {
        let set = &mut self.tags[(tag as usize & self.set_mask) * self.ways..][..self.ways];
        if let Some(journal) = &mut self.journal {
            journal.extend(set.iter().chain([&tag]));
        }
        set
    }

    #[inline]
    fn set(&mut self, tag: u64) -> &mut [u64] {
        &mut self.tags[(tag as usize & self.set_mask) * self.ways..][..self.ways]
    }
}

/// Where a translation was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Translation {
    #[default]
    FirstLevel,
    SecondLevel,
    Walk,
}

impl Translation {
    /// That of a load or a store which has missed the first level.
    #[inline]
    pub fn signal(self, is_store: bool) -> Signal {
        match (self == Self::Walk, is_store) {
            (false, false) => Signal::LoadStlbHit,
            (false, true) => Signal::StoreStlbHit,
            (true, false) => Signal::LoadWalk,
            (true, true) => Signal::StoreWalk,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tlb {
    first: Cache,
    second: Cache,
}

impl Tlb {
    #[allow(clippy::new_without_default, reason = "it allocates")]
    pub fn new() -> Self {
        Self {
            first: Cache::new(CacheGeometry { sets: 16, ways: 4 }),
            second: Cache::new(CacheGeometry { sets: 128, ways: 12 }),
        }
    }

    pub fn caches(&mut self) -> [&mut Cache; 2] {
        [&mut self.first, &mut self.second]
    }

    #[inline]
    pub fn translate(&mut self, page: u64) -> Translation {
        if self.first.touch(page) {
            Translation::FirstLevel
        } else if self.second.touch(page) {
            Translation::SecondLevel
        } else {
            Translation::Walk
        }
    }
}
