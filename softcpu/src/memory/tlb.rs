//! The translation caches: direct-mapped, one for data and one for code in each of the two rings.
//!
//! They hold pages of RAM only, and large pages in 4 KiB pieces. The interpreter and translated
//! code read the same entries, so a stale one behaves alike in both. Flushes walk a list of the
//! slots in use, which lets the tables be large.
//!
//! Both reach host memory on an entry's word alone. So the entries are private, and this module
//! keeps the invariants: an address can only hit an entry whose host address is a whole page of
//! [`Ram`], a store only one whose page held no decoded code when it was tagged, and a
//! [`CodePage`] has a base only while the code TLB has it there.

use std::mem::offset_of;

use x86::{Linear, PAGE_SIZE, Physical};

use super::Ram;
use super::paging::{Intent, Mapping, PageSize};
use crate::blocks::CodePage;
use crate::privilege::Privilege;

const DATA_SLOTS: usize = 1 << 16;
const CODE_SLOTS: usize = 1 << 16;

/// The base of a page that is not bound. No canonical address is near it.
const UNBOUND: Linear = Linear(1 << 63);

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

    fn pop(&mut self) -> Option<usize> {
        self.length = self.length.checked_sub(1)?;
        let slot = usize::from(self.slots[self.length]);
        self.member[slot] = 0;
        Some(slot)
    }
}

/// An address hits a tag if it lies in the page that starts there.
#[repr(C)]
struct Table<const N: usize> {
    /// Equal to `pages` only while loads need no attention: the page holds no watchpoint.
    read_tags: [Linear; N],
    /// Likewise for stores: the page is also writable and dirty, and holds no decoded code.
    write_tags: [Linear; N],
    hosts: [usize; N],
    pages: [(Linear, Physical); N],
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

    fn untag(&mut self, slot: usize) {
        self.read_tags[slot] = Self::invalid_tag(slot);
        self.write_tags[slot] = Self::invalid_tag(slot);
    }

    fn invalidate(&mut self, slot: usize) {
        self.untag(slot);
        self.pages[slot].0 = Self::invalid_tag(slot);
    }

    #[inline(always)]
    fn host_address(&self, linear: Linear, length: usize, write: bool) -> Option<usize> {
        let slot = Self::slot(linear);
        let offset = linear - if write { self.write_tags[slot] } else { self.read_tags[slot] };
        let fits =
            (1..=PAGE_SIZE as usize).contains(&length) && offset <= PAGE_SIZE - length as u64;
        fits.then(|| self.hosts[slot].wrapping_add(offset as usize))
    }

    #[inline(always)]
    fn physical(&self, linear: Linear, write: bool) -> Option<Physical> {
        let slot = Self::slot(linear);
        let (page, physical) = self.pages[slot];
        let allowed = !write || self.rights[slot] & WRITABLE_AND_DIRTY != 0;
        (page == linear.page() && allowed).then_some(physical + linear.page_offset())
    }

    fn fill(&mut self, linear: Linear, mapping: &Mapping, host: usize) {
        let slot = Self::slot(linear);
        self.untag(slot);
        (self.pages[slot], self.hosts[slot]) = ((linear.page(), mapping.page), host);
        self.rights[slot] = (u8::from(mapping.global) * GLOBAL)
            | (u8::from(mapping.writable_and_dirty) * WRITABLE_AND_DIRTY);
        if mapping.global { &mut self.global } else { &mut self.local }.insert(slot);
    }

    #[inline]
    fn tag(&mut self, linear: Linear, write: bool, ram: &Ram) {
        let Some(physical) = self.physical(linear, write) else { return };
        let slot = Self::slot(linear);
        self.read_tags[slot] = linear.page();
        if write && !ram.is_code_page(physical) {
            self.write_tags[slot] = linear.page();
            self.write_tagged.insert(slot);
        }
    }

    /// Calls `dropped` with each slot that it empties.
    fn flush(&mut self, globals_too: bool, mut dropped: impl FnMut(usize)) {
        while let Some(slot) = self.local.pop() {
            if self.rights[slot] & GLOBAL == 0 {
                self.invalidate(slot);
                dropped(slot);
            }
        }
        while globals_too && let Some(slot) = self.global.pop() {
            self.invalidate(slot);
            dropped(slot);
        }
    }

    /// Likewise.
    fn flush_pages(&mut self, start: Linear, bytes: u64, mut dropped: impl FnMut(usize)) {
        for page in (0..bytes / PAGE_SIZE).map(|i| start + i * PAGE_SIZE) {
            if self.pages[Self::slot(page)].0 == page {
                self.invalidate(Self::slot(page));
                dropped(Self::slot(page));
            }
        }
    }
}

/// Where the pages of decoded code are mapped. Translated code holds no linear address: it finds
/// its own here, and passes into another page only if that is where it expects it.
#[repr(C)]
struct Bindings {
    bases: [Linear; CodePage::LIMIT],
    /// The page that each slot of the code TLB last vouched for.
    pages: [CodePage; CODE_SLOTS],
}

impl Bindings {
    fn release(&mut self, slot: usize) {
        self.bases[self.pages[slot].index()] = UNBOUND;
    }
}

#[repr(C)]
struct Ring {
    data: Table<DATA_SLOTS>,
    code: Table<CODE_SLOTS>,
    bindings: Bindings,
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

/// All that filling the data TLB for an address can change.
pub(crate) struct Displaced {
    linear: Linear,
    privilege: Privilege,
    entry: ((Linear, Physical), usize, u8),
    large_and_huge: [u64; 2],
}

/// Holds only integers, so that it can start as zeroed memory.
#[repr(C, align(64))]
pub(crate) struct Tlb {
    /// The outer rings first, where translated code reaches their tags with a short displacement.
    rings: [Ring; 2],
    large: LargePages<21>,
    huge: LargePages<30>,
}

impl Tlb {
    /// Makes zeroed memory an empty TLB.
    pub fn finish_zeroed(&mut self) {
        for ring in &mut self.rings {
            ring.data.invalidate(0);
            ring.code.invalidate(0);
        }
    }

    #[inline(always)]
    fn ring(&self, privilege: Privilege) -> &Ring {
        &self.rings[usize::from(!privilege.is_user())]
    }

    #[inline(always)]
    fn ring_mut(&mut self, privilege: Privilege) -> &mut Ring {
        &mut self.rings[usize::from(!privilege.is_user())]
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
        self.ring(privilege).data.host_address(linear, length, write)
    }

    #[inline(always)]
    pub fn physical(
        &self,
        linear: Linear,
        intent: Intent,
        privilege: Privilege,
    ) -> Option<Physical> {
        match intent {
            Intent::Fetch => self.ring(privilege).code.physical(linear, false),
            _ => self.ring(privilege).data.physical(linear, intent == Intent::Write),
        }
    }

    /// The cached address of data that has this lower half, and what it maps to.
    #[inline(always)]
    pub fn data_by_lower_half(
        &self,
        half: u32,
        privilege: Privilege,
    ) -> Option<(Linear, Physical)> {
        let half = Linear(half.into());
        let (page, frame) = self.ring(privilege).data.pages[Table::<DATA_SLOTS>::slot(half)];
        (page.wrapped_to_32_bits() == half.page())
            .then(|| (page + half.page_offset(), frame + half.page_offset()))
    }

    /// Lets loads from this page take the fast path if it is cached, and stores if it is also
    /// writable and dirty, and holds no decoded code.
    #[inline]
    pub(super) fn tag(&mut self, linear: Linear, write: bool, privilege: Privilege, ram: &Ram) {
        self.ring_mut(privilege).data.tag(linear, write, ram);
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
        let Ring { data, code, bindings } = self.ring_mut(privilege);
        if intent == Intent::Fetch {
            bindings.release(Table::<CODE_SLOTS>::slot(linear));
            code.fill(linear, to, host);
            code.tag(linear, false, ram);
        } else {
            data.fill(linear, to, host);
        }
    }

    pub(super) fn displaced_by(&self, linear: Linear, privilege: Privilege) -> Displaced {
        let (data, slot) = (&self.ring(privilege).data, Table::<DATA_SLOTS>::slot(linear));
        let entry = (data.pages[slot], data.hosts[slot], data.rights[slot]);
        let (large, huge) = (LargePages::<21>::place(linear).0, LargePages::<30>::place(linear).0);
        Displaced {
            linear,
            privilege,
            entry,
            large_and_huge: [self.large.0[large], self.huge.0[huge]],
        }
    }

    /// Undoes the last fill.
    pub fn put_back(&mut self, Displaced { linear, privilege, entry, large_and_huge }: Displaced) {
        let (large, huge) = (LargePages::<21>::place(linear).0, LargePages::<30>::place(linear).0);
        [self.large.0[large], self.huge.0[huge]] = large_and_huge;
        let (data, slot) = (&mut self.ring_mut(privilege).data, Table::<DATA_SLOTS>::slot(linear));
        data.untag(slot);
        (data.pages[slot], data.hosts[slot], data.rights[slot]) = entry;
    }

    /// Notes that `page` is the one to which the code TLB has just mapped `linear`.
    #[inline(always)]
    pub fn bind(&mut self, linear: Linear, privilege: Privilege, page: CodePage) {
        let (bindings, slot) =
            (&mut self.ring_mut(privilege).bindings, Table::<CODE_SLOTS>::slot(linear));
        bindings.release(slot);
        (bindings.pages[slot], bindings.bases[page.index()]) = (page, linear.page());
    }

    /// Call before a page's number is first used, and when its code is dropped.
    pub fn unbind(&mut self, page: CodePage) {
        self.rings.iter_mut().for_each(|ring| ring.bindings.bases[page.index()] = UNBOUND);
    }

    /// Makes translated code stop before it next enters the page of this address.
    pub fn unbind_address(&mut self, linear: Linear) {
        let slot = Table::<CODE_SLOTS>::slot(linear);
        self.rings.iter_mut().for_each(|ring| ring.bindings.release(slot));
    }

    /// Where a page is bound.
    #[inline(always)]
    pub fn base(&self, page: CodePage, privilege: Privilege) -> Linear {
        self.ring(privilege).bindings.bases[page.index()]
    }

    fn flush(&mut self, globals_too: bool) {
        for Ring { data, code, bindings } in &mut self.rings {
            data.flush(globals_too, drop);
            code.flush(globals_too, |slot| bindings.release(slot));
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
        for Ring { data, code, bindings } in &mut self.rings {
            data.flush_pages(start, bytes, drop);
            code.flush_pages(start, bytes, |slot| bindings.release(slot));
        }
    }

    /// Sends each page's next store down the slow path, because some page now needs attention.
    pub fn untag_writes(&mut self) {
        for Ring { data, .. } in &mut self.rings {
            while let Some(slot) = data.write_tagged.pop() {
                data.write_tags[slot] = Table::<DATA_SLOTS>::invalid_tag(slot);
            }
        }
    }

    /// Sends the next load and store in the pages of these bytes down the slow path, in any ring.
    pub fn untag(&mut self, start: Linear, length: u64) {
        let pages = start.page_offset().saturating_add(length).div_ceil(PAGE_SIZE);
        for page in (0..pages.min(DATA_SLOTS as u64)).map(|number| start + number * PAGE_SIZE) {
            self.rings.iter_mut().for_each(|ring| ring.data.untag(Table::<DATA_SLOTS>::slot(page)));
        }
    }
}

/// The offsets of one table's columns in a [`Tlb`], for translated code to read them. Each has
/// eight bytes for a slot.
#[derive(Clone, Copy)]
pub(crate) struct TableLayout {
    pub read_tags: usize,
    pub write_tags: usize,
    pub hosts: usize,
    pub slots: usize,
}

impl TableLayout {
    const fn ring(user: bool) -> usize {
        offset_of!(Tlb, rings) + !user as usize * size_of::<Ring>()
    }

    const fn new<const N: usize>(table: usize) -> Self {
        Self {
            read_tags: table + offset_of!(Table<N>, read_tags),
            write_tags: table + offset_of!(Table<N>, write_tags),
            hosts: table + offset_of!(Table<N>, hosts),
            slots: N,
        }
    }

    pub const fn data(user: bool) -> Self {
        Self::new::<DATA_SLOTS>(Self::ring(user) + offset_of!(Ring, data))
    }

    pub const fn code(user: bool) -> Self {
        Self::new::<CODE_SLOTS>(Self::ring(user) + offset_of!(Ring, code))
    }

    /// The offset of what [`Tlb::base`] gives.
    pub fn base(page: CodePage, user: bool) -> usize {
        Self::ring(user) + offset_of!(Ring, bindings.bases) + size_of::<Linear>() * page.index()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::Core;

    #[test]
    fn only_an_access_within_one_cached_page_hits() {
        const PAGE: usize = PAGE_SIZE as usize;
        let mut core = Core::boxed();
        let table = &mut core.tlb.rings[0].data;
        let tag = Linear(0x5000);
        (table.read_tags[5], table.write_tags[5], table.hosts[5]) = (tag, tag, 0x9000);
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
