//! From the command line to messages and an exit status.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::cli::{self, Action, Cli, StatsFormat};
use crate::outcome::{FAILED, Outcome};
use crate::run::{self, Report};
use crate::stat::{self, Stat};
use crate::survey::Survey;
use crate::{exhaustion, host};

pub fn main() -> ExitCode {
    exhaustion::prepare();
    log::set_logger(&Notices).expect("nothing else sets a logger");
    log::set_max_level(log::LevelFilter::Warn);
    ExitCode::from(match Cli::try_parse() {
        Ok(Cli { action: None, options }) => run(options),
        Ok(Cli { action: Some(Action::Stat(options)), .. }) => count(*options),
        Ok(Cli { action: Some(Action::Probe), .. }) => {
            printed(write!(io::stdout(), "{}", Survey::of_host()))
        }
        Ok(Cli { action: Some(Action::Completions { shell }), .. }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "vmm", &mut script);
            printed(io::stdout().write_all(&script))
        }
        Err(error) if error.use_stderr() => {
            host::tell(&cli::explain(error));
            FAILED
        }
        Err(help) => printed(help.print()),
    })
}

fn run(options: cli::Options) -> u8 {
    let format = options.stats;
    conclude(run::run(options, None), format)
}

fn count(options: stat::Options) -> u8 {
    let format = options.machine.stats;
    let status = Stat::prepare(options).and_then(|(stat, machine)| {
        let mut result = run::run(machine, Some(&stat.counting));
        let profiler = result.as_mut().ok().and_then(|report| report.profiler.take());
        let has_ended_well = result.as_ref().is_ok_and(|it| it.outcome == Outcome::Exit(0));
        match (conclude(result, format), profiler) {
            (_, Some((profiler, kernel))) if has_ended_well => stat.finish(*profiler, &kernel),
            (0, _) => Err(stat::Error::Unfinished),
            (status, profiler) => {
                if profiler.is_some() {
                    host::tell(&format!("the run ended with status {status}, so it has no counts"));
                }
                Ok(status)
            }
        }
    });
    status.unwrap_or_else(|error| {
        host::tell(&error.to_string());
        FAILED
    })
}

/// Tells how a run has ended, and gives its status.
fn conclude(result: Result<Report, run::Error>, format: Option<StatsFormat>) -> u8 {
    let (message, status) = match result {
        Ok(Report { outcome, stats, .. }) => {
            match format {
                Some(StatsFormat::Text) => host::tell(stats.to_string().trim_end()),
                Some(StatsFormat::Json) => _ = writeln!(host::Output::stderr(), "{}", stats.json()),
                None => {}
            }
            (outcome.message(), outcome.status())
        }
        Err(error) => (Some(error.to_string()), error.status()),
    };
    if let Some(message) = message {
        host::tell(&if status == FAILED { exhaustion::explain(message) } else { message });
    }
    status
}

/// The status after printing. A reader that has left early, as `head` does, is no failure.
fn printed(result: io::Result<()>) -> u8 {
    match result.and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            host::tell(&format!("cannot write to standard output: {error}"));
            FAILED
        }
        _ => 0,
    }
}

/// Passes `log`'s warnings to the user.
struct Notices;

impl log::Log for Notices {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        // virtio-queue logs each of a guest's mistakes, which the guest could repeat without end.
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            host::tell(&record.args().to_string());
        }
    }

    fn flush(&self) {}
}
