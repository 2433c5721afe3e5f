//! The MSRs that hold a value and change nothing: those that Linux expects of a CPU with this
//! identity. Any MSR that is neither here nor the CPU's, the APIC's or the PMU's raises #GP.

use serde::{Deserialize, Serialize};
use vpmu::Vendor;
use x86::msr::{DeCfg, FeatureControl, Hwcr, MiscEnable, PlatformInfo, PredCmd, SpecCtrl, VmCr};
use x86::{Feature, Msr};

use super::cpuid::{BUS_HZ, Identity};

/// Higher than any real revision, so that Linux finds no erratum unmended.
const MICROCODE_REVISION: u64 = 0x7FFF_FFFF;

/// The instruction raises #GP(0).
#[derive(Debug, PartialEq, Eq)]
pub struct GeneralProtection;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Access {
    ReadOnly,
    /// A write changes these bits, and the others keep their values.
    Changes(u64),
    /// A write may have these bits set, and is stored.
    Allows(u64),
    /// A write may have these bits set. A read faults.
    Command(u64),
}

#[derive(Clone, Serialize, Deserialize)]
struct Register {
    number: u32,
    value: u64,
    access: Access,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PlainMsrs(Vec<Register>);

impl PlainMsrs {
    pub fn new(&Identity { pmu, isa, clock_hz, immunity, .. }: &Identity) -> Self {
        use Access::{Allows, Changes, Command, ReadOnly};
        let mut registers = vec![
            (Msr::IA32_ARCH_CAPABILITIES, immunity.arch_capabilities.0, ReadOnly),
            // No machine-check banks. Linux reports an error if it has no such architecture at all.
            (Msr::IA32_MCG_CAP, 0, ReadOnly),
            (Msr::IA32_MCG_STATUS, 0, Allows(0)),
        ];
        if immunity.has_controls {
            registers.extend([
                (Msr::IA32_SPEC_CTRL, 0, Allows((SpecCtrl::IBRS | SpecCtrl::BHI_DIS_S).0)),
                (Msr::IA32_PRED_CMD, 0, Command(PredCmd::IBPB.0)),
            ]);
        }
        let misc_enable = MiscEnable::FAST_STRINGS.0 | pmu.misc_enable();
        let platform = PlatformInfo::CPUID_FAULTING.when(isa.cpuid_faulting);
        let vmx = FeatureControl::VMX_OUTSIDE_SMX.when(isa.features.has(Feature::VMX));
        registers.extend(isa.features.has(Feature::SVM).then_some((
            Msr::AMD_VM_CR,
            VmCr::LOCK.0,
            Changes(0),
        )));
        match pmu.model().vendor() {
            Vendor::Intel => registers.extend([
                (Msr::IA32_PLATFORM_ID, 0, ReadOnly),
                (Msr::IA32_FEATURE_CONTROL, (FeatureControl::LOCK | vmx).0, ReadOnly),
                (Msr::IA32_BIOS_SIGN_ID, MICROCODE_REVISION << 32, Changes(0)),
                (Msr::MSR_PLATFORM_INFO, (clock_hz / BUS_HZ) << 8 | platform.0, ReadOnly),
                (Msr::IA32_MISC_ENABLE, misc_enable, Changes(MiscEnable::FAST_STRINGS.0)),
            ]),
            Vendor::Amd => registers.extend([
                (Msr::IA32_BIOS_SIGN_ID, MICROCODE_REVISION, Changes(0)),
                (Msr::AMD_SYSCFG, 0, Changes(0)),
                (Msr::AMD_HWCR, Hwcr::TSC_FREQ_SEL.0, Changes(!Hwcr::TSC_FREQ_SEL.0)),
                (Msr::AMD_NB_CFG, 0, Changes(u64::MAX)),
                (Msr::AMD_MMIO_CFG_BASE, 0, Changes(0)),
                (Msr::AMD_DE_CFG, DeCfg::LFENCE_SERIALIZES.0, Changes(u64::MAX)),
            ]),
        }
        let register = |(Msr(number), value, access)| Register { number, value, access };
        Self(registers.into_iter().map(register).collect())
    }

    pub fn read(&self, msr: Msr) -> Result<u64, GeneralProtection> {
        match self.0.iter().find(|register| register.number == msr.0) {
            None | Some(Register { access: Access::Command(_), .. }) => Err(GeneralProtection),
            Some(register) => Ok(register.value),
        }
    }

    pub fn write(&mut self, msr: Msr, value: u64) -> Result<(), GeneralProtection> {
        let register = self.0.iter_mut().find(|register| register.number == msr.0);
        let register = register.ok_or(GeneralProtection)?;
        register.value = match register.access {
            Access::Changes(bits) => register.value & !bits | value & bits,
            Access::Allows(bits) | Access::Command(bits) if value & !bits == 0 => value,
            _ => return Err(GeneralProtection),
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vpmu::{Config, Model};

    use super::*;
    use crate::engine::isa::InstructionSet;

    fn msrs(model: Model) -> PlainMsrs {
        PlainMsrs::new(&Identity::new(
            Config::new(model),
            InstructionSet::of(model),
            1,
            3_000_000_000,
        ))
    }

    #[test]
    fn no_write_to_misc_enable_takes_bts_or_pebs_away() {
        let mut msrs = msrs(Model::Skylake);
        msrs.write(Msr(0x1A0), 1 << 11 | 1 << 12).unwrap();
        assert_eq!(msrs.read(Msr(0x1A0)), Ok(1 << 7));
    }

    #[test]
    fn what_hardware_refuses_faults() {
        let mut msrs = msrs(Model::Zen2);
        assert_eq!(msrs.read(Msr(0x1A0)), Err(GeneralProtection));
        assert_eq!(msrs.read(Msr(0x49)), Err(GeneralProtection));
        assert_eq!(msrs.write(Msr(0x49), 1), Ok(()));
        assert_eq!(msrs.write(Msr(0x48), 1 << 63), Err(GeneralProtection));
        assert_eq!(msrs.write(Msr(0x10A), 0), Err(GeneralProtection));
    }
}
