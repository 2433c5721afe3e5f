//! Page walks for 32-bit, PAE and 4-level paging.
//!
//! There are no paging-structure caches, and PAE's four PDPTEs are read on each walk, but
//! under EPT.

use x86::nested::NestedPaging;
use x86::{Cr0, Cr4, Efer, Linear, PAGE_SIZE, PHYSICAL_BITS, PageEntry, PageFault, Physical};

use super::nested::{Purpose, pdpt_address};
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::privilege::Privilege;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    Write,
    Fetch,
}

#[derive(Clone, Copy)]
pub(super) enum PageSize {
    Small,
    /// 2 MiB.
    Large,
    /// 4 MiB or 1 GiB.
    Huge,
}

/// The outcome of a walk, for one 4 KiB page and one privilege.
pub(super) struct Mapping {
    pub page: Physical,
    pub size: PageSize,
    pub global: bool,
    pub writable_and_dirty: bool,
}

/// Why a walk has failed.
pub(super) enum Miss {
    /// With the error code's P and RSVD bits.
    Page(PageFault),
    /// Nested paging has refused an address, and `Flight::exit` says how.
    Nested,
}

type Walked = std::result::Result<Mapping, Miss>;

/// The shape of the page tables in one paging mode.
pub(super) struct Format {
    root: Physical,
    levels: u32,
    entry_bytes: usize,
    index_bits: u32,
    reserved: PageEntry,
    has_large_pages: bool,
    has_no_execute: bool,
}

impl Format {
    #[inline(always)]
    pub fn new(cr3: u64, cr4: Cr4, efer: Efer) -> Self {
        let root = PageEntry(cr3).address();
        let wide = |root, levels, top_bit: u32| Self {
            root,
            levels,
            entry_bytes: 8,
            index_bits: 9,
            reserved: PageEntry((1 << top_bit) - (1 << PHYSICAL_BITS))
                | PageEntry::XD.when(!efer.has(Efer::NXE)),
            has_large_pages: true,
            has_no_execute: efer.has(Efer::NXE),
        };
        if efer.has(Efer::LMA) {
            wide(root, 4, 52)
        } else if cr4.has(Cr4::PAE) {
            wide(pdpt_address(cr3), 3, 63)
        } else {
            Self {
                root,
                levels: 2,
                entry_bytes: 4,
                index_bits: 10,
                reserved: PageEntry::NONE,
                has_large_pages: cr4.has(Cr4::PSE),
                has_no_execute: false,
            }
        }
    }

    /// Whether the tables reach as far as this address.
    pub fn covers(&self, address: u64) -> bool {
        self.levels == 4 || address >> 32 == 0
    }

    pub fn error_code(&self, cause: PageFault, intent: Intent, user: bool) -> PageFault {
        cause
            | PageFault::WR.when(intent == Intent::Write)
            | PageFault::US.when(user)
            | PageFault::ID.when(intent == Intent::Fetch && self.has_no_execute)
    }
}

impl Core {
    /// Where `linear` leads, by the TLB or else by a walk that fills it.
    #[inline]
    pub fn physical_address(
        &mut self,
        linear: Linear,
        intent: Intent,
        privilege: Privilege,
    ) -> Result<Physical> {
        let cached = self.tlb.physical(linear, intent, privilege);
        cached.map_or_else(|| self.miss(linear, intent, privilege), Ok)
    }

    /// [`Self::physical_address`] for a data access, which also opens the fast path to the next.
    #[inline]
    pub fn data_address(
        &mut self,
        linear: Linear,
        write: bool,
        privilege: Privilege,
    ) -> Result<Physical> {
        let intent = if write { Intent::Write } else { Intent::Read };
        let physical = self.physical_address(linear, intent, privilege)?;
        if write {
            self.ram.will_write(physical);
        }
        // Translated code lets loads share the check of a store.
        if !self.is_watched(linear.page(), PAGE_SIZE, false) {
            let write = write && !self.is_watched(linear.page(), PAGE_SIZE, true);
            self.tlb.tag(linear, write, privilege, &self.ram);
        }
        Ok(physical)
    }

    /// Where `linear` leads by the page tables alone, which stay as they are.
    pub fn look_up(&mut self, linear: Linear) -> Option<Physical> {
        let wraps = self.arch.sys.cr0.has(Cr0::PG) && !self.format().covers(linear.0);
        let mapping = self.walk::<false>(linear, Intent::Read, false).ok()?;
        (linear.is_canonical() && !wraps).then_some(mapping.page + linear.page_offset())
    }

    fn miss(&mut self, linear: Linear, intent: Intent, privilege: Privilege) -> Result<Physical> {
        require(linear.is_canonical(), Fault::NonCanonical)?;
        let mapping = self.walk::<true>(linear, intent, privilege.is_user()).map_err(|miss| {
            let Miss::Page(cause) = miss else { return Fault::VmExit };
            self.flight.fault_address = linear;
            Fault::Page(self.format().error_code(cause, intent, privilege.is_user()))
        })?;
        if self.ram.keeps_originals && intent != Intent::Fetch {
            self.displaced.push(self.tlb.displaced_by(linear, privilege));
        }
        self.tlb.fill(linear, intent, privilege, &mapping, &self.ram);
        Ok(mapping.page + linear.page_offset())
    }

    #[inline(always)]
    fn format(&self) -> Format {
        Format::new(self.arch.sys.cr3, self.arch.sys.cr4, self.arch.sys.efer)
    }

    /// `MARKS` sets accessed and dirty bits.
    fn walk<const MARKS: bool>(&mut self, linear: Linear, intent: Intent, user: bool) -> Walked {
        let is_nested = self.nested_paging().is_some();
        let mapping = match (self.arch.sys.cr0.has(Cr0::PG), is_nested) {
            (true, false) => {
                self.walk_tables::<MARKS, false>(&self.format(), linear, intent, user)?
            }
            (true, true) => {
                self.walk_tables::<MARKS, true>(&self.format(), linear, intent, user)?
            }
            (false, _) => {
                let (page, size) = (Physical(linear.page().0), PageSize::Small);
                Mapping { page, size, global: false, writable_and_dirty: true }
            }
        };
        if !is_nested {
            return Ok(mapping);
        }
        let address = mapping.page + linear.page_offset();
        let (host, is_open) = self.walk_nested::<MARKS>(address, intent, Purpose::Page(linear))?;
        let writable_and_dirty = mapping.writable_and_dirty && is_open;
        Ok(Mapping { page: host.page(), writable_and_dirty, ..mapping })
    }

    /// `NESTED` says that the tables lie in a nested guest's physical addresses.
    #[inline(always)]
    pub(super) fn walk_tables<const MARKS: bool, const NESTED: bool>(
        &mut self,
        format: &Format,
        linear: Linear,
        intent: Intent,
        user: bool,
    ) -> Walked {
        let mut table = format.root;
        let (mut allowed, mut forbidden) = (!PageEntry::NONE, PageEntry::NONE);
        let mut level = format.levels;
        loop {
            level -= 1;
            let shift = 12 + format.index_bits * level;
            let index = (linear.0 >> shift) & ((1 << format.index_bits) - 1);
            let address = table + index * format.entry_bytes as u64;
            let pae_pdpte = format.levels == 3 && level == 2;
            let entry = match self.nested_paging() {
                Some(NestedPaging::Ept { pdptes, .. }) if NESTED && pae_pdpte => {
                    PageEntry(pdptes[index as usize % pdptes.len()])
                }
                _ => {
                    let place =
                        self.place_of_entry::<MARKS, NESTED>(address, Intent::Read, linear)?;
                    self.read_entry(place, format.entry_bytes)
                }
            };
            if !entry.has(PageEntry::P) {
                return Err(Miss::Page(PageFault::NONE));
            }
            let large = level > 0 && entry.has(PageEntry::PS) && format.has_large_pages;
            let within = (1 << shift) - 1;
            let misaligned = (entry & !PageEntry::LARGE_PAT).address().0 & within != 0;
            if entry.has_any(format.reserved) || large && (level == 3 || pae_pdpte || misaligned) {
                return Err(Miss::Page(PageFault::P | PageFault::RSVD));
            }
            table = entry.address();
            if pae_pdpte {
                continue;
            }
            allowed &= entry;
            forbidden |= entry;
            if level > 0 && !large {
                self.set_entry_bits::<MARKS, NESTED>(address, entry, PageEntry::A, linear)?;
                continue;
            }

            let writable = allowed.has(PageEntry::RW) || !user && !self.arch.sys.cr0.has(Cr0::WP);
            let write = intent == Intent::Write;
            if user && !allowed.has(PageEntry::US)
                || write && !writable
                || intent == Intent::Fetch && forbidden.has(PageEntry::XD)
            {
                return Err(Miss::Page(PageFault::P));
            }
            let bits = PageEntry::A | PageEntry::D.when(write);
            self.set_entry_bits::<MARKS, NESTED>(address, entry, bits, linear)?;
            return Ok(Mapping {
                page: Physical(table.0 & !within) + (linear.page().0 & within),
                size: match shift {
                    12 => PageSize::Small,
                    21 => PageSize::Large,
                    _ => PageSize::Huge,
                },
                global: entry.has(PageEntry::G) && self.arch.sys.cr4.has(Cr4::PGE),
                writable_and_dirty: writable && (write || entry.has(PageEntry::D)),
            });
        }
    }

    #[inline(always)]
    fn place_of_entry<const MARKS: bool, const NESTED: bool>(
        &mut self,
        address: Physical,
        intent: Intent,
        linear: Linear,
    ) -> std::result::Result<Physical, Miss> {
        if !NESTED {
            return Ok(address);
        }
        Ok(self.walk_nested::<MARKS>(address, intent, Purpose::Entry(linear))?.0)
    }

    #[inline(always)]
    fn read_entry(&self, address: Physical, bytes: usize) -> PageEntry {
        let pair = self.ram.read_u64(Physical(address.0 & !7));
        PageEntry(if bytes == 8 { pair } else { (pair >> (8 * (address.0 & 4))) & 0xFFFF_FFFF })
    }

    /// Sets bits of an entry's lowest byte.
    #[inline(always)]
    fn set_entry_bits<const MARKS: bool, const NESTED: bool>(
        &mut self,
        address: Physical,
        entry: PageEntry,
        bits: PageEntry,
        linear: Linear,
    ) -> std::result::Result<(), Miss> {
        if MARKS && !entry.has(bits) {
            let place = self.place_of_entry::<MARKS, NESTED>(address, Intent::Write, linear)?;
            if !self.mark_entry(place, (entry | bits).0 as u8) {
                return Err(Miss::Page(PageFault::NONE));
            }
        }
        Ok(())
    }

    /// Writes one byte of an entry. If that is code, maybe of this very instruction, it fails unless
    /// the instruction is being stepped, as it will be after any fault.
    #[inline(always)]
    pub(super) fn mark_entry(&mut self, place: Physical, byte: u8) -> bool {
        let is_safe = self.run.stepping || !self.ram.holds_code(place, 1);
        if is_safe {
            self.ram.write(place, &[byte]);
        }
        is_safe
    }
}
