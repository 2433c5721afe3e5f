//! Segments, their descriptors and the TSS (SDM 3A, "Protected-Mode Memory Management").

use crate::bits::{bits, indexes};

/// A segment register, by its number in an instruction. It indexes a slice of [`Segment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Sreg {
    ES,
    CS,
    SS,
    DS,
    FS,
    GS,
}

indexes!(Sreg, Segment);

impl Sreg {
    pub const ALL: [Self; 6] = [Self::ES, Self::CS, Self::SS, Self::DS, Self::FS, Self::GS];

    /// Whether its base counts in 64-bit mode.
    #[inline(always)]
    pub const fn keeps_base(self) -> bool {
        matches!(self, Self::FS | Self::GS)
    }
}

/// The fields of a segment selector.
pub mod selector {
    pub const RPL: u16 = 3;
    /// It names an entry of the LDT.
    pub const TI: u16 = 4;

    #[inline]
    pub const fn rpl(selector: u16) -> u8 {
        (selector & RPL) as u8
    }

    /// As an error code has it.
    #[inline]
    pub const fn without_rpl(selector: u16) -> u16 {
        selector & !RPL
    }

    /// Where its descriptor lies in the table.
    #[inline]
    pub const fn offset(selector: u16) -> u64 {
        (selector & !(TI | RPL)) as u64
    }

    #[inline]
    pub const fn is_null(selector: u16) -> bool {
        without_rpl(selector) == 0
    }
}

/// Offsets in a 32-bit or 64-bit task-state segment.
pub mod tss {
    /// The stacks of rings 0 to 2, eight bytes each.
    pub const STACKS: u64 = 4;
    /// IST1 to IST7.
    pub const IST: u64 = 0x24;
    pub const IO_MAP_BASE: u64 = 0x66;
}

bits! {
    /// Bits 55:40 of a descriptor, without those of the limit.
    Attributes(u16) {
        ACCESSED = 1 << 0,
        /// Writable for data, readable for code.
        READ_WRITE = 1 << 1,
        /// Of a TSS.
        BUSY = 1 << 1,
        /// Expand-down for data, conforming for code.
        DOWN_CONFORMING = 1 << 2,
        CODE = 1 << 3,
        TYPE = 0xF,
        /// Code or data, and not a system descriptor.
        S = 1 << 4,
        DPL = 3 << 5,
        P = 1 << 7,
        AVL = 1 << 12,
        L = 1 << 13,
        DB = 1 << 14,
        G = 1 << 15,
        DEFINED = 0xF0FF,
    }
}

impl Attributes {
    /// The offset in a descriptor of the byte with the type, S, DPL and P.
    pub const ACCESS_BYTE: u64 = 5;

    #[inline]
    pub const fn of_dpl(dpl: u8) -> Self {
        Self((dpl as u16) << Self::DPL.0.trailing_zeros())
    }

    #[inline]
    pub const fn dpl(self) -> u8 {
        ((self.0 & Self::DPL.0) >> Self::DPL.0.trailing_zeros()) as u8
    }

    #[inline]
    pub const fn kind(self) -> Kind {
        Kind(self.0 & (Self::S.0 | Self::TYPE.0))
    }
}

/// A descriptor's type field with the S bit above it. Those named are the system descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(u16);

impl Kind {
    pub const TSS_16: Self = Self(1);
    pub const LDT: Self = Self(2);
    pub const BUSY_TSS_16: Self = Self(3);
    pub const CALL_GATE_16: Self = Self(4);
    pub const TASK_GATE: Self = Self(5);
    pub const INTERRUPT_GATE_16: Self = Self(6);
    pub const TRAP_GATE_16: Self = Self(7);
    pub const TSS: Self = Self(9);
    pub const BUSY_TSS: Self = Self(11);
    pub const CALL_GATE: Self = Self(12);
    pub const INTERRUPT_GATE: Self = Self(14);
    pub const TRAP_GATE: Self = Self(15);
}

/// A segment register with its hidden part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Segment {
    pub selector: u16,
    pub base: u64,
    /// In bytes, whatever the granularity.
    pub limit: u32,
    /// A null segment is not present.
    pub attributes: Attributes,
}

impl Segment {
    /// Descriptors of all memory, for ring 0.
    pub const FLAT_CODE_32: u64 = 0x00CF_9B00_0000_FFFF;
    pub const FLAT_CODE_64: u64 = 0x00AF_9B00_0000_FFFF;
    pub const FLAT_DATA: u64 = 0x00CF_9300_0000_FFFF;

    /// What loading `selector` gives when it names this eight-byte descriptor.
    #[inline]
    pub const fn from_descriptor(selector: u16, descriptor: u64) -> Self {
        let attributes = Attributes((descriptor >> 40) as u16 & Attributes::DEFINED.0);
        let limit = (descriptor & 0xFFFF | (descriptor >> 32) & 0xF_0000) as u32;
        Self {
            selector,
            base: (descriptor >> 16) & 0xFF_FFFF | (descriptor >> 32) & 0xFF00_0000,
            limit: if attributes.has(Attributes::G) { limit << 12 | 0xFFF } else { limit },
            attributes,
        }
    }

    /// Only a null SS has a use for `dpl`.
    #[inline]
    pub const fn null(selector: u16, dpl: u8) -> Self {
        Self { selector, base: 0, limit: 0, attributes: Attributes::of_dpl(dpl) }
    }

    /// What a real-mode load of this register gives: the limit and attributes stay.
    #[inline]
    pub const fn in_real_mode(&self, selector: u16) -> Self {
        Self { selector, base: (selector as u64) << 4, ..*self }
    }

    /// Any register in virtual-8086 mode: 64 KiB of data that ring 3 may write.
    pub const fn in_virtual_8086(selector: u16) -> Self {
        Self { selector, base: (selector as u64) << 4, limit: 0xFFFF, attributes: Attributes(0xF3) }
    }

    #[inline]
    pub const fn has(&self, attributes: Attributes) -> bool {
        self.attributes.has(attributes)
    }

    #[inline]
    pub const fn dpl(&self) -> u8 {
        self.attributes.dpl()
    }

    #[inline]
    pub const fn kind(&self) -> Kind {
        self.attributes.kind()
    }

    #[inline]
    pub fn is_code(&self) -> bool {
        self.has(Attributes::S | Attributes::CODE)
    }

    #[inline]
    pub fn is_conforming(&self) -> bool {
        self.is_code() && self.has(Attributes::DOWN_CONFORMING)
    }

    #[inline]
    pub fn is_readable(&self) -> bool {
        self.has(Attributes::S) && self.permits(false)
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.has(Attributes::S) && self.permits(true)
    }

    /// Whether its type allows a read, or a write.
    #[inline]
    pub fn permits(&self, write: bool) -> bool {
        let (code, read_write) = (self.has(Attributes::CODE), self.has(Attributes::READ_WRITE));
        if write { !code && read_write } else { !code || read_write }
    }

    /// Whether code at `cpl` may use it through its selector.
    #[inline]
    pub fn is_visible(&self, cpl: u8) -> bool {
        self.is_conforming() || self.dpl() >= cpl.max(selector::rpl(self.selector))
    }

    /// Whether `size` bytes at `offset` lie within its limit.
    #[inline]
    pub fn contains(&self, offset: u64, size: usize) -> bool {
        let last = offset.saturating_add(size as u64 - 1);
        if self.has(Attributes::DOWN_CONFORMING) && !self.has(Attributes::CODE) {
            let top = if self.has(Attributes::DB) { 0xFFFF_FFFF } else { 0xFFFF };
            offset > self.limit.into() && last <= top
        } else {
            last <= self.limit.into()
        }
    }
}

/// GDTR or IDTR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct DescriptorTable {
    pub base: u64,
    pub limit: u16,
}
