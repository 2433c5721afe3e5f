//! The MSRs that the CPU holds itself. The rest are the embedder's.

use x86::msr::MiscFeatures;
use x86::{Cr0, Efer, Feature, Linear, Msr, Physical, Sreg};

use crate::core::Core;
use crate::exit::Request;
use crate::fault::{GP, Result, require};
use crate::nested::Pending;

pub(crate) fn is_valid_pat(value: u64) -> bool {
    value.to_le_bytes().iter().all(|kind| matches!(kind, 0 | 1 | 4..=7))
}

impl Core {
    fn own_msr(&mut self, msr: Msr) -> Option<&mut u64> {
        let sys = &mut self.arch.sys;
        Some(match msr {
            Msr::IA32_SYSENTER_CS => &mut sys.sysenter_cs,
            Msr::IA32_SYSENTER_ESP => &mut sys.sysenter_esp,
            Msr::IA32_SYSENTER_EIP => &mut sys.sysenter_eip,
            Msr::IA32_PAT => &mut sys.pat,
            Msr::IA32_EFER => &mut sys.efer.0,
            Msr::IA32_STAR => &mut sys.star,
            Msr::IA32_LSTAR => &mut sys.lstar,
            Msr::IA32_CSTAR => &mut sys.cstar,
            Msr::IA32_FMASK => &mut sys.fmask,
            Msr::IA32_FS_BASE => &mut sys.segments[Sreg::FS].base,
            Msr::IA32_GS_BASE => &mut sys.segments[Sreg::GS].base,
            Msr::IA32_KERNEL_GS_BASE => &mut sys.kernel_gs_base,
            Msr::IA32_TSC_AUX => &mut sys.tsc_aux,
            Msr::AMD_VM_HSAVE_PA if self.features.has(Feature::SVM) => {
                &mut sys.nested.host_save_area.0
            }
            _ => return None,
        })
    }

    pub fn read_msr(&mut self, msr: Msr) -> Result<u64> {
        if msr == Msr::MSR_MISC_FEATURES_ENABLES && self.offers_cpuid_faulting {
            return Ok(MiscFeatures::CPUID_FAULTING.when(self.arch.sys.cpuid_faulting).0);
        }
        if let Some(value) = self.vmx_capability(msr).filter(|_| self.features.has(Feature::VMX)) {
            return Ok(value);
        }
        match self.own_msr(msr) {
            Some(&mut value) => Ok(value),
            None => self.ask_value(Request::ReadMsr { msr: msr.0 }),
        }
    }

    pub fn write_msr(&mut self, msr: Msr, value: u64) -> Result {
        let valid = match msr {
            Msr::IA32_EFER => return self.write_efer(Efer(value)),
            Msr::MSR_MISC_FEATURES_ENABLES if self.offers_cpuid_faulting => {
                require(MiscFeatures::CPUID_FAULTING.has(MiscFeatures(value)), GP)?;
                self.arch.sys.cpuid_faulting = value != 0;
                return Ok(());
            }
            Msr::IA32_SYSENTER_ESP
            | Msr::IA32_SYSENTER_EIP
            | Msr::IA32_LSTAR
            | Msr::IA32_CSTAR
            | Msr::IA32_FS_BASE
            | Msr::IA32_GS_BASE
            | Msr::IA32_KERNEL_GS_BASE => Linear(value).is_canonical(),
            Msr::IA32_PAT => is_valid_pat(value),
            Msr::AMD_VM_HSAVE_PA => Physical(value).is_frame(),
            Msr::IA32_RTIT_CTL => self.arch.sys.nested.vmxon_region.is_none(),
            Msr::IA32_TSC_AUX => value >> 32 == 0,
            _ => true,
        };
        require(valid, GP)?;
        match self.own_msr(msr) {
            Some(register) => *register = value,
            None => drop(self.ask(Request::WriteMsr { msr: msr.0, value })?),
        }
        Ok(())
    }

    /// The bits that may be set.
    pub fn known_efer(&self) -> Efer {
        Efer::SCE
            | Efer::LME
            | Efer::LMA
            | Efer::NXE
            | Efer::SVME.when(self.features.has(Feature::SVM))
    }

    pub fn write_efer(&mut self, value: Efer) -> Result {
        let changed = (value ^ self.arch.sys.efer) & !Efer::LMA;
        let paging = self.arch.sys.cr0.has(Cr0::PG);
        require((self.known_efer() & !Efer::LME.when(paging)).has(changed), GP)?;
        self.arch.sys.efer ^= changed;
        if changed.has(Efer::SVME) {
            self.flight.crossing.get_or_insert(Pending::Switch);
        }
        if changed.has(Efer::NXE) {
            self.tlb.flush_all();
        }
        Ok(())
    }
}
