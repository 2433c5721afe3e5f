//! When the machine runs on KVM, and when on the software CPU.
//!
//! It is wholly on one or the other. Between runs on KVM the processors' state is in the software
//! CPU, which runs either one instruction for KVM or all of them for as long as a PMU needs.

use std::convert::Infallible;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use vpmu::Pmu;

use super::error::Error;
use super::forced::ForcedMoves;
use super::journal::Journal;
use super::kvm::{End, Kvm, Order, Report};
use super::processor::Processor;
use super::rate::Rate;
use super::soft::{Parts, Soft};
use super::stats::KvmStats;
use super::stop::Stop;
use crate::devices::Board;
use crate::host::Control;
use crate::trace::Timeline;

/// The machine returns to KVM when it has not needed the software CPU for this much host time.
/// Linux stops a process's counters at each context switch, and a move costs all decoded code.
const DWELL: Duration = Duration::from_millis(50);
/// The guest time between two looks at that.
const SLICE: Duration = Duration::from_millis(1);

/// When the machine moves without being made to by its guest. By default it returns at once.
#[derive(Default)]
pub struct Policy {
    dwell: Duration,
    forced: ForcedMoves,
}

impl Policy {
    pub fn from_environment() -> Result<Self, Error> {
        Ok(Self { dwell: DWELL, forced: ForcedMoves::from_environment()? })
    }
}

pub struct Mover {
    pub kvm: Kvm,
    pub policy: Policy,
    pub rate: Rate,
    pub control: Control,
    pub journal: Arc<Journal>,
    pub timeline: Option<Timeline>,
    pub progress: Progress,
}

/// What lasts from one call of [`Mover::run`] to the next.
#[derive(Default)]
pub struct Progress {
    pub stats: KvmStats,
    /// A vCPU has asked for a move, which has yet to be made.
    asked_to_move: bool,
    on_software_cpu: bool,
    /// The software CPU's count of stores when KVM last ran.
    stores: u64,
}

impl Mover {
    pub fn run(
        &mut self,
        soft: &mut Soft,
        board: &Mutex<Board>,
        processors: &mut Vec<Processor>,
    ) -> Result<Infallible, Stop> {
        let mut steps = Vec::new();
        let mut forced_cycles = None;
        loop {
            let mut locked = board.lock().unwrap();
            let mut parts = Parts { board: &mut locked, processors, watch: &mut |_, _| {} };
            for (number, interrupt) in steps {
                self.progress.stats.steps += 1;
                soft.step(&mut parts, number, interrupt)?;
            }
            Stop::take(parts.board, &self.control)?;
            if mem::take(&mut self.progress.asked_to_move)
                || self.progress.on_software_cpu
                || !self.can_run_on_kvm(soft, &mut parts)
            {
                self.on_software_cpu(soft, parts, forced_cycles)?;
            }
            drop(locked);

            let has_moved = self.progress.stats.moves_to_soft > 0;
            let round = self.policy.forced.next_round(self.rate).filter(|_| has_moved);
            forced_cycles = round.map(|(_, cycles)| cycles);
            steps = self.on_kvm(soft, processors, round.map(|(ticks, _)| ticks))?;
        }
    }

    /// Gives the processors that need one step, each with any interrupt that must come first.
    fn on_kvm(
        &mut self,
        soft: &mut Soft,
        processors: &mut Vec<Processor>,
        mut move_after: Option<u64>,
    ) -> Result<Vec<(usize, Option<u8>)>, Stop> {
        let Progress { stats, asked_to_move, stores, .. } = &mut self.progress;
        if mem::replace(stores, soft.stores) != soft.stores {
            let start = Instant::now();
            self.kvm.forget_page_tables()?;
            stats.flush_time += start.elapsed();
        }
        self.kvm.set_clock(soft.now)?;
        let start = Instant::now();
        let reports = self.kvm.run(processors.drain(..).map(|processor| Order {
            state: soft.state(processor.number),
            processor,
            move_after: move_after.take(),
        }));
        let time = reports[0].time;

        let (mut steps, mut ended) = (Vec::new(), None);
        for Report { processor, saved, need, exits, .. } in reports {
            let number = processor.number;
            processors.push(processor);
            stats.exits += exits;
            *asked_to_move |= need.stay;
            match saved {
                Ok(saved) => {
                    soft.set_state(number, &saved.state);
                    if need.step || saved.interrupt.is_some() {
                        steps.push((number, saved.interrupt));
                    }
                }
                Err(End::Machine(outcome)) => ended = ended.or(Some(Stop::Ended(outcome))),
                Err(End::Kvm(error)) => ended = ended.or(Some(error.into())),
            }
        }
        soft.now = self.kvm.now();
        soft.forget_code();
        stats.time += time;
        stats.move_time += start.elapsed() - time;
        ended.map_or(Ok(steps), Err)
    }

    /// Moves there, and back again unless the machine stops first.
    fn on_software_cpu(
        &mut self,
        soft: &mut Soft,
        Parts { board, processors, .. }: Parts,
        forced_cycles: Option<u64>,
    ) -> Result<(), Stop> {
        if !mem::replace(&mut self.progress.on_software_cpu, true) {
            let stats = &mut self.progress.stats;
            stats.moves_to_soft += 1;
            stats.first_move.get_or_insert(stats.time);
            self.trace_move(soft, "soft");
        }
        processors.iter().for_each(|processor| self.journal.record_exact(&processor.pmu));
        let (slice, dwell) = match forced_cycles {
            Some(cycles) => (cycles, Duration::ZERO),
            None => (self.rate.ticks(SLICE), self.policy.dwell),
        };
        let mut last_needed = Instant::now();
        loop {
            let mut needed = false;
            let watch = &mut |number: usize, pmu: &Pmu| {
                self.journal.record_exact(pmu);
                needed = needed || !self.kvm.can_count(number, pmu);
            };
            let mut parts = Parts { board, processors, watch };
            soft.run(&mut parts, soft.now + slice)?;
            if !self.can_run_on_kvm(soft, &mut parts) || needed {
                last_needed = Instant::now();
            } else if last_needed.elapsed() >= dwell {
                break;
            }
        }
        if forced_cycles.is_some() {
            self.policy.forced.finish_round();
        }
        self.progress.on_software_cpu = false;
        self.progress.stats.moves_to_kvm += 1;
        self.trace_move(soft, "kvm");
        Ok(())
    }

    fn can_run_on_kvm(&self, soft: &Soft, parts: &mut Parts) -> bool {
        parts.processors.iter().all(|processor| {
            let number = processor.number;
            self.kvm.can_run(processor, &soft.state(number), parts.board.apic(number))
        })
    }

    fn trace_move(&self, soft: &Soft, engine: &str) {
        if let Some(timeline) = &self.timeline {
            timeline.moved(soft.now, engine);
        }
    }
}
