//! Intel's VMX. This file has how VMX operation changes ordinary instructions (SDM 3C,
//! "Restrictions on VMX Operation" and "Changes to Instruction Behavior in VMX Non-Root Operation").

pub(crate) mod capabilities;
mod checks;
mod entry;
mod exit;
mod exiting;
mod guest_checks;
mod information;
mod lists;
mod vmcs;

use x86::nested::{Controls, VmxControls};
use x86::vmx::{Field, InstructionError, PinControls, ProcessorControls};
use x86::{Cr0, Cr4, Msr, Physical};

pub(crate) use self::vmcs::Vmcs;
use super::Platform;
use crate::core::Core;
use crate::status::Status;

/// A crossing leaves the caching as it is.
fn loaded_cr0(old: Cr0, field: u64) -> Cr0 {
    let loaded = Cr0::WRITABLE & !(Cr0::CD | Cr0::NW);
    old & !loaded | Cr0(field) & loaded
}

impl Core {
    /// In VMX non-root operation: the VMCS and its controls.
    #[inline]
    fn vmx_guest(&self) -> Option<(Physical, &VmxControls)> {
        let guest = self.arch.sys.nested.guest.as_ref()?;
        let Controls::Vmx(controls) = &guest.controls else { return None };
        Some((guest.block, controls))
    }

    pub fn is_vmx_guest(&self) -> bool {
        self.vmx_guest().is_some()
    }

    #[inline]
    pub(super) fn pin_controls(&self) -> PinControls {
        self.vmx_guest().map_or(PinControls::NONE, |(_, controls)| controls.pin)
    }

    /// Whether IRET ends the blocking of NMIs, which it does not while they are the host's.
    #[inline]
    pub fn iret_unblocks_nmis(&self) -> bool {
        self.pin_controls() & (PinControls::NMI_EXITING | PinControls::VIRTUAL_NMIS)
            != PinControls::NMI_EXITING
    }

    /// Whether RDTSCP and RDPID exist.
    #[inline]
    pub fn has_tsc_aux(&self) -> bool {
        self.vmx_guest().is_none_or(|(_, it)| it.processor.has(ProcessorControls::RDTSCP))
    }

    /// The guest/host mask of a control register, and its read shadow.
    #[inline]
    pub fn host_owned(&self, number: u8) -> (u64, u64) {
        let (block, fields) = match (self.vmx_guest(), number) {
            (Some((block, _)), 0) => (block, [Field::CR0_MASK, Field::CR0_READ_SHADOW]),
            (Some((block, _)), 4) => (block, [Field::CR4_MASK, Field::CR4_READ_SHADOW]),
            _ => return (0, 0),
        };
        fields.map(|field| Vmcs::read_field(&self.ram, block, field)).into()
    }

    /// Whether MOV may give the control registers these values.
    pub fn vmx_allows(&self, cr0: Cr0, cr4: Cr4) -> bool {
        let is_unrestricted = self
            .vmx_guest()
            .is_some_and(|(_, it)| it.processor.has(ProcessorControls::UNRESTRICTED_GUEST));
        self.arch.sys.nested.vmxon_region.is_none()
            || self.fits_vmx(cr0, cr4, capabilities::UNRESTRICTED_CR0.when(is_unrestricted))
    }

    /// VMfail.
    pub fn fail_vmx_instruction(&mut self, error: InstructionError) {
        self.arch.status = match self.arch.sys.nested.current_vmcs {
            Some(block) => {
                Vmcs::write_field(&mut self.ram, block, Field::INSTRUCTION_ERROR, error as u64);
                Status(Status::ZF)
            }
            None => Status(Status::CF),
        };
    }

    /// VMXON does, on a processor that cannot trace in VMX operation (SDM 3C, "Tracing Post-VMXON").
    pub(super) fn stop_processor_trace(&self, platform: &mut dyn Platform) {
        const TRACE_EN: u64 = 1 << 0;
        if self.arch.sys.nested.vmxon_region.is_some()
            && let Some(control) = platform.read_msr(Msr::IA32_RTIT_CTL)
        {
            platform.write_msr(Msr::IA32_RTIT_CTL, control & !TRACE_EN);
        }
    }
}
