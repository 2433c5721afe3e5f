//! The owner of translated code, and of everything that points into it.

use std::io;
use std::num::NonZeroU32;

use x86::Physical;

use super::Constant;
use super::arena::{Arena, Part};
use super::builder::Region;
use super::links::Links;
use super::routines::{Routines, Stopped};
use super::targets::Targets;
use crate::blocks::{AddressMap, Key};
use crate::core::Core;

/// Where a region starts in the arena.
type Entry = NonZeroU32;

/// Every offset and address in the arena that outlives a stay in translated code. None leaves this
/// file: the rest of the CPU knows a region by the index of its first block.
#[derive(Default)]
struct Directory {
    /// By the index of a block.
    entries: Vec<Option<Entry>>,
    targets: Targets,
    links: Links,
    /// Where each [`Constant::Tally`] is, since regions share them.
    tallies: AddressMap<u64, usize>,
}

pub(super) struct Cache {
    arena: Arena,
    /// They start the arena, so they are in the same place after it has been emptied.
    routines: Routines,
    directory: Directory,
}

impl Cache {
    pub fn new() -> io::Result<Self> {
        let (routines, code) = Routines::assemble();
        let mut arena = Arena::new()?;
        arena.append(Part::Hot, &code);
        Ok(Self { arena, routines, directory: Directory::default() })
    }

    pub fn clear(&mut self) {
        let Self { arena, routines: _, directory } = self;
        *directory = Directory::default();
        arena.clear();
        arena.append(Part::Hot, &Routines::assemble().1);
    }

    pub fn is_full(&self) -> bool {
        self.arena.is_full() || self.directory.links.is_full()
    }

    pub fn routines(&self) -> Routines {
        self.routines
    }

    /// Where the next region's hot and cold code will lie.
    pub fn origins(&self) -> [usize; 2] {
        [self.arena.next(Part::Hot), self.arena.next(Part::Cold)]
    }

    #[inline(always)]
    fn entry(&self, block: usize) -> Option<usize> {
        Some((*self.directory.entries.get(block)?)?.get() as usize)
    }

    /// Whether a region starts with this block.
    #[inline(always)]
    pub fn has(&self, block: usize) -> bool {
        self.entry(block).is_some()
    }

    /// Adds a region that was built for [`Self::origins`]. The cache must not be full.
    pub fn insert(&mut self, block: usize, region: Region) {
        let [hot, cold] = region.link(|constant| self.place(constant));
        self.arena.append(Part::Cold, cold);
        let entries = &mut self.directory.entries;
        entries.resize(entries.len().max(block + 1), None);
        entries[block] = Entry::new(self.arena.append(Part::Hot, hot) as u32);
    }

    fn place(&mut self, constant: Constant) -> usize {
        match constant {
            Constant::Tally(packed) => *self.directory.tallies.entry(packed).or_insert_with(|| {
                let lanes = packed.to_le_bytes().map(|count| [count, 0]);
                self.arena.append(Part::Constants, lanes.as_flattened())
            }),
            Constant::Op(op) => self.arena.append(Part::Constants, &op.to_bytes()),
        }
    }

    /// Call for each block of a page whose blocks are dropped.
    pub fn forget(&mut self, block: usize, key: Key) {
        let Directory { entries, targets, links, .. } = &mut self.directory;
        if entries.get_mut(block).and_then(Option::take).is_some() {
            targets.remove(key);
            links.cut(&mut self.arena, key.physical().page());
        }
    }

    /// Points the jump that ends at `site` to this block's region, if it has one. For a jump from
    /// another page, `across` is the block's physical address.
    pub fn link(&mut self, site: usize, block: usize, across: Option<Physical>) {
        let Some(entry) = self.entry(block) else { return };
        match across {
            Some(physical) => self.directory.links.across(&mut self.arena, site, physical, entry),
            None => self.arena.patch_jump(site, entry),
        }
    }

    /// Runs from the region of this block, which has this key.
    ///
    /// # Safety
    ///
    /// The key must suit the core's ring and tracing, and a trace must have room for the slice.
    #[inline(always)]
    pub unsafe fn enter(&mut self, core: &mut Core, block: usize, key: Key, slice: u32) -> Stopped {
        let code = self.arena.address(self.entry(block).expect("the block has a region"));
        self.directory.targets.insert(key, code);
        core.frame.targets = self.directory.targets.address();
        // SAFETY: the arena holds the routines, and the directory leads only to whole regions in
        // it. The rest is the caller's promise.
        unsafe { self.routines.enter(&self.arena, core, code, slice) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::builder::Builder;
    use super::super::tests::plan;
    use super::*;
    use crate::blocks::Variant;

    #[test]
    fn emptying_the_arena_empties_all_that_points_into_it() {
        const PHYSICAL: Physical = Physical(0x5000);
        let mut cache = Cache::new().unwrap();
        let (empty, key) = (cache.origins(), Key::new(PHYSICAL, Variant::default()));
        let mut builder = Builder::new(cache.routines());
        // A jump to the next page.
        let plan = plan(&[0xE9, 0, 0x10, 0, 0]);
        cache.insert(3, builder.build(key.variant(), &plan, empty).unwrap());
        let entry = cache.entry(3).unwrap();
        cache.link(entry + 32, 3, Some(PHYSICAL));
        cache.directory.targets.insert(key, cache.arena.address(entry));

        let holdings = |cache: &Cache| {
            let Directory { entries, targets, links, tallies } = &cache.directory;
            [entries.iter().flatten().count(), targets.len(), links.len(), tallies.len()]
        };
        assert_eq!(holdings(&cache), [1; 4]);
        cache.clear();
        assert_eq!((holdings(&cache), cache.origins()), ([0; 4], empty));
    }
}
