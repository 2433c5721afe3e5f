//! Answers init's requests: the command's streams, its signals, its files and its end.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use firmware::protocol::{INPUT_SIZE, Reply, Request};

use super::dates;
use super::mailbox::{Answer, Mailbox, Message};
use super::out::Receiver;
use crate::command::error::{Error, NOT_EXECUTABLE, NOT_FOUND};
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
    /// Init has yet to hear of a storm of PMIs.
    pub has_storm: bool,
    /// The kernel has printed something since init last asked.
    pub has_heard: bool,
    tail: Vec<u8>,
    told_of_leftover: bool,
    /// How many entries of `--out` could not be saved.
    lost: usize,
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
                mem::take(&mut manifest.out.on_host),
                mem::take(&mut manifest.inputs),
            ),
            manifest,
            feed,
            on_terminal,
            is_console,
            progress: (!is_console).then(|| Progress::start(control)),
            started: false,
            awaits_input: false,
            called: false,
            has_storm: false,
            has_heard: false,
            tail: Vec::new(),
            told_of_leftover: false,
            lost: 0,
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
                || self.has_storm
                || self.on_terminal && news.resized.load(SeqCst)
                || self.awaits_input && self.feed.is_ready());
        self.called |= should_call;
        should_call
    }

    pub fn serve(&mut self, message: Message, mailbox: &mut Mailbox) -> Answer {
        if self.control.stopping() {
            return Reply::Done.into();
        }
        let Message { request, values: values @ [first, second, _], data } = message;
        let error = |errno: u64| io::Error::from_raw_os_error(errno as i32);
        match request {
            Request::Load => return self.load(&data, mailbox),
            Request::StepFailed => {
                let meaning = self.manifest.on_failure.get_mut(first as usize).map(mem::take);
                self.step_failed(meaning.unwrap_or_default(), &error(second));
            }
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
            Request::Poll => return self.poll(first != 0, mailbox),
            Request::Output => return self.output(first, &data).into(),
            Request::Leftover => self.leftover(OsStr::from_bytes(&data).as_ref()),
            Request::Heard => {
                return Answer::new(Reply::Done, &[mem::take(&mut self.has_heard).into()]);
            }
            Request::Exit => self.exit(first as u8, second as u32),
            Request::Collect
            | Request::Enter
            | Request::Leave
            | Request::File
            | Request::Data
            | Request::Close
            | Request::Symlink => {
                let (reply, result) = self.files.accept(request, values, &data);
                match result {
                    Ok(()) => {}
                    Err(error @ Error::BadResults) => self.fail(error.to_string()),
                    Err(error) => {
                        log::error!("{error}");
                        self.lost += 1;
                    }
                }
                return reply.into();
            }
        }
        Reply::Done.into()
    }

    fn load(&mut self, boot_errnos: &[u8], mailbox: &mut Mailbox) -> Answer {
        let results = mem::take(&mut self.manifest.on_boot_failure).into_iter().zip(boot_errnos);
        for (meaning, &errno) in results.filter(|&(_, &errno)| errno != 0) {
            self.step_failed(meaning, &io::Error::from_raw_os_error(errno.into()));
        }
        let length = mailbox.fill(|space| self.manifest.upload.read(space));
        let length = length.inspect_err(|error| self.fail(error.to_string())).unwrap_or(0);
        Answer { length, ..Reply::Done.into() }
    }

    fn step_failed(&self, meaning: OnFailure, error: &io::Error) {
        match meaning {
            OnFailure::Ignore => {}
            OnFailure::Warn(text) => log::warn!("{text}"),
            OnFailure::Stop(text) => self.fail(format!("{text}: {error}")),
            OnFailure::StopAtFile(path) => self.fail(match error.kind() {
                ErrorKind::StorageFull | ErrorKind::OutOfMemory => {
                    "the guest's files do not fit: raise --memory".into()
                }
                _ => format!("cannot make {} in the guest: {error}", path.display()),
            }),
        }
    }

    fn start(&mut self) -> Answer {
        if !mem::replace(&mut self.started, true) {
            self.progress = None;
            self.files.began = dates::now();
            self.feed.greet(self.on_terminal);
            // An interactive shell would ignore the signals, and only delay the end.
            self.control.news().command_running.store(!self.is_console, SeqCst);
        }
        self.size()
    }

    fn size(&self) -> Answer {
        let (rows, columns) = window_size(libc::STDIN_FILENO).unwrap_or_default();
        Answer::new(Reply::Resize, &[rows.into(), columns.into()])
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

    fn poll(&mut self, has_room: bool, mailbox: &mut Mailbox) -> Answer {
        let news = self.control.news();
        (self.called, self.awaits_input) = (false, false);
        if let signal @ 1.. = news.signal.swap(0, SeqCst) {
            // A shell may die at once, while its children are still finishing their files.
            Answer::new(Reply::Signal, &[signal as u64, news.verdict.get().is_some().into()])
        } else if mem::take(&mut self.has_storm) {
            Reply::Storm.into()
        } else if self.on_terminal && news.resized.swap(false, SeqCst) {
            self.size()
        } else if has_room && self.feed.is_ready() {
            let input = Vec::from_iter(self.feed.take(INPUT_SIZE));
            let mut rest = &input[..];
            let Ok(length) = mailbox.fill(|space| {
                let count = space.len().min(rest.len());
                space.copy_from(rest.split_off(..count).expect("it is that long"));
                Ok::<_, Infallible>(count)
            });
            Answer { length, ..Reply::Input.into() }
        } else {
            self.awaits_input = has_room;
            Reply::Done.into()
        }
    }

    fn output(&mut self, stream: u64, bytes: &[u8]) -> Reply {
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

    fn leftover(&mut self, path: &Path) {
        let path = PathBuf::from_iter(path.components());
        let comes_back = self.manifest.out.in_guest.iter().any(|folder| path.starts_with(folder));
        if !comes_back && !mem::replace(&mut self.told_of_leftover, true) {
            log::warn!(
                "the guest's {path:?} is thrown away. To keep a recording, \
                 add --out DIR and give perf -o DIR/perf.data"
            );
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
        self.control.news().files_to_save.store(false, SeqCst);
        if self.lost > 0 {
            self.fail(format!("--out lost {} of the guest's files and folders", self.lost));
        }
        let verdict = self.control.news().verdict.get().cloned();
        self.control.stop(verdict.unwrap_or(Outcome::Exit(status)));
    }
}
