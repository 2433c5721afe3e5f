//! vmm as a Unix command and a CI harness.

mod endings;
mod files;
mod folders;
mod processors;
mod streams;
mod terminal;
mod tools;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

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
}

fn vmm() -> Result<Vmm> {
    Vmm::linux(Kernel::V6_12)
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
