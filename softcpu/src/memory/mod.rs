//! From an operand to a byte of RAM: segmentation, paging, the TLB and physical memory.

mod linear;
mod operand;
mod paging;
mod ram;
mod tlb;

pub(crate) use paging::{Intent, PHYSICAL_BITS};
pub(crate) use ram::Ram;
pub(crate) use tlb::{CODE_SLOTS, DATA_SLOTS, Entry as TlbEntry, Table, Tlb};

pub(crate) const PAGE_SIZE: u64 = 4096;
/// The bits of an address that lie within its page.
pub(crate) const PAGE_OFFSET: u64 = PAGE_SIZE - 1;
/// The unit of CLFLUSH, and of tracking which parts of a page hold decoded code.
pub(crate) const LINE_SIZE: u64 = 64;

#[inline(always)]
pub(crate) fn is_canonical(address: u64) -> bool {
    ((address << 16) as i64 >> 16) as u64 == address
}
