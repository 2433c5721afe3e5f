//! From an operand to a byte of RAM: segmentation, paging, the TLB and physical memory.

mod linear;
mod nested;
mod operand;
mod paging;
mod ram;
mod tlb;

pub(crate) use nested::{are_valid_pdptes, is_pae_paging, pdpt_address};
pub(crate) use paging::Intent;
pub(crate) use ram::Ram;
pub(crate) use tlb::{Displaced, TableLayout, Tlb};

/// The unit of CLFLUSH, and of tracking which parts of a page hold decoded code.
pub(crate) const LINE_SIZE: u64 = 64;
