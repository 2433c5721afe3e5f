//! vmm as a Unix command and a CI harness.

mod endings;
mod environment;
mod files;
mod folders;
mod processors;
mod recordings;
mod streams;
mod terminal;
mod tools;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use guest_tests::{Kernel, Result, Suite, Vmm};

/// For the tests that wait on a child themselves, and so have no watchdog.
const TIMEOUT: &str = "--timeout 10m";

/// Adds each function as the test `command/GROUP/FUNCTION`.
macro_rules! tests {
    ($suite:ident, $group:literal: $($test:ident),+ $(,)?) => {
        $($suite.test(concat!("command/", $group, "/", stringify!($test)), $test);)+
    };
}
use tests;

pub fn register(suite: &mut Suite) {
    tools::register(suite);
    processors::register(suite);
    streams::register(suite);
    endings::register(suite);
    terminal::register(suite);
    files::register(suite);
    folders::register(suite);
    recordings::register(suite);
    environment::register(suite);
}

fn vmm() -> Result<Vmm> {
    Vmm::linux(Kernel::V6_12)
}

/// A `--timeout` that outlasts `quick` on a host of any speed, found by running it.
fn timeout_beyond(quick: Vmm) -> Result<String> {
    let start = Instant::now();
    quick.run()?.success()?;
    Ok(format!("--timeout {}ms", 2 * start.elapsed().as_millis() + 3000))
}

/// Lowers one of the limits of `command`.
fn limit(command: &mut Command, resource: libc::__rlimit_resource_t, value: u64) -> &mut Command {
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: the closure makes one system call, with a pointer to its own live value.
    unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(resource, &limit))) }
}

pub trait Shell {
    /// Ends the command line with `-- sh -c SCRIPT`.
    fn sh(self, script: &str) -> Self;
}

impl Shell for Vmm {
    fn sh(self, script: &str) -> Self {
        self.args(["--", "sh", "-c", script])
    }
}

/// Starts a command, and waits for its first line of output. The pipe stays open.
pub fn start_until_line(mut command: Command) -> Result<Child> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let stdout = child.stdout.as_mut().expect("it is piped");
    BufReader::with_capacity(1, stdout).read_line(&mut String::new())?;
    Ok(child)
}

pub fn signal(child: &Child, signal: i32) {
    // SAFETY: kill takes no pointers.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}
