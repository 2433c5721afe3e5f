//! The general registers, RFLAGS and the control registers (SDM 3A, chapter 2).

use crate::bits::{bits, indexes};

/// A general register, by its number in an instruction. It indexes a slice of their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[rustfmt::skip]
pub enum Gpr {
    RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI,
    R8, R9, R10, R11, R12, R13, R14, R15,
}

indexes!(Gpr, u64);

bits! {
    Rflags(u64) {
        CF = 1 << 0,
        /// Bit 1 always reads as set.
        FIXED = 1 << 1,
        PF = 1 << 2,
        AF = 1 << 4,
        ZF = 1 << 6,
        SF = 1 << 7,
        TF = 1 << 8,
        IF = 1 << 9,
        DF = 1 << 10,
        OF = 1 << 11,
        IOPL = 3 << 12,
        NT = 1 << 14,
        RF = 1 << 16,
        VM = 1 << 17,
        AC = 1 << 18,
        VIF = 1 << 19,
        VIP = 1 << 20,
        ID = 1 << 21,
    }

    Cr0(u64) {
        PE = 1 << 0,
        MP = 1 << 1,
        EM = 1 << 2,
        TS = 1 << 3,
        ET = 1 << 4,
        NE = 1 << 5,
        WP = 1 << 16,
        AM = 1 << 18,
        NW = 1 << 29,
        CD = 1 << 30,
        PG = 1 << 31,
    }

    Cr4(u64) {
        VME = 1 << 0,
        PVI = 1 << 1,
        TSD = 1 << 2,
        DE = 1 << 3,
        PSE = 1 << 4,
        PAE = 1 << 5,
        MCE = 1 << 6,
        PGE = 1 << 7,
        PCE = 1 << 8,
        OSFXSR = 1 << 9,
        OSXMMEXCPT = 1 << 10,
        VMXE = 1 << 13,
        FSGSBASE = 1 << 16,
        OSXSAVE = 1 << 18,
    }

    /// IA32_EFER.
    Efer(u64) {
        SCE = 1 << 0,
        LME = 1 << 8,
        LMA = 1 << 10,
        NXE = 1 << 11,
        SVME = 1 << 12,
    }
}

impl Cr0 {
    /// The others always read as clear, but for ET.
    pub const WRITABLE: Self = Self(0xE005_002F);

    /// As LMSW leaves it, which can set PE but not clear it.
    pub const fn with_status_word(self, word: u64) -> Self {
        Self(self.0 & !Self::all(&[Self::MP, Self::EM, Self::TS]).0 | word & 0xF)
    }
}

impl Rflags {
    /// The six flags that arithmetic sets.
    pub const STATUS: Self =
        Self::all(&[Self::CF, Self::PF, Self::AF, Self::ZF, Self::SF, Self::OF]);
    /// The bits that always read as clear.
    pub const RESERVED: Self = Self(u64::MAX << 22 | 1 << 15 | 1 << 5 | 1 << 3);

    #[inline]
    pub const fn iopl(self) -> u8 {
        ((self.0 & Self::IOPL.0) >> Self::IOPL.0.trailing_zeros()) as u8
    }
}
