//! The translation caches: direct-mapped, one for data and one for code in each of the two rings.
//!
//! They hold pages of RAM only, and large pages in 4 KiB pieces. The interpreter and translated
//! code read the same entries, so a stale one behaves alike in both. Flushes walk a list of the
//! slots in use, which lets the tables be large.

use super::paging::{Mapping, PageSize};
use super::{PAGE_OFFSET, PAGE_SIZE};

pub(crate) const DATA_SLOTS: usize = 1 << 16;
pub(crate) const CODE_SLOTS: usize = 1 << 12;

/// An address hits a tag if it lies in the page that starts there.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(crate) struct Entry {
    pub tag: u64,
    pub physical: u64,
    /// Equal to `tag` only while stores need no attention: the page is writable and dirty, and
    /// holds no decoded code and no watchpoint.
    pub write_tag: u64,
    pub host: usize,
}

/// A set of slots that is cheap to walk and to empty.
#[repr(C)]
struct SlotSet<const N: usize> {
    length: usize,
    slots: [u16; N],
    member: [u8; N],
}

impl<const N: usize> SlotSet<N> {
    fn insert(&mut self, slot: usize) {
        if std::mem::replace(&mut self.member[slot], 1) == 0 {
            self.slots[self.length] = slot as u16;
            self.length += 1;
        }
    }

    fn drain(&mut self, mut each: impl FnMut(usize)) {
        for &slot in &self.slots[..std::mem::take(&mut self.length)] {
            self.member[usize::from(slot)] = 0;
            each(slot.into());
        }
    }
}

#[repr(C)]
pub(crate) struct Table<const N: usize> {
    pub entries: [Entry; N],
    rights: [u8; N],
    local: SlotSet<N>,
    global: SlotSet<N>,
    write_tagged: SlotSet<N>,
}

const GLOBAL: u8 = 1 << 0;
const WRITABLE_AND_DIRTY: u8 = 1 << 1;

impl<const N: usize> Table<N> {
    #[inline(always)]
    fn slot(linear: u64) -> usize {
        (linear / PAGE_SIZE) as usize % N
    }

    /// A page that belongs to another slot, so nothing hits it.
    fn invalid_tag(slot: usize) -> u64 {
        if slot == 0 { PAGE_SIZE } else { 0 }
    }

    fn invalidate(entries: &mut [Entry; N], slot: usize) {
        entries[slot].tag = Self::invalid_tag(slot);
        entries[slot].write_tag = Self::invalid_tag(slot);
    }

    /// The host address of `length` bytes, if they can be read or written with no more ado.
    #[inline(always)]
    pub fn host_address(&self, linear: u64, length: usize, write: bool) -> Option<usize> {
        let entry = &self.entries[Self::slot(linear)];
        let offset = linear.wrapping_sub(if write { entry.write_tag } else { entry.tag });
        let fits =
            (1..=PAGE_SIZE as usize).contains(&length) && offset <= PAGE_SIZE - length as u64;
        fits.then(|| entry.host.wrapping_add(offset as usize))
    }

    #[inline(always)]
    pub fn physical(&self, linear: u64, write: bool) -> Option<u64> {
        let slot = Self::slot(linear);
        let entry = &self.entries[slot];
        let allowed = !write || self.rights[slot] & WRITABLE_AND_DIRTY != 0;
        (entry.tag == linear & !PAGE_OFFSET && allowed)
            .then_some(entry.physical | linear & PAGE_OFFSET)
    }

    fn fill(&mut self, linear: u64, mapping: &Mapping, host: usize) {
        let slot = Self::slot(linear);
        self.entries[slot] = Entry {
            tag: linear & !PAGE_OFFSET,
            write_tag: Self::invalid_tag(slot),
            host,
            physical: mapping.page,
        };
        self.rights[slot] = (u8::from(mapping.global) * GLOBAL)
            | (u8::from(mapping.writable_and_dirty) * WRITABLE_AND_DIRTY);
        if mapping.global { &mut self.global } else { &mut self.local }.insert(slot);
    }

    /// Lets stores to this page take the fast path, if it is cached as writable and dirty.
    pub fn tag_for_writes(&mut self, linear: u64) {
        if self.physical(linear, true).is_some() {
            let slot = Self::slot(linear);
            self.entries[slot].write_tag = self.entries[slot].tag;
            self.write_tagged.insert(slot);
        }
    }

    fn flush(&mut self, globals_too: bool) {
        self.local.drain(|slot| {
            if self.rights[slot] & GLOBAL == 0 {
                Self::invalidate(&mut self.entries, slot);
            }
        });
        if globals_too {
            self.global.drain(|slot| Self::invalidate(&mut self.entries, slot));
        }
    }

    fn flush_pages(&mut self, start: u64, bytes: u64) {
        for page in (0..bytes / PAGE_SIZE).map(|i| start + i * PAGE_SIZE) {
            if self.entries[Self::slot(page)].tag == page {
                Self::invalidate(&mut self.entries, Self::slot(page));
            }
        }
    }
}

/// Remembers which regions of `1 << SHIFT` bytes were mapped by a large page. It may err towards
/// yes.
#[repr(C)]
struct LargePages<const SHIFT: u32>([u64; 64]);

impl<const SHIFT: u32> LargePages<SHIFT> {
    fn place(linear: u64) -> (usize, u64) {
        let hash = (linear >> SHIFT).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 52;
        (hash as usize / 64, 1 << (hash % 64))
    }

    fn insert(&mut self, linear: u64) {
        let (word, bit) = Self::place(linear);
        self.0[word] |= bit;
    }

    fn contains(&self, linear: u64) -> bool {
        let (word, bit) = Self::place(linear);
        self.0[word] & bit != 0
    }
}

/// Holds only integers, so that it can start as zeroed memory.
#[repr(C)]
pub(crate) struct Tlb {
    pub data: [Table<DATA_SLOTS>; 2],
    pub code: [Table<CODE_SLOTS>; 2],
    large: LargePages<21>,
    huge: LargePages<30>,
}

impl Tlb {
    /// Makes zeroed memory an empty TLB.
    pub fn finish_zeroed(&mut self) {
        for ring in 0..2 {
            Table::invalidate(&mut self.data[ring].entries, 0);
            Table::invalidate(&mut self.code[ring].entries, 0);
        }
    }

    pub(super) fn fill(&mut self, ring: usize, code: bool, linear: u64, to: &Mapping, host: usize) {
        match to.size {
            PageSize::Small => {}
            PageSize::Large => self.large.insert(linear),
            PageSize::Huge => self.huge.insert(linear),
        }
        if code {
            self.code[ring].fill(linear, to, host);
        } else {
            self.data[ring].fill(linear, to, host);
        }
    }

    fn flush(&mut self, globals_too: bool) {
        for ring in 0..2 {
            self.data[ring].flush(globals_too);
            self.code[ring].flush(globals_too);
        }
    }

    /// What a write to CR3 does.
    pub fn flush_local(&mut self) {
        self.flush(false);
    }

    pub fn flush_all(&mut self) {
        self.flush(true);
        self.large.0.fill(0);
        self.huge.0.fill(0);
    }

    /// What INVLPG does.
    pub fn flush_page(&mut self, linear: u64) {
        if self.huge.contains(linear) {
            return self.flush_all();
        }
        let bytes = if self.large.contains(linear) { 1 << 21 } else { PAGE_SIZE };
        for ring in 0..2 {
            self.data[ring].flush_pages(linear & !(bytes - 1), bytes);
            self.code[ring].flush_pages(linear & !(bytes - 1), bytes);
        }
    }

    /// Sends each page's next store down the slow path, because some page now needs attention.
    pub fn untag_writes(&mut self) {
        for table in &mut self.data {
            table.write_tagged.drain(|slot| {
                table.entries[slot].write_tag = Table::<DATA_SLOTS>::invalid_tag(slot);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::Core;

    #[test]
    fn only_an_access_within_one_cached_page_hits() {
        const PAGE: usize = PAGE_SIZE as usize;
        let mut core = Core::new();
        let table = &mut core.tlb.data[0];
        table.entries[5] = Entry { tag: 0x5000, write_tag: 0x5000, physical: 0, host: 0x9000 };
        assert_eq!(table.host_address(0x5000, PAGE, true), Some(0x9000));
        assert_eq!(table.host_address(0x5FFF, 1, false), Some(0x9FFF));
        for (linear, length) in
            [(0x5001, PAGE), (0x5000, PAGE + 1), (0x7000, PAGE + 1), (0x1000, 0)]
        {
            assert_eq!(table.host_address(linear, length, false), None, "{linear:#x} {length}");
        }
    }
}
