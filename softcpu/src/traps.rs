//! Where a debugger wants the CPU to stop. The guest cannot tell that it did.
//!
//! Decoded code knows no linear address, but an address has the same offset in every page that
//! maps it. So each instruction at a breakpoint's offset becomes a block that is stepped, and
//! only there is its address compared. A page with a watchpoint is kept off the fast path.

use x86::Linear;

use crate::core::Core;
use crate::cpu::Cpu;
use crate::exit::Exit;
use crate::fault::{Fault, Result, require};
use crate::observe::Observer;
use crate::op::Op;

/// What stops one processor. Addresses need not be mapped yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traps {
    pub breakpoints: Vec<Linear>,
    pub watchpoints: Vec<Watchpoint>,
    /// Stop after each instruction, and after each delivery of an interrupt or exception.
    pub step: bool,
}

/// Bytes to watch, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    pub address: Linear,
    pub length: u64,
    pub reads: bool,
    pub writes: bool,
}

impl Watchpoint {
    fn overlaps(&self, linear: Linear, size: u64) -> bool {
        linear - self.address < self.length || self.address - linear < size
    }
}

/// The trap that a processor has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The instruction at this address is next.
    Breakpoint(Linear),
    /// The last instruction, or what the processor did after it, touched these bytes.
    Watchpoint(Watchpoint),
    Step,
}

#[derive(Default)]
pub(crate) struct Debugger {
    pub stop: Option<Stop>,
    pub traps: Traps,
    /// The address and TSC of the last stop at a breakpoint, which going on must not repeat.
    passed: Option<(Linear, u64)>,
}

impl Debugger {
    /// An instruction is about to run, or an event to be delivered.
    #[inline(always)]
    pub fn note_step(&mut self) {
        if self.traps.step {
            self.stop.get_or_insert(Stop::Step);
        }
    }

    /// An instruction has retired, though the time may not show it.
    pub fn note_progress(&mut self) {
        self.passed = None;
    }

    /// The first watchpoint that an access hits.
    #[inline(always)]
    pub fn watchpoint(&self, linear: Linear, size: u64, write: bool) -> Option<Watchpoint> {
        self.traps.watchpoints.iter().copied().find(|watchpoint| {
            (if write { watchpoint.writes } else { watchpoint.reads })
                && watchpoint.overlaps(linear, size)
        })
    }

    /// Whether the access hits a watchpoint, which then stops the processor.
    #[inline(always)]
    pub fn note_access(&mut self, linear: Linear, size: usize, write: bool) -> bool {
        let hit = self.watchpoint(linear, size as u64, write);
        if let (Some(watchpoint), None | Some(Stop::Step)) = (hit, self.stop) {
            self.stop = Some(Stop::Watchpoint(watchpoint));
        }
        hit.is_some()
    }
}

impl Core {
    /// Steps an instruction that may have a breakpoint.
    #[inline(always)]
    pub fn step_unless_trapped(&mut self, op: &Op) -> Option<Exit> {
        if self.is_trapped() { Some(Exit::Stopped) } else { self.step(op).exit() }
    }

    /// Whether the instruction at RIP has a breakpoint. If not, it must be stepped next.
    #[inline(always)]
    pub fn is_trapped(&mut self) -> bool {
        let meets = !self.run.debugger.traps.breakpoints.is_empty() && self.meets_breakpoint();
        if !meets {
            self.run.debugger.note_step();
        }
        meets
    }

    #[cold]
    fn meets_breakpoint(&mut self) -> bool {
        let (address, tsc) = (self.arch.linear_ip(), self.records.tsc());
        let debugger = &mut self.run.debugger;
        let meets = debugger.traps.breakpoints.contains(&address)
            && debugger.passed.replace((address, tsc)) != Some((address, tsc));
        if meets {
            debugger.stop = Some(Stop::Breakpoint(address));
        }
        meets
    }

    /// Has an instruction that hits a watchpoint stepped, so that the stop can follow it.
    #[inline(always)]
    pub fn watch(&mut self, linear: Linear, size: usize, write: bool) -> Result {
        let hit = self.run.debugger.note_access(linear, size, write);
        require(!hit || self.run.stepping, Fault::Retry)
    }
}

impl Cpu {
    /// Replaces the traps of every processor: there is one entry for each.
    ///
    /// A processor that meets one ends its run with [`Exit::Stopped`], unless the run is ending
    /// anyway. So ask [`Self::take_stop`] after every run.
    pub fn set_traps(&mut self, traps: &[Traps]) {
        for (processor, traps) in traps.iter().enumerate() {
            let core = self.parked[processor].as_mut().unwrap_or(&mut self.core);
            core.run.debugger.traps.clone_from(traps);
            for &Watchpoint { address, length, .. } in &traps.watchpoints {
                core.tlb.untag(address, length);
            }
        }
        let breakpoints = traps.iter().flat_map(|traps| &traps.breakpoints);
        let mut offsets: Vec<_> = breakpoints.map(|address| address.page_offset()).collect();
        offsets.sort_unstable();
        offsets.dedup();
        // A debugger takes a breakpoint away to step over it, which is not worth a new cache.
        let known = &self.blocks.breakpoint_offsets;
        let stepping = traps.iter().any(|traps| traps.step);
        if offsets != *known && !(stepping && offsets.iter().all(|at| known.contains(at))) {
            self.drop_all_code();
            self.blocks.breakpoint_offsets = offsets;
        }
    }

    /// The trap that the selected processor has met since the last call.
    pub fn take_stop(&mut self) -> Option<Stop> {
        self.core.run.debugger.stop.take()
    }

    /// Goes on with the run that ended in [`Exit::Stopped`], to the same limits. Take the stop
    /// first, and leave [`Self::take_retired`] and the trace until the run is over.
    pub fn resume(&mut self, observer: Option<&mut dyn Observer>) -> Exit {
        self.run_on(observer)
    }
}
