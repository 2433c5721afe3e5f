//! What this VMX offers, and the MSRs that say so (SDM 3D, appendix A): what `kvm-intel` needs or
//! uses, short of APIC virtualization.

use x86::vmx::{EntryControls, EptPointer, ExitControls, PinControls, ProcessorControls};
use x86::{Cr0, Cr4, Msr, PAGE_SIZE};

use super::vmcs;
use crate::core::Core;

/// The VMX-preemption timer counts when this bit of the TSC changes. KVM would not use a faster
/// one at 3 GHz.
pub const TIMER_RATE: u32 = 3;
/// In each list of MSRs.
pub const MOST_ENTRIES: u64 = 512;

pub const FIXED_CR0: Cr0 = Cr0::all(&[Cr0::PE, Cr0::NE, Cr0::PG]);
/// An unrestricted guest may clear these.
pub const UNRESTRICTED_CR0: Cr0 = Cr0::all(&[Cr0::PE, Cr0::PG]);

/// The settings of one field of controls.
pub(super) struct Allowed {
    /// Those that a processor with no "true" MSRs would need set.
    default1: u64,
    optional: u64,
}

impl Allowed {
    fn required(&self) -> u64 {
        self.default1 & !self.optional
    }

    pub fn takes(&self, controls: u64) -> bool {
        controls & !self.optional == self.required()
    }

    fn msr(&self, is_true: bool) -> u64 {
        let low = if is_true { self.required() } else { self.default1 };
        (self.default1 | self.optional) << 32 | low
    }
}

pub(super) const PIN: Allowed = {
    use PinControls as P;
    let optional = P::all(&[
        P::EXTERNAL_INTERRUPT_EXITING,
        P::NMI_EXITING,
        P::VIRTUAL_NMIS,
        P::PREEMPTION_TIMER,
    ]);
    Allowed { default1: P::DEFAULT1.0 as u64, optional: optional.0 as u64 }
};

pub(super) const PROCESSOR: Allowed = {
    use ProcessorControls as P;
    #[rustfmt::skip]
    let optional = P::all(&[
        P::INTERRUPT_WINDOW_EXITING, P::TSC_OFFSETTING, P::HLT_EXITING, P::INVLPG_EXITING,
        P::MWAIT_EXITING, P::RDPMC_EXITING, P::RDTSC_EXITING, P::CR3_LOAD_EXITING,
        P::CR3_STORE_EXITING, P::CR8_LOAD_EXITING, P::CR8_STORE_EXITING, P::NMI_WINDOW_EXITING,
        P::MOV_DR_EXITING, P::UNCONDITIONAL_IO_EXITING, P::IO_BITMAPS, P::MSR_BITMAPS,
        P::MONITOR_EXITING, P::PAUSE_EXITING, P::SECONDARY_CONTROLS,
        P::EPT, P::RDTSCP, P::VPID, P::WBINVD_EXITING, P::UNRESTRICTED_GUEST,
    ]);
    Allowed { default1: P::DEFAULT1.0, optional: optional.0 }
};

pub(super) const EXIT: Allowed = {
    use ExitControls as E;
    #[rustfmt::skip]
    let optional = E::all(&[
        E::SAVE_DEBUG_CONTROLS, E::HOST_ADDRESS_SPACE_SIZE, E::LOAD_PERF_GLOBAL_CTRL,
        E::ACKNOWLEDGE_INTERRUPT, E::SAVE_PAT, E::LOAD_PAT, E::SAVE_EFER, E::LOAD_EFER,
        E::SAVE_PREEMPTION_TIMER,
    ]);
    Allowed { default1: E::DEFAULT1.0 as u64, optional: optional.0 as u64 }
};

pub(super) const ENTRY: Allowed = {
    use EntryControls as E;
    #[rustfmt::skip]
    let optional = E::all(&[
        E::LOAD_DEBUG_CONTROLS, E::IA32E_MODE_GUEST, E::LOAD_PERF_GLOBAL_CTRL, E::LOAD_PAT,
        E::LOAD_EFER,
    ]);
    Allowed { default1: E::DEFAULT1.0 as u64, optional: optional.0 as u64 }
};

const BASIC: u64 = {
    const WRITE_BACK: u64 = 6 << 50;
    const STRING_IO_INFORMATION: u64 = 1 << 54;
    const TRUE_CONTROLS: u64 = 1 << 55;
    vmcs::REVISION as u64 | PAGE_SIZE << 32 | WRITE_BACK | STRING_IO_INFORMATION | TRUE_CONTROLS
};

/// There are no CR3 targets, and no Processor Trace in VMX operation.
const MISC: u64 = {
    const SAVES_LMA: u64 = 1 << 5;
    const HLT_STATE: u64 = 1 << 6;
    TIMER_RATE as u64 | SAVES_LMA | HLT_STATE | (MOST_ENTRIES / 512 - 1) << 25
};

const EPT_AND_VPID: u64 = {
    const EXECUTE_ONLY: u64 = 1 << 0;
    const FOUR_LEVELS: u64 = 1 << 6;
    const WRITE_BACK: u64 = 1 << 14;
    const LARGE_AND_HUGE_PAGES: u64 = 3 << 16;
    const INVEPT: u64 = 1 << 20 | 3 << 25;
    const ACCESSED_AND_DIRTY: u64 = 1 << 21;
    const INVVPID: u64 = 1 << 32 | 7 << 40;
    let tables = EXECUTE_ONLY | FOUR_LEVELS | WRITE_BACK | LARGE_AND_HUGE_PAGES;
    tables | INVEPT | ACCESSED_AND_DIRTY | INVVPID
};

/// Whether an entry or INVEPT would.
pub fn takes(pointer: EptPointer) -> bool {
    let free = EptPointer::ADDRESS | EptPointer::ACCESSED_AND_DIRTY;
    pointer & !free == EptPointer::WRITE_BACK | EptPointer::FOUR_LEVELS
}

impl Core {
    /// `None` if it is not one of these MSRs.
    pub fn vmx_capability(&self, msr: Msr) -> Option<u64> {
        let is_true = msr.0 >= Msr::IA32_VMX_TRUE_PINBASED_CTLS.0;
        Some(match msr {
            Msr::IA32_VMX_BASIC => BASIC,
            Msr::IA32_VMX_PINBASED_CTLS | Msr::IA32_VMX_TRUE_PINBASED_CTLS => PIN.msr(is_true),
            Msr::IA32_VMX_PROCBASED_CTLS | Msr::IA32_VMX_TRUE_PROCBASED_CTLS => {
                PROCESSOR.msr(is_true)
            }
            Msr::IA32_VMX_PROCBASED_CTLS2 => PROCESSOR.optional & u64::MAX << 32,
            Msr::IA32_VMX_EXIT_CTLS | Msr::IA32_VMX_TRUE_EXIT_CTLS => EXIT.msr(is_true),
            Msr::IA32_VMX_ENTRY_CTLS | Msr::IA32_VMX_TRUE_ENTRY_CTLS => ENTRY.msr(is_true),
            Msr::IA32_VMX_MISC => MISC,
            Msr::IA32_VMX_CR0_FIXED0 => FIXED_CR0.0,
            Msr::IA32_VMX_CR0_FIXED1 => u32::MAX.into(),
            Msr::IA32_VMX_CR4_FIXED0 => Cr4::VMXE.0,
            Msr::IA32_VMX_CR4_FIXED1 => self.known_cr4().0,
            Msr::IA32_VMX_VMCS_ENUM => (vmcs::HIGHEST_INDEX as u64) << 1,
            Msr::IA32_VMX_EPT_VPID_CAP => EPT_AND_VPID,
            _ => return None,
        })
    }
}
