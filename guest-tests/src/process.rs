//! Running a host program under a time limit, and what came of a command.

use std::fmt;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::{Result, fail};

/// Ends a hung test. No test is meant to come near it.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(600);

/// How much of a stream a failure shows.
const SHOWN_BYTES: usize = 6000;

const STATISTICS: &str = "{\"";

/// The result of a command, on the host or in a guest.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// The exit status, or 128 plus the fatal signal.
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Output {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    /// What `--stats=json` has printed.
    pub fn statistics(&self) -> Result<serde_json::Value> {
        match self.stderr().lines().rfind(|line| line.starts_with(STATISTICS)) {
            Some(line) => Ok(serde_json::from_str(line)?),
            None => fail(format!("there are no statistics: {self}")),
        }
    }

    pub fn stderr_without_statistics(&self) -> String {
        self.stderr().split_inclusive('\n').filter(|line| !line.starts_with(STATISTICS)).collect()
    }

    pub fn expect_status(self, status: i32) -> Result<Self> {
        if self.status != status {
            return fail(format!("expected status {status}, but got {self}"));
        }
        Ok(self)
    }

    pub fn success(self) -> Result<Self> {
        self.expect_status(0)
    }

    /// The count that `perf stat -x,` printed for `event`.
    pub fn count(&self, event: &str) -> Result<u64> {
        let report = self.stderr();
        let mut rows = report.lines().map(|line| line.split(',').collect::<Vec<_>>());
        match rows.find(|row| row.get(2) == Some(&event)).map(|row| row[0].parse()) {
            Some(Ok(count)) => Ok(count),
            _ => fail(format!("perf gave no count of {event}: {self}")),
        }
    }

    /// The numbers that follow `key` on the line of stdout that begins with that word.
    pub fn numbers(&self, key: &str) -> Result<Vec<u64>> {
        let text = self.stdout();
        match text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')) {
            Some(rest) => rest.split_whitespace().map(|word| Ok(word.parse()?)).collect(),
            None => fail(format!("no line begins with `{key}`: {self}")),
        }
    }

    /// The first of [`Self::numbers`].
    pub fn number(&self, key: &str) -> Result<u64> {
        Ok(self.numbers(key)?[0])
    }
}

impl From<std::process::Output> for Output {
    fn from(std::process::Output { status, stdout, stderr }: std::process::Output) -> Self {
        let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
        Self { status, stdout, stderr }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "status {}", self.status)?;
        for (name, bytes) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if !bytes.is_empty() {
                let tail = &bytes[bytes.len().saturating_sub(SHOWN_BYTES)..];
                let text = String::from_utf8_lossy(tail);
                let text = text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "");
                writeln!(f, "--- {name}, {} bytes ---\n{}", bytes.len(), text.trim_end())?;
            }
        }
        Ok(())
    }
}

/// Runs a host command with nothing on its standard input.
pub fn run(command: &mut Command) -> Result<Output> {
    run_with(command, &[], TIME_LIMIT)
}

/// The same, with another time limit.
pub fn run_for(command: &mut Command, limit: Duration) -> Result<Output> {
    run_with(command, &[], limit)
}

pub(crate) fn run_with(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output> {
    command.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() });
    let mut child = match command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
        Ok(child) => child,
        Err(error) => return fail(format!("cannot start {command:?}: {error}")),
    };
    let pid = child.id() as libc::pid_t;
    let (ended, end) = mpsc::channel::<()>();
    let (output, hung) = thread::scope(|scope| {
        if let Some(mut stdin) = child.stdin.take() {
            // A command that stops reading early is judged by its output.
            scope.spawn(move || stdin.write_all(input));
        }
        let watchdog = scope.spawn(move || {
            let hung = end.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
            if hung {
                // SAFETY: kill takes no pointers.
                unsafe { libc::kill(pid, libc::SIGKILL) };
            }
            hung
        });
        let output = child.wait_with_output();
        drop(ended);
        (output, watchdog.join().expect("the watchdog does not panic"))
    });
    let output = Output::from(output?);
    if hung {
        return fail(format!("{command:?} was killed after {limit:?}: {output}"));
    }
    Ok(output)
}
