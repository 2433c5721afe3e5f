//! From a nested guest's physical addresses to its host's: SVM's nested page tables (APM 2, 15.25)
//! and VMX's EPT (SDM 3C, "The Extended Page Table Mechanism").

use x86::nested::NestedPaging;
use x86::vmx::{EptEntry, EptPointer};
use x86::{Cr0, Cr4, Efer, Linear, PHYSICAL_BITS, PageEntry, PageFault, Physical};

use super::paging::{Format, Intent, Miss};
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::nested::{Cause, NestedFault};

/// Why a guest needs one of its physical addresses.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// A linear address leads there.
    Page(Linear),
    /// It is that of an entry on the way.
    Entry(Linear),
    Pdptes,
}

/// Where it leads, and whether it may be written with no further walk.
type Found = std::result::Result<(Physical, bool), Miss>;

pub(crate) fn is_pae_paging(cr0: Cr0, cr4: Cr4, efer: Efer) -> bool {
    cr0.has(Cr0::PG) && cr4.has(Cr4::PAE) && !efer.has(Efer::LME)
}

/// The table of PAE paging's four top entries.
pub(crate) fn pdpt_address(cr3: u64) -> Physical {
    Physical(cr3 & 0xFFFF_FFE0)
}

pub(crate) fn are_valid_pdptes(entries: [u64; 4]) -> bool {
    const RESERVED: u64 = u64::MAX << PHYSICAL_BITS | 0x1E6;
    entries.iter().all(|&entry| !PageEntry(entry).has(PageEntry::P) || entry & RESERVED == 0)
}

impl Core {
    #[inline(always)]
    pub(super) fn nested_paging(&self) -> Option<&NestedPaging> {
        self.arch.sys.nested.guest.as_ref()?.paging.as_ref()
    }

    /// `MARKS` sets accessed and dirty bits, and makes a fault's exit due.
    #[inline(never)]
    pub(super) fn walk_nested<const MARKS: bool>(
        &mut self,
        address: Physical,
        intent: Intent,
        purpose: Purpose,
    ) -> Found {
        let walked = match self.nested_paging().copied() {
            None => return Ok((address, true)),
            Some(NestedPaging::Npt { cr3, cr4, efer }) => {
                self.walk_npt::<MARKS>(&Format::new(cr3, cr4, efer), address, intent, purpose)
            }
            Some(NestedPaging::Ept { pointer, .. }) => {
                self.walk_ept::<MARKS>(pointer, address, intent, purpose)
            }
        };
        walked.map_err(|code| {
            let linear = match purpose {
                Purpose::Page(linear) | Purpose::Entry(linear) => linear,
                Purpose::Pdptes => Linear(0),
            };
            let fault = NestedFault { address, code, linear, is_asynchronous: false };
            if MARKS {
                self.intercept(Cause::NestedFault(fault)).expect_err("a nested fault always exits");
            }
            Miss::Nested
        })
    }

    /// Every access is a user's, and one to the guest's own tables is a write.
    fn walk_npt<const MARKS: bool>(
        &mut self,
        format: &Format,
        address: Physical,
        intent: Intent,
        purpose: Purpose,
    ) -> std::result::Result<(Physical, bool), Option<u64>> {
        const FOR_PAGE: u64 = 1 << 32;
        const FOR_ENTRY: u64 = 1 << 33;
        let (intent, stage) = match purpose {
            Purpose::Page(_) => (intent, FOR_PAGE),
            _ => (if MARKS { Intent::Write } else { intent }, FOR_ENTRY),
        };
        let walked = match format.covers(address.0) {
            true => self.walk_tables::<MARKS, false>(format, Linear(address.0), intent, true),
            false => Err(Miss::Page(PageFault::NONE)),
        };
        let mapping = walked.map_err(|miss| {
            let cause = if let Miss::Page(cause) = miss { cause } else { PageFault::NONE };
            Some(stage | u64::from(format.error_code(cause, intent, true).0))
        })?;
        Ok((mapping.page + address.page_offset(), mapping.writable_and_dirty))
    }

    /// Fails with the qualification of a violation, or with none for a misconfiguration.
    fn walk_ept<const MARKS: bool>(
        &mut self,
        pointer: EptPointer,
        address: Physical,
        intent: Intent,
        purpose: Purpose,
    ) -> std::result::Result<(Physical, bool), Option<u64>> {
        const HAS_LINEAR: u64 = 1 << 7;
        const FOR_PAGE: u64 = 1 << 8;
        let has_flags = pointer.has(EptPointer::ACCESSED_AND_DIRTY);
        let needed = match (intent, purpose) {
            (_, Purpose::Entry(_)) if has_flags && MARKS || intent == Intent::Write => {
                EptEntry::READ | EptEntry::WRITE
            }
            (Intent::Read, _) => EptEntry::READ,
            (Intent::Write, _) => EptEntry::WRITE,
            (Intent::Fetch, _) => EptEntry::EXECUTE,
        };
        let stage = match purpose {
            Purpose::Page(_) => HAS_LINEAR | FOR_PAGE,
            Purpose::Entry(_) => HAS_LINEAR,
            Purpose::Pdptes => 0,
        };
        let (mut table, mut rights) =
            (Physical((pointer & EptPointer::ADDRESS).0), EptEntry::RIGHTS);
        let mut shift = 39;
        loop {
            let place = table + (address.0 >> shift & 0x1FF) * 8;
            let entry = EptEntry(self.ram.read_u64(place));
            let is_leaf = shift == 12 || shift < 39 && entry.has(EptEntry::LARGE);
            rights &= entry;
            let violation = Some(stage | rights.0 << 3 | needed.0);
            if !entry.has_any(EptEntry::RIGHTS) {
                return Err(violation);
            }
            if is_misconfigured(entry, is_leaf, shift) {
                return Err(None);
            }
            if is_leaf && !rights.has(needed) {
                return Err(violation);
            }
            let flags =
                EptEntry::ACCESSED | EptEntry::DIRTY.when(is_leaf && needed.has(EptEntry::WRITE));
            let marked = entry | flags.when(has_flags && MARKS);
            if marked != entry && !self.mark_entry(place + 1, (marked.0 >> 8) as u8) {
                return Err(violation);
            }
            if is_leaf {
                let is_dirty = !has_flags || marked.has(EptEntry::DIRTY);
                let host = entry.address() + (address.0 & ((1 << shift) - 1));
                return Ok((host, rights.has(EptEntry::WRITE) && is_dirty));
            }
            (table, shift) = (entry.address(), shift - 9);
        }
    }

    pub fn read_pdptes(&self, table: Physical) -> [u64; 4] {
        [0, 8, 16, 24].map(|offset| self.ram.read_u64(table + offset))
    }

    /// Under EPT, loads the PDPTE registers if these control registers are for PAE paging.
    #[inline]
    pub fn load_pdptes(&mut self, cr0: Cr0, cr3: u64, cr4: Cr4) -> Result {
        let is_pae = is_pae_paging(cr0, cr4, self.arch.sys.efer);
        if !is_pae || !matches!(self.nested_paging(), Some(NestedPaging::Ept { .. })) {
            return Ok(());
        }
        let found = self.walk_nested::<true>(pdpt_address(cr3), Intent::Read, Purpose::Pdptes);
        let entries = self.read_pdptes(found.map_err(|_| Fault::VmExit)?.0);
        require(are_valid_pdptes(entries), GP)?;
        let paging = self.arch.sys.nested.guest.as_mut().and_then(|guest| guest.paging.as_mut());
        if let Some(NestedPaging::Ept { pdptes, .. }) = paging {
            *pdptes = entries;
        }
        Ok(())
    }
}

/// For an entry that is present, and covers `1 << shift` bytes.
fn is_misconfigured(entry: EptEntry, is_leaf: bool, shift: u32) -> bool {
    const BEYOND_THE_WIDTH: u64 = (1 << 52) - (1 << PHYSICAL_BITS);
    let is_wrong = if is_leaf {
        let is_reserved_type = matches!((entry & EptEntry::MEMORY_TYPE).0 >> 3, 2 | 3 | 7);
        is_reserved_type || !entry.address().0.is_multiple_of(1 << shift)
    } else {
        entry.has_any(EptEntry::MEMORY_TYPE | EptEntry::IGNORE_PAT | EptEntry::LARGE)
    };
    let is_write_only = entry.has(EptEntry::WRITE) && !entry.has(EptEntry::READ);
    is_wrong || is_write_only || entry.0 & BEYOND_THE_WIDTH != 0
}
