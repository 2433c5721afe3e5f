//! The two ways to run a machine, and what they share.

mod cpuid;
mod journal;
mod msr;
mod processor;
mod soft;
mod speculation;
mod stats;

use std::sync::Arc;
use std::time::{Duration, Instant};

use softcpu::State;
use vm_memory::GuestMemoryMmap;
use vpmu::Pmu;

use crate::devices::Board;
use crate::host::{self, Control};
use crate::outcome::Outcome;
use cpuid::Identity;
use journal::{Journal, Source};
use processor::Processor;
use soft::{Parts, Soft};
use speculation::Immunity;
use stats::Stats;

/// The machine clock under `--engine soft`, in modelled cycles.
const SOFT_RATE: Rate = Rate { hz: 3_000_000_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Choice {
    /// KVM where it is hardware-assisted and works, otherwise the software CPU
    Auto,
    /// The software CPU: exact counts, the same on every host
    Soft,
}

/// A machine that is ready for its first instruction.
pub struct Machine {
    pub memory: GuestMemoryMmap,
    pub board: Board,
    /// The state of the boot processor.
    pub entry: State,
    pub pmu: vpmu::Config,
    pub cpus: usize,
    pub control: Control,
}

pub enum Engine {
    Soft,
}

impl Engine {
    pub fn choose(_: Choice) -> Self {
        Self::Soft
    }

    pub fn clock_hz(&self) -> u64 {
        SOFT_RATE.hz
    }

    /// Whether the same inputs give the same run.
    pub fn is_repeatable(&self) -> bool {
        matches!(self, Self::Soft)
    }

    pub fn run(self, machine: Machine, report: bool) -> Outcome {
        let immunity = Immunity::of_software_cpu();
        let identity =
            Identity { pmu: machine.pmu, cpus: machine.cpus, clock_hz: self.clock_hz(), immunity };
        let journal = Arc::new(Journal::default());
        let processor = |number| Processor::new(&identity, number, journal.clone());
        let mut processors: Vec<_> = (0..machine.cpus).map(processor).collect();
        let mut stats = Stats::default();
        let outcome = run_soft(machine, &mut processors, report.then_some(&journal), &mut stats);
        if report {
            stats.pmis = processors.iter().map(|processor| processor.pmis).sum();
            stats.uses = journal.uses();
            host::tell(stats.to_string().trim_end());
        }
        outcome
    }
}

/// `--engine soft`. Sources are noted only in a `journal` that will be read.
fn run_soft(
    Machine { memory, mut board, entry, cpus, control, .. }: Machine,
    processors: &mut [Processor],
    journal: Option<&Journal>,
    stats: &mut Stats,
) -> Outcome {
    let start = Instant::now();
    let mut soft = Soft::new(memory, cpus, control, SOFT_RATE, false);
    soft.set_state(0, &entry);
    let watch = &mut |pmu: &Pmu| {
        if let Some(journal) = journal {
            pmu.armed().for_each(|armed| journal.record(&armed, Source::SoftwareCpu));
        }
    };
    let ended = soft.run(&mut Parts { board: &mut board, processors, watch }, u64::MAX);
    (stats.soft_time, stats.soft_instructions) = (start.elapsed(), soft.instructions);
    ended.expect_err("the clock does not run out")
}

/// How the machine has ended, if it has.
#[inline]
fn take_outcome(board: &mut Board, control: &Control) -> Option<Outcome> {
    board.take_outcome().or_else(|| control.stopping().then(|| control.take_outcome()).flatten())
}

/// The rate of the machine clock.
#[derive(Clone, Copy, Debug)]
struct Rate {
    hz: u64,
}

impl Rate {
    const NANOS_PER_SECOND: u128 = 1_000_000_000;

    fn ticks(self, duration: Duration) -> u64 {
        (duration.as_nanos() * u128::from(self.hz) / Self::NANOS_PER_SECOND) as u64
    }

    /// Rounded up, so that a wait of this long is never too short.
    fn duration(self, ticks: u64) -> Duration {
        Duration::from_nanos_u128(
            (u128::from(ticks) * Self::NANOS_PER_SECOND).div_ceil(self.hz.into()),
        )
    }
}
