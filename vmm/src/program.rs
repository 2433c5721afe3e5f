//! From the command line to messages and an exit status.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::cli::{self, Action, Cli, StatsFormat};
use crate::outcome::FAILED;
use crate::run::{self, Report};
use crate::survey::Survey;
use crate::{exhaustion, host};

pub fn main() -> ExitCode {
    exhaustion::prepare();
    log::set_logger(&Notices).expect("nothing else sets a logger");
    log::set_max_level(log::LevelFilter::Warn);
    ExitCode::from(match Cli::try_parse() {
        Ok(Cli { action: None, options }) => run(options),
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
    let (message, status) = match run::run(options) {
        Ok(Report { outcome, stats }) => {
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
