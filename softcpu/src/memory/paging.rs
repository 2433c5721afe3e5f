//! Page walks for 32-bit, PAE and 4-level paging.
//!
//! There are no paging-structure caches, and PAE's four PDPTEs are read on each walk.

use x86::{Cr0, Cr4, Efer, Linear, PAGE_SIZE, PHYSICAL_BITS, PageEntry, PageFault, Physical};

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

/// The shape of the page tables in one paging mode.
struct Format {
    root: Physical,
    levels: u32,
    entry_bytes: usize,
    index_bits: u32,
    reserved: PageEntry,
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
        let wraps = self.arch.sys.cr0.has(Cr0::PG) && !self.arch.long_mode() && linear.0 >> 32 != 0;
        let mapping = self.walk::<false>(linear, Intent::Read, false).ok()?;
        (linear.is_canonical() && !wraps).then_some(mapping.page + linear.page_offset())
    }

    fn miss(&mut self, linear: Linear, intent: Intent, privilege: Privilege) -> Result<Physical> {
        require(linear.is_canonical(), Fault::NonCanonical)?;
        let mapping = self.walk::<true>(linear, intent, privilege.is_user()).map_err(|cause| {
            let no_execute = self.arch.sys.efer.has(Efer::NXE) && self.arch.sys.cr4.has(Cr4::PAE);
            self.flight.fault_address = linear;
            Fault::Page(
                cause
                    | PageFault::WR.when(intent == Intent::Write)
                    | PageFault::US.when(privilege.is_user())
                    | PageFault::ID.when(intent == Intent::Fetch && no_execute),
            )
        })?;
        if self.ram.keeps_originals && intent != Intent::Fetch {
            self.displaced.push(self.tlb.displaced_by(linear, privilege));
        }
        self.tlb.fill(linear, intent, privilege, &mapping, &self.ram);
        Ok(mapping.page + linear.page_offset())
    }

    fn format(&self) -> Format {
        let root = PageEntry(self.arch.sys.cr3).address();
        let no_execute = PageEntry::XD.when(!self.arch.sys.efer.has(Efer::NXE));
        let wide = |root, levels, top_bit: u32| {
            let reserved = PageEntry((1 << top_bit) - (1 << PHYSICAL_BITS)) | no_execute;
            Format { root, levels, entry_bytes: 8, index_bits: 9, reserved }
        };
        if self.arch.long_mode() {
            wide(root, 4, 52)
        } else if self.arch.sys.cr4.has(Cr4::PAE) {
            wide(Physical(self.arch.sys.cr3 & 0xFFFF_FFE0), 3, 63)
        } else {
            Format { root, levels: 2, entry_bytes: 4, index_bits: 10, reserved: PageEntry::NONE }
        }
    }

    /// Fails with the error code's P and RSVD bits. `MARKS` sets accessed and dirty bits.
    fn walk<const MARKS: bool>(
        &mut self,
        linear: Linear,
        intent: Intent,
        user: bool,
    ) -> std::result::Result<Mapping, PageFault> {
        if !self.arch.sys.cr0.has(Cr0::PG) {
            let page = Physical(linear.page().0);
            let size = PageSize::Small;
            return Ok(Mapping { page, size, global: false, writable_and_dirty: true });
        }
        let format = self.format();
        let mut table = format.root;
        let (mut allowed, mut forbidden) = (!PageEntry::NONE, PageEntry::NONE);
        let mut level = format.levels;
        loop {
            level -= 1;
            let shift = 12 + format.index_bits * level;
            let index = (linear.0 >> shift) & ((1 << format.index_bits) - 1);
            let address = table + index * format.entry_bytes as u64;
            let entry = self.read_entry(address, format.entry_bytes);
            if !entry.has(PageEntry::P) {
                return Err(PageFault::NONE);
            }
            let pae_pdpte = format.levels == 3 && level == 2;
            let ps_counts = format.levels > 2 || self.arch.sys.cr4.has(Cr4::PSE);
            let large = level > 0 && entry.has(PageEntry::PS) && ps_counts;
            let within = (1 << shift) - 1;
            let misaligned = (entry & !PageEntry::LARGE_PAT).address().0 & within != 0;
            if entry.has_any(format.reserved) || large && (level == 3 || pae_pdpte || misaligned) {
                return Err(PageFault::P | PageFault::RSVD);
            }
            table = entry.address();
            if pae_pdpte {
                continue;
            }
            allowed &= entry;
            forbidden |= entry;
            if level > 0 && !large {
                self.set_entry_bits::<MARKS>(address, entry, PageEntry::A)?;
                continue;
            }

            let writable = allowed.has(PageEntry::RW) || !user && !self.arch.sys.cr0.has(Cr0::WP);
            let write = intent == Intent::Write;
            if user && !allowed.has(PageEntry::US)
                || write && !writable
                || intent == Intent::Fetch && forbidden.has(PageEntry::XD)
            {
                return Err(PageFault::P);
            }
            self.set_entry_bits::<MARKS>(address, entry, PageEntry::A | PageEntry::D.when(write))?;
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
    fn read_entry(&self, address: Physical, bytes: usize) -> PageEntry {
        let mut pair = [0; 8];
        self.ram.read(Physical(address.0 & !7), &mut pair);
        let pair = u64::from_le_bytes(pair);
        PageEntry(if bytes == 8 { pair } else { (pair >> (8 * (address.0 & 4))) & 0xFFFF_FFFF })
    }

    /// Sets bits of an entry's lowest byte. If that is code, maybe of this very instruction, it
    /// fails unless the instruction is being stepped, as it will be after any fault.
    #[inline(always)]
    fn set_entry_bits<const MARKS: bool>(
        &mut self,
        address: Physical,
        entry: PageEntry,
        bits: PageEntry,
    ) -> std::result::Result<(), PageFault> {
        if MARKS && !entry.has(bits) {
            if !self.run.stepping && self.ram.holds_code(address, 1) {
                return Err(PageFault::NONE);
            }
            self.ram.write(address, &[(entry | bits).0 as u8]);
        }
        Ok(())
    }
}
