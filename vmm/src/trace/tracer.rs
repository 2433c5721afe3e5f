//! The events of one processor's PMU.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use softcpu::{Crossing, Side};
use vpmu::{Activity, Config, CounterId, Pmu, Records};
use x86::Msr;

use super::Timeline;
use super::access::{Access, Descriptions, register};
use crate::devices::{LocalApic, Lvtpc, PmiFate};

/// How many times in a second of the machine clock the running counters are drawn.
const DRAWINGS_PER_SECOND: u64 = 1000;

pub struct Tracer {
    timeline: Timeline,
    cpu: usize,
    pub at: Position,
    /// Under `--nested`.
    pub side: Option<Side>,
    descriptions: Descriptions,
}

/// How far one processor's events have come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The machine clock.
    now: u64,
    /// Of the instruction that is to retire next.
    rip: u64,
    /// How many the processor has retired on the software CPU.
    instructions: u64,
    on_kvm: bool,
    /// The values that the counters' graphs have reached.
    drawn: [u64; CounterId::COUNT],
    next_drawing: u64,
}

impl Tracer {
    pub fn new(timeline: Timeline, cpu: usize) -> Self {
        Self {
            timeline,
            cpu,
            at: Position::default(),
            side: None,
            descriptions: Descriptions::default(),
        }
    }

    /// The software CPU has come to the place of the next events.
    pub fn retired(&mut self, instructions: u64, now: u64, rip: u64) {
        self.at.instructions += instructions;
        (self.at.now, self.at.rip, self.at.on_kvm) = (now, rip, false);
    }

    /// KVM has come to the place of the next events.
    pub fn exited(&mut self, now: u64, rip: u64) {
        (self.at.now, self.at.rip, self.at.on_kvm) = (now, rip, true);
    }

    /// A write takes effect later, and the counters are drawn then.
    pub fn access(&mut self, access: Access, pmu: &Pmu) {
        let details = self.descriptions.of(access, pmu.config());
        self.instant(access.name(), "register", details);
        if !matches!(access, Access::Wrmsr { .. } | Access::Load { .. }) {
            self.draw_counters(pmu);
        }
    }

    pub fn lvt_entry(&self, entry_name: &str, write: bool, entry: Lvtpc) {
        let name = if write { "APIC write" } else { "APIC read" };
        self.instant(name, "register", register(entry_name, entry.0.into(), || entry.fields()));
    }

    pub fn crossing(&self, crossing: Crossing, config: &Config) {
        match crossing {
            Crossing::Entry { block, rip } => {
                let details = format_args!(r#","block":"{block:#x}","to":"{rip:#x}""#);
                self.instant("VM entry", "nested", details);
            }
            Crossing::Failure(check) => {
                self.instant("VM failure", "nested", format_args!(r#","check":"{check}""#));
            }
            Crossing::Exit { reason, code, information: [first, second], msr } => {
                let details = fmt::from_fn(|f| {
                    write!(f, r#","reason":"{reason}","code":{code}"#)?;
                    write!(f, r#","information":["{first:#x}","{second:#x}"]"#)?;
                    let Some(Msr(msr)) = msr else { return Ok(()) };
                    write!(f, r#","msr":"{msr:#x}""#)?;
                    let decoded = config.decode(msr, 0);
                    decoded.map_or(Ok(()), |it| write!(f, r#","register":"{}""#, it.name()))
                });
                self.instant("VM exit", "nested", details);
            }
        }
    }

    /// Takes what the PMU has done since the last call.
    pub fn activity(&mut self, pmu: &mut Pmu) {
        let mut draw = self.at.now >= self.at.next_drawing;
        while let Some(activity) = pmu.take_activity() {
            match activity {
                Activity::Overflow { counter, times } => {
                    let counter = counter.short_name();
                    let details = format_args!(r#","counter":"{counter}","times":{times}"#);
                    self.instant("overflow", "counter", details);
                    draw = true;
                }
                Activity::Pebs { counter, records } => {
                    let (counter, batch) = (counter.short_name(), batch(records));
                    self.instant(
                        "PEBS",
                        "records",
                        format_args!(r#","counter":"{counter}"{batch}"#),
                    );
                }
                Activity::Bts(records) => self.instant("BTS", "records", batch(records)),
                Activity::Trace { bytes, stalled } => {
                    let Records { written, lost, reached_threshold, .. } = bytes;
                    let details = format_args!(
                        r#","bytes":{written},"lost":{lost},"interrupt":{reached_threshold},"stalled":{stalled}"#
                    );
                    self.instant("PT", "records", details);
                }
                Activity::IbsOp(ip) => self.ibs_sample("op", ip),
                Activity::IbsFetch(ip) => self.ibs_sample("fetch", ip),
                _ => {}
            }
        }
        if draw {
            self.draw_counters(pmu);
        }
    }

    fn ibs_sample(&self, unit: &str, ip: u64) {
        self.instant("IBS", "records", format_args!(r#","unit":"{unit}","sampled":"{ip:#x}""#));
    }

    /// Takes what the APIC has done with a PMI, if anything.
    pub fn pmi(&self, apic: &mut LocalApic) {
        let Some(fate) = apic.take_pmi_fate() else { return };
        let name = match fate {
            PmiFate::Sent => "PMI",
            PmiFate::Held => "PMI held",
            PmiFate::Dropped => "PMI dropped",
        };
        self.instant(name, "interrupt", "");
    }

    /// Adds a point to the graph of each counter that has moved.
    pub fn draw_counters(&mut self, pmu: &Pmu) {
        let (cpu, now) = (self.cpu, self.at.now);
        for (counter, value) in pmu.counters() {
            if std::mem::replace(&mut self.at.drawn[counter.index()], value) != value {
                let name = counter.short_name();
                let head = format_args!(r#""name":"{name}","cat":"counter","ph":"C""#);
                self.timeline.event(head, now, cpu, format_args!(r#""value":{value}"#));
            }
        }
        self.at.next_drawing = now.saturating_add(self.timeline.clock_hz / DRAWINGS_PER_SECOND);
    }

    /// `details` are members of a JSON object, each after a comma.
    fn instant(&self, name: &str, category: &str, details: impl Display) {
        let &Self { cpu, at: Position { now, rip, .. }, .. } = self;
        let instructions: &dyn Display =
            if self.at.on_kvm { &"null" } else { &self.at.instructions };
        let side = match self.side {
            None => "",
            Some(Side::Guest) => r#","side":"guest""#,
            Some(_) => r#","side":"host""#,
        };
        self.timeline.event(
            format_args!(r#""name":"{name}","cat":"{category}","ph":"i","s":"t""#),
            now,
            cpu,
            format_args!(
                r#""cpu":{cpu},"rip":"{rip:#x}","instructions":{instructions}{side}{details}"#
            ),
        );
    }
}

fn batch(Records { written, lost, reached_threshold, .. }: Records) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, r#","records":{written},"lost":{lost},"threshold":{reached_threshold}"#)
    })
}
