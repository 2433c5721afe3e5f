//! The machine as gdb's target: one process, with a thread for each CPU.

use std::convert::Infallible;

use gdbstub::common::{Signal, Tid};
use gdbstub::stub::MultiThreadStopReason;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::single_register_access::*;
use gdbstub::target::ext::breakpoints::*;
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps, outputln};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{self, TargetError, TargetResult};
use softcpu::{Stop, Traps, Watchpoint};
use x86::Linear;

use super::registers::{Image, Place, X86_64};
use crate::engine;
use crate::machine::Machine;
use crate::outcome::Outcome;

const HELP: &str = "\
monitor pmu        print the PMU registers of every CPU
monitor pmu CPU    of one CPU, counted from 0
monitor help       print this list";

pub type Reason = MultiThreadStopReason<u64>;

/// What gdb has asked of a thread.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Continue,
    Step,
}

/// One gdb's view of the machine. Dropping it takes that gdb's traps away.
pub struct Target<'a> {
    machine: &'a mut Machine,
    software_breakpoints: Vec<Linear>,
    hardware_breakpoints: Vec<Linear>,
    watchpoints: Vec<Watchpoint>,
    actions: Vec<Option<Action>>,
    /// gdb wants the threads that have no action to stand still. That would change the run, so
    /// they take their turns, but meet no traps: gdb cannot cope with news of them.
    locked: bool,
}

fn thread(cpu: usize) -> Tid {
    Tid::MIN.saturating_add(cpu)
}

impl<'a> Target<'a> {
    pub fn new(machine: &'a mut Machine) -> Self {
        Self {
            actions: vec![None; machine.cpus()],
            machine,
            software_breakpoints: Vec::new(),
            hardware_breakpoints: Vec::new(),
            watchpoints: Vec::new(),
            locked: false,
        }
    }

    /// Runs the machine until it stops, and says why if that is news for gdb.
    pub fn proceed(&mut self) -> Result<Option<Reason>, Outcome> {
        match self.machine.run() {
            engine::Stop::Ended(outcome) => Err(outcome),
            engine::Stop::Trapped(trap) => Ok(Some(self.explain(trap))),
            engine::Stop::Ready | engine::Stop::Paused => Ok(None),
        }
    }

    /// The reason to give for a stop at Ctrl-C.
    pub fn interrupted(&self) -> Reason {
        let mut cpus = [self.machine.current()].into_iter().chain(0..self.actions.len());
        let cpu = cpus.find(|&cpu| self.is_resumed(cpu)).unwrap_or(0);
        Reason::SignalWithThread { tid: thread(cpu), signal: Signal::SIGINT }
    }

    fn explain(&self, stop: Stop) -> Reason {
        let tid = thread(self.machine.current());
        match stop {
            // Where CS has a base, gdb does not know the breakpoint by its address, and would
            // ignore a stop that named one.
            Stop::Breakpoint(address) if address.0 == self.machine.cpu().rip() => {
                let software = self.software_breakpoints.contains(&address);
                if software { Reason::SwBreak(tid) } else { Reason::HwBreak(tid) }
            }
            Stop::Breakpoint(_) | Stop::Step => {
                Reason::SignalWithThread { tid, signal: Signal::SIGTRAP }
            }
            Stop::Watchpoint(Watchpoint { address, reads, writes, .. }) => {
                let kind = match (reads, writes) {
                    (true, true) => WatchKind::ReadWrite,
                    (true, false) => WatchKind::Read,
                    (false, _) => WatchKind::Write,
                };
                Reason::Watch { tid, kind, addr: address.0 }
            }
        }
    }

    fn is_resumed(&self, cpu: usize) -> bool {
        !self.locked || self.actions[cpu].is_some()
    }

    fn cpu_of(&self, tid: Tid) -> Result<usize, ()> {
        Some(tid.get() - 1).filter(|&cpu| cpu < self.actions.len()).ok_or(())
    }

    fn set_action(&mut self, tid: Tid, action: Action) -> Result<(), Infallible> {
        if let Ok(cpu) = self.cpu_of(tid) {
            self.actions[cpu].get_or_insert(action);
        }
        Ok(())
    }

    fn print_pmu(&mut self, cpu: usize, out: &mut ConsoleOutput) {
        outputln!(out, "CPU {cpu}, registers that are not 0:");
        for register in self.machine.pmu(cpu).registers().filter(|register| register.value() != 0) {
            outputln!(out, "  {register}");
            // Each flush is a packet, and gdb has room for short ones only.
            out.flush();
        }
    }
}

impl Drop for Target<'_> {
    fn drop(&mut self) {
        self.machine.cpu_mut().set_traps(&vec![Traps::default(); self.actions.len()]);
    }
}

impl target::Target for Target<'_> {
    type Arch = X86_64;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, Infallible> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_monitor_cmd(&mut self) -> Option<MonitorCmdOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadBase for Target<'_> {
    fn read_registers(&mut self, image: &mut Image, tid: Tid) -> TargetResult<(), Self> {
        *image = Image::of(self.machine.cpu().state_of(self.cpu_of(tid)?));
        Ok(())
    }

    fn write_registers(&mut self, image: &Image, tid: Tid) -> TargetResult<(), Self> {
        let cpu = self.cpu_of(tid)?;
        let state = image.apply_to(self.machine.cpu().state_of(cpu)).ok_or(())?;
        self.machine.cpu_mut().edit_state(cpu, &state).map_err(|_| errno(libc::EINVAL))
    }

    fn read_addrs(
        &mut self,
        address: u64,
        bytes: &mut [u8],
        tid: Tid,
    ) -> TargetResult<usize, Self> {
        let cpu = self.cpu_of(tid)?;
        let count = self.machine.cpu_mut().peek(cpu, Linear(address), bytes);
        if count == 0 { Err(errno(libc::EFAULT)) } else { Ok(count) }
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], tid: Tid) -> TargetResult<(), Self> {
        let cpu = self.cpu_of(tid)?;
        self.machine.cpu_mut().poke(cpu, Linear(address), bytes).map_err(|_| errno(libc::EFAULT))
    }

    fn list_active_threads(&mut self, each: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        (0..self.actions.len()).map(thread).for_each(each);
        Ok(())
    }

    fn support_single_register_access(&mut self) -> Option<SingleRegisterAccessOps<'_, Tid, Self>> {
        Some(self)
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

/// Without this, gdb writes back all that it remembers of a thread, which may have run since.
impl SingleRegisterAccess<Tid> for Target<'_> {
    fn read_register(
        &mut self,
        tid: Tid,
        Place(place): Place,
        bytes: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let Image(image) = Image::of(self.machine.cpu().state_of(self.cpu_of(tid)?));
        bytes.copy_from_slice(&image[place]);
        Ok(bytes.len())
    }

    fn write_register(
        &mut self,
        tid: Tid,
        Place(place): Place,
        bytes: &[u8],
    ) -> TargetResult<(), Self> {
        let mut image = Image::of(self.machine.cpu().state_of(self.cpu_of(tid)?));
        image.0.splice(place, bytes.iter().copied());
        self.write_registers(&image, tid)
    }
}

fn errno(code: i32) -> TargetError<Infallible> {
    TargetError::Errno(code as u8)
}

impl ThreadExtraInfo for Target<'_> {
    fn thread_extra_info(&self, tid: Tid, buffer: &mut [u8]) -> Result<usize, Infallible> {
        let Ok(cpu) = self.cpu_of(tid) else { return Ok(0) };
        let text = format!("CPU {cpu}, {}", self.machine.activity(cpu));
        Ok(buffer.iter_mut().zip(text.bytes()).map(|(place, byte)| *place = byte).count())
    }
}

/// A machine has no signals, so those that gdb passes are dropped.
impl MultiThreadResume for Target<'_> {
    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.actions.fill(None);
        self.locked = false;
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        tid: Tid,
        _: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.set_action(tid, Action::Continue)
    }

    fn resume(&mut self) -> Result<(), Infallible> {
        let traps = |cpu: usize| match self.is_resumed(cpu) {
            true => Traps {
                breakpoints: [&self.software_breakpoints[..], &self.hardware_breakpoints].concat(),
                watchpoints: self.watchpoints.clone(),
                step: self.actions[cpu] == Some(Action::Step),
            },
            false => Traps::default(),
        };
        let traps = Vec::from_iter((0..self.actions.len()).map(traps));
        self.machine.cpu_mut().set_traps(&traps);
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Target<'_> {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<(), Infallible> {
        self.set_action(tid, Action::Step)
    }
}

impl MultiThreadSchedulerLocking for Target<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.locked = true;
        Ok(())
    }
}

impl Breakpoints for Target<'_> {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_breakpoint(&mut self) -> Option<HwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_watchpoint(&mut self) -> Option<HwWatchpointOps<'_, Self>> {
        Some(self)
    }
}

/// The protocol has these be idempotent.
fn keep<T: PartialEq>(list: &mut Vec<T>, item: T, wanted: bool) -> bool {
    list.retain(|other| *other != item);
    list.extend(wanted.then_some(item));
    true
}

impl SwBreakpoint for Target<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.software_breakpoints, Linear(address), true))
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.software_breakpoints, Linear(address), false))
    }
}

impl HwBreakpoint for Target<'_> {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.hardware_breakpoints, Linear(address), true))
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.hardware_breakpoints, Linear(address), false))
    }
}

fn watchpoint(address: u64, length: u64, kind: WatchKind) -> Watchpoint {
    Watchpoint {
        address: Linear(address),
        length,
        reads: kind != WatchKind::Write,
        writes: kind != WatchKind::Read,
    }
}

impl HwWatchpoint for Target<'_> {
    fn add_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.watchpoints, watchpoint(address, length, kind), true))
    }

    fn remove_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        Ok(keep(&mut self.watchpoints, watchpoint(address, length, kind), false))
    }
}

impl MonitorCmd for Target<'_> {
    fn handle_monitor_cmd(
        &mut self,
        line: &[u8],
        mut out: ConsoleOutput,
    ) -> Result<(), Infallible> {
        let (line, cpus) = (String::from_utf8_lossy(line), self.actions.len());
        match Vec::from_iter(line.split_whitespace())[..] {
            [] | ["help"] => outputln!(out, "{HELP}"),
            ["pmu"] => (0..cpus).for_each(|cpu| self.print_pmu(cpu, &mut out)),
            ["pmu", cpu] => match cpu.parse() {
                Ok(cpu) if cpu < cpus => self.print_pmu(cpu, &mut out),
                _ => outputln!(out, "there is no CPU {cpu}; the last is {}", cpus - 1),
            },
            _ => outputln!(out, "unknown command '{line}'; try 'monitor help'"),
        }
        Ok(())
    }
}
