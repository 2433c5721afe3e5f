//! Why translated code has stopped. It calls `Routines::stop`, and a record follows the call.

use crate::blocks::CodePage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// The slice is.
    Spent,
    /// These counts are not in the tally.
    Bailed([u8; 6]),
    /// The jump or call that ends at this site has no region to go to yet.
    Unlinked(u32),
    /// The same, and it goes to another page, at the linear address in R11.
    UnlinkedFar(u32),
    /// The region of this block is not at the linear address in R11.
    Missed(u32),
}

/// Unless R11 says where the next instruction is, the page and the offset do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stop {
    pub reason: Reason,
    pub page: CodePage,
    pub offset: u16,
}

impl Stop {
    pub const LENGTH: usize = 10;
    /// The call before a record.
    pub const CALL_LENGTH: usize = 5;
    const OFFSET_BITS: u32 = 13;

    pub fn to_bytes(self) -> [u8; Self::LENGTH] {
        let number = |number: u32| {
            let [a, b, c, d] = number.to_le_bytes();
            [a, b, c, d, 0, 0]
        };
        let (kind, [a, b, c, d, e, f]) = match self.reason {
            Reason::Spent => (0, [0; 6]),
            Reason::Bailed(counts) => (1, counts),
            Reason::Unlinked(site) => (2, number(site)),
            Reason::UnlinkedFar(site) => (3, number(site)),
            Reason::Missed(block) => (4, number(block)),
        };
        let [g, h] = (kind << Self::OFFSET_BITS | self.offset).to_le_bytes();
        let [i, j] = self.page.0.to_le_bytes();
        [a, b, c, d, e, f, g, h, i, j]
    }

    #[inline(always)]
    pub fn from_bytes([a, b, c, d, e, f, g, h, i, j]: [u8; Self::LENGTH]) -> Self {
        let (number, word) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([g, h]));
        let reason = match word >> Self::OFFSET_BITS {
            0 => Reason::Spent,
            1 => Reason::Bailed([a, b, c, d, e, f]),
            2 => Reason::Unlinked(number),
            3 => Reason::UnlinkedFar(number),
            _ => Reason::Missed(number),
        };
        let page = CodePage(u16::from_le_bytes([i, j]));
        Self { reason, page, offset: word % (1 << Self::OFFSET_BITS) }
    }
}
