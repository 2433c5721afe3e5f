//! Checks that share one boot of Linux.
//!
//! A boot takes seconds, yet a check should read from top to bottom. So each check runs on a thread
//! of its own, where [`Guest::run`] waits. Once all of them are waiting, one guest runs all their
//! commands, in order, and each check goes on with its own results.

use std::any::Any;
use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use crate::files::{self, shell_word};
use crate::{Engine, Kernel, Launcher, Output, Program, Result, Stop, Vmm, fail};

/// A machine to boot.
#[derive(Clone)]
pub struct Setup {
    pub kernel: Kernel,
    pub engine: Engine,
    /// More arguments for vmm.
    pub arguments: Vec<String>,
    pub launcher: Option<Arc<dyn Launcher>>,
}

impl Setup {
    pub fn soft(kernel: Kernel) -> Self {
        Self { kernel, engine: Engine::Soft, arguments: Vec::new(), launcher: None }
    }

    /// Adds arguments that are separated by spaces.
    pub fn options(mut self, options: &str) -> Self {
        self.arguments.extend(options.split_whitespace().map(String::from));
        self
    }
}

type CheckBody = dyn Fn(&mut Guest) -> Result + Send + Sync;

/// One test in a shared boot.
#[derive(Clone)]
pub struct Check {
    pub(crate) name: String,
    body: Arc<CheckBody>,
}

impl Check {
    pub fn new(name: &str, body: impl Fn(&mut Guest) -> Result + Send + Sync + 'static) -> Self {
        Self { name: name.into(), body: Arc::new(body) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Makes a `Vec<Check>` from the names of functions.
#[macro_export]
macro_rules! checks {
    ($($check:ident),+ $(,)?) => { vec![$($crate::Check::new(stringify!($check), $check)),+] };
}

struct Request {
    files: Vec<PathBuf>,
    commands: Vec<String>,
}

struct Reply {
    outputs: Vec<Output>,
    vmm_stderr: String,
}

/// A check's way into the guest.
pub struct Guest {
    pub setup: Setup,
    /// What vmm itself printed during the last boot: its notices, and `--stats`.
    pub vmm_stderr: String,
    files: Vec<PathBuf>,
    requests: Sender<Request>,
    replies: Receiver<Result<Reply>>,
}

impl Guest {
    /// Builds a program as [`Program::build`] does, and brings it into the guest.
    pub fn program(&mut self, source: &str, flags: &str) -> Result<Program> {
        let program = Program::build(source, flags)?;
        self.bring(&program.0);
        Ok(program)
    }

    /// Brings a host file into the guest, at the same path.
    pub fn bring(&mut self, path: impl Into<PathBuf>) {
        self.files.push(path.into());
    }

    /// Runs a shell command, as root in an empty folder, with perf and busybox's programs at hand.
    /// It fails the check unless its status is 0.
    ///
    /// A second call costs a second boot: use [`Self::run_all`] instead.
    pub fn run(&mut self, command: impl Into<String>) -> Result<Output> {
        let [output] = self.run_all([command.into()])?;
        output.success()
    }

    /// Runs several commands in one boot and one folder, whatever their statuses.
    pub fn run_all<const N: usize>(&mut self, commands: [String; N]) -> Result<[Output; N]> {
        Ok(self.run_each(commands.into())?.try_into().expect("each command has an output"))
    }

    /// Like [`Self::run_all`], for any number of commands.
    pub fn run_each(&mut self, commands: Vec<String>) -> Result<Vec<Output>> {
        self.requests.send(Request { files: self.files.clone(), commands })?;
        let reply = self.replies.recv()??;
        self.vmm_stderr = reply.vmm_stderr;
        Ok(reply.outputs)
    }
}

/// The other end of a [`Guest`].
struct Client {
    requests: Receiver<Request>,
    replies: Sender<Result<Reply>>,
    /// The check's commands and their outputs, to show if it fails.
    transcript: String,
}

/// Runs `checks` together, and returns the result of each.
pub(crate) fn run_checks(setup: &Setup, checks: &[Check]) -> Vec<Result> {
    thread::scope(|scope| {
        let start = |check: &Check| {
            let (request_sender, requests) = mpsc::channel();
            let (replies, reply_receiver) = mpsc::channel();
            let mut guest = Guest {
                setup: setup.clone(),
                vmm_stderr: String::new(),
                files: Vec::new(),
                requests: request_sender,
                replies: reply_receiver,
            };
            let body = Arc::clone(&check.body);
            let client = Client { requests, replies, transcript: String::new() };
            (scope.spawn(move || body(&mut guest)), client)
        };
        let (threads, mut clients): (Vec<_>, Vec<_>) = checks.iter().map(start).unzip();
        while serve(setup, &mut clients) {}
        let finish = |(thread, client): (thread::ScopedJoinHandle<_>, Client)| match thread
            .join()
            .unwrap_or_else(|panic| fail(panic_message(&*panic)))
        {
            Err(Stop::Failed(message)) => fail(format!("{message}\n{}", client.transcript)),
            other => other,
        };
        threads.into_iter().zip(clients).map(finish).collect()
    })
}

fn panic_message(panic: &dyn Any) -> String {
    let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()
}

/// Boots once for all the checks that are waiting. Returns false if all have ended.
fn serve(setup: &Setup, clients: &mut [Client]) -> bool {
    let (waiting, requests): (Vec<_>, Vec<_>) = clients
        .iter_mut()
        .filter_map(|client| client.requests.recv().ok().map(|request| (client, request)))
        .unzip();
    if waiting.is_empty() {
        return false;
    }
    let boot = boot(setup, &requests);
    let mut stream = boot.as_ref().map_or(&[][..], |boot| &boot.stdout);
    for (client, request) in waiting.into_iter().zip(requests) {
        let reply = boot.as_ref().map_err(Stop::clone).and_then(|boot| {
            let mut outputs = Vec::new();
            for command in &request.commands {
                let Some(output) = take_output(&mut stream) else {
                    let end = Output { stdout: stream.into(), ..boot.clone() };
                    return fail(format!("vmm ended before `{command}` did: {end}"));
                };
                write!(client.transcript, "\n$ {command}\n{output}")?;
                outputs.push(output);
            }
            Ok(Reply { outputs, vmm_stderr: boot.stderr() })
        });
        client.replies.send(reply).expect("the check is waiting for this");
    }
    true
}

/// Runs a command and prints what [`take_output`] reads.
const STEP: &str = r#"step() {
    (eval "$1") >/tmp/stdout 2>/tmp/stderr </dev/null
    echo $? $(stat -c %s /tmp/stdout /tmp/stderr)
    cat /tmp/stdout /tmp/stderr
}"#;

fn boot(setup: &Setup, requests: &[Request]) -> Result<Output> {
    let (busybox, perf, libraries) =
        (Program::busybox()?, Program::perf()?, files::tool_libraries()?);
    let mut script = format!(
        "export PATH=/tmp/bin:$PATH
         {busybox} mkdir /tmp/bin && {busybox} --install -s /tmp/bin && ln -s {perf} /tmp/bin/perf
         {STEP}\n"
    );
    for (number, request) in requests.iter().enumerate() {
        writeln!(script, "mkdir /tmp/check-{number} && cd /tmp/check-{number}")?;
        for command in &request.commands {
            writeln!(script, "step {}", shell_word(command))?;
        }
    }

    let mut brought: Vec<_> = requests.iter().flat_map(|request| &request.files).collect();
    brought.push(&perf.0);
    brought.sort();
    brought.dedup();
    let vmm = Vmm::linux_on(setup.engine, setup.kernel)?.args(&setup.arguments);
    let vmm = brought.into_iter().fold(vmm, |vmm, path| vmm.file("--with", path));
    let vmm =
        vmm.env("LD_LIBRARY_PATH", libraries).file("--", busybox.0).args(["sh", "-c", &script]);
    match &setup.launcher {
        Some(launcher) => launcher.launch(&vmm),
        None => vmm.run(),
    }
}

/// Takes a line of status and two lengths, and then that much of stdout and of stderr.
fn take_output(stream: &mut &[u8]) -> Option<Output> {
    let (header, rest) = stream.split_at(stream.iter().position(|&byte| byte == b'\n')? + 1);
    let mut fields = str::from_utf8(header).ok()?.split_whitespace();
    let status = fields.next()?.parse().ok()?;
    let (stdout, rest) = rest.split_at_checked(fields.next()?.parse().ok()?)?;
    let (stderr, rest) = rest.split_at_checked(fields.next()?.parse().ok()?)?;
    *stream = rest;
    Some(Output { status, stdout: stdout.into(), stderr: stderr.into() })
}
