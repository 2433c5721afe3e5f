//! Timing a command, and printing a figure.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::process::Command;
use std::time::Instant;

use guest_tests::{Output, Program, Result, Stop, run, skip};

use crate::Options;

pub struct Bench {
    pub options: Options,
    /// Results by name, since several sections compare with the same runs.
    known: RefCell<HashMap<String, Timed>>,
}

#[derive(Clone)]
pub struct Timed {
    pub seconds: f64,
    pub output: Output,
}

impl Bench {
    pub fn new(options: Options) -> Self {
        Self { options, known: RefCell::default() }
    }

    /// The median run of a command that must succeed. A `name` is measured only once.
    pub fn time(&self, name: &str, command: impl Fn() -> Result<Command>) -> Result<Timed> {
        if let Some(known) = self.known.borrow().get(name) {
            return Ok(known.clone());
        }
        let runs = (0..self.options.runs).map(|_| self.time_once(command()?));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let median = runs.swap_remove(runs.len() / 2);
        self.known.borrow_mut().insert(name.into(), median.clone());
        Ok(median)
    }

    fn time_once(&self, mut command: Command) -> Result<Timed> {
        let (start, used_before) = (Instant::now(), processor_time_of_children());
        let output = run(&mut command)?.success()?;
        let seconds = if self.options.cpu_time {
            processor_time_of_children() - used_before
        } else {
            start.elapsed().as_secs_f64()
        };
        Ok(Timed { seconds, output })
    }

    /// Another tool to compare with.
    pub fn peer(&self, name: &str) -> Result<Command> {
        if self.options.no_peers {
            return skip("--no-peers");
        }
        Ok(Program::installed(name)?.command())
    }
}

fn processor_time_of_children() -> f64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is valid, and the structure is all integers.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr());
        usage.assume_init()
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|t| t.tv_sec as f64 + t.tv_usec as f64 / 1e6).sum()
}

/// Turns a skip into `None`, for a figure that a section can do without.
pub fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Stop::Skipped(_)) => Ok(None),
        other => other.map(Some),
    }
}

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
    println!("{}", format!("  {label:<58}{value:>10.2} {unit:<6} {target}").trim_end());
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}
