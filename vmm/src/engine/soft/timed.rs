//! Running a processor before the timing model.

use softcpu::{BranchKind, Cpu, Observer, Retired};
use timing::{Departures, Incident, Milestone, Resolved};
use vpmu::modelled::Report;
use vpmu::{Config, Guest, Pmu};

use super::report;

/// When the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rule {
    /// While the guest counts an event that depends on it.
    #[default]
    Auto,
    Always,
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
    pub serves_baselines: bool,
    /// Those of the last run, if it does.
    pub milestones: Vec<Milestone>,
    /// The instructions that it has looked at.
    pub instructions: u64,
}

impl Timing {
    pub fn new(settings: Settings, pmu: Config, cpus: usize) -> Self {
        let (model, running, serves_baselines, milestones, instructions) = Default::default();
        Self { settings, pmu, cpus, model, running, serves_baselines, milestones, instructions }
    }

    /// Empties its caches and predictors, which are not saved.
    pub fn forget(&mut self) {
        (self.model, self.running) = (None, None);
    }

    /// Decides whether the next run is this processor's before the model.
    #[inline]
    pub fn choose(&mut self, number: usize, is_wanted: bool) -> Option<timing::Processor<'_>> {
        self.running = (self.settings.rule == Rule::Always || is_wanted).then_some(number);
        self.processor()
    }

    #[inline]
    pub fn processor(&mut self) -> Option<timing::Processor<'_>> {
        let number = self.running?;
        let new = || {
            let model = timing::Machine::new(&self.pmu, self.settings.departures, self.cpus);
            if self.serves_baselines { model.for_baselines() } else { model }
        };
        Some(self.model.get_or_insert_with(new).processor(number))
    }

    #[inline]
    pub fn note(&mut self, number: usize, incident: Incident) {
        if let Some(thinning) = self.model.as_mut().and_then(|model| model.thinning(number)) {
            thinning.note(incident);
        }
    }

    pub fn forget_branches(&mut self, number: usize) {
        self.model.iter_mut().for_each(|model| model.forget_branches(number));
    }

    /// Ends a run of this processor, and gives the PMU its records if the model has had a part in it.
    #[inline]
    pub fn account(
        &mut self,
        number: usize,
        cpu: &mut Cpu,
        retired: &Retired,
        pmu: &mut Pmu,
    ) -> Option<Box<Report>> {
        let has_switched = cpu.take_switch();
        let thinning = self.model.as_mut()?.thinning(number)?;
        thinning.pass(retired.rings.map(|ring| ring.cycles), self.running.is_some());
        if has_switched {
            thinning.note(Incident::Switch);
        }
        let mut model = self.processor()?;
        pass_records(cpu, model.branches(), pmu);
        model.branches().clear();
        report::drain(cpu);
        let (milestones, report) = (model.take_milestones(), Box::new(model.take_report(retired)));
        if model.observer().is_some() {
            self.instructions += retired.rings.iter().map(|ring| ring.instructions).sum::<u64>();
        }
        self.milestones = milestones;
        Some(report)
    }
}

#[inline]
pub fn observer<'a>(processor: &'a mut Option<timing::Processor>) -> Option<&'a mut dyn Observer> {
    processor.as_mut()?.observer()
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

/// The cycles that a run has taken.
#[inline]
pub fn cycles(retired: &Retired, modelled: Option<&Report>) -> u64 {
    let own = retired.rings.map(|ring| ring.cycles);
    modelled.map_or(own, |report| report.cycles).into_iter().sum()
}

pub fn retire(retired: &Retired, report: &Report, pmu: &mut Pmu, guest: &mut impl Guest) {
    pmu.timed_retire(&retired.rings.map(report::counts), report, retired.last_ip, guest);
}
