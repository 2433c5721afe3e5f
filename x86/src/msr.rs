//! Model-specific registers and their bits (SDM 4; APM 2, appendix A).

use crate::bits::bits;

/// The number of a model-specific register.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Msr(pub u32);

impl Msr {
    pub const IA32_TIME_STAMP_COUNTER: Self = Self(0x10);
    pub const IA32_PLATFORM_ID: Self = Self(0x17);
    pub const IA32_APIC_BASE: Self = Self(0x1B);
    pub const IA32_FEATURE_CONTROL: Self = Self(0x3A);
    pub const IA32_TSC_ADJUST: Self = Self(0x3B);
    pub const IA32_SPEC_CTRL: Self = Self(0x48);
    pub const IA32_PRED_CMD: Self = Self(0x49);
    pub const IA32_BIOS_SIGN_ID: Self = Self(0x8B);
    pub const MSR_PLATFORM_INFO: Self = Self(0xCE);
    pub const IA32_ARCH_CAPABILITIES: Self = Self(0x10A);
    pub const MSR_MISC_FEATURES_ENABLES: Self = Self(0x140);
    pub const IA32_SYSENTER_CS: Self = Self(0x174);
    pub const IA32_SYSENTER_ESP: Self = Self(0x175);
    pub const IA32_SYSENTER_EIP: Self = Self(0x176);
    pub const IA32_MCG_CAP: Self = Self(0x179);
    pub const IA32_MCG_STATUS: Self = Self(0x17A);
    pub const IA32_MISC_ENABLE: Self = Self(0x1A0);
    pub const IA32_DEBUGCTL: Self = Self(0x1D9);
    pub const IA32_PAT: Self = Self(0x277);
    pub const IA32_PERF_GLOBAL_CTRL: Self = Self(0x38F);
    pub const IA32_VMX_BASIC: Self = Self(0x480);
    pub const IA32_VMX_PINBASED_CTLS: Self = Self(0x481);
    pub const IA32_VMX_PROCBASED_CTLS: Self = Self(0x482);
    pub const IA32_VMX_EXIT_CTLS: Self = Self(0x483);
    pub const IA32_VMX_ENTRY_CTLS: Self = Self(0x484);
    pub const IA32_VMX_MISC: Self = Self(0x485);
    pub const IA32_VMX_CR0_FIXED0: Self = Self(0x486);
    pub const IA32_VMX_CR0_FIXED1: Self = Self(0x487);
    pub const IA32_VMX_CR4_FIXED0: Self = Self(0x488);
    pub const IA32_VMX_CR4_FIXED1: Self = Self(0x489);
    pub const IA32_VMX_VMCS_ENUM: Self = Self(0x48A);
    pub const IA32_VMX_PROCBASED_CTLS2: Self = Self(0x48B);
    pub const IA32_VMX_EPT_VPID_CAP: Self = Self(0x48C);
    pub const IA32_VMX_TRUE_PINBASED_CTLS: Self = Self(0x48D);
    pub const IA32_VMX_TRUE_PROCBASED_CTLS: Self = Self(0x48E);
    pub const IA32_VMX_TRUE_EXIT_CTLS: Self = Self(0x48F);
    pub const IA32_VMX_TRUE_ENTRY_CTLS: Self = Self(0x490);
    pub const IA32_RTIT_CTL: Self = Self(0x570);
    pub const IA32_TSC_DEADLINE: Self = Self(0x6E0);
    pub const IA32_EFER: Self = Self(0xC000_0080);
    pub const IA32_STAR: Self = Self(0xC000_0081);
    pub const IA32_LSTAR: Self = Self(0xC000_0082);
    pub const IA32_CSTAR: Self = Self(0xC000_0083);
    pub const IA32_FMASK: Self = Self(0xC000_0084);
    pub const IA32_FS_BASE: Self = Self(0xC000_0100);
    pub const IA32_GS_BASE: Self = Self(0xC000_0101);
    pub const IA32_KERNEL_GS_BASE: Self = Self(0xC000_0102);
    pub const IA32_TSC_AUX: Self = Self(0xC000_0103);
    pub const AMD_SYSCFG: Self = Self(0xC001_0010);
    pub const AMD_HWCR: Self = Self(0xC001_0015);
    pub const AMD_NB_CFG: Self = Self(0xC001_001F);
    pub const AMD_MMIO_CFG_BASE: Self = Self(0xC001_0058);
    pub const AMD_VM_CR: Self = Self(0xC001_0114);
    pub const AMD_VM_HSAVE_PA: Self = Self(0xC001_0117);
    pub const AMD_DE_CFG: Self = Self(0xC001_1029);
}

impl core::fmt::Debug for Msr {
    fn fmt(&self, out: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(out, "Msr({:#x})", self.0)
    }
}

bits! {
    /// IA32_APIC_BASE.
    ApicBase(u64) {
        BSP = 1 << 8,
        EN = 1 << 11,
        ADDRESS = crate::PageEntry::ADDRESS.0,
    }

    /// IA32_FEATURE_CONTROL.
    FeatureControl(u64) {
        LOCK = 1 << 0,
        VMX_OUTSIDE_SMX = 1 << 2,
    }

    /// AMD's VM_CR.
    VmCr(u64) {
        LOCK = 1 << 3,
    }

    /// MSR_PLATFORM_INFO, without the ratios.
    PlatformInfo(u64) {
        CPUID_FAULTING = 1 << 31,
    }

    /// MSR_MISC_FEATURES_ENABLES.
    MiscFeatures(u64) {
        CPUID_FAULTING = 1 << 0,
    }

    /// IA32_SPEC_CTRL.
    SpecCtrl(u64) {
        IBRS = 1 << 0,
        BHI_DIS_S = 1 << 10,
    }

    /// IA32_PRED_CMD.
    PredCmd(u64) {
        IBPB = 1 << 0,
    }

    /// IA32_ARCH_CAPABILITIES.
    ArchCapabilities(u64) {
        RDCL_NO = 1 << 0,
        IBRS_ALL = 1 << 1,
        SSB_NO = 1 << 4,
        MDS_NO = 1 << 5,
        IF_PSCHANGE_MC_NO = 1 << 6,
        TAA_NO = 1 << 8,
        SBDR_SSDP_NO = 1 << 13,
        FBSDP_NO = 1 << 14,
        PSDP_NO = 1 << 15,
        BHI_NO = 1 << 20,
        PBRSB_NO = 1 << 24,
        GDS_NO = 1 << 26,
        RFDS_NO = 1 << 27,
        ITS_NO = 1 << 62,
    }

    /// IA32_MISC_ENABLE, without the bits that describe the PMU.
    MiscEnable(u64) {
        FAST_STRINGS = 1 << 0,
    }

    /// AMD's hardware configuration register.
    Hwcr(u64) {
        TSC_FREQ_SEL = 1 << 24,
    }

    /// AMD's decode configuration register.
    DeCfg(u64) {
        LFENCE_SERIALIZES = 1 << 1,
    }
}
