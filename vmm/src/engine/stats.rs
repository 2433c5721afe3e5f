//! The report of `--stats`.

use std::fmt;
use std::time::Duration;

use super::journal::Use;

#[derive(Default)]
pub struct Stats {
    pub soft_time: Duration,
    pub soft_instructions: u64,
    pub pmis: u64,
    pub uses: Vec<Use>,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "statistics")?;
        row(f, "engine", "soft")?;
        row(f, "seconds on the software CPU", Seconds(self.soft_time))?;
        row(f, "instructions on the software CPU", self.soft_instructions)?;
        row(f, "PMIs", self.pmis)?;
        let mut uses = self.uses.clone();
        uses.sort_by_key(|one| one.counter);
        uses.iter().try_for_each(|Use { counter, event, source }| {
            row(f, &counter.to_string(), format_args!("{event}, from {source}"))
        })
    }
}

fn row(f: &mut fmt::Formatter, label: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {label:34}  {value}")
}

struct Seconds(Duration);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.6}", self.0.as_secs_f64())
    }
}
