//! The architectural state of one logical processor, as plain data.

use crate::fpu::Fpu;

/// Bits of RFLAGS.
pub mod rflags {
    pub const CF: u64 = 1 << 0;
    /// Bit 1 always reads as set.
    pub const FIXED: u64 = 1 << 1;
    pub const PF: u64 = 1 << 2;
    pub const AF: u64 = 1 << 4;
    pub const ZF: u64 = 1 << 6;
    pub const SF: u64 = 1 << 7;
    pub const TF: u64 = 1 << 8;
    pub const IF: u64 = 1 << 9;
    pub const DF: u64 = 1 << 10;
    pub const OF: u64 = 1 << 11;
    pub const IOPL: u64 = 3 << 12;
    pub const NT: u64 = 1 << 14;
    pub const RF: u64 = 1 << 16;
    pub const VM: u64 = 1 << 17;
    pub const AC: u64 = 1 << 18;
    pub const VIF: u64 = 1 << 19;
    pub const VIP: u64 = 1 << 20;
    pub const ID: u64 = 1 << 21;
    /// The six flags that arithmetic sets.
    pub const STATUS: u64 = CF | PF | AF | ZF | SF | OF;
}

/// Bits of CR0.
pub mod cr0 {
    pub const PE: u64 = 1 << 0;
    pub const MP: u64 = 1 << 1;
    pub const EM: u64 = 1 << 2;
    pub const TS: u64 = 1 << 3;
    pub const ET: u64 = 1 << 4;
    pub const NE: u64 = 1 << 5;
    pub const WP: u64 = 1 << 16;
    pub const AM: u64 = 1 << 18;
    pub const NW: u64 = 1 << 29;
    pub const CD: u64 = 1 << 30;
    pub const PG: u64 = 1 << 31;
}

/// The bits of CR4 that this CPU has.
pub mod cr4 {
    pub const TSD: u64 = 1 << 2;
    pub const DE: u64 = 1 << 3;
    pub const PSE: u64 = 1 << 4;
    pub const PAE: u64 = 1 << 5;
    pub const MCE: u64 = 1 << 6;
    pub const PGE: u64 = 1 << 7;
    pub const PCE: u64 = 1 << 8;
    pub const OSFXSR: u64 = 1 << 9;
    pub const OSXMMEXCPT: u64 = 1 << 10;
}

/// Bits of IA32_EFER.
pub mod efer {
    pub const SCE: u64 = 1 << 0;
    pub const LME: u64 = 1 << 8;
    pub const LMA: u64 = 1 << 10;
    pub const NXE: u64 = 1 << 11;
}

/// Indexes of [`State::gpr`].
pub mod gpr {
    pub const RAX: usize = 0;
    pub const RCX: usize = 1;
    pub const RDX: usize = 2;
    pub const RBX: usize = 3;
    pub const RSP: usize = 4;
    pub const RBP: usize = 5;
    pub const RSI: usize = 6;
    pub const RDI: usize = 7;
    pub const R11: usize = 11;
}

/// Indexes of [`System::segments`].
pub mod sreg {
    pub const ES: usize = 0;
    pub const CS: usize = 1;
    pub const SS: usize = 2;
    pub const DS: usize = 3;
    pub const FS: usize = 4;
    pub const GS: usize = 5;
}

/// A segment register with its hidden part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub selector: u16,
    pub base: u64,
    /// In bytes, whatever the granularity.
    pub limit: u32,
    /// Bits 55:40 of the descriptor, with the limit's bits zero. A null segment is not present.
    pub attributes: u16,
}

impl Segment {
    pub(crate) const ACCESSED: u16 = 1 << 0;
    /// Writable for data, readable for code.
    pub(crate) const READ_WRITE: u16 = 1 << 1;
    /// Expand-down for data, conforming for code.
    pub(crate) const DOWN_CONFORMING: u16 = 1 << 2;
    pub(crate) const CODE: u16 = 1 << 3;
    pub(crate) const S: u16 = 1 << 4;
    pub(crate) const P: u16 = 1 << 7;
    pub(crate) const L: u16 = 1 << 13;
    pub(crate) const DB: u16 = 1 << 14;
    pub(crate) const G: u16 = 1 << 15;

    /// What loading `selector` gives when it names this eight-byte descriptor.
    pub fn from_descriptor(selector: u16, descriptor: u64) -> Self {
        let attributes = (descriptor >> 40) as u16 & 0xF0FF;
        let limit = (descriptor & 0xFFFF | descriptor >> 32 & 0xF_0000) as u32;
        Self {
            selector,
            base: descriptor >> 16 & 0xFF_FFFF | descriptor >> 32 & 0xFF00_0000,
            limit: if attributes & Self::G != 0 { limit << 12 | 0xFFF } else { limit },
            attributes,
        }
    }

    pub(crate) fn has(&self, attributes: u16) -> bool {
        self.attributes & attributes == attributes
    }

    pub(crate) fn dpl(&self) -> u8 {
        (self.attributes >> 5 & 3) as u8
    }

    /// The type field, with the S bit above it.
    pub(crate) fn kind(&self) -> u16 {
        self.attributes & 0x1F
    }
}

/// GDTR or IDTR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DescriptorTable {
    pub base: u64,
    pub limit: u16,
}

/// The system registers, and what holds events back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct System {
    /// The DPL of SS is the current privilege level, even when SS is null.
    pub segments: [Segment; 6],
    pub ldtr: Segment,
    pub tr: Segment,
    pub gdtr: DescriptorTable,
    pub idtr: DescriptorTable,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
    pub dr: [u64; 4],
    pub dr6: u64,
    pub dr7: u64,
    pub star: u64,
    pub lstar: u64,
    pub cstar: u64,
    pub fmask: u64,
    pub kernel_gs_base: u64,
    pub sysenter_cs: u64,
    pub sysenter_esp: u64,
    pub sysenter_eip: u64,
    pub tsc_aux: u64,
    pub pat: u64,
    /// An NMI is latched, and is delivered as soon as nothing blocks it.
    pub nmi_pending: bool,
    /// From the delivery of an NMI to the next IRET.
    pub nmi_blocked: bool,
    /// The last instruction was STI or a load of SS, so interrupts wait for one more.
    pub interrupt_shadow: bool,
    pub halted: bool,
}

/// Everything that moves with a logical processor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub system: System,
    pub fpu: Fpu,
}

impl State {
    /// The state after RESET.
    pub fn reset() -> Self {
        let segment = |attributes| Segment { selector: 0, base: 0, limit: 0xFFFF, attributes };
        let mut segments = [segment(0x93); 6];
        segments[sreg::CS] = Segment { selector: 0xF000, base: 0xFFFF_0000, ..segment(0x9B) };
        let table = DescriptorTable { base: 0, limit: 0xFFFF };
        let system = System {
            segments,
            ldtr: segment(0x82),
            tr: segment(0x8B),
            gdtr: table,
            idtr: table,
            cr0: cr0::CD | cr0::NW | cr0::ET,
            dr6: 0xFFFF_0FF0,
            dr7: 0x400,
            pat: 0x0007_0406_0007_0406,
            ..System::default()
        };
        Self { gpr: [0; 16], rip: 0xFFF0, rflags: rflags::FIXED, system, fpu: Fpu::default() }
    }

    /// The state after INIT and a start-up IPI with this vector.
    pub fn start_up(vector: u8) -> Self {
        let mut state = Self::reset();
        state.rip = 0;
        state.system.segments[sreg::CS].selector = u16::from(vector) << 8;
        state.system.segments[sreg::CS].base = u64::from(vector) << 12;
        state
    }
}
