//! The architectural state of one logical processor, as plain data.

use crate::nested::Nested;
use crate::{
    Attributes, Cr0, Cr4, DescriptorTable, Dr6, Dr7, Efer, Fpu, Rflags, Segment, Sreg, Vector, Xcr0,
};

/// What the last instruction holds back until one more has run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Shadow {
    #[default]
    None,
    /// Interrupts and NMIs.
    Sti,
    /// After MOV SS or POP SS: debug exceptions too.
    MovSs,
}

/// The system registers, and what holds events back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct System {
    /// The DPL of SS is the current privilege level, even when SS is null.
    pub segments: [Segment; 6],
    pub ldtr: Segment,
    pub tr: Segment,
    pub gdtr: DescriptorTable,
    pub idtr: DescriptorTable,
    pub cr0: Cr0,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: Cr4,
    pub xcr0: Xcr0,
    pub efer: Efer,
    pub dr: [u64; 4],
    pub dr6: Dr6,
    pub dr7: Dr7,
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
    /// CPUID raises #GP outside ring 0.
    pub cpuid_faulting: bool,
    /// An NMI is latched, and is delivered as soon as nothing blocks it.
    pub nmi_pending: bool,
    /// From the delivery of an NMI to the next IRET.
    pub nmi_blocked: bool,
    /// An interrupt that the APIC has put in service, which is delivered before all else.
    pub interrupt: Option<Vector>,
    pub shadow: Shadow,
    /// The data breakpoints that have been hit, and whose #DB a load of SS has put off.
    pub pending_debug: Dr6,
    pub halted: bool,
    pub nested: Nested,
}

/// Everything that moves with a logical processor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct State {
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: Rflags,
    pub system: System,
    pub fpu: Fpu,
}

impl State {
    /// The state after RESET.
    pub fn reset() -> Self {
        let segment = |attributes| Segment {
            selector: 0,
            base: 0,
            limit: 0xFFFF,
            attributes: Attributes(attributes),
        };
        let mut segments = [segment(0x93); 6];
        segments[Sreg::CS] = Segment { selector: 0xF000, base: 0xFFFF_0000, ..segment(0x9B) };
        let table = DescriptorTable { base: 0, limit: 0xFFFF };
        let system = System {
            segments,
            ldtr: segment(0x82),
            tr: segment(0x8B),
            gdtr: table,
            idtr: table,
            cr0: Cr0::CD | Cr0::NW | Cr0::ET,
            xcr0: Xcr0::X87,
            dr6: Dr6::FIXED,
            dr7: Dr7::FIXED,
            pat: 0x0007_0406_0007_0406,
            ..System::default()
        };
        Self { gpr: [0; 16], rip: 0xFFF0, rflags: Rflags::FIXED, system, fpu: Fpu::default() }
    }

    /// The state after INIT and a start-up IPI with this vector.
    pub fn start_up(vector: u8) -> Self {
        let mut state = Self::reset();
        state.rip = 0;
        let code = &mut state.system.segments[Sreg::CS];
        *code = code.in_real_mode(u16::from(vector) << 8);
        state
    }
}
