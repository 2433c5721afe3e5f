//! The MSRs that hold a value and change nothing: those that Linux expects of a CPU with this
//! identity. Any MSR that is neither here nor the CPU's, the APIC's or the PMU's raises #GP.

use vpmu::Vendor;

use super::cpuid::Identity;

const IA32_PLATFORM_ID: u32 = 0x17;
const IA32_FEATURE_CONTROL: u32 = 0x3A;
const IA32_SPEC_CTRL: u32 = 0x48;
const IA32_PRED_CMD: u32 = 0x49;
const IA32_BIOS_SIGN_ID: u32 = 0x8B;
const MSR_PLATFORM_INFO: u32 = 0xCE;
const IA32_ARCH_CAPABILITIES: u32 = 0x10A;
const IA32_MCG_CAP: u32 = 0x179;
const IA32_MCG_STATUS: u32 = 0x17A;
const IA32_MISC_ENABLE: u32 = 0x1A0;
const AMD_SYSCFG: u32 = 0xC001_0010;
const AMD_HWCR: u32 = 0xC001_0015;
const AMD_NB_CFG: u32 = 0xC001_001F;
const AMD_MMIO_CFG_BASE: u32 = 0xC001_0058;
const AMD_DE_CFG: u32 = 0xC001_1029;

const FEATURE_CONTROL_LOCKED: u64 = 1 << 0;
const SPEC_CTRL_IBRS: u64 = 1 << 0;
const SPEC_CTRL_BHI_DIS_S: u64 = 1 << 10;
const PRED_CMD_IBPB: u64 = 1 << 0;
const MISC_ENABLE_FAST_STRINGS: u64 = 1 << 0;
const HWCR_TSC_FREQ_SEL: u64 = 1 << 24;
const DE_CFG_LFENCE_SERIALIZES: u64 = 1 << 1;
/// Higher than any real revision, so that Linux finds no erratum unmended.
const MICROCODE_REVISION: u64 = 0x7FFF_FFFF;
const BUS_HZ: u64 = 100_000_000;

/// The instruction raises #GP(0).
#[derive(Debug, PartialEq, Eq)]
pub struct GeneralProtection;

#[derive(Clone, Copy)]
enum Access {
    ReadOnly,
    /// A write changes these bits, and the others keep their values.
    Changes(u64),
    /// A write may have these bits set, and is stored.
    Allows(u64),
    /// A write may have these bits set. A read faults.
    Command(u64),
}

struct Register {
    number: u32,
    value: u64,
    access: Access,
}

pub struct PlainMsrs(Vec<Register>);

impl PlainMsrs {
    pub fn new(&Identity { pmu, clock_hz, immunity, .. }: &Identity) -> Self {
        use Access::{Allows, Changes, Command, ReadOnly};
        let mut registers = vec![
            (IA32_ARCH_CAPABILITIES, immunity.arch_capabilities, ReadOnly),
            // No machine-check banks. Linux reports an error if it has no such architecture at all.
            (IA32_MCG_CAP, 0, ReadOnly),
            (IA32_MCG_STATUS, 0, Allows(0)),
        ];
        if immunity.has_controls {
            registers.extend([
                (IA32_SPEC_CTRL, 0, Allows(SPEC_CTRL_IBRS | SPEC_CTRL_BHI_DIS_S)),
                (IA32_PRED_CMD, 0, Command(PRED_CMD_IBPB)),
            ]);
        }
        let misc_enable = MISC_ENABLE_FAST_STRINGS | pmu.misc_enable();
        match pmu.model().vendor() {
            Vendor::Intel => registers.extend([
                (IA32_PLATFORM_ID, 0, ReadOnly),
                (IA32_FEATURE_CONTROL, FEATURE_CONTROL_LOCKED, ReadOnly),
                (IA32_BIOS_SIGN_ID, MICROCODE_REVISION << 32, Changes(0)),
                (MSR_PLATFORM_INFO, (clock_hz / BUS_HZ) << 8, ReadOnly),
                (IA32_MISC_ENABLE, misc_enable, Changes(MISC_ENABLE_FAST_STRINGS)),
            ]),
            Vendor::Amd => registers.extend([
                (IA32_BIOS_SIGN_ID, MICROCODE_REVISION, Changes(0)),
                (AMD_SYSCFG, 0, Changes(0)),
                (AMD_HWCR, HWCR_TSC_FREQ_SEL, Changes(!HWCR_TSC_FREQ_SEL)),
                (AMD_NB_CFG, 0, Changes(u64::MAX)),
                (AMD_MMIO_CFG_BASE, 0, Changes(0)),
                (AMD_DE_CFG, DE_CFG_LFENCE_SERIALIZES, Changes(u64::MAX)),
            ]),
        }
        let register = |(number, value, access)| Register { number, value, access };
        Self(registers.into_iter().map(register).collect())
    }

    pub fn read(&self, msr: u32) -> Result<u64, GeneralProtection> {
        match self.0.iter().find(|register| register.number == msr) {
            None | Some(Register { access: Access::Command(_), .. }) => Err(GeneralProtection),
            Some(register) => Ok(register.value),
        }
    }

    pub fn write(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        let register = self.0.iter_mut().find(|register| register.number == msr);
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

    fn msrs(model: Model) -> PlainMsrs {
        PlainMsrs::new(&Identity::new(Config::new(model), 1, 3_000_000_000))
    }

    #[test]
    fn no_write_to_misc_enable_takes_bts_or_pebs_away() {
        let mut msrs = msrs(Model::Skylake);
        msrs.write(0x1A0, 1 << 11 | 1 << 12).unwrap();
        assert_eq!(msrs.read(0x1A0), Ok(1 << 7));
    }

    #[test]
    fn what_hardware_refuses_faults() {
        let mut msrs = msrs(Model::Zen2);
        assert_eq!(msrs.read(0x1A0), Err(GeneralProtection));
        assert_eq!(msrs.read(0x49), Err(GeneralProtection));
        assert_eq!(msrs.write(0x49, 1), Ok(()));
        assert_eq!(msrs.write(0x48, 1 << 63), Err(GeneralProtection));
        assert_eq!(msrs.write(0x10A, 0), Err(GeneralProtection));
    }
}
