//! Which bits of each register a model implements, and so which writes fault.

use crate::config::Config;
use crate::counter::FIRST_FIXED_BIT;
use crate::ibs::IbsRegister;
use crate::lbr;
use crate::model::{PebsFormat, Perfmon, Vendor};
use crate::msr::{LbrRegister, Register};
use crate::registers::{DebugCtl, EventSelect, FixedControl, PebsDataCfg, is_canonical, status};

const LOAD_LATENCY_BITS: u64 = 0xFFFF;
const OFFCORE_RESPONSE_BITS: u64 = 0x3F_FFFF_FFFF;

impl Register {
    /// Whether WRMSR takes `value` with no #GP.
    pub fn accepts(self, config: &Config, value: u64) -> bool {
        match self {
            _ if self.drops_reserved_bits(config) => true,
            Self::GlobalStatus | Self::GlobalInUse | Self::Capabilities => false,
            Self::Ibs(IbsRegister::Control) | Self::Lbr(LbrRegister::Last(_)) => false,
            Self::Lbr(LbrRegister::Depth) => lbr::DEPTHS.contains(&value),
            Self::DsArea => is_canonical(value),
            Self::Trace(register) if !register.encodes(value) => false,
            _ => value & !self.implemented_bits(config) == 0,
        }
    }

    /// Whether a write takes any value. Linux's `amd_pmu_v2_handle_irq` acknowledges with nearly
    /// all bits set.
    pub fn drops_reserved_bits(self, config: &Config) -> bool {
        use Register::*;
        let is_global =
            matches!(self, GlobalControl | GlobalStatus | GlobalStatusReset | GlobalStatusSet);
        (is_global || matches!(self, Counter(_) | EventSelect(_)))
            && config.model().vendor() == Vendor::Amd
    }

    /// The bits that are not reserved.
    pub fn implemented_bits(self, config: &Config) -> u64 {
        match (self, config.perfmon()) {
            (Self::Lbr(LbrRegister::Select), _) => config.lbr().map_or(0, |lbr| lbr.select),
            (Self::Lbr(LbrRegister::Enable), _) => lbr::LBR_V2_EN,
            (Self::Lbr(_), _) => u64::MAX,
            (Self::Trace(register), _) => config.trace().map_or(0, |offer| register.bits(offer)),
            (Self::Ibs(register), _) => config.ibs().map_or(0, |spec| register.bits(spec)),
            (_, Some(perfmon)) => self.intel_bits(config, perfmon),
            (Self::DebugCtl, None) => {
                let freezes = config.is_streamlined();
                DebugCtl::from_bits(DebugCtl::AMD_BITS)
                    .with_freeze_lbrs_on_pmi(freezes)
                    .with_freeze_perfmon_on_pmi(freezes)
                    .into_bits()
            }
            (Self::GlobalControl, None) => config.counter_bits(),
            (Self::GlobalStatus | Self::GlobalStatusReset | Self::GlobalStatusSet, None) => {
                config.counter_bits() | status::LBR_FRZ | status::CTR_FRZ
            }
            (Self::EventSelect(_), None) => EventSelect::AMD_BITS,
            (_, None) => config.counter_mask(),
        }
    }

    fn intel_bits(self, config: &Config, perfmon: &Perfmon) -> u64 {
        let only_if = |present: bool, bits: u64| if present { bits } else { 0 };
        let adaptive = config.has_adaptive_pebs();
        let any_thread = perfmon.version >= 3;
        let controls = config.counter_bits() | only_if(perfmon.metrics != 0, status::PERF_METRICS);
        let streamlined = status::TRACE_TOPA_PMI | status::LBR_FRZ | status::CTR_FRZ | status::ASCI;
        let statuses = controls
            | status::OVF_BUF
            | only_if(perfmon.version >= 3, status::OVF_UNCORE)
            | only_if(config.is_streamlined(), streamlined);
        match self {
            Self::Counter(_) => config.counter_mask(),
            Self::EventSelect(_) => {
                EventSelect::from_bits(u32::MAX.into()).with_any_thread(any_thread).into_bits()
                    | only_if(adaptive, EventSelect::ADAPTIVE_RECORD)
            }
            Self::FixedControl => {
                let control = FixedControl::from_bits(0xF).with_any_thread(any_thread);
                let one = u64::from(control.into_bits())
                    | only_if(adaptive, FixedControl::ADAPTIVE_RECORD);
                (0..perfmon.fixed_counters).map(|n| one << (n * FixedControl::BITS)).sum()
            }
            Self::GlobalControl => controls,
            Self::GlobalInUse => config.counter_bits() | status::PMI_IN_USE,
            Self::GlobalStatus | Self::GlobalStatusReset => statuses | status::COND_CHGD,
            Self::GlobalStatusSet => statuses,
            Self::Metrics => u64::MAX >> (64 - 8 * perfmon.metrics),
            Self::OffcoreResponse(_) => OFFCORE_RESPONSE_BITS,
            Self::DebugCtl => DebugCtl::INTEL_BITS,
            Self::PebsEnable => {
                // Until the fixed counters took them, the upper bits enabled load latency.
                let counters = perfmon.pebs.counters & config.counter_bits();
                let latency = !adaptive && perfmon.pebs.format >= PebsFormat::LoadLatency;
                counters | only_if(latency, counters << FIRST_FIXED_BIT)
            }
            Self::PebsDataCfg => PebsDataCfg::BITS,
            Self::PebsLoadLatency => LOAD_LATENCY_BITS,
            Self::PebsFrontend => perfmon.frontend,
            _ => u64::MAX,
        }
    }
}
