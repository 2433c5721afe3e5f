//! The two ways to run a machine, and what they share.

mod counters;
mod cpuid;
mod journal;
mod kvm;
mod msr;
mod processor;
mod rate;
mod soft;
mod speculation;
mod stats;
mod survey;
mod trial;

use std::sync::Arc;
use std::time::{Duration, Instant};

use vm_memory::GuestMemoryMmap;
use vpmu::Pmu;
use x86::State;

use crate::devices::Board;
use crate::gdb;
use crate::host::{self, Control};
use crate::outcome::Outcome;
use crate::sandbox::Sandbox;
use crate::seed::{Seed, Stream};
use crate::trace::{Timeline, Tracer};
use counters::Source;
use cpuid::Identity;
use journal::Journal;
use processor::Processor;
use rate::Rate;
pub use soft::Debuggee;
use soft::{Parts, Soft};
use speculation::Immunity;
use stats::Stats;
pub use survey::Survey;

/// The machine clock under `--engine soft`, in modelled cycles.
const SOFT_RATE: Rate = Rate { hz: 3_000_000_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Choice {
    /// KVM where it is hardware-assisted and works, otherwise the software CPU
    Auto,
    /// KVM with the host's counters, moving to the software CPU for what they cannot count
    Kvm,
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
    pub sandbox: Sandbox,
    pub seed: Seed,
    pub timeline: Option<Timeline>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; --engine soft needs no KVM")]
    Kvm(#[from] kvm::Error),
    #[error(
        "this host's processor lacks SSE4.2 or POPCNT, which both engines use. If the host is \
         itself a virtual machine, give it an x86-64-v2 processor, such as QEMU's `-cpu host`"
    )]
    OldProcessor,
}

pub enum Engine {
    Soft,
    Kvm(kvm::Host),
}

impl Engine {
    pub fn choose(choice: Choice) -> Result<Self, Error> {
        if !is_x86_feature_detected!("sse4.2") || !is_x86_feature_detected!("popcnt") {
            return Err(Error::OldProcessor);
        }
        Ok(match choice {
            Choice::Kvm => {
                let mut host = kvm::Host::probe()?;
                if let Err(flaw) = trial::prove(&mut host) {
                    log::warn!("on this host's KVM {flaw}; --engine soft needs no KVM");
                }
                Self::Kvm(host)
            }
            Choice::Auto if kvm::Support::of_host().module.is_some() => {
                Survey::of_host().into_trusted().map_or(Self::Soft, Self::Kvm)
            }
            Choice::Auto | Choice::Soft => Self::Soft,
        })
    }

    pub fn clock_hz(&self) -> u64 {
        match self {
            Self::Soft => SOFT_RATE.hz,
            Self::Kvm(host) => host.rate.hz,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Soft => "soft",
            Self::Kvm(_) => "kvm",
        }
    }

    /// What the machine clock reads at the start.
    pub fn first_tick(&self) -> u64 {
        match self {
            Self::Soft => 0,
            Self::Kvm(host) => host.first_tick(),
        }
    }

    /// The same, as a time.
    pub fn clock_at_start(&self) -> Duration {
        Rate { hz: self.clock_hz() }.duration(self.first_tick())
    }

    /// Whether the same inputs give the same run.
    pub fn is_repeatable(&self) -> bool {
        matches!(self, Self::Soft)
    }

    /// Whether exact events may be left to the host's counters, which overcount and skid.
    pub fn uses_host_counters(&self) -> bool {
        matches!(self, Self::Kvm(host) if !host.backing.hardware.is_empty())
    }

    /// What Linux must be told about the host, which the model hides from it.
    pub fn linux_arguments(&self, model: vpmu::Model) -> &'static str {
        let Self::Kvm(host) = self else { return "" };
        // AMD's SYSRET can leave SS unusable, which 32-bit code does not survive. Linux allows for
        // that only on a processor that says it is AMD's. Without the vDSO such code uses INT 0x80.
        let hides_amd = host.support.is_svm() && model.vendor() == vpmu::Vendor::Intel;
        // A kernel without ACPI or TSC deadlines starts on the 8254, and its `check_timer` panics
        // if a busy host has merged a few ticks.
        match (hides_amd, host.tsc_deadline) {
            (false, true) => "",
            (false, false) => " no_timer_check",
            (true, true) => " vdso32=0",
            (true, false) => " vdso32=0 no_timer_check",
        }
    }

    /// Runs the machine to its end. With `report`, tells the user how that went.
    pub fn run(self, machine: Machine, report: bool, gdb: Option<&mut gdb::Server>) -> Outcome {
        let Machine { pmu, cpus, seed, .. } = machine;
        let mut identity = Identity::new(pmu, cpus, self.clock_hz());
        if let Self::Kvm(host) = &self {
            (identity.immunity, identity.tsc_deadline) = (Immunity::of_host(), host.tsc_deadline);
        }
        if let Some(warning) = identity.immunity.warning(pmu.model().vendor()) {
            log::warn!("{warning}");
        }
        let journal = Arc::new(Journal::default());
        let processor = |number| {
            let mut processor = Processor::new(&identity, number, journal.clone());
            processor.pmu.seed(seed.stream(Stream::Skid(number)).u64(..));
            if let Some(timeline) = &machine.timeline {
                processor.start_tracing(Tracer::new(timeline.clone(), number));
            }
            processor
        };
        let mut processors: Vec<_> = (0..cpus).map(processor).collect();
        let mut stats = Stats::default();
        let outcome = match self {
            Self::Soft => {
                run_soft(machine, &mut processors, report.then_some(&journal), gdb, &mut stats)
            }
            Self::Kvm(host) => kvm::Pace::from_environment()
                .and_then(|pace| {
                    host.run(machine, &mut processors, journal.clone(), pace, &mut stats)
                })
                .unwrap_or_else(failure),
        };
        if report {
            stats.pmis = processors.iter().map(|processor| processor.pmis).sum();
            stats.uses = journal.uses();
            host::tell(stats.to_string().trim_end());
        }
        outcome
    }
}

fn failure(error: kvm::Error) -> Outcome {
    Outcome::Failure(Error::Kvm(error).to_string())
}

/// `--engine soft`. Sources are noted only in a `journal` that will be read.
fn run_soft(
    Machine { memory, mut board, entry, cpus, control, sandbox, seed, .. }: Machine,
    processors: &mut [Processor],
    journal: Option<&Journal>,
    gdb: Option<&mut gdb::Server>,
    stats: &mut Stats,
) -> Outcome {
    let start = Instant::now();
    let mut soft = Soft::new(memory.clone(), cpus, control, SOFT_RATE, false, seed);
    soft.set_state(0, &entry);
    if let Err(outcome) = sandbox.enter() {
        return outcome;
    }
    let watch = &mut |_, pmu: &Pmu| {
        if let Some(journal) = journal {
            pmu.armed().for_each(|armed| journal.record(&armed, Source::SoftwareCpu));
        }
    };
    let mut parts = Parts { board: &mut board, processors, watch };
    let ended = match gdb {
        Some(gdb) => gdb.debug(&mut Debuggee { soft: &mut soft, parts }).map(drop),
        None => soft.run(&mut parts, u64::MAX),
    };
    (stats.soft_time, stats.soft_instructions) = (start.elapsed(), soft.instructions);
    soft.tell_digest(&memory, cpus);
    ended.expect_err("the clock does not run out")
}

/// How the machine has ended, if it has.
#[inline]
fn take_outcome(board: &mut Board, control: &Control) -> Option<Outcome> {
    board.take_outcome().or_else(|| control.stopping().then(|| control.take_outcome()).flatten())
}
