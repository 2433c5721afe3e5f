//! The fields of the PMU's registers, under the manuals' names.

use bitfield_struct::bitfield;

/// A mask of the lowest `count` bits, for a `count` below 64.
pub const fn low_bits(count: u8) -> u64 {
    (1 << count) - 1
}

/// Whether a linear address is its own low 48 bits, sign-extended.
pub fn is_canonical(address: u64) -> bool {
    matches!(address as i64 >> 47, 0 | -1)
}

/// The numbers of the bits that are set in `mask`, lowest first.
pub fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(bit)
    })
}

/// Intel's IA32_PERFEVTSELx and AMD's PERF_CTLx, which share their low half.
#[bitfield(u64)]
pub struct EventSelect {
    pub event: u8,
    pub umask: u8,
    pub usr: bool,
    pub os: bool,
    pub edge: bool,
    pub pin_control: bool,
    pub int: bool,
    pub any_thread: bool,
    pub enable: bool,
    pub inv: bool,
    pub cmask: u8,
    /// On AMD, bits 11:8 of the event. On Intel, only [`Self::ADAPTIVE_RECORD`].
    #[bits(4)]
    pub extension: u8,
    #[bits(4)]
    __: u8,
    pub guest_only: bool,
    pub host_only: bool,
    #[bits(22)]
    __: u32,
}

impl EventSelect {
    pub const ADAPTIVE_RECORD: u64 = 1 << 34;
    /// The bits that AMD implements. It drops the others from a write.
    pub const AMD_BITS: u64 = 0x30F_FFD7_FFFF;
}

/// One counter's four bits of IA32_FIXED_CTR_CTRL.
#[bitfield(u8)]
pub struct FixedControl {
    pub os: bool,
    pub usr: bool,
    pub any_thread: bool,
    pub pmi: bool,
    #[bits(4)]
    __: u8,
}

impl FixedControl {
    pub const BITS: u8 = 4;
    /// Counter 0's Adaptive_Record bit. Those of the others follow at the same spacing.
    pub const ADAPTIVE_RECORD: u64 = 1 << 32;
}

/// The bits of IA32_PERF_GLOBAL_STATUS that are not a counter's.
pub mod status {
    /// Also EN_PERF_METRICS in IA32_PERF_GLOBAL_CTRL.
    pub const PERF_METRICS: u64 = 1 << 48;
    pub const TRACE_TOPA_PMI: u64 = 1 << 55;
    pub const LBR_FRZ: u64 = 1 << 58;
    pub const CTR_FRZ: u64 = 1 << 59;
    pub const ASCI: u64 = 1 << 60;
    pub const OVF_UNCORE: u64 = 1 << 61;
    pub const OVF_BUF: u64 = 1 << 62;
    pub const COND_CHGD: u64 = 1 << 63;
    /// The top bit of IA32_PERF_GLOBAL_INUSE.
    pub const PMI_IN_USE: u64 = 1 << 63;
}

/// IA32_DEBUGCTL. AMD has the first six bits, and with PerfMonV2 the two that freeze on a PMI.
#[bitfield(u64)]
pub struct DebugCtl {
    pub lbr: bool,
    pub btf: bool,
    /// AMD's performance-monitoring pin controls.
    #[bits(4)]
    pub pins: u8,
    pub tr: bool,
    pub bts: bool,
    pub btint: bool,
    pub bts_off_os: bool,
    pub bts_off_usr: bool,
    pub freeze_lbrs_on_pmi: bool,
    pub freeze_perfmon_on_pmi: bool,
    pub enable_uncore_pmi: bool,
    pub freeze_while_smm: bool,
    #[bits(49)]
    __: u64,
}

impl DebugCtl {
    pub const INTEL_BITS: u64 = 0x7FC3;
    pub const AMD_BITS: u64 = 0x3F;

    /// Whether BTS is on in the outer rings, or in ring 0.
    pub fn stores_branches(self, user: bool) -> bool {
        self.tr() && self.bts() && !if user { self.bts_off_usr() } else { self.bts_off_os() }
    }
}

/// IA32_PERF_CAPABILITIES.
#[bitfield(u64)]
pub struct PerfCapabilities {
    #[bits(6)]
    pub lbr_format: u8,
    pub pebs_trap: bool,
    pub pebs_arch_regs: bool,
    #[bits(4)]
    pub pebs_format: u8,
    pub smm_freeze: bool,
    pub full_width_write: bool,
    pub pebs_baseline: bool,
    pub perf_metrics: bool,
    #[bits(48)]
    __: u64,
}

/// MSR_PEBS_DATA_CFG: the groups in an adaptive record.
#[bitfield(u64)]
pub struct PebsDataCfg {
    pub memory_info: bool,
    pub gprs: bool,
    pub xmms: bool,
    pub lbrs: bool,
    #[bits(20)]
    __: u32,
    /// The number of LBR entries, less one.
    pub lbr_entries: u8,
    __: u32,
}

impl PebsDataCfg {
    pub const BITS: u64 = 0xFF00_000F;
}
