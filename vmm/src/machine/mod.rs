//! The owner of a machine's memory, devices and processors. It runs them until something stops it,
//! and can then go on, or be saved.

mod inspect;
mod snapshot;

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use vpmu::Pmu;
use x86::State;

use crate::devices::{ApicKind, Board, BoardConfig, PciFunction};
use crate::engine::isa::InstructionSet;
use crate::engine::journal::Journal;
use crate::engine::kvm::Kvm;
use crate::engine::mover::{Mover, Policy};
use crate::engine::processor::Processor;
use crate::engine::rate::Rate;
use crate::engine::soft::TimingSettings;
use crate::engine::soft::{Parts, Soft};
use crate::engine::{self, Engine, Stop};
use crate::host::{Console, Control};
use crate::memory::Ram;
use crate::profile::Profiler;
use crate::seed::{Seed, Stream};
use crate::trace::{Timeline, Tracer};
pub use inspect::Activity;
pub use snapshot::Snapshot;

/// All that a guest can tell of the machine, besides its memory and its engine.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub pmu: vpmu::Config,
    pub timing: TimingSettings,
    /// No more than the engine can run.
    pub isa: InstructionSet,
    pub cpus: usize,
    pub seed: Seed,
    /// What the RTC says when the machine clock reads zero.
    pub date: SystemTime,
}

/// How it is joined to the host.
pub struct Wiring {
    pub console: Box<dyn Console>,
    pub control: Control,
    pub timeline: Option<Timeline>,
    pub moves: Policy,
    /// Note the source of each counter's counts even where there is only one, at some cost.
    pub notes_sources: bool,
}

pub struct Machine {
    /// Under `--engine kvm`.
    mover: Option<Mover>,
    /// It holds the processors' registers and the machine clock whenever the machine stands still.
    soft: Soft,
    processors: Vec<Processor>,
    board: Arc<Mutex<Board>>,
    ram: Ram,
    /// The devices that appear when init is ready.
    unplugged: Vec<Box<dyn PciFunction>>,
    journal: Arc<Journal>,
    notes_sources: bool,
    timeline: Option<Timeline>,
    restored_instructions: u64,
}

impl Machine {
    /// Follow it with [`Self::start_at`] or [`Self::restore`].
    pub fn new(
        config: &Config,
        engine: &Engine,
        ram: Ram,
        wiring: Wiring,
    ) -> Result<Self, engine::Error> {
        let Config { pmu, timing, isa, cpus, seed, date } = *config;
        let Wiring { console, control, timeline, moves, notes_sources } = wiring;
        let (identity, rate) = (engine.identity(pmu, isa, cpus), Rate { hz: engine.clock_hz() });
        let journal = Arc::new(Journal::default());
        let processor = |number| {
            let mut processor = Processor::new(&identity, number, journal.clone());
            processor.pmu.seed(seed.stream(Stream::Skid(number)).u64(..));
            if let Some(timeline) = &timeline {
                processor.start_tracing(Tracer::new(timeline.clone(), number));
            }
            processor
        };
        let processors: Vec<_> = (0..cpus).map(processor).collect();
        let apic = ApicKind {
            pmi_masks_lvt: pmu.model().pmi_masks_lvtpc(),
            extended: identity.pmu.has_ibs(),
        };
        let devices = BoardConfig { cpus, clock_hz: rate.hz, date, apic };
        let board = Arc::new(Mutex::new(Board::new(&devices, ram.dma().clone(), console)));
        let real_idle = !engine.is_repeatable();
        let soft = Soft::new(
            ram.memory().clone(),
            &identity,
            timing,
            control.clone(),
            rate,
            real_idle,
            seed,
        );
        let mover = match engine {
            Engine::Soft => None,
            Engine::Kvm(host) => Some(Mover {
                kvm: Kvm::new(
                    host,
                    ram.memory(),
                    board.clone(),
                    &processors,
                    control.clone(),
                    journal.clone(),
                )?,
                policy: moves,
                rate,
                control,
                journal: journal.clone(),
                timeline: timeline.clone(),
                progress: Default::default(),
            }),
        };
        Ok(Self {
            mover,
            soft,
            processors,
            board,
            ram,
            unplugged: Vec::new(),
            journal,
            notes_sources,
            timeline,
            restored_instructions: 0,
        })
    }

    /// Sets the state of the boot processor.
    pub fn start_at(&mut self, entry: &State) {
        self.soft.set_state(0, entry);
    }

    pub fn plug(&mut self, device: Box<dyn PciFunction>) {
        self.board().plug(device);
    }

    /// Keeps a device out of the boot, which is then the same with any devices or none.
    pub fn plug_when_ready(&mut self, device: Box<dyn PciFunction>) {
        self.unplugged.push(device);
    }

    /// Has the command counted, which needs the software CPU.
    pub fn attach(&mut self, profiler: Profiler) {
        (self.soft.profiler, self.soft.timing.serves_baselines) = (Some(profiler.into()), true);
    }

    pub fn take_profiler(&mut self) -> Option<Box<Profiler>> {
        self.soft.profiler.take()
    }

    pub fn run(&mut self) -> Stop {
        let stop = match &mut self.mover {
            Some(mover) => {
                let Err(stop) = mover.run(&mut self.soft, &self.board, &mut self.processors);
                stop
            }
            None => {
                let journal = self.notes_sources.then_some(&self.journal);
                let watch = &mut |_, pmu: &Pmu| journal.iter().for_each(|it| it.record_exact(pmu));
                let board = &mut self.board.lock().unwrap();
                let mut parts = Parts { board, processors: &mut self.processors, watch };
                self.soft.run(&mut parts, u64::MAX).expect_err("the clock does not run out")
            }
        };
        if stop == Stop::Ready {
            // A guest can see stale entries of a TLB, and a restored machine would have none.
            self.soft.restore(&self.soft.save(self.processors.len()));
            self.plug_the_rest();
        }
        stop
    }

    fn plug_the_rest(&mut self) {
        mem::take(&mut self.unplugged).into_iter().for_each(|device| self.plug(device));
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap()
    }
}
