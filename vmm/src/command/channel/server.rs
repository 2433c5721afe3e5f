//! Answers init's requests: the command's streams, its signals, its files and its end.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::Ordering::SeqCst;

use firmware::protocol::{CAPACITY, Reply, Request};

use super::mailbox::{Answer, Message};
use super::out::Receiver;
use crate::command::error::{NOT_EXECUTABLE, NOT_FOUND};
use crate::command::feed::Feed;
use crate::command::image::Manifest;
use crate::command::plan::OnFailure;
use crate::command::progress::Progress;
use crate::host::{Control, Output, window_size};
use crate::outcome::Outcome;

/// How much of the last output is searched for a complaint about a missing program.
const TAIL: usize = 1024;
/// The statuses of a shell and of perf when they cannot find a program, and what they say.
const MISSING_PROGRAM_STATUSES: [u8; 2] = [NOT_FOUND, 255];
const MISSING_PROGRAM_TEXTS: [&str; 2] = ["not found", "No such file"];
const ADVICE: &str = "The guest has only what it is given: add --with FILE or --with PROGRAM, \
                      or --root / for all the host's files";

pub struct Server {
    control: Control,
    manifest: Manifest,
    feed: Feed,
    files: Receiver,
    on_terminal: bool,
    /// There is no command, only the console's shell.
    is_console: bool,
    progress: Option<Progress>,
    started: bool,
    /// Init has room for input, and was told that there is none.
    awaits_input: bool,
    /// Init has been sent an `ATTENTION`, and has not polled since.
    called: bool,
    tail: Vec<u8>,
}

impl Server {
    pub fn new(
        control: &Control,
        mut manifest: Manifest,
        feed: Feed,
        on_terminal: bool,
        is_console: bool,
    ) -> Self {
        Self {
            control: control.clone(),
            files: Receiver::new(
                std::mem::take(&mut manifest.out),
                std::mem::take(&mut manifest.inputs),
            ),
            manifest,
            feed,
            on_terminal,
            is_console,
            progress: (!is_console).then(|| Progress::start(control)),
            started: false,
            awaits_input: false,
            called: false,
            tail: Vec::new(),
        }
    }

    pub fn fail(&self, reason: String) {
        self.control.stop(Outcome::Failure(reason));
    }

    /// Whether init should now be told to poll. It is told once.
    pub fn should_call(&mut self) -> bool {
        self.feed.watch_keys();
        let news = self.control.news();
        let should_call = self.started
            && !self.called
            && (news.signal.load(SeqCst) != 0
                || self.on_terminal && news.resized.load(SeqCst)
                || self.awaits_input && self.feed.is_ready());
        self.called |= should_call;
        should_call
    }

    pub fn serve(&mut self, Message { request, values: [first, second], data }: Message) -> Answer {
        if self.control.stopping() {
            return Reply::Done.into();
        }
        let error = |errno: u32| io::Error::from_raw_os_error(errno as i32);
        match request {
            Request::StepFailed => self.step_failed(first as usize, &error(second)),
            Request::Failed => {
                let action = &data[..data.len().min(TAIL)];
                self.fail(format!(
                    "the guest's init cannot {}: {}",
                    action.escape_ascii(),
                    error(first)
                ));
            }
            Request::Starting => return self.start(),
            Request::NotExecuted => self.not_executed(&error(first)),
            Request::Poll => return self.poll(first != 0),
            Request::Output => return self.output(first, &data).into(),
            Request::Exit => self.exit(first as u8, second),
            Request::Collect
            | Request::Enter
            | Request::Leave
            | Request::File
            | Request::Data
            | Request::Close
            | Request::Symlink => {
                if let Err(error) = self.files.accept(request, [first, second], &data) {
                    self.fail(error.to_string());
                }
            }
        }
        Reply::Done.into()
    }

    fn step_failed(&mut self, index: usize, error: &io::Error) {
        match self.manifest.on_failure.get_mut(index).map(std::mem::take).unwrap_or_default() {
            OnFailure::Ignore => {}
            OnFailure::Warn(text) => log::warn!("{text}"),
            OnFailure::Stop(text) => self.fail(format!("{text}: {error}")),
        }
    }

    fn start(&mut self) -> Answer {
        if !std::mem::replace(&mut self.started, true) {
            self.progress = None;
            self.feed.greet(self.on_terminal);
            // An interactive shell would ignore the signals, and only delay the end.
            self.control.news().command_running.store(!self.is_console, SeqCst);
        }
        self.size()
    }

    fn size(&self) -> Answer {
        let (rows, columns) = window_size(libc::STDIN_FILENO).unwrap_or_default();
        Answer { values: [rows.into(), columns.into()], ..Reply::Resize.into() }
    }

    fn not_executed(&mut self, error: &io::Error) {
        let program = self.manifest.program.display();
        if error.kind() == ErrorKind::NotFound {
            log::error!("cannot run {program}: its interpreter is not in the guest. {ADVICE}");
            self.control.stop(Outcome::Exit(NOT_FOUND));
        } else if error.raw_os_error() == Some(libc::ENOEXEC) {
            log::error!(
                "cannot run {program}: it is neither a program for this kernel nor a script with \
                 a #! line. A script needs CONFIG_BINFMT_SCRIPT, and a 32-bit program \
                 CONFIG_IA32_EMULATION"
            );
            self.control.stop(Outcome::Exit(NOT_EXECUTABLE));
        } else {
            log::error!("cannot run {program}: {error}");
            self.control.stop(Outcome::Exit(NOT_EXECUTABLE));
        }
    }

    fn poll(&mut self, has_room: bool) -> Answer {
        let news = self.control.news();
        (self.called, self.awaits_input) = (false, false);
        if let signal @ 1.. = news.signal.swap(0, SeqCst) {
            Answer { values: [signal as u32, 0], ..Reply::Signal.into() }
        } else if self.on_terminal && news.resized.swap(false, SeqCst) {
            self.size()
        } else if has_room && self.feed.is_ready() {
            Answer { data: self.feed.take(CAPACITY).collect(), ..Reply::Input.into() }
        } else {
            self.awaits_input = has_room;
            Reply::Done.into()
        }
    }

    fn output(&mut self, stream: u32, bytes: &[u8]) -> Reply {
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        let (mut file, name) = match stream as i32 {
            libc::STDERR_FILENO => (Output::stderr(), "standard error"),
            _ => (Output::stdout(), "standard output"),
        };
        match file.write_all(bytes) {
            Ok(()) => Reply::Done,
            Err(error) => {
                // A broken pipe is the command's to deal with, as it would be on the host.
                if error.kind() != ErrorKind::BrokenPipe {
                    self.fail(format!("cannot write to {name}: {error}"));
                }
                Reply::Closed
            }
        }
    }

    fn exit(&mut self, status: u8, unread: u32) {
        self.feed.give_back(unread);
        let tail = String::from_utf8_lossy(&self.tail);
        if MISSING_PROGRAM_STATUSES.contains(&status)
            && MISSING_PROGRAM_TEXTS.iter().any(|text| tail.contains(text))
        {
            log::warn!("something was not found. {ADVICE}");
        }
        let verdict = self.control.news().verdict.get().cloned();
        self.control.stop(verdict.unwrap_or(Outcome::Exit(status)));
    }
}
