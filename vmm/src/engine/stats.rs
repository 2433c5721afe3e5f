//! The report of `--stats`.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use super::journal::Use;

#[derive(Default)]
pub struct Stats {
    /// `None` under `--engine soft`.
    pub kvm: Option<KvmStats>,
    pub soft_time: Duration,
    pub soft_instructions: u64,
    pub pmis: u64,
    pub uses: Vec<Use>,
}

#[derive(Default)]
pub struct KvmStats {
    pub time: Duration,
    /// How long the machine had run on KVM when it first moved.
    pub first_move: Option<Duration>,
    pub moves_to_soft: u64,
    pub moves_to_kvm: u64,
    /// Single instructions that the software CPU ran in KVM's place.
    pub steps: u64,
    /// Stopping the vCPUs and copying their state both ways, for moves and for steps.
    pub move_time: Duration,
    pub flush_time: Duration,
    pub exits: Exits,
}

#[derive(Clone, Copy)]
pub enum ExitKind {
    Msr,
    GeneralProtection,
    Port,
    Mmio,
    Halt,
    Window,
    Signal,
    Stuck,
}

const EXIT_LABELS: [&str; 8] = [
    "exits for an MSR",
    "exits for RDPMC or #GP",
    "exits for a port",
    "exits for MMIO",
    "exits for HLT",
    "exits for an interrupt window",
    "exits for a signal",
    "exits that KVM could not emulate",
];

#[derive(Default)]
pub struct Exits([u64; EXIT_LABELS.len()]);

impl Exits {
    pub fn count(&mut self, kind: ExitKind) {
        self.0[kind as usize] += 1;
    }
}

impl AddAssign for Exits {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(total, more)| *total += more);
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "statistics")?;
        row(f, "engine", if self.kvm.is_some() { "kvm" } else { "soft" })?;
        row(f, "seconds on the software CPU", Seconds(self.soft_time))?;
        row(f, "instructions on the software CPU", self.soft_instructions)?;
        self.kvm.iter().try_for_each(|kvm| kvm.fmt(f))?;
        row(f, "PMIs", self.pmis)?;
        let mut uses = self.uses.clone();
        uses.sort_by_key(|one| one.counter);
        uses.iter().try_for_each(|Use { counter, event, source }| {
            row(f, &counter.to_string(), format_args!("{event}, from {source}"))
        })
    }
}

impl fmt::Display for KvmStats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        row(f, "seconds on KVM", Seconds(self.time))?;
        if let Some(time) = self.first_move {
            row(f, "seconds on KVM before any move", Seconds(time))?;
        }
        row(f, "moves to the software CPU", self.moves_to_soft)?;
        row(f, "moves back to KVM", self.moves_to_kvm)?;
        row(f, "single steps on the software CPU", self.steps)?;
        row(f, "seconds copying state", Seconds(self.move_time))?;
        row(f, "seconds flushing the shadow MMU", Seconds(self.flush_time))?;
        EXIT_LABELS.iter().zip(self.exits.0).try_for_each(|(label, count)| row(f, label, count))
    }
}

fn row(f: &mut fmt::Formatter, label: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {label:34}  {value}")
}

struct Seconds(Duration);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.6}", self.0.as_secs_f64())
    }
}
