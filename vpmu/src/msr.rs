//! MSR numbers, and which register each one names on a given model.

use std::ops::RangeInclusive;

use crate::config::Config;
use crate::counter::{CounterId, MAX_GENERAL};
use crate::ibs::IbsRegister;
use crate::model::{LbrFormat, LbrSpec, PebsFormat, Perfmon, Vendor};
use crate::trace::registers::{RANGES, TraceRegister};

const PMC0: u32 = 0xC1;
const PERFEVTSEL0: u32 = 0x186;
const OFFCORE_RSP_0: u32 = 0x1A6;
const LBR_SELECT: u32 = 0x1C8;
const LASTBRANCH_TOS: u32 = 0x1C9;
const DEBUGCTL: u32 = 0x1D9;
const AMD_LAST_BRANCH_FROM_IP: u32 = 0x1DB;
const LER_FROM_LIP: u32 = 0x1DD;
const LER_TO_LIP: u32 = 0x1DE;
const LER_INFO: u32 = 0x1E0;
const FIXED_CTR0: u32 = 0x309;
const PERF_METRICS: u32 = 0x329;
const PERF_CAPABILITIES: u32 = 0x345;
const FIXED_CTR_CTRL: u32 = 0x38D;
const PERF_GLOBAL_STATUS: u32 = 0x38E;
const PERF_GLOBAL_CTRL: u32 = 0x38F;
const PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
const PERF_GLOBAL_STATUS_SET: u32 = 0x391;
const PERF_GLOBAL_INUSE: u32 = 0x392;
const PEBS_ENABLE: u32 = 0x3F1;
const PEBS_DATA_CFG: u32 = 0x3F2;
const PEBS_LD_LAT: u32 = 0x3F6;
const PEBS_FRONTEND: u32 = 0x3F7;
const A_PMC0: u32 = 0x4C1;
const RTIT_OUTPUT_BASE: u32 = 0x560;
const RTIT_OUTPUT_MASK_PTRS: u32 = 0x561;
const RTIT_CTL: u32 = 0x570;
const RTIT_STATUS: u32 = 0x571;
const RTIT_CR3_MATCH: u32 = 0x572;
const RTIT_ADDR0_A: u32 = 0x580;
const DS_AREA: u32 = 0x600;
/// Where the LBR's registers begin, from Nehalem on.
pub(crate) const LASTBRANCH_0_FROM_IP: u32 = 0x680;
pub(crate) const LASTBRANCH_0_TO_IP: u32 = 0x6C0;
const LBR_INFO_0: u32 = 0xDC0;
const LBR_0_INFO: u32 = 0x1200;
const LBR_CTL: u32 = 0x14CE;
const LBR_DEPTH: u32 = 0x14CF;
pub(crate) const LBR_0_FROM_IP: u32 = 0x1500;
pub(crate) const LBR_0_TO_IP: u32 = 0x1600;
const AMD_LBR_SELECT: u32 = 0xC000_010E;
const AMD_DBG_EXTN_CFG: u32 = 0xC000_010F;
const AMD_GLOBAL_STATUS: u32 = 0xC000_0300;
const AMD_GLOBAL_CTL: u32 = 0xC000_0301;
const AMD_GLOBAL_STATUS_CLR: u32 = 0xC000_0302;
const AMD_GLOBAL_STATUS_SET: u32 = 0xC000_0303;
const AMD_LEGACY_PERF_CTL0: u32 = 0xC001_0000;
const AMD_LEGACY_PERF_CTR0: u32 = 0xC001_0004;
const AMD_LEGACY_COUNTERS: u8 = 4;
/// Selects and counters alternate from here.
const AMD_PERF_CTL0: u32 = 0xC001_0200;
/// Sources and targets alternate from here.
pub(crate) const AMD_LAST_BRANCH_STACK: u32 = 0xC001_0300;
const IBS_FETCH_CTL: u32 = 0xC001_1030;

/// Every MSR that belongs to the PMU of any model. Those that a model lacks raise #GP, so a VMM
/// should intercept them all.
pub const MSR_RANGES: &[RangeInclusive<u32>] = &[
    0x40..=0x43,
    0x60..=0x63,
    PMC0..=PMC0 + 7,
    PERFEVTSEL0..=PERFEVTSEL0 + 7,
    OFFCORE_RSP_0..=OFFCORE_RSP_0 + 1,
    LBR_SELECT..=LASTBRANCH_TOS,
    DEBUGCTL..=DEBUGCTL,
    AMD_LAST_BRANCH_FROM_IP..=LER_TO_LIP,
    LER_INFO..=LER_INFO,
    FIXED_CTR0..=FIXED_CTR0 + 3,
    PERF_METRICS..=PERF_METRICS,
    PERF_CAPABILITIES..=PERF_CAPABILITIES,
    FIXED_CTR_CTRL..=PERF_GLOBAL_INUSE,
    PEBS_ENABLE..=PEBS_DATA_CFG,
    PEBS_LD_LAT..=PEBS_FRONTEND,
    A_PMC0..=A_PMC0 + 7,
    RTIT_OUTPUT_BASE..=RTIT_OUTPUT_MASK_PTRS,
    RTIT_CTL..=RTIT_CR3_MATCH,
    RTIT_ADDR0_A..=RTIT_ADDR0_A + 3,
    DS_AREA..=DS_AREA,
    LASTBRANCH_0_FROM_IP..=LASTBRANCH_0_FROM_IP + 31,
    LASTBRANCH_0_TO_IP..=LASTBRANCH_0_TO_IP + 31,
    LBR_INFO_0..=LBR_INFO_0 + 31,
    LBR_0_INFO..=LBR_0_INFO + 31,
    LBR_CTL..=LBR_DEPTH,
    LBR_0_FROM_IP..=LBR_0_FROM_IP + 31,
    LBR_0_TO_IP..=LBR_0_TO_IP + 31,
    AMD_LBR_SELECT..=AMD_DBG_EXTN_CFG,
    AMD_GLOBAL_STATUS..=AMD_GLOBAL_STATUS_SET,
    AMD_LEGACY_PERF_CTL0..=AMD_LEGACY_PERF_CTR0 + 3,
    AMD_PERF_CTL0..=AMD_PERF_CTL0 + 11,
    AMD_LAST_BRANCH_STACK..=AMD_LAST_BRANCH_STACK + 31,
    IBS_FETCH_CTL..=IBS_FETCH_CTL + 12,
];

/// Why a register access did not happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MsrError {
    /// The MSR is outside [`MSR_RANGES`].
    #[error("not a PMU register")]
    NotOurs,
    /// The instruction raises #GP(0).
    #[error("general-protection fault")]
    GeneralProtection,
}

/// A register that the model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Register {
    /// A counter, written at its whole width.
    Counter(CounterId),
    /// A general counter through IA32_PMCx, where a write sign-extends bit 31.
    LegacyCounter(CounterId),
    EventSelect(usize),
    FixedControl,
    GlobalControl,
    GlobalStatus,
    GlobalStatusReset,
    GlobalStatusSet,
    GlobalInUse,
    Capabilities,
    Metrics,
    OffcoreResponse(usize),
    DebugCtl,
    DsArea,
    PebsEnable,
    PebsDataCfg,
    PebsLoadLatency,
    PebsFrontend,
    Lbr(LbrRegister),
    Ibs(IbsRegister),
    Trace(TraceRegister),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LbrRegister {
    /// The filters, and in IA32_LBR_CTL the enable bit too.
    Select,
    /// AMD's DbgExtnCfg.
    Enable,
    Depth,
    Tos,
    From(usize),
    To(usize),
    Info(usize),
    ExceptionFrom,
    ExceptionTo,
    ExceptionInfo,
    /// AMD's source and target of the last branch, and then of the last before an interrupt.
    Last(usize),
}

impl Register {
    pub fn decode(config: &Config, msr: u32) -> Result<Self, MsrError> {
        let register = match config.model().vendor() {
            _ if msr == DEBUGCTL => Some(Self::DebugCtl),
            Vendor::Intel => config.perfmon().and_then(|perfmon| {
                intel_single(perfmon, msr).or_else(|| intel_bank(config, perfmon, msr))
            }),
            Vendor::Amd => amd(config, msr),
        };
        let register = register
            .or_else(|| lbr(config.lbr()?, msr).map(Self::Lbr))
            .or_else(|| config.ibs().and_then(|_| ibs(msr)).map(Self::Ibs))
            .or_else(|| config.trace().and_then(|_| trace(msr)).map(Self::Trace));
        register.ok_or_else(|| {
            let ours = MSR_RANGES.iter().any(|range| range.contains(&msr));
            if ours { MsrError::GeneralProtection } else { MsrError::NotOurs }
        })
    }
}

/// The MSR that reads as RDPMC does with this ECX, whose upper half is the counter's type.
pub(crate) fn behind_rdpmc(config: &Config, ecx: u32) -> Option<u32> {
    const GENERAL: u32 = 0;
    const METRICS: u32 = 0x2000;
    const FIXED: u32 = 0x4000;
    let number = ecx & 0xFFFF;
    match (ecx >> 16, config.model().vendor()) {
        (GENERAL, Vendor::Intel) if number < config.counters() => Some(PMC0 + number),
        (GENERAL, Vendor::Amd) if number < config.counters() => {
            Some(AMD_PERF_CTL0 + 2 * number + 1)
        }
        (FIXED, _) if number < config.fixed_counters().into() => Some(FIXED_CTR0 + number),
        (METRICS, _) if number == 0 && config.metrics() != 0 => Some(PERF_METRICS),
        _ => None,
    }
}

/// Whether `msr` is one of the addresses that AMD's first four counters and selects used to have.
pub(crate) fn is_amd_legacy(msr: u32) -> bool {
    index(msr, AMD_LEGACY_PERF_CTL0, 2 * AMD_LEGACY_COUNTERS).is_some()
}

/// Whether `msr` is a second address of its register.
pub(crate) fn is_alias(msr: u32) -> bool {
    is_amd_legacy(msr) || index(msr, A_PMC0, MAX_GENERAL as u8).is_some()
}

/// The place of `msr` in a bank of `count` MSRs.
fn index(msr: u32, first: u32, count: u8) -> Option<u8> {
    u8::try_from(msr.checked_sub(first)?).ok().filter(|&index| index < count)
}

fn intel_single(perfmon: &Perfmon, msr: u32) -> Option<Register> {
    Some(match msr {
        FIXED_CTR_CTRL => Register::FixedControl,
        PERF_GLOBAL_CTRL => Register::GlobalControl,
        PERF_GLOBAL_STATUS => Register::GlobalStatus,
        PERF_GLOBAL_STATUS_RESET => Register::GlobalStatusReset,
        PERF_GLOBAL_STATUS_SET if perfmon.version >= 4 => Register::GlobalStatusSet,
        PERF_GLOBAL_INUSE if perfmon.version >= 4 => Register::GlobalInUse,
        PERF_CAPABILITIES => Register::Capabilities,
        PERF_METRICS if perfmon.metrics != 0 => Register::Metrics,
        DS_AREA => Register::DsArea,
        PEBS_ENABLE => Register::PebsEnable,
        PEBS_DATA_CFG if perfmon.pebs.format == PebsFormat::Adaptive => Register::PebsDataCfg,
        PEBS_LD_LAT if perfmon.pebs.format >= PebsFormat::LoadLatency => Register::PebsLoadLatency,
        PEBS_FRONTEND if perfmon.frontend != 0 => Register::PebsFrontend,
        _ => return None,
    })
}

fn intel_bank(config: &Config, perfmon: &Perfmon, msr: u32) -> Option<Register> {
    type Bank = (u32, u8, fn(u8) -> Register);
    let general = config.counters() as u8;
    let aliases = if config.full_width_writes() { general } else { 0 };
    let banks: [Bank; 5] = [
        (PERFEVTSEL0, general, |i| Register::EventSelect(i.into())),
        (PMC0, general, |i| Register::LegacyCounter(CounterId::General(i))),
        (A_PMC0, aliases, |i| Register::Counter(CounterId::General(i))),
        (FIXED_CTR0, perfmon.fixed_counters, |i| Register::Counter(CounterId::Fixed(i))),
        (OFFCORE_RSP_0, perfmon.offcore.registers, |i| Register::OffcoreResponse(i.into())),
    ];
    banks.into_iter().find_map(|(first, count, register)| index(msr, first, count).map(register))
}

fn lbr(spec: &LbrSpec, msr: u32) -> Option<LbrRegister> {
    let entry = |first| index(msr, first, spec.depth).map(usize::from);
    let info = match (spec.format, msr) {
        (LbrFormat::ExtV2, _) => return amd_lbr(spec, msr),
        (_, LER_FROM_LIP) => return Some(LbrRegister::ExceptionFrom),
        (_, LER_TO_LIP) => return Some(LbrRegister::ExceptionTo),
        (LbrFormat::Architectural, LER_INFO) => return Some(LbrRegister::ExceptionInfo),
        (LbrFormat::Architectural, LBR_CTL) => return Some(LbrRegister::Select),
        (LbrFormat::Architectural, LBR_DEPTH) => return Some(LbrRegister::Depth),
        (LbrFormat::Architectural, _) => entry(LBR_0_INFO),
        (_, LBR_SELECT) if spec.select != 0 => return Some(LbrRegister::Select),
        (_, LASTBRANCH_TOS) => return Some(LbrRegister::Tos),
        (LbrFormat::Info, _) => entry(LBR_INFO_0),
        _ => None,
    };
    (info.map(LbrRegister::Info))
        .or_else(|| entry(spec.from).map(LbrRegister::From))
        .or_else(|| entry(spec.to).map(LbrRegister::To))
}

fn amd_lbr(spec: &LbrSpec, msr: u32) -> Option<LbrRegister> {
    Some(match msr {
        AMD_LBR_SELECT => LbrRegister::Select,
        AMD_DBG_EXTN_CFG => LbrRegister::Enable,
        _ => {
            let place = usize::from(index(msr, spec.from, 2 * spec.depth)?);
            if place % 2 == 0 { LbrRegister::From(place / 2) } else { LbrRegister::To(place / 2) }
        }
    })
}

fn trace(msr: u32) -> Option<TraceRegister> {
    Some(match msr {
        RTIT_OUTPUT_BASE => TraceRegister::OutputBase,
        RTIT_OUTPUT_MASK_PTRS => TraceRegister::OutputMaskPtrs,
        RTIT_CTL => TraceRegister::Control,
        RTIT_STATUS => TraceRegister::Status,
        RTIT_CR3_MATCH => TraceRegister::Cr3Match,
        _ => TraceRegister::Address(index(msr, RTIT_ADDR0_A, 2 * RANGES as u8)?.into()),
    })
}

fn ibs(msr: u32) -> Option<IbsRegister> {
    IbsRegister::ALL.get(msr.checked_sub(IBS_FETCH_CTL)? as usize).copied()
}

fn amd_global(msr: u32) -> Option<Register> {
    Some(match msr {
        AMD_GLOBAL_STATUS => Register::GlobalStatus,
        AMD_GLOBAL_CTL => Register::GlobalControl,
        AMD_GLOBAL_STATUS_CLR => Register::GlobalStatusReset,
        AMD_GLOBAL_STATUS_SET => Register::GlobalStatusSet,
        _ => return None,
    })
}

fn amd(config: &Config, msr: u32) -> Option<Register> {
    let select = |i: u8| Register::EventSelect(i.into());
    let counter = |i| Register::Counter(CounterId::General(i));
    let counters = config.counters() as u8;
    let legacy = counters.min(AMD_LEGACY_COUNTERS);
    index(msr, AMD_PERF_CTL0, 2 * counters)
        .map(|i| if i % 2 == 0 { select(i / 2) } else { counter(i / 2) })
        .or_else(|| index(msr, AMD_LEGACY_PERF_CTL0, legacy).map(select))
        .or_else(|| index(msr, AMD_LEGACY_PERF_CTR0, legacy).map(counter))
        .or_else(|| {
            let number = index(msr, AMD_LAST_BRANCH_FROM_IP, 4)?;
            Some(Register::Lbr(LbrRegister::Last(number.into())))
        })
        .or_else(|| config.model().spec().global.and_then(|_| amd_global(msr)))
}
