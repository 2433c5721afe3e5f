//! Page tables and page faults (SDM 3A, "Paging").

use crate::address::{PAGE_OFFSET, PHYSICAL_BITS, Physical};
use crate::bits::bits;

bits! {
    /// An entry of a paging structure, at any level.
    PageEntry(u64) {
        P = 1 << 0,
        RW = 1 << 1,
        US = 1 << 2,
        A = 1 << 5,
        D = 1 << 6,
        /// It maps a large page.
        PS = 1 << 7,
        G = 1 << 8,
        /// In a large page's entry, where a small page's has address bit 12.
        LARGE_PAT = 1 << 12,
        ADDRESS = (1 << PHYSICAL_BITS) - 1 - PAGE_OFFSET,
        XD = 1 << 63,
    }

    /// The error code of a #PF.
    PageFault(u16) {
        P = 1 << 0,
        WR = 1 << 1,
        US = 1 << 2,
        RSVD = 1 << 3,
        /// An instruction fetch.
        ID = 1 << 4,
    }
}

impl PageEntry {
    /// Of the page or the next table.
    #[inline(always)]
    pub const fn address(self) -> Physical {
        Physical(self.0 & Self::ADDRESS.0)
    }
}
