//! The command line of `vmm stat`.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::NonEmptyStringValueParser;

use crate::cli;
use crate::profile::Event;

pub const EXAMPLES: &str = "\
Examples:
  Save a baseline, and later fail if the program has grown slower:
    vmm stat --save base.json -- ./bench
    vmm stat --baseline base.json --limit instructions=1% --limit cycles=5% -- ./bench

Exit status:
  122 for a count past its limit. Otherwise as without `stat`";

/// Percentages are kept in millionths, so that a count just at its limit passes.
const PARTS: u64 = 1_000_000;
const MOST_PERCENT: f64 = 1e9;

#[derive(Debug, clap::Args)]
#[group(id = "stat")]
pub struct Options {
    /// Exact: instructions, branches, loads, stores. Modelled: cycles, cache-misses, branch-misses,
    /// l1d-misses, l1i-misses [default: the baseline's, or all but the last two]
    #[arg(short, long = "event", alias = "events", value_name = "EVENT,...")]
    #[arg(value_delimiter = ',', value_parser = event)]
    pub events: Vec<(Event, Mode)>,

    /// Put the counts in this baseline file, beside those of other names
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// Compare the counts with those in this file
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,

    /// Exit with 122 if the user-mode count has risen by more. EVENT:k is the kernel's, EVENT:uk the sum
    #[arg(long = "limit", value_name = "EVENT=PERCENT", requires = "baseline")]
    #[arg(value_parser = Limit::parse)]
    pub limits: Vec<Limit>,

    /// The benchmark's name, in the baseline and the report
    #[arg(long, default_value = "default", value_parser = NonEmptyStringValueParser::new())]
    pub name: String,

    /// Count only within calls of this function
    #[arg(long, value_name = "FUNCTION", value_parser = NonEmptyStringValueParser::new())]
    pub inside: Option<String>,

    /// Draw the run, or its difference from the baseline
    #[arg(long, value_name = "FILE.svg")]
    pub flamegraph: Option<PathBuf>,

    /// The form of the report
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,

    /// Write the report to FILE, in place of standard error
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    #[command(flatten, next_help_heading = "The machine")]
    pub machine: cli::Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For people
    Table,
    /// With every function
    Json,
    /// For a job's summary or a comment
    #[value(alias = "md")]
    Markdown,
    /// The Bencher Metric Format
    Bencher,
}

/// Which of a command's work is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    User,
    Kernel,
    Both,
}

impl Mode {
    pub fn suffix(self) -> &'static str {
        match self {
            Self::User => "",
            Self::Kernel => ":k",
            Self::Both => ":uk",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub event: Event,
    pub mode: Mode,
    parts: u64,
}

impl Limit {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, percent) =
            text.split_once('=').ok_or("expected EVENT=PERCENT, such as cycles=5%")?;
        let (event, mode) = event(name)?;
        match percent.trim().trim_end_matches('%').trim_end().parse::<f64>() {
            Ok(percent) if (0.0..=MOST_PERCENT).contains(&percent) => {
                Ok(Self { event, mode, parts: (percent * PARTS as f64).round() as u64 })
            }
            _ => Err(format!("expected a percentage from 0 to {MOST_PERCENT}, such as 0.5%")),
        }
    }

    pub fn percent(&self) -> f64 {
        self.parts as f64 / PARTS as f64
    }

    pub fn is_passed(&self, before: u64, after: u64) -> bool {
        let rise = u128::from(after.saturating_sub(before));
        rise * u128::from(100 * PARTS) > u128::from(before) * u128::from(self.parts)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}={}%", self.event.name(), self.mode.suffix(), self.percent())
    }
}

fn event(text: &str) -> Result<(Event, Mode), String> {
    let (name, suffix) = text.trim().split_once(':').unwrap_or((text.trim(), "u"));
    let mode = match &*suffix.to_lowercase() {
        "u" => Mode::User,
        "k" => Mode::Kernel,
        "uk" | "ku" => Mode::Both,
        _ => return Err("an event may end in :u, :k or :uk".into()),
    };
    let event = Event::from_str(name, true).map_err(|_| {
        let names = Vec::from_iter(Event::value_variants().iter().map(|event| event.name()));
        format!("there is no event '{name}'; the events are {}", names.join(", "))
    })?;
    Ok((event, mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_may_reach_its_limit() {
        for (text, most) in
            [("cycles=0", 1000), ("Cycles:uk = 0.7 %", 1007), ("loads:k=+250%", 3500)]
        {
            let limit = Limit::parse(text).unwrap();
            let verdicts = [0, most, most + 1].map(|count| limit.is_passed(1000, count));
            assert_eq!(verdicts, [false, false, true], "{text}");
        }
        for text in ["cycles", "cycles=-1%", "cycles=nan", "cycles=0,5%", "cycles:p=1", "time=1%"] {
            assert!(Limit::parse(text).is_err(), "{text}");
        }
    }
}
