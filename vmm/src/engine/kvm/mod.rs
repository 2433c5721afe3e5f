//! Running the machine on KVM, and on the software CPU whenever KVM and the host fall short.
//!
//! The machine is wholly on one or the other. On KVM each vCPU has a thread, and the first one's
//! is the caller's, which also runs the software CPU. Any vCPU can make them all hand their
//! processors back, either for one instruction or for as long as its PMU needs.

mod clock;
mod error;
mod fd;
mod forced;
mod probe;
mod rdpmc;
mod shared;
mod signal;
mod state;
mod vcpu;
mod vm;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use vpmu::Pmu;
use x86::{Efer, Shadow, State};

use super::counters::{Backing, Source};
use super::journal::Journal;
use super::processor::Processor;
use super::soft::{Parts, Soft};
use super::stats::{KvmStats, Stats};
use super::{Machine, failure};
use crate::devices::Board;
use crate::outcome::Outcome;
use crate::trace::Timeline;
use clock::Clock;
use error::During;
pub use error::Error;
use fd::Fd;
use forced::ForcedMoves;
pub use probe::Host;
use rdpmc::Patches;
use shared::{Devices, Shared};
use signal::Kicker;
use vcpu::{Order, Report, Vcpu};
pub use vm::Support;
use vm::Vm;

/// The machine returns to KVM when it has not needed the software CPU for this much host time.
/// Linux stops a process's counters at each context switch, and a move costs all decoded code.
const DWELL: Duration = Duration::from_millis(50);
/// The guest time between two looks at that.
const SLICE: Duration = Duration::from_millis(1);

/// When the machine moves without being made to by its guest.
#[derive(Default)]
pub struct Pace {
    dwell: Duration,
    forced: ForcedMoves,
}

impl Pace {
    pub fn from_environment() -> Result<Self, Error> {
        Ok(Self { dwell: DWELL, forced: ForcedMoves::from_environment()? })
    }
}

impl Host {
    /// What the machine clock reads at the start.
    pub fn first_tick(&self) -> u64 {
        if self.adjustable_tsc { 0 } else { clock::host_tsc() }
    }

    pub(super) fn run(
        &self,
        Machine { memory, board, entry, cpus, control, sandbox, seed, timeline, .. }: Machine,
        processors: &mut Vec<Processor>,
        journal: Arc<Journal>,
        Pace { dwell, forced }: Pace,
        stats: &mut Stats,
    ) -> Result<Outcome, Error> {
        let vm = Vm::new(&self.kvm, memory.clone())?;
        let create = |processor: &Processor| vm.create_vcpu(processor.number, &processor.cpuid);
        let mut fds = processors.iter().map(create).collect::<Result<Vec<_>, _>>()?.into_iter();

        let kickers: Arc<[Kicker]> = (0..cpus).map(|_| Kicker::default()).collect();
        let for_events = kickers.clone();
        control.on_wake(move || for_events[0].kick());
        let mut soft = Soft::new(memory.clone(), cpus, control.clone(), self.rate, true, seed);
        soft.set_state(0, &entry);
        let shared = &Shared {
            devices: Mutex::new(Devices {
                board,
                clock: Clock::new(self.rate, self.adjustable_tsc),
            }),
            support: self.support,
            rate: self.rate,
            adjustable_tsc: self.adjustable_tsc,
            tsc_deadline: self.tsc_deadline,
            control,
            journal,
            patches: Patches::new(memory),
            kickers,
            pmu_in_use: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
        };

        let first =
            Vcpu::new(0, fds.next().expect("there is a CPU"), shared, self.backing.clone())?;
        thread::scope(|scope| {
            let spawn =
                |(number, fd)| Worker::spawn(scope, number, fd, shared, self.backing.clone());
            let mut mover = Mover {
                vm: &vm,
                shared,
                first,
                workers: (1..).zip(fds).map(spawn).collect::<Result<_, _>>()?,
                soft,
                processors,
                backings: vec![self.backing.clone(); cpus],
                dwell,
                forced,
                timeline,
                stats: KvmStats::default(),
                soft_time: Duration::ZERO,
            };
            let _unwinding = Leave(shared, 0);
            let Err(outcome) = sandbox.enter().and_then(|()| mover.run());
            (stats.soft_time, stats.soft_instructions) = (mover.soft_time, mover.soft.instructions);
            stats.kvm = Some(mover.stats);
            Ok(outcome)
        })
    }
}

/// Stops the other vCPUs when a thread ends, so that a panic does not become a hang.
struct Leave<'a>(&'a Shared, usize);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

/// The thread of any vCPU but the first. It ends when this is dropped.
struct Worker {
    orders: Sender<Order>,
    reports: Receiver<Report>,
}

impl Worker {
    fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        number: usize,
        fd: Fd,
        shared: &'scope Shared,
        backing: Backing,
    ) -> Result<Self, Error> {
        let ((orders, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let (started, start) = mpsc::channel();
        let work = move || match Vcpu::new(number, fd, shared, backing) {
            Ok(mut vcpu) => {
                drop(started);
                let _unwinding = Leave(shared, number);
                _ = inbox.iter().try_for_each(|order| outbox.send(vcpu.run(order)).map_err(drop));
            }
            Err(error) => _ = started.send(error),
        };
        let thread = thread::Builder::new().name(format!("vcpu {number}"));
        thread.spawn_scoped(scope, work).during("starting a thread")?;
        start.recv().map_or(Ok(Self { orders, reports }), Err)
    }
}

/// Passes the processors to and fro. Between runs on KVM their state is in the software CPU.
struct Mover<'a> {
    vm: &'a Vm,
    shared: &'a Shared,
    first: Vcpu<'a>,
    workers: Vec<Worker>,
    soft: Soft,
    processors: &'a mut Vec<Processor>,
    /// What the host can still count for each processor.
    backings: Vec<Backing>,
    dwell: Duration,
    forced: ForcedMoves,
    timeline: Option<Timeline>,
    stats: KvmStats,
    soft_time: Duration,
}

/// What is left for the software CPU when the vCPUs have stopped.
#[derive(Default)]
struct Work {
    /// The processors that need one step, each with any interrupt that must come first.
    steps: Vec<(usize, Option<u8>)>,
    stay: bool,
}

impl Mover<'_> {
    fn run(&mut self) -> Result<std::convert::Infallible, Outcome> {
        loop {
            let has_moved = self.stats.moves_to_soft > 0;
            let round = self.forced.next_round(self.shared.rate).filter(|_| has_moved);
            let work = self.on_kvm(round.map(|(on_kvm, _)| on_kvm))?;

            let (start, stores) = (Instant::now(), self.soft.stores);
            let moved = self.on_software_cpu(&work, round.map(|(_, on_software)| on_software));
            self.soft_time += start.elapsed();
            if moved? {
                self.stats.moves_to_kvm += 1;
                self.trace_move("kvm");
            }
            if self.shared.support.shadow_mmu && self.soft.stores != stores {
                let start = Instant::now();
                self.vm.flush_shadow_mmu().map_err(failure)?;
                self.stats.flush_time += start.elapsed();
            }
        }
    }

    fn on_kvm(&mut self, move_after: Option<u64>) -> Result<Work, Outcome> {
        self.shared.devices().clock.resume(self.soft.now).map_err(failure)?;
        let start = Instant::now();
        self.shared.leaving.store(false, SeqCst);
        let mut orders = self.processors.drain(..).map(|processor| Order {
            state: self.soft.state(processor.number),
            processor,
            move_after: None,
        });
        let order = Order { move_after, ..orders.next().expect("there is a CPU") };
        for (worker, order) in self.workers.iter().zip(orders) {
            worker.orders.send(order).expect("a vCPU's thread has panicked");
        }
        let first = self.first.run(order);
        let time = first.time;
        let others = self.workers.iter().map(|worker| worker.reports.recv());
        let others = others.map(|report| report.expect("a vCPU's thread has panicked"));

        let (mut work, mut ended) = (Work::default(), None);
        for Report { processor, saved, need, backing, exits, .. } in
            [first].into_iter().chain(others)
        {
            let number = processor.number;
            self.processors.push(processor);
            self.backings[number] = backing;
            self.stats.exits += exits;
            work.stay |= need.stay;
            match saved {
                Ok(saved) => {
                    self.soft.set_state(number, &saved.state);
                    if need.step || saved.interrupt.is_some() {
                        work.steps.push((number, saved.interrupt));
                    }
                }
                Err(outcome) => ended = ended.or(Some(outcome)),
            }
        }
        self.soft.now = self.shared.devices().clock.now();
        self.soft.forget_code();
        self.stats.time += time;
        self.stats.move_time += start.elapsed() - time;
        ended.map_or(Ok(work), Err)
    }

    /// Says whether the machine moved there, and did not only take steps.
    fn on_software_cpu(&mut self, work: &Work, forced: Option<u64>) -> Result<bool, Outcome> {
        let mut devices = self.shared.devices.lock().unwrap();
        let board = &mut devices.board;
        for &(number, interrupt) in &work.steps {
            self.stats.steps += 1;
            let mut parts = Parts { board, processors: self.processors, watch: &mut |_, _| {} };
            self.soft.step(&mut parts, number, interrupt)?;
        }
        if !work.stay && !self.needs_software_cpu(board) {
            return Ok(false);
        }

        self.stats.moves_to_soft += 1;
        self.trace_move("soft");
        self.stats.first_move.get_or_insert(self.stats.time);
        let journal = &self.shared.journal;
        let record =
            |pmu: &Pmu| pmu.armed().for_each(|armed| journal.record(&armed, Source::SoftwareCpu));
        self.processors.iter().for_each(|processor| record(&processor.pmu));
        let (slice, dwell) = match forced {
            Some(cycles) => (cycles, Duration::ZERO),
            None => (self.shared.rate.ticks(SLICE), self.dwell),
        };
        let mut last_needed = Instant::now();
        loop {
            let mut needed = false;
            let watch = &mut |number: usize, pmu: &Pmu| {
                record(pmu);
                needed = needed || !self.backings[number].covers(pmu);
            };
            let until = self.soft.now + slice;
            self.soft.run(&mut Parts { board, processors: self.processors, watch }, until)?;
            if needed || self.needs_software_cpu(board) {
                last_needed = Instant::now();
            } else if last_needed.elapsed() >= dwell {
                break;
            }
        }
        if forced.is_some() {
            self.forced.finish_round();
        }
        Ok(true)
    }

    fn trace_move(&self, engine: &str) {
        if let Some(timeline) = &self.timeline {
            timeline.moved(self.soft.now, engine);
        }
    }

    fn needs_software_cpu(&mut self, board: &mut Board) -> bool {
        self.processors.iter().zip(&self.backings).any(|(processor, backing)| {
            let State { rflags, system, .. } = self.soft.state(processor.number);
            !backing.covers(&processor.pmu)
                || processor.uses_pmu && !system.efer.has(Efer::LMA)
                || processor.tsc_adjust != 0 && !self.shared.adjustable_tsc
                || board.apic(processor.number).awaits_tsc_deadline() && !self.shared.tsc_deadline
                // KVM cannot be given the trap that a shadow holds back, and without it VMX
                // refuses the entry (Intel SDM, "Checks on Guest Non-Register State").
                || system.shadow != Shadow::None && state::may_trap(rflags, system.dr7)
        })
    }
}
