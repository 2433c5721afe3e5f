//! Running the machine on the software CPU.
//!
//! The processors take turns on one thread. The machine clock advances by the cycles of whichever
//! runs, so no processor sees it go back. Every decision here depends on that clock and never on
//! the host's, so only input that arrives live can alter a run.

mod nested;
mod onlooker;
mod pace;
mod report;
mod saved;
mod timed;
mod translation;
mod trials;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use softcpu::{Cpu, Exit, Limits, MissingInstruction, Reply, Request};
use timing::Incident;
use vm_memory::GuestMemoryMmap;
use vpmu::{Demand, Pmu};
use x86::{Msr, Physical, State, Vector};

use super::cpuid::Identity;
use super::processor::{PmuWrite, Processor};
use super::rate::Rate;
use super::stop::Stop;
use crate::devices::Board;
use crate::host::Control;
use crate::outcome::Outcome;
use crate::profile::Profiler;
use crate::seed::{Seed, Stream};
use nested::Nesting;
use pace::Pace;
use report::View;
pub use saved::Saved;
use timed::Timing;
pub use timed::{Rule, Settings as TimingSettings};
use trials::Trials;

/// The most cycles in a turn, when another processor wants to run. The seed chooses how many.
const LONGEST_TURN: u64 = 100_000;
/// The time of some hundreds of faults with no instruction between them. No counter counts it.
const FAULT_STORM: u64 = 1 << 16;
/// After this many timers in a row have woken nobody, the machine is taken to be halted for good.
const FRUITLESS_TIMERS: u32 = 1000;
/// How often such a machine is looked at again.
const DOZE: Duration = Duration::from_millis(50);

const MISSING_KEPT: usize = 16;

/// A time that is a century away. Skipping to it would leave the clock no room.
const NEVER: u64 = 1 << 63;

/// The machine, while the software CPU runs it.
pub struct Parts<'a> {
    pub board: &'a mut Board,
    pub processors: &'a mut [Processor],
    /// Called with a processor's number and PMU, when the guest has just written to it.
    pub watch: &'a mut dyn FnMut(usize, &Pmu),
}

pub struct Soft {
    pub cpu: Cpu,
    control: Control,
    rate: Rate,
    /// Idle time passes on the host too, even with nobody typing.
    real_idle: bool,
    /// The machine clock.
    pub now: u64,
    pub instructions: u64,
    /// Instructions that wrote memory.
    pub stores: u64,
    /// The processor that ran last.
    pub current: usize,
    turn_end: u64,
    turns: Rng,
    /// For RDRAND and RDSEED.
    random: Rng,
    /// A bit for each processor that may have something to do.
    awake: u64,
    fruitless_timers: u32,
    pace: Pace,
    pub timing: Timing,
    /// Under `vmm stat`.
    pub profiler: Option<Box<Profiler>>,
    /// Under `--nested`.
    pub nesting: Option<Nesting>,
    /// For each processor.
    trials: Vec<Trials>,
    /// The demand of a run that a debugger has stopped.
    suspended: Option<Demand>,
    /// The last few instructions that raised #UD for want of an extension, newest first.
    pub missing: VecDeque<MissingInstruction>,
    /// The host's time that it has taken.
    pub time: Duration,
}

impl Soft {
    pub fn new(
        memory: GuestMemoryMmap,
        &Identity { pmu, isa, cpus, .. }: &Identity,
        timing: TimingSettings,
        control: Control,
        rate: Rate,
        real_idle: bool,
        seed: Seed,
    ) -> Self {
        let mut cpu = Cpu::new(memory, cpus);
        cpu.set_features(isa.features);
        if isa.cpuid_faulting {
            cpu.offer_cpuid_faulting();
        }
        translation::enable(&mut cpu);
        Self {
            cpu,
            control,
            rate,
            real_idle,
            now: 0,
            instructions: 0,
            stores: 0,
            current: 0,
            turn_end: 0,
            turns: seed.stream(Stream::Turns),
            // A run on the host's time does not replay, so its numbers need not repeat either.
            random: if real_idle { Rng::new() } else { seed.stream(Stream::Instructions) },
            awake: 0,
            fruitless_timers: 0,
            pace: Pace::default(),
            timing: Timing::new(timing, pmu, cpus),
            profiler: None,
            nesting: isa.is_nested().then(Nesting::default),
            trials: vec![Trials::default(); cpus],
            suspended: None,
            missing: VecDeque::new(),
            time: Duration::ZERO,
        }
    }

    pub fn state(&self, number: usize) -> State {
        self.cpu.state_of(number)
    }

    pub fn set_state(&mut self, number: usize, state: &State) {
        self.select(number);
        self.cpu.set_state(state);
        self.awake |= 1 << number;
    }

    /// Runs until the machine clock reaches `until`. The error is a stop before that.
    ///
    /// A debugger's trap within a run only suspends it. The clock, the PMU and the board hear of that
    /// run when it is over, as they would have without the debugger.
    pub fn run(&mut self, parts: &mut Parts, until: u64) -> Result<(), Stop> {
        let start = Instant::now();
        let result = self.resume(parts).and_then(|()| {
            while self.advance(parts, until)? {}
            Ok(())
        });
        self.time += start.elapsed();
        result
    }

    fn resume(&mut self, parts: &mut Parts) -> Result<(), Stop> {
        let Some(demand) = self.suspended.take() else { return Ok(()) };
        let exit = self.cpu.resume(timed::observer(&mut self.timing.processor()));
        self.conclude(parts, exit, &demand)
    }

    /// One run of one processor, or one idle spell. False once the clock has reached `until`.
    #[inline(always)]
    fn advance(&mut self, parts: &mut Parts, until: u64) -> Result<bool, Stop> {
        let deadline = self.attend(parts.board)?;
        if self.now >= until {
            return Ok(false);
        }
        if self.awake == 0 {
            self.idle(parts.board, deadline, until);
            return Ok(true);
        }
        self.choose_processor();
        let alarm = if self.nesting.is_some() { self.attend_to_nested(parts) } else { None };
        let skidding = parts.processors[self.current].pmu.is_skidding();
        let Some(interrupt_window) = self.deliver_events(parts.board, skidding) else {
            self.awake &= !(1 << self.current);
            if let (Some(nesting), Some(alarm)) = (&mut self.nesting, alarm) {
                nesting.wake_at(self.current, alarm);
            }
            return Ok(true);
        };
        self.fruitless_timers = 0;
        let others = self.awake != 1 << self.current;
        let turn_end = if others { self.turn_end } else { u64::MAX };
        let end = deadline.into_iter().chain(alarm).fold(until.min(turn_end), u64::min);
        let cycles = Limits::cycles(end.saturating_sub(self.now).max(1));
        self.execute(parts, Limits { interrupt_window, yield_on_pause: others, ..cycles })?;
        Ok(true)
    }

    fn select(&mut self, number: usize) {
        self.cpu.select(number);
        self.current = number;
    }

    /// Lets the board and the host have their say, and gives the time of the next timer.
    fn attend(&mut self, board: &mut Board) -> Result<Option<u64>, Stop> {
        for range in board.take_written() {
            self.cpu.memory_changed(Physical(range.start)..Physical(range.end));
        }
        Stop::take(board, &self.control)?;
        let mut deadline = board.next_deadline();
        if self.control.take_input() || deadline.is_some_and(|deadline| deadline <= self.now) {
            board.advance(self.now);
            deadline = board.next_deadline();
        }
        self.awake |= board.take_woken();
        if let Some(nesting) = &mut self.nesting {
            self.awake |= nesting.take_woken(self.now);
            deadline = nesting.earlier_of(deadline);
        }
        Ok(deadline)
    }

    /// Passes the time until the next timer, or until input arrives.
    fn idle(&mut self, board: &mut Board, deadline: Option<u64>, until: u64) {
        self.fruitless_timers = self.fruitless_timers.saturating_add(1);
        let for_good = self.fruitless_timers > FRUITLESS_TIMERS;
        let earliest = if for_good { self.now.saturating_add(self.rate.ticks(DOZE)) } else { 0 };
        let end = deadline.unwrap_or(u64::MAX).max(earliest).min(until);
        if end >= NEVER {
            return self.control.wait(None);
        }
        let spell = self.rate.duration(end.saturating_sub(self.now));
        if for_good || self.real_idle || self.control.paced() {
            let start = Instant::now();
            self.control.wait(Some(spell));
            if self.control.take_input() {
                self.now = self.now.saturating_add(self.rate.ticks(start.elapsed())).min(end);
                return board.advance(self.now);
            }
        } else if let Some(rest) = self.pace.rest_before(spell) {
            self.control.wait(Some(rest));
        }
        self.now = end;
    }

    /// Goes round the processors that are awake.
    fn choose_processor(&mut self) {
        if self.now < self.turn_end && self.awake & 1 << self.current != 0 {
            return;
        }
        let first = self.current as u32 + 1;
        let next = (first + self.awake.rotate_right(first).trailing_zeros()) % u64::BITS;
        if next as usize != self.current {
            self.select(next as usize);
        }
        self.turn_end = self.now.saturating_add(self.turns.u64(1..=LONGEST_TURN));
    }

    /// Gives the processor what its APIC has for it. The result says whether an interrupt is still
    /// waiting, or is `None` if the processor has nothing to do.
    fn deliver_events(&mut self, board: &mut Board, skidding: bool) -> Option<bool> {
        let apic = board.apic(self.current);
        if apic.waits_for_start_up() {
            return None;
        }
        if let Some(vector) = apic.take_start_up() {
            self.cpu.set_state(&State::start_up(vector));
        }
        let nmi = apic.take_nmi();
        if nmi {
            self.cpu.nmi();
            self.timing.note(self.current, Incident::Interrupt);
        }
        // An NMI outranks an interrupt, which gets its chance after the next run.
        let waiting = apic.has_interrupt() && !skidding;
        if waiting && self.cpu.interruptible() {
            if !nmi && let Some(vector) = apic.acknowledge() {
                self.cpu.interrupt(Vector(vector));
                self.timing.note(self.current, Incident::Interrupt);
            }
            return Some(apic.has_interrupt());
        }
        (!self.cpu.halted() || waiting && self.cpu.exits_for_interrupt()).then_some(waiting)
    }

    /// One run of the current processor, as far as `limits` and its PMU allow.
    fn execute(&mut self, parts: &mut Parts, mut limits: Limits) -> Result<(), Stop> {
        let processor = &mut parts.processors[self.current];
        let mut wants_timing = processor.pmu.wants_timing();
        if let Some(profiler) = self.profiler.as_mut().filter(|it| it.counts(self.current)) {
            limits = profiler.begin(self.current, &mut self.cpu, limits);
            wants_timing |= profiler.is_timed();
        }
        let tsc = processor.tsc(self.now);
        self.cpu.set_tsc(tsc);
        if processor.pmu.is_tracing() {
            processor.pmu.sync_trace(&mut View { cpu: &mut self.cpu, tsc });
            processor.pass_on(parts.board.apic(self.current));
        }
        if let Some(mut model) = self.timing.choose(self.current, wants_timing) {
            let (demand, budget) =
                processor.pmu.timed_demand(&mut View { cpu: &mut self.cpu, tsc });
            let limits = model.begin(&mut self.cpu, budget, limits, [self.now, tsc]);
            let exit =
                self.cpu.run_before(model.observer(), &within(limits, &demand, &processor.pmu));
            return self.conclude(parts, exit, &demand);
        }
        let demand = processor.pmu.demand(&mut View { cpu: &mut self.cpu, tsc });
        if let Some(stride) = self.trials[self.current].stride(&demand) {
            let bolder = processor.pmu.demand_on_trial(&mut View { cpu: &mut self.cpu, tsc });
            let limits = Limits { cycles: limits.cycles.min(stride), ..limits };
            let gains = trials::allowance(&bolder).min(limits.cycles) > trials::allowance(&demand);
            if gains && self.cpu.checkpoint() {
                let exit = self.cpu.run(&within(limits, &bolder, &processor.pmu));
                let is_kept = report::try_run(&mut self.cpu, &mut processor.pmu);
                self.trials[self.current].note(is_kept);
                if is_kept {
                    return self.conclude(parts, exit, &bolder);
                }
            }
        }
        let exit = self.cpu.run(&within(limits, &demand, &processor.pmu));
        self.conclude(parts, exit, &demand)
    }

    /// Accounts for a run, and does what its exit asks.
    #[inline(always)]
    fn conclude(&mut self, parts: &mut Parts, mut exit: Exit, demand: &Demand) -> Result<(), Stop> {
        if matches!(exit, Exit::Stopped) && self.profiler.is_none() {
            self.suspended = Some(*demand);
            return self.take_trap();
        }
        let processor = &mut parts.processors[self.current];
        self.account(processor, parts.board, demand);
        if self.cpu.take_fault_storm() {
            self.now = self.now.saturating_add(FAULT_STORM);
        }
        if self.nesting.is_some() {
            self.follow_side(processor, parts.board);
        }
        while let Exit::Request(request) = exit {
            let (reply, write) = self.answer(request, processor, parts.board);
            exit = self.cpu.reply_before(timed::observer(&mut self.timing.processor()), reply);
            self.account(processor, parts.board, demand);
            let wrote_pmu = write.is_some();
            if let Some(write) = write {
                processor.finish_write(write, parts.board.apic(self.current));
                (parts.watch)(self.current, &processor.pmu);
            }
            self.note_request(request, wrote_pmu.then_some(&processor.pmu));
        }
        if processor.pmu.is_skidding() && self.cpu.halted() {
            processor.pmu.halt();
            processor.pass_on(parts.board.apic(self.current));
        }
        if let Some(instruction) = self.cpu.take_missing_instruction() {
            self.note_missing(instruction);
        }
        if exit == Exit::DebugException {
            processor.pmu.debug_exception();
        }
        if self.cpu.must_cross() && self.cross(parts) == Exit::Shutdown {
            exit = Exit::Shutdown;
        }
        match exit {
            Exit::Yield
            | Exit::Halted
            | Exit::Request(_)
            | Exit::Stopped
            | Exit::DebugException => {}
            Exit::Pause => self.turn_end = 0,
            Exit::LongString => {
                let user = self.cpu.is_in_user_mode();
                self.timing.note(self.current, Incident::LongString { user });
            }
            Exit::Shutdown => {
                let (cpu, rip) = (self.current, Some(self.cpu.rip()));
                return Err(Stop::Ended(Outcome::TripleFault { cpu, rip }));
            }
            Exit::Unimplemented { rip, bytes } => {
                return Err(Stop::Ended(Outcome::Failure(format!(
                    "the software CPU cannot run the instruction at {rip:#x}, whose bytes are \
                     {bytes:02x?}; this is a bug in vmm"
                ))));
            }
        }
        self.take_trap()
    }

    /// Tells the timing model and the profiler of a request, with the PMU if it has written to that.
    fn note_request(&mut self, request: Request, written: Option<&Pmu>) {
        let (number, user) = (self.current, self.cpu.is_in_user_mode());
        match (request, written) {
            (Request::Rdpmc { .. }, _) => self.timing.note(number, Incident::Rdpmc { user }),
            (Request::Tsc, _) => self.timing.note(number, Incident::Rdtsc { user }),
            (Request::WriteMsr { msr, .. }, _) if msr == Msr::IA32_PRED_CMD.0 => {
                self.timing.forget_branches(number);
                self.timing.note(number, Incident::Barrier);
            }
            (Request::WriteMsr { msr, value }, Some(pmu)) => {
                self.timing.note(number, Incident::Programming { counts: pmu.wants_timing() });
                self.profiler.iter_mut().for_each(|it| it.note_write(number, msr, value));
            }
            (Request::Cpuid { leaf, subleaf, .. }, _)
                if let Some(profiler) = &mut self.profiler =>
            {
                profiler.note_cpuid(number, &mut self.cpu, leaf, subleaf);
            }
            _ => {}
        }
    }

    #[inline]
    fn take_trap(&mut self) -> Result<(), Stop> {
        let Some(trap) = self.cpu.take_stop() else { return Ok(()) };
        let Some(profiler) = &mut self.profiler else { return Err(Stop::Trapped(trap)) };
        if profiler.note_entry() {
            self.timing.note(self.current, Incident::Call);
        }
        Ok(())
    }

    #[cold]
    fn note_missing(&mut self, instruction: MissingInstruction) {
        self.missing.retain(|old| *old != instruction);
        self.missing.truncate(MISSING_KEPT - 1);
        self.missing.push_front(instruction);
    }

    /// Moves the clock and the PMU on by what has retired.
    fn account(&mut self, processor: &mut Processor, board: &mut Board, demand: &Demand) {
        let retired = self.cpu.take_retired();
        let [kernel, user] = &retired.rings;
        let instructions = kernel.instructions + user.instructions;
        let modelled =
            self.timing.account(self.current, &mut self.cpu, &retired, &mut processor.pmu);
        self.now = self.now.saturating_add(timed::cycles(&retired, modelled.as_deref()));
        if let Some(profiler) = self.profiler.as_mut().filter(|it| it.counts(self.current)) {
            profiler.account(self.current, &mut self.cpu, &retired, &self.timing.milestones);
        }
        self.instructions += instructions;
        self.stores += kernel.stores + user.stores;
        if user.instructions != 0 {
            self.pace.note_progress();
        }
        if let Some(tracer) = &mut processor.tracer {
            tracer.retired(instructions, self.now, self.cpu.rip());
        }
        if demand.counting {
            let mut view = View { cpu: &mut self.cpu, tsc: processor.tsc(self.now) };
            match modelled {
                Some(report) => timed::retire(&retired, &report, &mut processor.pmu, &mut view),
                None => view.report(&retired, &mut processor.pmu),
            }
            self.now = self.now.saturating_add(processor.pmu.take_stall());
            processor.pass_on(board.apic(self.current));
        }
    }

    fn answer(
        &mut self,
        request: Request,
        processor: &mut Processor,
        board: &mut Board,
    ) -> (Reply, Option<PmuWrite>) {
        let (cpu, now) = (self.current, self.now);
        let value_or_fault =
            |value: Option<u64>| value.map_or(Reply::GeneralProtection, Reply::Value);
        let reply = match request {
            Request::PortRead { port, size } => {
                Reply::Value(board.port_read(now, port, size).into())
            }
            Request::PortWrite { port, size, value } => {
                board.port_write(now, port, size, value);
                Reply::Done
            }
            Request::MmioRead { address: Physical(address), size } => {
                let value = board.mmio_read(cpu, now, address, size);
                processor.accessed_mmio(address, false, value, board.apic(cpu));
                Reply::Value(value)
            }
            Request::MmioWrite { address: Physical(address), size, value } => {
                board.mmio_write(cpu, now, address, size, value);
                processor.accessed_mmio(address, true, value, board.apic(cpu));
                Reply::Done
            }
            Request::ReadMsr { msr } => {
                value_or_fault(processor.read_msr(msr, board.apic(cpu), now).ok())
            }
            Request::WriteMsr { msr, value } => {
                match processor.write_msr(msr, value, board.apic(cpu), now) {
                    Ok(write) => return (Reply::Done, write),
                    Err(_) => Reply::GeneralProtection,
                }
            }
            Request::Rdpmc { counter } => value_or_fault(processor.rdpmc(counter)),
            Request::Cpuid { leaf, subleaf, osxsave, xcr0 } => {
                Reply::Cpuid(processor.cpuid.answer(leaf, subleaf, osxsave, xcr0))
            }
            Request::Tsc => Reply::Value(processor.tsc(now)),
            Request::Random => {
                let fixed = self.profiler.as_mut().and_then(|it| it.random(cpu, &self.cpu));
                Reply::Value(fixed.unwrap_or_else(|| self.random.u64(..)))
            }
            Request::ReadCr8 => Reply::Value(board.apic(cpu).cr8().into()),
            Request::WriteCr8 { value } => {
                board.apic(cpu).set_cr8(value);
                Reply::Done
            }
        };
        (reply, None)
    }
}

#[inline]
fn within(limits: Limits, demand: &Demand, pmu: &Pmu) -> Limits {
    Limits {
        cycles: limits.cycles.min(demand.cycles),
        ring_cycles: [0, 1].map(|ring| limits.ring_cycles[ring].min(demand.ring_cycles[ring])),
        yield_on_context: pmu.is_tracing(),
        trace_branches: demand.branches,
        as_legs: pmu.takes_legs(),
        trace_accesses: demand.accesses,
        count_arithmetic: pmu.counts_arithmetic(),
        branch_step: demand.branch_step,
        ..limits
    }
}

/// What the KVM engine needs besides.
impl Soft {
    /// Drops all decoded code, since KVM may have changed any memory.
    pub fn forget_code(&mut self) {
        self.cpu.memory_changed(Physical(0)..Physical(u64::MAX));
    }

    /// Runs one instruction of one processor. `interrupt` is one that its APIC already has in
    /// service, and is delivered first.
    pub fn step(
        &mut self,
        parts: &mut Parts,
        number: usize,
        interrupt: Option<u8>,
    ) -> Result<(), Stop> {
        self.select(number);
        if let Some(vector) = interrupt {
            self.cpu.interrupt(Vector(vector));
        }
        self.execute(parts, Limits::cycles(1))
    }
}
