//! Exceptions and the IDT (SDM 3A, "Interrupt and Exception Handling").

use crate::bits::bits;
use crate::segment::Attributes;

/// The number of an exception or interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Vector(pub u8);

impl Vector {
    pub const DE: Self = Self(0);
    pub const DB: Self = Self(1);
    pub const NMI: Self = Self(2);
    pub const BP: Self = Self(3);
    pub const OF: Self = Self(4);
    pub const BR: Self = Self(5);
    pub const UD: Self = Self(6);
    pub const NM: Self = Self(7);
    pub const DF: Self = Self(8);
    pub const TS: Self = Self(10);
    pub const NP: Self = Self(11);
    pub const SS: Self = Self(12);
    pub const GP: Self = Self(13);
    pub const PF: Self = Self(14);
    pub const MF: Self = Self(16);
    pub const AC: Self = Self(17);
    pub const MC: Self = Self(18);
    pub const XM: Self = Self(19);
    /// The first that is not reserved for exceptions.
    pub const FIRST_INTERRUPT: Self = Self(32);

    /// Whether the exception pushes one in protected mode.
    pub const fn has_error_code(self) -> bool {
        matches!(self, Self::DF | Self::TS | Self::NP | Self::SS | Self::GP | Self::PF | Self::AC)
    }
}

bits! {
    /// The bits below the index, in an error code that names a selector or a gate.
    SelectorError(u16) {
        EXT = 1 << 0,
        IDT = 1 << 1,
    }
}

/// An entry of the IDT. Outside long mode it has only the low eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate(pub u128);

impl Gate {
    /// In bytes.
    #[inline]
    pub const fn size(long_mode: bool) -> u64 {
        if long_mode { 16 } else { 8 }
    }

    /// Of the handler, in its code segment.
    #[inline]
    pub const fn offset(self) -> u64 {
        (self.0 & 0xFFFF | (self.0 >> 32) & !0xFFFF) as u64
    }

    #[inline]
    pub const fn selector(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The entry of the interrupt stack table, or 0.
    #[inline]
    pub const fn ist(self) -> u64 {
        (self.0 >> 32) as u64 & 7
    }

    /// Its type, DPL and P.
    #[inline]
    pub const fn attributes(self) -> Attributes {
        Attributes((self.0 >> 40) as u16 & 0xFF)
    }
}
