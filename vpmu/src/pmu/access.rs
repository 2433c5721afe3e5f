//! RDMSR, WRMSR and RDPMC. The CPU checks privilege and CR4.PCE before it comes here.

use super::{Pmu, SLOTS_COUNTER, counters_in};
use crate::counter::CounterId;
use crate::decode::Decoded;
use crate::msr::{self, MSR_RANGES, MsrError, Register};
use crate::registers::status::PMI_IN_USE;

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
            Register::Metrics => {
                self.metrics.read() & Register::Metrics.implemented_bits(&self.config)
            }
            Register::OffcoreResponse(number) => self.offcore_response[number],
            Register::DebugCtl => self.debugctl.into_bits(),
            Register::DsArea => self.ds_area,
            Register::PebsEnable => self.pebs_enable,
            Register::PebsDataCfg => self.pebs_data_cfg.into_bits(),
            Register::PebsLoadLatency => self.pebs_load_latency,
            Register::PebsFrontend => self.pebs_frontend,
            Register::Lbr(register) => self.lbr.read(register),
            Register::Ibs(register) => self.ibs.read(register),
            Register::Trace(register) => self.trace.read(register),
        })
    }

    /// Whether [`write_msr`](Self::write_msr) would succeed. The answer depends on the
    /// configuration alone, and for Processor Trace's registers on IA32_RTIT_CTL.
    ///
    /// A WRMSR is counted under the settings that it replaces, and only if it does not fault. So
    /// check it, report it as retired, and then write.
    pub fn check_write(&self, msr: u32, value: u64) -> Result<(), MsrError> {
        self.writable(msr, value).map(drop)
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), MsrError> {
        let mask = self.config.counter_mask();
        let register = self.writable(msr, value)?;
        let value = if register.drops_reserved_bits(&self.config) {
            value & register.implemented_bits(&self.config)
        } else {
            value
        };
        let before = self.held.iter().any(Option::is_some).then_some(self.counters);
        match register {
            Register::Counter(id) => self.counters[id.index()].value = value,
            Register::LegacyCounter(id) => {
                self.counters[id.index()].value = i64::from(value as i32) as u64 & mask;
            }
            Register::EventSelect(number) => {
                self.selects[number] = value.into();
                self.program_general(number);
            }
            Register::FixedControl => {
                self.fixed_control = value;
                (0..self.config.fixed_counters()).for_each(|number| self.program_fixed(number));
            }
            Register::GlobalControl => self.global_control = value,
            Register::GlobalStatusReset => {
                self.global_status &= !value;
                // The guest has seen to the overflow, and would take a late PMI for a stray NMI.
                if self.global_status == 0 {
                    self.skid.cancel();
                    self.withdrawal = true;
                }
            }
            Register::GlobalStatusSet => self.global_status |= value,
            Register::Metrics => {
                self.metrics.write(value, self.counters[SLOTS_COUNTER.index()].value);
            }
            Register::OffcoreResponse(number) => {
                self.offcore_response[number] = value;
                (0..self.config.counters())
                    .for_each(|number| self.program_general(number as usize));
            }
            Register::DebugCtl => {
                self.debugctl = value.into();
                self.debugctl.set_lbr(self.debugctl.lbr() && !self.lbr.replaces_debugctl());
            }
            Register::DsArea => self.ds_area = value,
            Register::PebsEnable => self.pebs_enable = value,
            Register::PebsDataCfg => self.pebs_data_cfg = value.into(),
            Register::PebsLoadLatency => self.pebs_load_latency = value,
            Register::PebsFrontend => self.pebs_frontend = value,
            Register::Lbr(register) => self.lbr.write(register, value),
            Register::Ibs(register) => self.ibs.write(register, value),
            Register::Trace(register) => self.trace.write(register, value),
            Register::GlobalStatus | Register::GlobalInUse | Register::Capabilities => {}
        }
        if let Some(before) = before {
            self.lose_held_records(&before);
        }
        self.refresh();
        Ok(())
    }

    /// RDPMC. Report the instructions before it first. The only error is
    /// [`MsrError::GeneralProtection`].
    pub fn rdpmc(&self, ecx: u32) -> Result<u64, MsrError> {
        self.read_msr(self.config.rdpmc_msr(ecx).ok_or(MsrError::GeneralProtection)?)
    }

    /// Every register of this PMU with its value, in the order of their MSRs. Aliases, and the
    /// registers that only take commands, are left out.
    pub fn registers(&self) -> impl Iterator<Item = Decoded> {
        let shown = MSR_RANGES.iter().cloned().flatten().filter(|&msr| {
            match Register::decode(&self.config, msr) {
                Ok(Register::GlobalStatusReset | Register::GlobalStatusSet) | Err(_) => false,
                Ok(_) => !msr::is_alias(msr),
            }
        });
        shown.filter_map(|msr| self.config.decode(msr, self.read_msr(msr).ok()?))
    }

    /// Every counter with its value.
    pub fn counters(&self) -> impl Iterator<Item = (CounterId, u64)> {
        counters_in(self.config.counter_bits()).map(|id| (id, self.counters[id.index()].value))
    }

    fn writable(&self, msr: u32, value: u64) -> Result<Register, MsrError> {
        let register = Register::decode(&self.config, msr)?;
        let is_locked = matches!(register, Register::Trace(it) if self.trace.is_locked(it, value));
        (register.accepts(&self.config, value) && !is_locked)
            .then_some(register)
            .ok_or(MsrError::GeneralProtection)
    }

    /// IA32_PERF_GLOBAL_INUSE.
    fn in_use(&self) -> u64 {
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
