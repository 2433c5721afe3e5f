//! The events of one processor's PMU.

use std::fmt::{self, Display};

use vpmu::{Activity, CounterId, Pmu, Records};

use super::Timeline;
use crate::devices::{LocalApic, Lvtpc, PmiFate};

/// How many times in a second of the machine clock the running counters are drawn.
const DRAWINGS_PER_SECOND: u64 = 1000;

/// An instruction's use of a register. The value is `None` where a read has faulted.
#[derive(Clone, Copy)]
pub enum Access {
    Rdmsr { msr: u32, value: Option<u64> },
    Wrmsr { msr: u32, value: u64, faulted: bool },
    Rdpmc { ecx: u32, value: Option<u64> },
}

pub struct Tracer {
    timeline: Timeline,
    cpu: usize,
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
            now: 0,
            rip: 0,
            instructions: 0,
            on_kvm: false,
            drawn: [0; _],
            next_drawing: 0,
        }
    }

    /// The software CPU has come to the place of the next events.
    pub fn retired(&mut self, instructions: u64, now: u64, rip: u64) {
        self.instructions += instructions;
        (self.now, self.rip, self.on_kvm) = (now, rip, false);
    }

    /// KVM has come to the place of the next events.
    pub fn exited(&mut self, now: u64, rip: u64) {
        (self.now, self.rip, self.on_kvm) = (now, rip, true);
    }

    pub fn access(&mut self, access: Access, pmu: &Pmu) {
        let config = pmu.config();
        let (name, (key, number), msr, value, fault) = match access {
            Access::Rdmsr { msr, value } => {
                ("RDMSR", ("msr", msr), Some(msr), value, value.is_none())
            }
            Access::Wrmsr { msr, value, faulted } => {
                ("WRMSR", ("msr", msr), Some(msr), Some(value), faulted)
            }
            Access::Rdpmc { ecx, value } => {
                ("RDPMC", ("ecx", ecx), config.rdpmc_msr(ecx), value, value.is_none())
            }
        };
        let decoded = msr.zip(value).and_then(|(msr, value)| config.decode(msr, value));
        let details = fmt::from_fn(|f| {
            write!(f, r#","{key}":"{number:#x}""#)?;
            match (decoded, value) {
                (Some(decoded), _) => {
                    write!(
                        f,
                        "{}",
                        register(decoded.name(), decoded.value(), || decoded.fields())
                    )?;
                    decoded.event().map_or(Ok(()), |event| write!(f, r#","event":"{event}""#))?;
                }
                (None, Some(value)) => write!(f, r#","value":"{value:#x}""#)?,
                (None, None) => {}
            }
            if fault { f.write_str(r#","fault":true"#) } else { Ok(()) }
        });
        self.instant(name, "register", details);
        self.draw_counters(pmu);
    }

    pub fn lvtpc(&self, write: bool, entry: Lvtpc) {
        let name = if write { "APIC write" } else { "APIC read" };
        self.instant(name, "register", register("LVTPC", entry.0.into(), || entry.fields()));
    }

    /// Takes what the PMU has done since the last call.
    pub fn activity(&mut self, pmu: &mut Pmu) {
        let mut draw = self.now >= self.next_drawing;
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
                _ => {}
            }
        }
        if draw {
            self.draw_counters(pmu);
        }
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
        let (cpu, now) = (self.cpu, self.now);
        for (counter, value) in pmu.counters() {
            if std::mem::replace(&mut self.drawn[counter.index()], value) != value {
                let name = counter.short_name();
                let head = format_args!(r#""name":"{name}","cat":"counter","ph":"C""#);
                self.timeline.event(head, now, cpu, format_args!(r#""value":{value}"#));
            }
        }
        self.next_drawing = now.saturating_add(self.timeline.clock_hz / DRAWINGS_PER_SECOND);
    }

    /// `details` are members of a JSON object, each after a comma.
    fn instant(&self, name: &str, category: &str, details: impl Display) {
        let &Self { cpu, now, rip, .. } = self;
        let instructions: &dyn Display = if self.on_kvm { &"null" } else { &self.instructions };
        self.timeline.event(
            format_args!(r#""name":"{name}","cat":"{category}","ph":"i","s":"t""#),
            now,
            cpu,
            format_args!(r#""cpu":{cpu},"rip":"{rip:#x}","instructions":{instructions}{details}"#),
        );
    }
}

/// Whole registers are text, since many readers of JSON round a number to 53 bits.
fn register<Fields: Iterator<Item = (&'static str, u64)>>(
    name: impl Display,
    value: u64,
    fields: impl Fn() -> Fields,
) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, r#","register":"{name}","value":"{value:#x}","fields":{{"#)?;
        for (index, (name, value)) in fields().enumerate() {
            write!(f, r#"{}"{name}":{value}"#, if index == 0 { "" } else { "," })?;
        }
        f.write_str("}")
    })
}

fn batch(Records { written, lost, reached_threshold, .. }: Records) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, r#","records":{written},"lost":{lost},"threshold":{reached_threshold}"#)
    })
}
