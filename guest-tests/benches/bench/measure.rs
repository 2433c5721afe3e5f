//! Taking medians, and printing figures.

use std::process::Command;
use std::time::Instant;

use guest_tests::{Program, Result, Stop, files, run, skip};

use crate::Options;
use crate::turns::{self, Job, Timed};

pub struct Bench {
    pub options: Options,
}

impl Bench {
    /// The median run of a command that must succeed.
    pub fn time(&self, command: impl Fn() -> Result<Command>) -> Result<Timed> {
        let runs = (0..self.options.runs).map(|_| time_alone(command()?));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(runs.swap_remove(runs.len() / 2))
    }

    /// Repeats a round that gives two times, and takes the one whose ratio is the median.
    pub fn compare(&self, round: impl Fn() -> Result<[f64; 2]>) -> Result<Ratio> {
        let mut rounds = (0..self.options.runs).map(|_| round()).collect::<Result<Vec<_>>>()?;
        let ratio = |[a, b]: [f64; 2]| a / b;
        rounds.sort_by(|&a, &b| ratio(a).total_cmp(&ratio(b)));
        let range = [rounds[0], rounds[rounds.len() - 1]].map(ratio);
        Ok(Ratio { seconds: rounds[rounds.len() / 2], range })
    }

    /// Another tool to compare with.
    pub fn peer(&self, name: &str) -> Result<Command> {
        if self.options.no_peers {
            return skip("--no-peers");
        }
        Ok(Program::installed(name)?.command())
    }
}

/// Runs of vmm take turns. Other programs follow the host's clock, so each runs alone afterwards.
pub fn time_together<const N: usize>(jobs: [Job; N]) -> Result<[Timed; N]> {
    let vmm = files::vmm()?;
    let is_vmm = |job: &Job| job.0.get_program() == vmm;
    let order = jobs.each_ref().map(is_vmm);
    let (ours, others): (Vec<_>, Vec<_>) = jobs.into_iter().partition(is_vmm);
    let mut ours = turns::take(ours)?.into_iter();
    let others = others.into_iter().map(|job| time_alone(job.0));
    let mut others = others.collect::<Result<Vec<_>>>()?.into_iter();
    Ok(order.map(|is_vmm| if is_vmm { ours.next() } else { others.next() }.expect("each has run")))
}

pub fn time_alone(mut command: Command) -> Result<Timed> {
    let start = Instant::now();
    let output = run(&mut command)?.success()?;
    Ok(Timed { seconds: start.elapsed().as_secs_f64(), output })
}

pub struct Ratio {
    seconds: [f64; 2],
    /// The least and the greatest ratio of any round.
    range: [f64; 2],
}

impl Ratio {
    pub fn value(&self) -> f64 {
        self.seconds[0] / self.seconds[1]
    }

    pub fn report(&self, name: &str, other: &str, target: Target) {
        let Self { seconds: [a, b], range: [least, most] } = self;
        let label = format!("{name}: {a:.2} s / {other} {b:.2} s ({least:.2} to {most:.2})");
        report(&label, self.value(), "", target);
    }
}

/// Turns a skip into `None`, for a figure that a section can do without.
pub fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Stop::Skipped(_)) => Ok(None),
        other => other.map(Some),
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
}

/// Prints one figure.
pub fn report(label: &str, value: f64, unit: &str, target: Target) {
    let verdict = |met| if met { "met" } else { "MISSED" };
    let target = match target {
        Target::None => String::new(),
        Target::AtMost(most) => format!("at most {most}: {}", verdict(value <= most)),
        Target::AtLeast(least) => format!("at least {least}: {}", verdict(value >= least)),
    };
    println!("{}", format!("  {label:<68}{value:>10.2} {unit:<6} {target}").trim_end());
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}
