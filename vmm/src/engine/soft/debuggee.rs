//! The machine under a debugger, which takes the place of [`Soft::run`].
//!
//! A stop within a run only suspends it. The clock, the PMU and the board hear of that run when it
//! is over, as they would have without the debugger.

use softcpu::{Cpu, Stop};
use vpmu::{Guest, Pmu, Registers, Unmapped};
use x86::Linear;

use super::report::{self, View};
use super::{Parts, Soft};
use crate::outcome::Outcome;

pub struct Debuggee<'a> {
    pub(in crate::engine) soft: &'a mut Soft,
    pub(in crate::engine) parts: Parts<'a>,
}

impl Debuggee<'_> {
    /// Goes on for one run at most, and gives the trap that the current processor met.
    pub fn proceed(&mut self) -> Result<Option<Stop>, Outcome> {
        let Self { soft, parts } = self;
        match soft.suspended.take() {
            Some(demand) => {
                let exit = soft.cpu.resume();
                soft.conclude(parts, exit, &demand)?;
            }
            None => drop(soft.advance(parts, u64::MAX)?),
        }
        Ok(soft.cpu.take_stop())
    }

    pub fn cpus(&self) -> usize {
        self.parts.processors.len()
    }

    /// The processor that ran last.
    pub fn current(&self) -> usize {
        self.soft.current
    }

    pub fn cpu(&self) -> &Cpu {
        &self.soft.cpu
    }

    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.soft.cpu
    }

    pub fn activity(&self, number: usize) -> &'static str {
        if self.parts.board.waits_for_start_up(number) {
            "not started"
        } else if self.soft.cpu.state_of(number).system.halted {
            "halted"
        } else {
            "running"
        }
    }

    /// A copy of a processor's PMU, which has been told of a suspended run so far.
    pub fn pmu(&mut self, number: usize) -> Pmu {
        let (soft, processor) = (&mut *self.soft, &self.parts.processors[number]);
        let mut pmu = processor.pmu.clone();
        if number == soft.current && soft.suspended.is_some_and(|demand| demand.counting) {
            let retired = soft.cpu.retired();
            let [kernel, user] = &retired.rings;
            let tsc = processor.tsc(soft.now.saturating_add(kernel.cycles + user.cycles));
            report::pass_trace(soft.cpu.trace(), &mut pmu);
            let mut onlooker = Onlooker { view: View { cpu: &mut soft.cpu, tsc }, number };
            pmu.retire(&retired.rings.map(report::counts), retired.last_ip, &mut onlooker);
        }
        pmu
    }
}

/// A view that leaves no mark on the guest.
struct Onlooker<'a> {
    view: View<'a>,
    number: usize,
}

impl Guest for Onlooker<'_> {
    fn read(&mut self, linear: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        let whole = self.view.cpu.peek(self.number, Linear(linear), bytes) == bytes.len();
        whole.then_some(()).ok_or(Unmapped)
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<(), Unmapped> {
        Ok(())
    }

    fn registers(&mut self) -> Registers {
        self.view.registers()
    }
}
