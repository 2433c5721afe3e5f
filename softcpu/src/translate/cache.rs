//! The owner of translated code, and of everything that points into it.

use std::io;
use std::num::NonZeroU32;

use x86::Linear;

use super::Constant;
use super::arena::{Arena, Part};
use super::builder::Region;
use super::links::{Chain, Jump, Links};
use super::routines::Routines;
use super::stop::{Reason, Stop};
use super::tally::Tally;
use super::targets::Targets;
use crate::blocks::{AddressMap, Variant};
use crate::core::Core;

/// Where a region can be entered, as offsets in the arena.
#[derive(Clone, Copy, Default)]
struct Entries {
    near: Option<NonZeroU32>,
    far: Option<NonZeroU32>,
    links: Chain,
}

/// What translated code lacked when it last stopped, for want of a region at that address.
#[derive(Clone, Copy)]
enum Lack {
    NearLink(Stop),
    FarLink(Jump),
    Target,
    /// It came to the far entry of this block instead.
    Other(usize),
}

/// Every offset and address in the arena that outlives a stay in translated code. None leaves the
/// translator: the rest of the CPU knows a region by the index of its first block.
#[derive(Default)]
struct Directory {
    /// By the index of a block.
    entries: Vec<Entries>,
    /// By variant.
    targets: Vec<Option<Targets>>,
    links: Links,
    /// Where each [`Constant::Charge`] is, since regions share them.
    charges: AddressMap<u64, usize>,
    lack: Option<(Linear, Variant, Lack)>,
    is_full: bool,
}

#[inline(always)]
fn targets_of(all: &mut Vec<Option<Targets>>, variant: Variant) -> &mut Targets {
    if all.len() <= variant.number() {
        all.resize_with(variant.number() + 1, || None);
    }
    all[variant.number()].get_or_insert_default()
}

pub(super) struct Cache {
    arena: Arena,
    /// They start the arena, so they are in the same place after it has been emptied.
    routines: Routines,
    directory: Directory,
}

impl Cache {
    pub fn new() -> io::Result<Self> {
        let mut arena = Arena::new()?;
        let (routines, code) = Routines::assemble(arena.address(0));
        arena.append(Part::Hot, &code);
        Ok(Self { arena, routines, directory: Directory::default() })
    }

    pub fn clear(&mut self) {
        let Self { arena, routines: _, directory } = self;
        *directory = Directory::default();
        arena.clear();
        arena.append(Part::Hot, &Routines::assemble(arena.address(0)).1);
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.directory.is_full
    }

    /// The last room is kept for far entries, so that the regions stay useful.
    pub fn takes_regions(&self) -> bool {
        self.arena.has_room_for(2)
    }

    pub fn routines(&self) -> Routines {
        self.routines
    }

    /// Where the next region's hot and cold code will lie.
    pub fn origins(&self) -> [usize; 2] {
        [self.arena.next(Part::Hot), self.arena.next(Part::Cold)]
    }

    #[inline(always)]
    pub fn near_entry(&self, block: usize) -> Option<u32> {
        Some(self.directory.entries.get(block)?.near?.get())
    }

    /// Whether a region starts with this block.
    #[inline(always)]
    pub fn has(&self, block: usize) -> bool {
        self.near_entry(block).is_some()
    }

    /// Adds code that was built for [`Self::origins`]. The cache must not be full.
    pub fn insert(&mut self, block: usize, region: Region) {
        let near = region.near_entry();
        let [hot, cold] = region.link(|constant| self.place(constant));
        self.arena.append(Part::Cold, cold);
        let start = self.arena.append(Part::Hot, hot);
        let entries = &mut self.directory.entries;
        entries.resize(entries.len().max(block + 1), Entries::default());
        entries[block].near = NonZeroU32::new(near as u32);
        entries[block].far = NonZeroU32::new(start as u32).filter(|_| start != near);
        self.directory.is_full |= !self.arena.has_room_for(1);
    }

    fn place(&mut self, constant: Constant) -> usize {
        match constant {
            Constant::Charge(charge) => {
                *self.directory.charges.entry(charge.key()).or_insert_with(|| {
                    let Tally(halves) = charge.tally();
                    self.arena.append(Part::Constants, halves.map(u64::to_le_bytes).as_flattened())
                })
            }
            Constant::Op(op) => self.arena.append(Part::Constants, &op.to_bytes()),
        }
    }

    /// Whether [`Self::supply`] needs a far entry that the region of this block is without.
    #[inline(always)]
    pub fn wants_far_entry(&self, block: usize, linear: Linear, variant: Variant) -> bool {
        self.lack(block, linear, variant).is_some_and(|lack| {
            !matches!(lack, Lack::NearLink(_)) && self.directory.entries[block].far.is_none()
        })
    }

    #[inline(always)]
    fn lack(&self, block: usize, linear: Linear, variant: Variant) -> Option<Lack> {
        let (at, of, lack) = self.directory.lack?;
        let was_unbound = matches!(lack, Lack::Other(other) if other == block);
        ((at, of) == (linear, variant) && !was_unbound).then_some(lack)
    }

    /// If translated code last stopped for want of the region of this block, which is at this
    /// address, sees to it that it finds it from now on.
    #[inline(always)]
    pub fn supply(&mut self, start: &super::Start, linear: Linear) {
        let lack = self.lack(start.block, linear, start.variant);
        self.directory.lack = None;
        if let Some(lack) = lack {
            self.mend(lack, start, linear);
        }
    }

    fn mend(&mut self, lack: Lack, start: &super::Start, linear: Linear) {
        let Self { arena, directory: Directory { entries, targets, links, is_full, .. }, .. } =
            self;
        let Entries { near, far, .. } = entries[start.block];
        let offset = |entry: Option<NonZeroU32>| entry.expect("it has that entry").get() as usize;
        match lack {
            Lack::NearLink(Stop { reason: Reason::Unlinked(site), page, .. }) => {
                if page == start.page {
                    arena.patch_jump(site as usize, offset(near));
                }
            }
            Lack::FarLink(jump) => {
                links.add(arena, &mut entries[start.block].links, jump, offset(far));
                *is_full |= links.is_full();
            }
            _ => {
                if let Lack::Other(other) = lack {
                    links.cut(arena, &mut entries[other].links);
                }
                targets_of(targets, start.variant).insert(linear, arena.address(offset(far)));
            }
        }
    }

    /// Runs from the region of this block. Returns where it stopped, and why unless it was for want
    /// of a computed target.
    ///
    /// # Safety
    ///
    /// The variant must be the block's and suit the core, the block's page must be bound, the frame
    /// must hold a tally, and a trace must have room for its slice.
    #[inline(always)]
    pub unsafe fn enter(
        &mut self,
        core: &mut Core,
        block: usize,
        variant: Variant,
    ) -> (Linear, Option<Reason>) {
        let code = self.arena.address(self.near_entry(block).expect("it has a region") as usize);
        core.frame.targets = targets_of(&mut self.directory.targets, variant).address();
        // SAFETY: the arena holds the routines, and the directory leads only to whole regions in
        // it. The rest is the caller's promise.
        let stopped = unsafe { self.routines.enter(&self.arena, core, code) };
        let Some(record) = stopped.record.checked_sub(self.arena.address(0)) else {
            self.directory.lack = Some((stopped.r11, variant, Lack::Target));
            return (stopped.r11, None);
        };
        let stop = Stop::from_bytes(self.arena.read(record));
        let in_page = core.tlb.base(stop.page, core.arch.privilege()) + stop.offset.into();
        let (linear, lack) = match stop.reason {
            Reason::Spent | Reason::Bailed(_) => (in_page, None),
            Reason::Unlinked(_) => (in_page, Some(Lack::NearLink(stop))),
            Reason::UnlinkedFar(site) => {
                let stub = (record - Stop::CALL_LENGTH) as u32;
                (stopped.r11, Some(Lack::FarLink(Jump { site, stub })))
            }
            Reason::Missed(other) => (stopped.r11, Some(Lack::Other(other as usize))),
        };
        self.directory.lack = lack.map(|lack| (linear, variant, lack));
        (linear, Some(stop.reason))
    }
}

#[cfg(test)]
mod tests {
    use super::super::builder::Builder;
    use super::super::tests::plan;
    use super::*;

    #[test]
    fn emptying_the_arena_empties_all_that_points_into_it() {
        const LINEAR: Linear = Linear(0x5000);
        let mut cache = Cache::new().unwrap();
        let empty = cache.origins();
        let mut builder = Builder::new(cache.routines());
        // A jump to the next page.
        let plan = plan(&[0xE9, 0, 0x10, 0, 0]);
        cache.insert(0, builder.build(&plan, true, empty).unwrap());
        let site = empty[0] as u32 + 32;
        cache.mend(Lack::FarLink(Jump { site, stub: site }), &plan.start, LINEAR);
        cache.mend(Lack::Target, &plan.start, LINEAR);
        cache.directory.lack = Some((LINEAR, plan.start.variant, Lack::Target));

        let holdings = |cache: &Cache| {
            let Directory { entries, targets, links, charges, lack, is_full: _ } = &cache.directory;
            let targets = targets.iter().flatten().map(Targets::len).sum();
            [entries.len(), targets, links.len(), charges.len(), lack.iter().len()]
        };
        assert_eq!(holdings(&cache), [1; 5]);
        cache.clear();
        assert_eq!((holdings(&cache), cache.origins()), ([0; 5], empty));
    }
}
