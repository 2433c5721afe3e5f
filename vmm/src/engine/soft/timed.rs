//! Running a processor before the timing model.

use softcpu::{BranchKind, Cpu, Limits, Observer, Retired};
use timing::{Departures, Resolved};
use vpmu::modelled::Report;
use vpmu::{Config, Guest, Pmu};

use super::report::{self, View};

/// When the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rule {
    /// While the guest counts an event that depends on it.
    Auto,
    Always,
    #[default]
    Fixed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub rule: Rule,
    pub departures: Departures,
}

pub struct Timing {
    settings: Settings,
    pmu: Config,
    cpus: usize,
    /// It takes no memory until it first runs.
    model: Option<timing::Machine>,
    /// The processor that it observes in the current run, if any.
    running: Option<usize>,
    /// The instructions that it has seen.
    pub instructions: u64,
}

impl Timing {
    pub fn new(settings: Settings, pmu: Config, cpus: usize) -> Self {
        Self { settings, pmu, cpus, model: None, running: None, instructions: 0 }
    }

    /// Empties its caches and predictors, which are not saved.
    pub fn forget(&mut self) {
        (self.model, self.running) = (None, None);
    }

    /// Decides whether the next run is this processor's before the model.
    #[inline]
    pub fn choose(&mut self, number: usize, pmu: &Pmu) -> Option<timing::Processor<'_>> {
        self.running = (self.settings.rule == Rule::Always || pmu.wants_timing()).then_some(number);
        self.processor()
    }

    #[inline]
    pub fn processor(&mut self) -> Option<timing::Processor<'_>> {
        let number = self.running?;
        let new = || timing::Machine::new(&self.pmu, self.settings.departures, self.cpus);
        Some(self.model.get_or_insert_with(new).processor(number))
    }
}

#[inline]
pub fn observer<'a>(processor: &'a mut Option<timing::Processor>) -> Option<&'a mut dyn Observer> {
    processor.as_mut().map(|processor| processor as &mut dyn Observer)
}

/// Readies the model for a run of at most so many of its cycles, and gives the CPU's own limits.
pub fn begin(
    model: &mut timing::Processor,
    pmu: &Pmu,
    mut view: View,
    now: u64,
    limits: Limits,
) -> (vpmu::Demand, Limits) {
    let (demand, mut budget) = pmu.timed_demand(&mut view);
    budget.cycles = budget.cycles.min(limits.cycles);
    model.begin(&budget, now, view.tsc);
    // A limit of 1 is a single step, which the model's cycles would not promise.
    let cycles = if limits.cycles == 1 { 1 } else { u64::MAX };
    (demand, Limits { cycles, ..limits })
}

/// Gives the PMU the run's records, which stay where they are.
pub fn pass_records(cpu: &mut Cpu, resolved: &[Resolved], pmu: &mut Pmu) {
    report::pass_arithmetic(cpu, pmu);
    let mut resolved = resolved.iter().copied();
    let mut last = None;
    pmu.timed_branches(cpu.trace().branches.iter().map(|branch| {
        // A delivery is no instruction, so the model has not seen it.
        let own = (branch.kind != BranchKind::Interrupt).then(|| resolved.next()).flatten();
        last = own.or(last);
        let tsc = last.map_or(branch.tsc, |last| last.tsc);
        (vpmu::Branch { tsc, ..report::branch(branch) }, own.is_some_and(|own| own.mispredicted))
    }));
}

pub fn retire(retired: &Retired, report: &Report, pmu: &mut Pmu, guest: &mut impl Guest) {
    pmu.timed_retire(&retired.rings.map(report::counts), report, retired.last_ip, guest);
}
