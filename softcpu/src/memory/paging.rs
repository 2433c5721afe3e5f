//! Page walks for 32-bit, PAE and 4-level paging.
//!
//! There are no paging-structure caches, and PAE's four PDPTEs are read on each walk.

use super::{PAGE_OFFSET, is_canonical};
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::state::{cr0, cr4, efer};

pub(crate) const PHYSICAL_BITS: u32 = 40;

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const PS: u64 = 1 << 7;
const GLOBAL: u64 = 1 << 8;
/// In a large page's entry, where a small page's has address bit 12.
const LARGE_PAT: u64 = 1 << 12;
const NO_EXECUTE: u64 = 1 << 63;
const FRAME: u64 = (1 << PHYSICAL_BITS) - 1 - PAGE_OFFSET;

/// Bits of the #PF error code.
mod error {
    pub const PRESENT: u16 = 1 << 0;
    pub const WRITE: u16 = 1 << 1;
    pub const USER: u16 = 1 << 2;
    pub const RESERVED: u16 = 1 << 3;
    pub const FETCH: u16 = 1 << 4;
}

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

/// The outcome of a walk, for one 4 KiB page and one ring.
pub(super) struct Mapping {
    pub page: u64,
    pub size: PageSize,
    pub global: bool,
    pub writable_and_dirty: bool,
}

/// The shape of the page tables in one paging mode.
struct Format {
    root: u64,
    levels: u32,
    entry_bytes: usize,
    index_bits: u32,
    reserved: u64,
}

impl Core {
    /// The physical address of `linear`, from the TLB or else by a walk that fills it.
    #[inline]
    pub fn translate(&mut self, linear: u64, intent: Intent, ring: usize) -> Result<u64> {
        let cached = match intent {
            Intent::Fetch => self.tlb.code[ring].physical(linear, false),
            _ => self.tlb.data[ring].physical(linear, intent == Intent::Write),
        };
        cached.map_or_else(|| self.miss(linear, intent, ring), Ok)
    }

    /// [`Self::translate`] for a data access, which also opens the fast path to the next one.
    #[inline]
    pub fn translate_data(&mut self, linear: u64, write: bool, ring: usize) -> Result<u64> {
        let intent = if write { Intent::Write } else { Intent::Read };
        let physical = self.translate(linear, intent, ring)?;
        if write && !self.ram.is_code_page(physical) && !self.debugger.watches_page(linear) {
            self.tlb.data[ring].tag_for_writes(linear);
        }
        Ok(physical)
    }

    /// The physical address of `linear` by the page tables alone, which stay as they are.
    pub fn look_up(&mut self, linear: u64) -> Option<u64> {
        let wraps = self.sys.cr0 & cr0::PG != 0 && !self.long_mode() && linear >> 32 != 0;
        let mapping = self.walk::<false>(linear, Intent::Read, false).ok()?;
        (is_canonical(linear) && !wraps).then_some(mapping.page | linear & PAGE_OFFSET)
    }

    fn miss(&mut self, linear: u64, intent: Intent, ring: usize) -> Result<u64> {
        require(is_canonical(linear), Fault::NonCanonical)?;
        let mapping = self.walk::<true>(linear, intent, ring != 0).map_err(|cause| {
            let no_execute = self.sys.efer & efer::NXE != 0 && self.sys.cr4 & cr4::PAE != 0;
            self.fault_address = linear;
            Fault::Page(
                cause
                    | (u16::from(intent == Intent::Write) * error::WRITE)
                    | (u16::from(ring != 0) * error::USER)
                    | (u16::from(intent == Intent::Fetch && no_execute) * error::FETCH),
            )
        })?;
        if let Some(host) = self.ram.host_address(mapping.page) {
            self.tlb.fill(ring, intent == Intent::Fetch, linear, &mapping, host);
        }
        Ok(mapping.page | linear & PAGE_OFFSET)
    }

    fn format(&self) -> Format {
        let cr3 = self.sys.cr3;
        let no_execute = if self.sys.efer & efer::NXE == 0 { NO_EXECUTE } else { 0 };
        let wide = |root, levels, top_bit: u32| {
            let reserved = ((1 << top_bit) - (1 << PHYSICAL_BITS)) | no_execute;
            Format { root, levels, entry_bytes: 8, index_bits: 9, reserved }
        };
        if self.long_mode() {
            wide(cr3 & FRAME, 4, 52)
        } else if self.sys.cr4 & cr4::PAE != 0 {
            wide(cr3 & 0xFFFF_FFE0, 3, 63)
        } else {
            Format { root: cr3 & FRAME, levels: 2, entry_bytes: 4, index_bits: 10, reserved: 0 }
        }
    }

    /// Fails with the error code's PRESENT and RESERVED bits. `MARKS` sets accessed and dirty bits.
    fn walk<const MARKS: bool>(
        &mut self,
        linear: u64,
        intent: Intent,
        user: bool,
    ) -> std::result::Result<Mapping, u16> {
        if self.sys.cr0 & cr0::PG == 0 {
            let page = linear & !PAGE_OFFSET;
            let size = PageSize::Small;
            return Ok(Mapping { page, size, global: false, writable_and_dirty: true });
        }
        let format = self.format();
        let mut table = format.root;
        let (mut allowed, mut forbidden) = (u64::MAX, 0);
        let mut level = format.levels;
        loop {
            level -= 1;
            let shift = 12 + format.index_bits * level;
            let index = linear >> shift & ((1 << format.index_bits) - 1);
            let address = table + index * format.entry_bytes as u64;
            let entry = self.read_entry(address, format.entry_bytes);
            if entry & PRESENT == 0 {
                return Err(0);
            }
            let pae_pdpte = format.levels == 3 && level == 2;
            let ps_counts = format.levels > 2 || self.sys.cr4 & cr4::PSE != 0;
            let large = level > 0 && entry & PS != 0 && ps_counts;
            let within = (1 << shift) - 1;
            let misplaced = level == 3 || pae_pdpte || entry & FRAME & within & !LARGE_PAT != 0;
            if entry & format.reserved != 0 || large && misplaced {
                return Err(error::PRESENT | error::RESERVED);
            }
            table = entry & FRAME;
            if pae_pdpte {
                continue;
            }
            allowed &= entry;
            forbidden |= entry;
            if level > 0 && !large {
                self.set_entry_bits::<MARKS>(address, entry, ACCESSED);
                continue;
            }

            let writable = allowed & WRITABLE != 0 || !user && self.sys.cr0 & cr0::WP == 0;
            let write = intent == Intent::Write;
            if user && allowed & USER == 0
                || write && !writable
                || intent == Intent::Fetch && forbidden & NO_EXECUTE != 0
            {
                return Err(error::PRESENT);
            }
            let marks = if write { ACCESSED | DIRTY } else { ACCESSED };
            self.set_entry_bits::<MARKS>(address, entry, marks);
            return Ok(Mapping {
                page: table & !within | linear & within & !PAGE_OFFSET,
                size: match shift {
                    12 => PageSize::Small,
                    21 => PageSize::Large,
                    _ => PageSize::Huge,
                },
                global: entry & GLOBAL != 0 && self.sys.cr4 & cr4::PGE != 0,
                writable_and_dirty: writable && (write || entry & DIRTY != 0),
            });
        }
    }

    #[inline(always)]
    fn read_entry(&self, address: u64, bytes: usize) -> u64 {
        let mut pair = [0; 8];
        self.ram.read(address & !7, &mut pair);
        let pair = u64::from_le_bytes(pair);
        if bytes == 8 { pair } else { pair >> (8 * (address & 4)) & 0xFFFF_FFFF }
    }

    /// Sets bits of an entry's lowest byte.
    #[inline(always)]
    fn set_entry_bits<const MARKS: bool>(&mut self, address: u64, entry: u64, bits: u64) {
        if MARKS && entry & bits != bits {
            self.ram.write(address, &[(entry | bits) as u8]);
        }
    }
}
