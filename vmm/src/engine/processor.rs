//! The part of a logical processor that neither KVM nor the software CPU holds: its PMU, its
//! CPUID and most of its MSRs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use softcpu::Crossing;
use vpmu::{MsrError, Pmu};
use x86::Msr;

use super::cpuid::{Cpuid, Identity};
use super::journal::Journal;
use super::msr::{GeneralProtection, PlainMsrs};
use crate::devices::{LocalApic, Lvtpc};
use crate::trace::{Access, Position, Tracer};

/// Linux makes a few hundred while it boots.
const MAX_PMU_WRITES: usize = 1 << 14;

pub struct Processor {
    pub number: usize,
    pub pmu: Pmu,
    pub cpuid: Cpuid,
    /// How far its TSC is ahead of the machine clock.
    pub tsc_adjust: u64,
    /// It has read or written a register of its PMU.
    pub uses_pmu: bool,
    pub pmis: u64,
    pub tracer: Option<Box<Tracer>>,
    plain: PlainMsrs,
    /// Until the PMU first counts or records, its state follows from these alone.
    pmu_writes: Option<Vec<(u32, u64)>>,
    journal: Arc<Journal>,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    tsc_adjust: u64,
    uses_pmu: bool,
    plain: PlainMsrs,
    pmu_writes: Vec<(u32, u64)>,
    trace: Option<Position>,
}

/// A WRMSR to the PMU that will not fault. It counts under the settings that it replaces, so the
/// engine reports it as retired and then calls [`Processor::finish_write`].
#[must_use]
pub struct PmuWrite {
    msr: u32,
    value: u64,
}

impl Processor {
    pub fn new(identity: &Identity, number: usize, journal: Arc<Journal>) -> Self {
        Self {
            number,
            pmu: Pmu::new(&identity.pmu),
            cpuid: Cpuid::new(identity, number),
            tsc_adjust: 0,
            uses_pmu: false,
            pmis: 0,
            tracer: None,
            plain: PlainMsrs::new(identity),
            pmu_writes: Some(Vec::new()),
            journal,
        }
    }

    pub fn start_tracing(&mut self, tracer: Tracer) {
        self.pmu.log_activity();
        self.tracer = Some(Box::new(tracer));
    }

    /// `None` if its PMU has ever been on.
    pub fn save(&self) -> Option<Saved> {
        Some(Saved {
            tsc_adjust: self.tsc_adjust,
            uses_pmu: self.uses_pmu,
            plain: self.plain.clone(),
            pmu_writes: self.pmu_writes.clone()?,
            trace: self.tracer.as_ref().map(|tracer| tracer.at),
        })
    }

    /// For a processor that is new.
    pub fn restore(&mut self, Saved { tsc_adjust, uses_pmu, plain, pmu_writes, trace }: Saved) {
        for &(msr, value) in &pmu_writes {
            self.pmu.write_msr(msr, value).expect("the same PMU took it before");
            self.tell_notices();
        }
        self.pmu.take_withdrawal();
        (self.tsc_adjust, self.uses_pmu, self.plain) = (tsc_adjust, uses_pmu, plain);
        self.pmu_writes = Some(pmu_writes);
        if let (Some(tracer), Some(position)) = (&mut self.tracer, trace) {
            tracer.at = position;
        }
    }

    pub fn tsc(&self, now: u64) -> u64 {
        now.wrapping_add(self.tsc_adjust)
    }

    pub fn read_msr(
        &mut self,
        msr: u32,
        apic: &mut LocalApic,
        now: u64,
    ) -> Result<u64, GeneralProtection> {
        match self.pmu.read_msr(msr) {
            Err(MsrError::NotOurs) => self.read_other_msr(msr, apic, now),
            result => {
                self.uses_pmu |= result.is_ok();
                self.trace(Access::Rdmsr { msr, value: result.ok() });
                result.map_err(|_| GeneralProtection)
            }
        }
    }

    /// One that is not the PMU's.
    pub fn read_other_msr(
        &self,
        msr: u32,
        apic: &mut LocalApic,
        now: u64,
    ) -> Result<u64, GeneralProtection> {
        match Msr(msr) {
            Msr::IA32_TIME_STAMP_COUNTER => Ok(self.tsc(now)),
            Msr::IA32_TSC_ADJUST => Ok(self.tsc_adjust),
            Msr::IA32_APIC_BASE => Ok(apic.base()),
            Msr::IA32_TSC_DEADLINE => Ok(match apic.tsc_deadline(now) {
                0 => 0,
                deadline => self.tsc(deadline),
            }),
            msr => self.plain.read(msr),
        }
    }

    pub fn write_msr(
        &mut self,
        msr: u32,
        value: u64,
        apic: &mut LocalApic,
        now: u64,
    ) -> Result<Option<PmuWrite>, GeneralProtection> {
        match self.pmu.check_write(msr, value) {
            Err(MsrError::NotOurs) => self.write_other_msr(msr, value, apic, now).map(|()| None),
            checked => {
                self.trace(Access::Wrmsr { msr, value, faulted: checked.is_err() });
                checked.map(|()| Some(PmuWrite { msr, value })).map_err(|_| GeneralProtection)
            }
        }
    }

    /// The write of a VM entry or exit, which mostly changes nothing.
    pub fn load_msr(
        &mut self,
        msr: u32,
        value: u64,
        apic: &mut LocalApic,
        now: u64,
    ) -> Result<(), GeneralProtection> {
        /// They extend the sign of bit 31, so their own value may change them.
        const IA32_PMCS: std::ops::Range<u32> = 0xC1..0xC9;
        match self.pmu.check_write(msr, value) {
            Err(MsrError::NotOurs) => return self.write_other_msr(msr, value, apic, now),
            Err(_) => return Err(GeneralProtection),
            Ok(()) if self.pmu.read_msr(msr) == Ok(value) && !IA32_PMCS.contains(&msr) => {}
            Ok(()) => {
                self.trace(Access::Load { msr, value });
                self.finish_write(PmuWrite { msr, value }, apic);
            }
        }
        Ok(())
    }

    fn write_other_msr(
        &mut self,
        msr: u32,
        value: u64,
        apic: &mut LocalApic,
        now: u64,
    ) -> Result<(), GeneralProtection> {
        match Msr(msr) {
            Msr::IA32_TIME_STAMP_COUNTER => self.tsc_adjust = value.wrapping_sub(now),
            Msr::IA32_TSC_ADJUST => self.tsc_adjust = value,
            Msr::IA32_APIC_BASE => apic.set_base(value).map_err(|_| GeneralProtection)?,
            Msr::IA32_TSC_DEADLINE if value == 0 => apic.set_tsc_deadline(now, 0),
            Msr::IA32_TSC_DEADLINE => {
                let deadline = now.saturating_add(value.saturating_sub(self.tsc(now)));
                apic.set_tsc_deadline(now, deadline.max(1));
            }
            msr => self.plain.write(msr, value)?,
        }
        Ok(())
    }

    pub fn note_crossing(&self, crossing: Crossing) {
        if let Crossing::Failure(check) = crossing {
            self.journal.tell_of_failed_crossing(check);
        }
        self.tracer.iter().for_each(|tracer| tracer.crossing(crossing, self.pmu.config()));
    }

    pub fn finish_write(&mut self, PmuWrite { msr, value }: PmuWrite, apic: &mut LocalApic) {
        self.uses_pmu = true;
        self.draw_counters();
        self.pmu.write_msr(msr, value).expect("the write was checked");
        let is_idle = || self.pmu.armed().next().is_none() && !self.pmu.needs_every_instruction();
        self.pmu_writes.take_if(|writes| writes.len() == MAX_PMU_WRITES || !is_idle());
        self.pmu_writes.iter_mut().for_each(|writes| writes.push((msr, value)));
        if self.pmu.take_withdrawal() {
            apic.withdraw_pmi();
        }
        self.draw_counters();
        self.pass_on(apic);
    }

    /// The CPU has checked the privilege. `None` is a #GP.
    pub fn rdpmc(&mut self, ecx: u32) -> Option<u64> {
        let value = self.pmu.rdpmc(ecx).ok();
        self.trace(Access::Rdpmc { ecx, value });
        value
    }

    /// Reports an access that the board has served, which may have been to an LVT entry of the PMU.
    #[inline]
    pub fn accessed_mmio(&mut self, address: u64, write: bool, value: u64, apic: &mut LocalApic) {
        if let Some(tracer) = &self.tracer
            && let Some(name) = apic.pmu_entry_at(address)
        {
            tracer.lvt_entry(name, write, Lvtpc(value as u32));
            tracer.pmi(apic);
        }
    }

    /// Passes on what the PMU has for the APIC and for the user.
    #[inline]
    pub fn pass_on(&mut self, apic: &mut LocalApic) {
        if self.pmu.take_pmi() {
            self.pmis += 1;
            apic.raise_pmi();
        }
        if self.pmu.take_ibs_interrupt() {
            self.pmis += 1;
            apic.raise_ibs();
        }
        if let Some(tracer) = &mut self.tracer {
            tracer.activity(&mut self.pmu);
            tracer.pmi(apic);
        }
        self.tell_notices();
    }

    #[inline]
    fn tell_notices(&mut self) {
        while let Some(notice) = self.pmu.take_notice() {
            self.journal.tell(notice);
        }
    }

    fn trace(&mut self, access: Access) {
        if let Some(tracer) = &mut self.tracer {
            tracer.access(access, &self.pmu);
        }
    }

    fn draw_counters(&mut self) {
        if let Some(tracer) = &mut self.tracer {
            tracer.draw_counters(&self.pmu);
        }
    }
}
