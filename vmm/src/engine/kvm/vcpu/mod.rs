//! One vCPU's thread, from taking over a processor to handing it back.
//!
//! This file has the loop, with its interrupts and timers. `exits` answers what the guest asks.

mod exits;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use kvm_bindings::kvm_vcpu_events;
use x86::{Dr7, Rflags, Shadow, State, Vector};

use super::clock::host_tsc;
use super::error::{During, Error};
use super::fd::{Exit, Fd};
use super::rdpmc::Trap;
use super::shared::{Devices, Shared};
use super::signal::{Alarm, SIGNAL};
use super::state::{self, Saved};
use crate::engine::counters::{Backing, Counters};
use crate::engine::processor::Processor;
use crate::engine::stats::Exits;
use crate::engine::stop::Stop;
use crate::outcome::Outcome;

/// Long enough for KVM to get the guest running, on any host.
const GRACE: Duration = Duration::from_micros(200);

/// A processor for a vCPU to run.
pub struct Order {
    pub processor: Processor,
    pub state: State,
    /// Ask for a move after this many ticks, whatever the guest does.
    pub move_after: Option<u64>,
}

/// The processor, handed back.
pub struct Report {
    pub processor: Processor,
    /// Or how the machine ended.
    pub saved: Result<Saved, End>,
    pub need: Need,
    pub backing: Backing,
    pub exits: Exits,
    pub time: Duration,
}

/// What a processor needs of the software CPU.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// To run its next instruction.
    pub step: bool,
    /// To take over the machine.
    pub stay: bool,
}

/// Why the loop ends before its time.
pub enum End {
    Machine(Outcome),
    Kvm(Error),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Kvm(error)
    }
}

pub struct Vcpu {
    number: usize,
    shared: Arc<Shared>,
    fd: Fd,
    alarm: Alarm,
    /// When the alarm rings, on the machine clock. `u64::MAX` if it may have rung.
    alarm_at: u64,
    trap: Trap,
    counters: Counters,
    exits: Exits,
    need: Need,

    /// The last exit's instruction needs one more KVM_RUN.
    unfinished: bool,
    /// An interrupt given to KVM now would be taken at once.
    interruptible: bool,
    halted: bool,
    /// Known only while it is halted.
    nmi_blocked: bool,
    /// The vector of a start-up IPI that waits for an instruction to finish.
    start_up: Option<u8>,
    /// What KVM was last told.
    cr8: u8,
}

impl Vcpu {
    /// Binds the vCPU to this thread.
    pub fn new(
        number: usize,
        fd: Fd,
        shared: Arc<Shared>,
        backing: Backing,
    ) -> Result<Self, Error> {
        let alarm = Alarm::new(&shared.kickers[number]).during("timer_create")?;
        fd.unblock_while_running(SIGNAL)?;
        Ok(Self {
            number,
            fd,
            alarm,
            alarm_at: u64::MAX,
            trap: Trap::new(shared.patches.clone(), number),
            counters: Counters::new(backing, shared.rate),
            exits: Exits::default(),
            need: Need::default(),
            unfinished: false,
            interruptible: false,
            halted: false,
            nmi_blocked: false,
            start_up: None,
            cr8: 0,
            shared,
        })
    }

    /// Runs the processor until any vCPU wants them all to leave.
    pub fn run(&mut self, Order { mut processor, state, move_after }: Order) -> Report {
        let mut time = Duration::ZERO;
        let saved = self.enter(&mut processor, &state).map_err(End::from).and_then(|()| {
            let start = Instant::now();
            let now = self.shared.read_clock().now();
            let move_at = move_after.map_or(u64::MAX, |ticks| now + ticks);
            let events = self.run_until_leaving(&mut processor, move_at);
            time = start.elapsed();
            Ok(self.save(&events?)?)
        });
        self.shared.leave(self.number);
        self.trap.lift();
        self.alarm.cancel();
        self.counters.stop();
        Report {
            processor,
            saved,
            need: std::mem::take(&mut self.need),
            backing: self.counters.backing().clone(),
            exits: std::mem::take(&mut self.exits),
            time,
        }
    }

    fn enter(&mut self, processor: &mut Processor, state: &State) -> Result<(), Error> {
        if self.shared.adjustable_tsc {
            let offset = self.shared.read_clock().offset();
            self.fd.set_tsc_offset(processor.tsc(offset))?;
        }
        self.alarm.clear();
        self.alarm_at = u64::MAX;
        self.load(state)?;
        self.locate(processor, state.rip);
        self.follow_pmu(processor);
        self.set_trap(processor);
        Ok(())
    }

    fn load(&mut self, state: &State) -> Result<(), Error> {
        let system = &state.system;
        self.interruptible = state.rflags.has(Rflags::IF) && system.shadow == Shadow::None;
        self.nmi_blocked = system.nmi_blocked;
        self.halted = system.halted && (system.nmi_blocked || !system.nmi_pending);
        state::load(&mut self.fd, state)
    }

    fn save(&mut self, events: &kvm_vcpu_events) -> Result<Saved, Error> {
        let saved = state::save(&mut self.fd, events, self.halted)?;
        if self.shared.support.is_svm() && events.nmi.pending != 0 {
            self.discard_nmi()?;
        }
        Ok(saved)
    }

    /// With SVM's virtual NMIs a pending one sits in the VMCB, where no ioctl clears it, and the
    /// guest would get it a second time on its return. A triple fault makes KVM wipe the VMCB.
    fn discard_nmi(&mut self) -> Result<(), Error> {
        let mut doomed = State::reset();
        (doomed.system.idtr.limit, doomed.system.nmi_pending) = (0, true);
        state::load(&mut self.fd, &doomed)?;
        loop {
            match self.fd.run(false)? {
                Exit::Interrupted => self.alarm.clear(),
                Exit::Shutdown => return Ok(()),
                exit => return Err(Error::Exit(format!("{exit:x?} in place of a triple fault"))),
            }
        }
    }

    /// Ends between two instructions, and gives the events that KVM has in hand.
    fn run_until_leaving(
        &mut self,
        processor: &mut Processor,
        move_at: u64,
    ) -> Result<kvm_vcpu_events, End> {
        loop {
            let (leaving, runnable) = self.attend(move_at)?;
            if self.unfinished {
                self.run_once(processor, leaving || !runnable)?;
            } else if let Some(vector) = self.start_up.take() {
                self.load(&State::start_up(vector))?;
                self.set_trap(processor);
            } else if leaving {
                let events = self.fd.kvm.get_vcpu_events().during("KVM_GET_VCPU_EVENTS")?;
                if !self.owes_a_debug_trap(&events)? {
                    self.collect(processor);
                    return Ok(events);
                }
                self.alarm.ring_in(GRACE);
                self.run_once(processor, false)?;
            } else if runnable {
                self.run_once(processor, false)?;
            } else {
                self.alarm.wait();
                self.signalled(processor);
            }
        }
    }

    /// Such a trap cannot move: its instruction has retired, and VMX keeps one that a shadow holds
    /// back where no ioctl reaches.
    fn owes_a_debug_trap(&mut self, events: &kvm_vcpu_events) -> Result<bool, Error> {
        if events.exception.injected != 0 {
            return Ok(events.exception.nr == Vector::DB.0);
        }
        if events.interrupt.shadow == 0 || self.need.step || self.halted {
            return Ok(false);
        }
        let dr7 = self.fd.kvm.get_debug_regs().during("KVM_GET_DEBUGREGS")?.dr7;
        Ok(state::may_trap(Rflags(self.fd.registers().regs.rflags), Dr7(dr7)))
    }

    /// Lets the board have its say. Says whether the processor is to leave, and whether it has
    /// anything to run.
    fn attend(&mut self, move_at: u64) -> Result<(bool, bool), End> {
        let shared = self.shared.clone();
        shared.peripherals.poll_unless_busy(&shared.control);
        let Devices { mut board, now } = shared.devices();
        board.collect();
        let is_due = |deadline: Option<u64>| deadline.is_some_and(|deadline| deadline <= now);
        let due = is_due(board.apic(self.number).next_deadline());
        if due || is_due(board.next_pit_deadline()) {
            board.advance_timers(now);
        }
        if Stop::is_due(&board, &shared.control) || shared.clock.lock().unwrap().has_restarted() {
            shared.leave(self.number);
        }
        let (leaving, pit) = (shared.leaving.load(SeqCst), board.next_pit_deadline());
        // The software CPU drops all its decoded code when it takes over.
        board.take_written().for_each(drop);
        let woken = board.take_woken();

        let apic = board.apic(self.number);
        self.start_up = apic.take_start_up().or(self.start_up);
        let started = !apic.waits_for_start_up() && self.start_up.is_none();
        let open = started && !leaving;
        let nmi = open && apic.take_nmi();
        // KVM would deliver an interrupt ahead of an NMI.
        let interrupt = if open && self.interruptible && !nmi { apic.acknowledge() } else { None };
        let waiting = open && apic.has_interrupt();
        let timer = apic.next_deadline().unwrap_or(u64::MAX);
        self.cr8 = apic.cr8();
        drop(board);

        shared.kick(woken & !(1 << self.number));
        let page = self.fd.page();
        (page.cr8, page.request_interrupt_window) = (self.cr8.into(), waiting.into());
        if nmi {
            self.inject_nmi()?;
        }
        if let Some(vector) = interrupt {
            self.fd.interrupt(vector)?;
            self.interruptible = false;
        }
        self.halted &= !(interrupt.is_some() || waiting && self.interruptible);

        let runnable = started && !self.halted;
        if now >= move_at {
            self.ask_to_stay();
        }
        // A periodic timer that failed to wake the processor will fail again, and one that is
        // faster than an exit must leave the guest time to run.
        let timer = match (due, runnable) {
            (false, _) => timer,
            (true, false) => u64::MAX,
            (true, true) => timer.max(now + shared.rate.ticks(GRACE)),
        };
        let overflow = self.counters.ticks_until_overflow().filter(|_| runnable);
        let pit = pit.map_or(u64::MAX, |edge| edge.max(now + shared.rate.ticks(GRACE)));
        let next =
            timer.min(pit).min(move_at).min(now.saturating_add(overflow.unwrap_or(u64::MAX)));
        if next < self.alarm_at && !leaving {
            self.alarm.ring_in(shared.rate.duration(next.saturating_sub(now)));
            self.alarm_at = next;
        }
        Ok((leaving, runnable))
    }

    fn inject_nmi(&mut self) -> Result<(), Error> {
        // The NMI would come between a pending #GP and the trap. Were the machine to move during
        // its handler, the guest would see an RDPMC fault. So let the instruction run again.
        if self.trap.address().is_some() && !self.unfinished && !self.halted {
            let mut events = self.fd.kvm.get_vcpu_events().during("KVM_GET_VCPU_EVENTS")?;
            if events.exception.injected != 0 && events.exception.nr == Vector::GP.0 {
                (events.exception, events.flags) = (Default::default(), 0);
                self.fd.kvm.set_vcpu_events(&events).during("KVM_SET_VCPU_EVENTS")?;
            }
        }
        self.halted &= self.nmi_blocked;
        self.fd.kvm.nmi().during("KVM_NMI")
    }

    fn run_once(&mut self, processor: &mut Processor, finish_only: bool) -> Result<(), End> {
        let timed = self.counters.ticks_until_overflow().map(|_| host_tsc());
        let exit = self.fd.run(finish_only)?;
        if let Some(start) = timed {
            self.counters.ran(host_tsc().saturating_sub(start));
        }

        self.unfinished = exit.is_unfinished();
        // KVM loses an interrupt if finishing the instruction raises an exception, as a step does.
        let stepping = self.unfinished && Rflags(self.fd.registers().regs.rflags).has(Rflags::TF);
        let page = self.fd.page();
        self.interruptible = page.ready_for_interrupt_injection != 0 && !stepping;
        if page.cr8 != u64::from(self.cr8) {
            self.shared.devices().board.apic(self.number).set_cr8(page.cr8 as u8);
        }
        let rip = self.fd.registers().regs.rip;
        self.locate(processor, rip);
        self.answer(exit, processor)
    }

    /// Says where the next events of the trace happen.
    fn locate(&self, processor: &mut Processor, rip: u64) {
        if let Some(tracer) = &mut processor.tracer {
            tracer.exited(self.shared.read_clock().now(), rip);
        }
    }

    /// The signal does not say who sent it, so look at everything.
    fn signalled(&mut self, processor: &mut Processor) {
        self.alarm_at = u64::MAX;
        if !self.counters.is_idle() {
            self.collect(processor);
            self.follow_pmu(processor);
        }
    }

    /// Brings the PMU up to date with the host's counts.
    fn collect(&mut self, processor: &mut Processor) {
        if !self.counters.is_idle() {
            self.counters.collect(&mut processor.pmu);
            processor.pass_on(self.shared.devices().board.apic(self.number));
        }
    }

    /// Has the host count what the PMU has armed, or else moves the machine.
    fn follow_pmu(&mut self, processor: &Processor) {
        let journal = &self.shared.journal;
        if self
            .counters
            .follow(&processor.pmu, |armed, source| journal.record(armed, source))
            .is_err()
        {
            self.ask_to_stay();
        }
    }

    /// A processor that uses its PMU may run on KVM only if its RDPMC can be caught.
    fn set_trap(&mut self, processor: &Processor) {
        let in_use = &self.shared.pmu_in_use;
        if !in_use.load(Relaxed) {
            if !processor.uses_pmu {
                return;
            }
            in_use.store(true, SeqCst);
        }
        if !self.trap.set(&mut self.fd) && processor.uses_pmu {
            self.ask_to_stay();
        }
    }

    fn ask_to_stay(&mut self) {
        self.need.stay = true;
        self.shared.leave(self.number);
    }

    fn ask_to_step(&mut self) {
        self.need.step = true;
        self.shared.leave(self.number);
    }
}
