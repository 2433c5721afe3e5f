//! `--gdb`, with the host's gdb in batch mode.

mod bare_metal;
mod endings;
mod linux;
mod socket;

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use guest_tests::{Engine, Output, Program, Result, Suite, Vmm, fail, files, run};

/// Adds each function as the test `gdb/GROUP/FUNCTION`.
macro_rules! tests {
    ($suite:ident, $group:literal: $($test:ident),+ $(,)?) => {
        $($suite.test(concat!("gdb/", $group, "/", stringify!($test)), $test);)+
    };
}
use tests;

pub fn register(suite: &mut Suite) {
    linux::register(suite);
    bare_metal::register(suite);
    endings::register(suite);
    socket::register(suite);
}

/// A bare-metal kernel with its argument. vmm ends with a digest of the clock, registers and RAM.
fn bare(kernel: &str, argument: &str) -> Result<Vmm> {
    let vmm = Vmm::bare_metal(Engine::Soft, Some(kernel))?.env("VMM_TEST_TRANSLATION", "hot");
    Ok(vmm.options("--memory 16M --append").options(argument))
}

/// A vmm that has said that it waits for gdb.
struct Debugged {
    child: Child,
    socket: PathBuf,
    /// For its symbols.
    kernel: Option<PathBuf>,
}

impl Debugged {
    fn start(vmm: Vmm) -> Result<Self> {
        Self::start_at(files::new_folder()?.join("gdb.sock"), vmm, |_| ())
    }

    fn start_at(socket: PathBuf, mut vmm: Vmm, adjust: impl FnOnce(&mut Command)) -> Result<Self> {
        let options = ["--timeout".into(), "10m".into(), "--gdb".into(), socket.clone().into()];
        vmm.arguments.splice(..0, options);
        let mut command = vmm.command()?;
        adjust(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let kernel = vmm.files.first().cloned();
        let mut debugged = Self { child: command.spawn()?, socket, kernel };
        let line = read_line(debugged.child.stderr.as_mut())?;
        let advice = format!("target remote {}", debugged.socket.display());
        if line.contains(&advice) { Ok(debugged) } else { fail(format!("vmm said: {line}")) }
    }

    /// gdb, to connect and run a script. The first command that fails ends it, with status 1.
    fn gdb(&self, script: &str) -> Result<Command> {
        let mut gdb = Program::installed("gdb")?.command();
        let script = format!("target remote {}\n{script}\n", self.socket.display());
        gdb.args(["-nx", "-batch", "-x"]).arg(files::new_file("script", script)?);
        gdb.args(&self.kernel);
        Ok(gdb)
    }

    fn debug(&self, script: &str) -> Result<Output> {
        run(&mut self.gdb(script)?)?.success()
    }

    fn end(mut self) -> Result<Output> {
        let mut output = Output::default();
        self.child.stdout.take().expect("it is piped").read_to_end(&mut output.stdout)?;
        self.child.stderr.take().expect("it is piped").read_to_end(&mut output.stderr)?;
        output.status = self.child.wait()?.code().unwrap_or(-1);
        assert!(!self.socket.exists(), "the socket is left behind: {output}");
        Ok(output)
    }
}

impl Drop for Debugged {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read_line(pipe: Option<impl Read>) -> Result<String> {
    let mut line = String::new();
    BufReader::with_capacity(1, pipe.expect("it is piped")).read_line(&mut line)?;
    Ok(line)
}

/// What a script has printed after `> `, a line at a time.
fn printed(gdb: &Output) -> Vec<String> {
    gdb.stdout().lines().filter_map(|line| line.strip_prefix("> ")).map(String::from).collect()
}

/// Each value that `monitor pmu` has shown for a register. gdb prints those on standard error.
fn monitored(gdb: &Output, register: &str) -> Vec<u64> {
    let value = |line: &str| {
        let mut words = line.split_whitespace().skip_while(|&word| word != register);
        u64::from_str_radix(words.find_map(|word| word.strip_prefix("0x"))?, 16).ok()
    };
    gdb.stderr().lines().filter_map(value).collect()
}

/// The guest's output, the clock, the instructions, the registers and all of RAM are the same.
fn assert_same_run(debugged: &Output, plain: &Output) {
    assert!(plain.stderr().contains("digest: "), "{plain}");
    assert_eq!(debugged.to_string(), plain.to_string());
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: kill takes no pointers.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}
