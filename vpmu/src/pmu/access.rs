//! RDMSR, WRMSR and RDPMC. The CPU checks privilege and CR4.PCE before it comes here.

use super::{Pmu, SLOTS_COUNTER, counters_in};
use crate::counter::{CounterId, FIRST_FIXED_BIT};
use crate::model::{PebsFormat, Perfmon};
use crate::msr::{LbrRegister, MsrError, Register};
use crate::registers::{DebugCtl, EventSelect, FixedControl, PebsDataCfg, status};

/// The counter types in the upper half of RDPMC's ECX.
const RDPMC_GENERAL: u32 = 0;
const RDPMC_FIXED: u32 = 0x4000;
const RDPMC_METRICS: u32 = 0x2000;

const LOAD_LATENCY_BITS: u64 = 0xFFFF;
const FRONTEND_BITS: u64 = 0x7F_FF17;
const OFFCORE_RESPONSE_BITS: u64 = 0x3F_FFFF_FFFF;
const LINEAR_ADDRESS_BITS: u32 = 48;

impl Pmu {
    /// RDMSR. Report the instructions before it first.
    pub fn read_msr(&self, msr: u32) -> Result<u64, MsrError> {
        Ok(match Register::decode(&self.config, msr)? {
            Register::Counter(id) | Register::LegacyCounter(id) => self.counters[id.index()].value,
            Register::EventSelect(number) => self.selects[number].into_bits(),
            Register::FixedControl => self.fixed_control,
            Register::GlobalControl => self.global_control,
            Register::GlobalStatus => self.global_status,
            Register::GlobalStatusReset | Register::GlobalStatusSet => 0,
            Register::GlobalInUse => self.in_use(),
            Register::Capabilities => self.config.perf_capabilities(),
            Register::Metrics => self.metrics.read(),
            Register::OffcoreResponse(number) => self.offcore_response[number],
            Register::DebugCtl => self.debugctl.into_bits(),
            Register::DsArea => self.ds_area,
            Register::PebsEnable => self.pebs_enable,
            Register::PebsDataCfg => self.pebs_data_cfg.into_bits(),
            Register::PebsLoadLatency => self.pebs_load_latency,
            Register::PebsFrontend => self.pebs_frontend,
            Register::Lbr(register) => self.lbr.read(register),
        })
    }

    /// Whether [`write_msr`](Self::write_msr) would succeed. The answer depends on the
    /// configuration alone.
    ///
    /// A WRMSR is counted under the settings that it replaces, and only if it does not fault. So
    /// check it, report it as retired, and then write.
    pub fn check_write(&self, msr: u32, value: u64) -> Result<(), MsrError> {
        self.writable(msr, value).map(drop)
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), MsrError> {
        let mask = self.config.counter_mask();
        match self.writable(msr, value)? {
            Register::Counter(id) => self.counters[id.index()].value = value & mask,
            Register::LegacyCounter(id) => {
                self.counters[id.index()].value = i64::from(value as i32) as u64 & mask;
            }
            Register::EventSelect(number) => {
                let kept = self.config.perfmon().map_or(EventSelect::AMD_BITS, |_| u64::MAX);
                self.selects[number] = (value & kept).into();
                self.program_general(number);
            }
            Register::FixedControl => {
                self.fixed_control = value;
                (0..self.config.fixed_counters()).for_each(|number| self.program_fixed(number));
            }
            Register::GlobalControl => self.global_control = value,
            Register::GlobalStatusReset => self.global_status &= !value,
            Register::GlobalStatusSet => self.global_status |= value,
            Register::Metrics => {
                self.metrics.write(value, self.counters[SLOTS_COUNTER.index()].value);
            }
            Register::OffcoreResponse(number) => {
                self.offcore_response[number] = value;
                (0..self.config.counters())
                    .for_each(|number| self.program_general(number as usize));
            }
            Register::DebugCtl => self.debugctl = value.into(),
            Register::DsArea => self.ds_area = value,
            Register::PebsEnable => self.pebs_enable = value,
            Register::PebsDataCfg => self.pebs_data_cfg = value.into(),
            Register::PebsLoadLatency => self.pebs_load_latency = value,
            Register::PebsFrontend => self.pebs_frontend = value,
            Register::Lbr(register) => self.lbr.write(register, value),
            Register::GlobalStatus | Register::GlobalInUse | Register::Capabilities => {
                unreachable!("writable() refuses read-only registers")
            }
        }
        self.refresh();
        Ok(())
    }

    /// RDPMC. Report the instructions before it first. The only error is
    /// [`MsrError::GeneralProtection`].
    pub fn rdpmc(&self, ecx: u32) -> Result<u64, MsrError> {
        let topdown = self.config.perfmon().is_some_and(|perfmon| perfmon.topdown);
        let number = ecx & 0xFFFF;
        let id = match ecx >> 16 {
            RDPMC_GENERAL if number < self.config.counters() => CounterId::General(number as u8),
            RDPMC_FIXED if number < self.config.fixed_counters().into() => {
                CounterId::Fixed(number as u8)
            }
            RDPMC_METRICS if number == 0 && topdown => return Ok(self.metrics.read()),
            _ => return Err(MsrError::GeneralProtection),
        };
        Ok(self.counters[id.index()].value)
    }

    fn writable(&self, msr: u32, value: u64) -> Result<Register, MsrError> {
        let register = Register::decode(&self.config, msr)?;
        let allowed = match (register, self.config.perfmon()) {
            (Register::DebugCtl, None) => value & !DebugCtl::AMD_BITS == 0,
            (_, None) => true,
            (Register::DsArea, _) => is_canonical(value),
            (_, Some(perfmon)) => {
                self.writable_bits(perfmon, register).is_some_and(|bits| value & !bits == 0)
            }
        };
        if allowed { Ok(register) } else { Err(MsrError::GeneralProtection) }
    }

    /// The bits of an Intel register that are not reserved, or `None` if it is read-only.
    fn writable_bits(&self, perfmon: &Perfmon, register: Register) -> Option<u64> {
        let only_if = |present: bool, bits: u64| if present { bits } else { 0 };
        let adaptive = perfmon.pebs.format == PebsFormat::Adaptive;
        let any_thread = perfmon.version >= 3;
        let controls = self.config.counter_bits() | only_if(perfmon.topdown, status::PERF_METRICS);
        let streamlined = status::TRACE_TOPA_PMI | status::LBR_FRZ | status::CTR_FRZ | status::ASCI;
        let statuses = controls
            | status::OVF_BUF
            | only_if(perfmon.version >= 3, status::OVF_UNCORE)
            | only_if(perfmon.version >= 4, streamlined);
        Some(match register {
            Register::GlobalStatus | Register::GlobalInUse | Register::Capabilities => return None,
            Register::Counter(_) => self.config.counter_mask(),
            Register::EventSelect(_) => {
                EventSelect::from_bits(u32::MAX.into()).with_any_thread(any_thread).into_bits()
                    | only_if(adaptive, EventSelect::ADAPTIVE_RECORD)
            }
            Register::FixedControl => {
                let control = FixedControl::from_bits(0xF).with_any_thread(any_thread);
                let one = u64::from(control.into_bits())
                    | only_if(adaptive, FixedControl::ADAPTIVE_RECORD);
                (0..perfmon.fixed_counters).map(|n| one << (n * FixedControl::BITS)).sum()
            }
            Register::GlobalControl => controls,
            Register::GlobalStatusReset => statuses | status::COND_CHGD,
            Register::GlobalStatusSet => statuses,
            Register::Metrics => u32::MAX.into(),
            Register::OffcoreResponse(_) => OFFCORE_RESPONSE_BITS,
            Register::DebugCtl => DebugCtl::INTEL_BITS,
            Register::PebsEnable => {
                // Until the fixed counters took them, the upper bits enabled load latency.
                let counters = perfmon.pebs.counters & self.config.counter_bits();
                let latency = !adaptive && perfmon.pebs.format >= PebsFormat::LoadLatency;
                counters | only_if(latency, counters << FIRST_FIXED_BIT)
            }
            Register::PebsDataCfg => PebsDataCfg::BITS,
            Register::PebsLoadLatency => LOAD_LATENCY_BITS,
            Register::PebsFrontend => FRONTEND_BITS,
            Register::Lbr(LbrRegister::Select) => perfmon.lbr.select,
            Register::LegacyCounter(_) | Register::DsArea | Register::Lbr(_) => u64::MAX,
        })
    }

    /// IA32_PERF_GLOBAL_INUSE.
    fn in_use(&self) -> u64 {
        const PMI_IN_USE: u64 = 1 << 63;
        let mut bits = if self.pebs_enable != 0 { PMI_IN_USE } else { 0 };
        for id in counters_in(self.config.counter_bits()) {
            let program = &self.counters[id.index()].program;
            let (used, interrupt) = match id {
                CounterId::General(_) => {
                    let select = self.selects[id.index()];
                    (select.event() != 0, select.int())
                }
                CounterId::Fixed(_) => (program.rings != [false; 2], program.interrupt),
            };
            bits |= if used { id.bit() } else { 0 } | if interrupt { PMI_IN_USE } else { 0 };
        }
        bits
    }
}

fn is_canonical(address: u64) -> bool {
    matches!(address as i64 >> (LINEAR_ADDRESS_BITS - 1), 0 | -1)
}
