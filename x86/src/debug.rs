//! The debug status and control registers (SDM 3B, "Debug Registers").

use crate::bits::bits;

bits! {
    /// The causes of a #DB.
    Dr6(u64) {
        /// B0 to B3.
        BREAKPOINTS = 0xF,
        BD = 1 << 13,
        BS = 1 << 14,
        BT = 1 << 15,
        /// These always read as set.
        FIXED = 0xFFFF_0FF0,
    }

    Dr7(u64) {
        /// L0 and G0 to L3 and G3.
        ENABLES = 0xFF,
        /// Bit 10 always reads as set.
        FIXED = 1 << 10,
        GD = 1 << 13,
        WRITABLE = 0xFFFF_23FF,
    }
}

/// What a breakpoint waits for: the values of DR7's R/W fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Execute,
    Write,
    Io,
    ReadOrWrite,
}

impl Dr6 {
    /// What it holds after a write of `value`.
    pub const fn written(value: u64) -> Self {
        Self(
            value & Self::all(&[Self::BREAKPOINTS, Self::BD, Self::BS, Self::BT]).0 | Self::FIXED.0,
        )
    }

    /// One of B0 to B3.
    #[inline]
    pub const fn breakpoint(number: usize) -> Self {
        Self(1 << number)
    }
}

impl Dr7 {
    /// What it holds after a write of `value`.
    pub const fn written(value: u64) -> Self {
        Self(value & Self::WRITABLE.0 | Self::FIXED.0)
    }

    /// The condition of one of the four breakpoints and its length in bytes, if it is enabled.
    #[inline]
    pub fn breakpoint(self, number: usize) -> Option<(Condition, u64)> {
        use Condition::*;
        let fields = (self.0 >> (16 + 4 * number)) as usize;
        let enabled = (self.0 >> (2 * number)) & 3 != 0;
        enabled.then(|| {
            ([Execute, Write, Io, ReadOrWrite][fields & 3], [1, 2, 8, 4][(fields >> 2) & 3])
        })
    }
}
