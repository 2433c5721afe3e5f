//! The translation caches: direct-mapped, one for data and one for code in each of the two rings.
//!
//! They hold pages of RAM only, and large pages in 4 KiB pieces. The interpreter and translated
//! code read the same entries, so a stale one behaves alike in both. Flushes walk a list of the
//! slots in use, which lets the tables be large.
//!
//! Both reach host memory on an entry's word alone. So the entries are private, and this module
//! keeps the invariant: an address can only hit an entry whose `host` is a whole page of [`Ram`],
//! and a store only one whose page held no decoded code when it was tagged.

use std::mem::offset_of;

use x86::{Linear, PAGE_SIZE, Physical};

use super::Ram;
use super::paging::{Intent, Mapping, PageSize};
use crate::privilege::Privilege;

const DATA_SLOTS: usize = 1 << 16;
const CODE_SLOTS: usize = 1 << 12;

/// An address hits a tag if it lies in the page that starts there.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Entry {
    tag: Linear,
    physical: Physical,
    /// Equal to `tag` only while stores need no attention: the page is writable and dirty, and
    /// holds no decoded code and no watchpoint.
    write_tag: Linear,
    host: usize,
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
struct Table<const N: usize> {
    entries: [Entry; N],
    rights: [u8; N],
    local: SlotSet<N>,
    global: SlotSet<N>,
    write_tagged: SlotSet<N>,
}

const GLOBAL: u8 = 1 << 0;
const WRITABLE_AND_DIRTY: u8 = 1 << 1;

impl<const N: usize> Table<N> {
    #[inline(always)]
    fn slot(linear: Linear) -> usize {
        (linear.0 / PAGE_SIZE) as usize % N
    }

    /// A page that belongs to another slot, so nothing hits it.
    fn invalid_tag(slot: usize) -> Linear {
        Linear(if slot == 0 { PAGE_SIZE } else { 0 })
    }

    fn invalidate(entries: &mut [Entry; N], slot: usize) {
        entries[slot].tag = Self::invalid_tag(slot);
        entries[slot].write_tag = Self::invalid_tag(slot);
    }

    #[inline(always)]
    fn host_address(&self, linear: Linear, length: usize, write: bool) -> Option<usize> {
        let entry = &self.entries[Self::slot(linear)];
        let offset = linear - if write { entry.write_tag } else { entry.tag };
        let fits =
            (1..=PAGE_SIZE as usize).contains(&length) && offset <= PAGE_SIZE - length as u64;
        fits.then(|| entry.host.wrapping_add(offset as usize))
    }

    #[inline(always)]
    fn physical(&self, linear: Linear, write: bool) -> Option<Physical> {
        let slot = Self::slot(linear);
        let entry = &self.entries[slot];
        let allowed = !write || self.rights[slot] & WRITABLE_AND_DIRTY != 0;
        (entry.tag == linear.page() && allowed).then_some(entry.physical + linear.page_offset())
    }

    fn fill(&mut self, linear: Linear, mapping: &Mapping, host: usize) {
        let slot = Self::slot(linear);
        self.entries[slot] = Entry {
            tag: linear.page(),
            write_tag: Self::invalid_tag(slot),
            host,
            physical: mapping.page,
        };
        self.rights[slot] = (u8::from(mapping.global) * GLOBAL)
            | (u8::from(mapping.writable_and_dirty) * WRITABLE_AND_DIRTY);
        if mapping.global { &mut self.global } else { &mut self.local }.insert(slot);
    }

    #[inline]
    fn tag_for_writes(&mut self, linear: Linear, ram: &Ram) {
        if self.physical(linear, true).is_some_and(|physical| !ram.is_code_page(physical)) {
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

    fn flush_pages(&mut self, start: Linear, bytes: u64) {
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
    fn place(linear: Linear) -> (usize, u64) {
        let hash = (linear.0 >> SHIFT).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 52;
        (hash as usize / 64, 1 << (hash % 64))
    }

    fn insert(&mut self, linear: Linear) {
        let (word, bit) = Self::place(linear);
        self.0[word] |= bit;
    }

    fn contains(&self, linear: Linear) -> bool {
        let (word, bit) = Self::place(linear);
        self.0[word] & bit != 0
    }
}

/// Holds only integers, so that it can start as zeroed memory.
#[repr(C)]
pub(crate) struct Tlb {
    data: [Table<DATA_SLOTS>; 2],
    code: [Table<CODE_SLOTS>; 2],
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

    /// The host address of `length` bytes of data, if they can be read or written with no more ado.
    #[inline(always)]
    pub fn host_address(
        &self,
        linear: Linear,
        length: usize,
        write: bool,
        privilege: Privilege,
    ) -> Option<usize> {
        self.data[privilege].host_address(linear, length, write)
    }

    #[inline(always)]
    pub fn physical(
        &self,
        linear: Linear,
        intent: Intent,
        privilege: Privilege,
    ) -> Option<Physical> {
        match intent {
            Intent::Fetch => self.code[privilege].physical(linear, false),
            _ => self.data[privilege].physical(linear, intent == Intent::Write),
        }
    }

    /// Lets stores to this page take the fast path, if it is cached as writable and dirty, and
    /// holds no decoded code.
    #[inline]
    pub(super) fn tag_for_writes(&mut self, linear: Linear, privilege: Privilege, ram: &Ram) {
        self.data[privilege].tag_for_writes(linear, ram);
    }

    /// Caches a mapping, if it leads to RAM.
    pub(super) fn fill(
        &mut self,
        linear: Linear,
        intent: Intent,
        privilege: Privilege,
        to: &Mapping,
        ram: &Ram,
    ) {
        let Some(host) = ram.host_address(to.page.page()) else { return };
        match to.size {
            PageSize::Small => {}
            PageSize::Large => self.large.insert(linear),
            PageSize::Huge => self.huge.insert(linear),
        }
        if intent == Intent::Fetch {
            self.code[privilege].fill(linear, to, host);
        } else {
            self.data[privilege].fill(linear, to, host);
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
    pub fn flush_page(&mut self, linear: Linear) {
        if self.huge.contains(linear) {
            return self.flush_all();
        }
        let bytes = if self.large.contains(linear) { 1 << 21 } else { PAGE_SIZE };
        let start = Linear(linear.0 & !(bytes - 1));
        for ring in 0..2 {
            self.data[ring].flush_pages(start, bytes);
            self.code[ring].flush_pages(start, bytes);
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

/// Where one table's first entry lies in a [`Tlb`], for translated code to read it.
#[derive(Clone, Copy)]
pub(crate) struct TableLayout {
    pub offset: usize,
    pub slots: usize,
}

impl TableLayout {
    pub const ENTRY_SIZE: usize = size_of::<Entry>();
    /// Offsets in an entry.
    pub const TAG: usize = offset_of!(Entry, tag);
    pub const WRITE_TAG: usize = offset_of!(Entry, write_tag);
    pub const PHYSICAL: usize = offset_of!(Entry, physical);
    pub const HOST: usize = offset_of!(Entry, host);

    fn new<const N: usize>(tables: usize, user: bool) -> Self {
        let table = tables + usize::from(user) * size_of::<Table<N>>();
        Self { offset: table + offset_of!(Table<N>, entries), slots: N }
    }

    pub fn data(user: bool) -> Self {
        Self::new::<DATA_SLOTS>(offset_of!(Tlb, data), user)
    }

    pub fn code(user: bool) -> Self {
        Self::new::<CODE_SLOTS>(offset_of!(Tlb, code), user)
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
        let tag = Linear(0x5000);
        table.entries[5] = Entry { tag, write_tag: tag, physical: Physical(0), host: 0x9000 };
        assert_eq!(table.host_address(tag, PAGE, true), Some(0x9000));
        assert_eq!(table.host_address(tag + 0xFFF, 1, false), Some(0x9FFF));
        for (linear, length) in
            [(0x5001, PAGE), (0x5000, PAGE + 1), (0x7000, PAGE + 1), (0x1000, 0)]
        {
            assert_eq!(
                table.host_address(Linear(linear), length, false),
                None,
                "{linear:#x} {length}"
            );
        }
    }
}
