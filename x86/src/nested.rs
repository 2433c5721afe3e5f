//! What a processor holds as a hypervisor, or as its guest (APM 2, chapter 15; SDM 3C).

use crate::vmx::{PinControls, ProcessorControls};
use crate::{Cr4, Dr6, Efer, Physical, Vector};

/// The state of SVM or VMX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Nested {
    /// In SVM's guest mode, or VMX non-root operation.
    pub guest: Option<Guest>,
    /// The causes of a #DB that is due before the next instruction.
    pub owed_trap: Dr6,
    /// SVM's global interrupt flag is clear.
    pub gif_clear: bool,
    /// VM_HSAVE_PA.
    pub host_save_area: Physical,
    /// In VMX operation.
    pub vmxon_region: Option<Physical>,
    pub current_vmcs: Option<Physical>,
}

/// What a VM entry has taken from its control block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Guest {
    /// The VMCB or VMCS.
    pub block: Physical,
    pub controls: Controls,
    pub paging: Option<NestedPaging>,
    pub tsc_offset: u64,
    /// Until it has been delivered.
    pub injection: Option<Injection>,
    /// An INIT is to cause an exit.
    pub init: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Controls {
    Svm(SvmControls),
    Vmx(VmxControls),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct SvmControls {
    /// A bit for each exit code, from 0 up.
    pub intercepts: [u32; 5],
    pub io_map: Physical,
    pub msr_map: Physical,
    pub interrupts: crate::svm::VirtualInterrupts,
    /// RFLAGS.IF at the VMRUN.
    pub host_if: bool,
}

/// The rest are read from the VMCS when they are needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct VmxControls {
    pub pin: PinControls,
    pub processor: ProcessorControls,
    /// The host's TSC at which the VMX-preemption timer reaches 0.
    pub timer_deadline: u64,
    pub timer_expired: bool,
}

/// The tables from a guest's physical addresses to the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum NestedPaging {
    /// They have the format of the host's own.
    Npt { cr3: u64, cr4: Cr4, efer: Efer },
    /// With it, a guest in PAE paging holds its four top entries in registers.
    Ept { pointer: crate::vmx::EptPointer, pdptes: [u64; 4] },
}

/// An event that an entry delivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Injection {
    pub event: Interruption,
    /// Of the instruction that a software interrupt stands for.
    pub length: u64,
}

/// An event as both vendors describe one: SVM's EVENTINJ and EXITINTINFO, or one of VMX's
/// interruption-information fields with its error code above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Interruption(pub u64);

impl Interruption {
    /// Values of [`Self::kind`]. SVM lacks the last two, and takes those events for exceptions.
    pub const INTERRUPT: u8 = 0;
    pub const NMI: u8 = 2;
    pub const EXCEPTION: u8 = 3;
    pub const SOFTWARE_INTERRUPT: u8 = 4;
    pub const PRIVILEGED_SOFTWARE_EXCEPTION: u8 = 5;
    pub const SOFTWARE_EXCEPTION: u8 = 6;

    pub const VALID: u64 = 1 << 31;
    pub const RESERVED: u64 = 0x7FFF_F000;
    const HAS_ERROR_CODE: u64 = 1 << 11;

    pub fn new(kind: u8, vector: Vector, error_code: Option<u32>) -> Self {
        let code = error_code.map_or(0, |code| u64::from(code) << 32 | Self::HAS_ERROR_CODE);
        Self(Self::VALID | code | u64::from(kind) << 8 | u64::from(vector.0))
    }

    pub fn is_valid(self) -> bool {
        self.0 & Self::VALID != 0
    }

    pub fn vector(self) -> Vector {
        Vector(self.0 as u8)
    }

    pub fn kind(self) -> u8 {
        (self.0 >> 8) as u8 & 7
    }

    pub fn error_code(self) -> Option<u32> {
        (self.0 & Self::HAS_ERROR_CODE != 0).then_some((self.0 >> 32) as u32)
    }
}
