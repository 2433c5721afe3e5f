//! The six status flags. A flag that the manual leaves undefined is cleared, on every host.

use x86::Rflags;

use crate::word::Word;

/// The flags as `LAHF; SETO AL` leaves them in AX, which translated code can do cheaply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub u16);

impl Status {
    pub const OF: u16 = 1;
    pub const CF: u16 = 1 << 8;
    pub const PF: u16 = 1 << 10;
    pub const AF: u16 = 1 << 12;
    pub const ZF: u16 = 1 << 14;
    pub const SF: u16 = 1 << 15;
    pub const ALL: u16 = Self::OF | Self::CF | Self::PF | Self::AF | Self::ZF | Self::SF;

    pub fn from_rflags(value: Rflags) -> Self {
        Self((value.0 << 8) as u16 & Self::ALL).with(Self::OF, value.has(Rflags::OF))
    }

    pub fn to_rflags(self) -> Rflags {
        Rflags((self.0 >> 8).into()) | Rflags::OF.when(self.has(Self::OF))
    }

    /// SF, ZF and PF of a result, with the other flags clear.
    #[inline(always)]
    pub fn of_result<T: Word>(result: u64) -> Self {
        Self(0)
            .with(Self::SF, result & T::SIGN != 0)
            .with(Self::ZF, result & T::MASK == 0)
            .with(Self::PF, (result as u8).count_ones() & 1 == 0)
    }

    /// Whether any of `flags` is set.
    #[inline(always)]
    pub fn has(self, flags: u16) -> bool {
        self.0 & flags != 0
    }

    #[inline(always)]
    pub fn carry(self) -> bool {
        self.has(Self::CF)
    }

    #[inline(always)]
    pub fn with(self, flags: u16, set: bool) -> Self {
        Self(self.0 & !flags | (u16::from(set) * flags))
    }

    /// Evaluates the condition that the low four bits of a Jcc opcode encode.
    #[inline(always)]
    pub fn holds(self, condition: u8) -> bool {
        let less = self.has(Self::SF) != self.has(Self::OF);
        let holds = match condition >> 1 {
            0 => self.has(Self::OF),
            1 => self.has(Self::CF),
            2 => self.has(Self::ZF),
            3 => self.has(Self::CF | Self::ZF),
            4 => self.has(Self::SF),
            5 => self.has(Self::PF),
            6 => less,
            _ => less | self.has(Self::ZF),
        };
        holds != (condition & 1 != 0)
    }
}
