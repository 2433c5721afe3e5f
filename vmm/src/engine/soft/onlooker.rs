//! Looking at a PMU in the middle of a run that a debugger has stopped.

use vpmu::{Context, Guest, Pmu, Registers, Unmapped};
use x86::Linear;

use super::report::{self, View};
use super::{Soft, timed};
use crate::engine::processor::Processor;

impl Soft {
    /// A copy of a processor's PMU, which has been told of a suspended run so far.
    pub fn current_pmu(&mut self, processor: &Processor) -> Pmu {
        let number = processor.number;
        let mut pmu = processor.pmu.clone();
        if number == self.current && self.suspended.is_some_and(|demand| demand.counting) {
            let retired = self.cpu.retired();
            let modelled = self.timing.processor().map(|mut model| {
                timed::pass_records(&mut self.cpu, model.branches(), &mut pmu);
                model.report(&retired)
            });
            if modelled.is_none() {
                report::pass_records(&mut self.cpu, &mut pmu);
            }
            let tsc =
                processor.tsc(self.now.saturating_add(timed::cycles(&retired, modelled.as_ref())));
            let mut onlooker = Onlooker { view: View { cpu: &mut self.cpu, tsc }, number };
            match modelled {
                Some(report) => timed::retire(&retired, &report, &mut pmu, &mut onlooker),
                None => {
                    pmu.retire(&retired.rings.map(report::counts), retired.last_ip, &mut onlooker)
                }
            }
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

    fn context(&mut self) -> Context {
        self.view.context()
    }

    fn read_physical(&mut self, physical: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        self.view.read_physical(physical, bytes)
    }

    fn write_physical(&mut self, _: u64, _: &[u8]) -> Result<(), Unmapped> {
        Ok(())
    }
}
