//! The thread that waits for standard input, signals and the time limit.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGWINCH, c_int};
use vmm_sys_util::timerfd::TimerFd;

use super::signals::signal_fd;
use super::{Control, terminal};
use crate::outcome::Outcome;

/// How long a signalled command has to end, and then how long the guest has to hand back its files.
const COMMAND_GRACE: Duration = Duration::from_secs(5);
/// How long one that `--timeout` interrupts has, with files to finish and with only output.
const FINISHING_GRACE: Duration = Duration::from_secs(10);
const PRINTING_GRACE: Duration = Duration::from_secs(2);
/// How long the engine has to stop. It only fails to when it is waiting on a pipe.
pub const ENGINE_GRACE: Duration = Duration::from_secs(2);
/// How long standard error, which may be that pipe, then has to take the last message.
const MESSAGE_GRACE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot watch for signals and the time limit: {0}")]
    Io(#[from] io::Error),
    #[error("cannot start the event loop: {0}")]
    Manager(#[from] event_manager::Error),
}

/// Starts the thread, which lasts as long as the process.
///
/// Call it before any other thread exists, since they must all inherit its signal mask.
pub fn start(control: &Control, timeout: Option<Duration>) -> Result<(), Error> {
    // Past `ulimit -f`, a write then fails as on a full disk.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let mut watcher = Watcher {
        control: control.clone(),
        signals: signal_fd(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])?,
        timer: TimerFd::new().map_err(io::Error::from)?,
        phase: Phase::Running,
        cause: None,
    };
    if let Some(timeout) = timeout {
        watcher.arm(timeout);
    }
    let mut manager = EventManager::new()?;
    manager.add_subscriber(watcher);
    thread::Builder::new().name("events".into()).spawn(move || {
        loop {
            manager.run().expect("the epoll descriptor is ours");
        }
    })?;
    Ok(())
}

/// The steps of an end that the guest did not ask for. A signal or the timer takes the next one.
#[derive(Clone, Copy)]
enum Phase {
    Running,
    CommandSignalled,
    CommandKilled,
    EngineStopping,
}

struct Watcher {
    control: Control,
    signals: File,
    timer: TimerFd,
    phase: Phase,
    /// What began the end.
    cause: Option<Outcome>,
}

impl Watcher {
    fn arm(&mut self, after: Duration) {
        // Zero would disarm the timer, and its seconds are signed.
        let after = after.clamp(Duration::from_nanos(1), Duration::from_secs(i32::MAX as u64));
        self.timer.reset(after, None).expect("the duration is in range");
    }

    fn escalate(&mut self, cause: Outcome) {
        let news = self.control.news();
        let running = news.command_running.load(SeqCst);
        let has_files = news.files_to_save.load(SeqCst);
        let cause = self.cause.get_or_insert(cause).clone();
        let (phase, grace) = match (self.phase, cause) {
            (Phase::Running, Outcome::Signal(signal)) if running => {
                news.signal.store(signal, SeqCst);
                (Phase::CommandSignalled, COMMAND_GRACE)
            }
            (Phase::Running, cause @ Outcome::Timeout) if running => {
                news.verdict.get_or_init(|| cause);
                // So that the CPUs can be seen where the time ran out.
                self.control.pause();
                news.signal.store(SIGINT, SeqCst);
                (Phase::CommandSignalled, if has_files { FINISHING_GRACE } else { PRINTING_GRACE })
            }
            (Phase::CommandSignalled, cause) if has_files => {
                news.verdict.get_or_init(|| cause);
                news.signal.store(SIGKILL, SeqCst);
                (Phase::CommandKilled, COMMAND_GRACE)
            }
            (Phase::EngineStopping, cause) => {
                terminal::restore();
                if let Some(message) = cause.message() {
                    drop(thread::Builder::new().spawn(move || terminal::tell(&message)));
                    thread::sleep(MESSAGE_GRACE);
                }
                // SAFETY: `_exit` has no preconditions. Unlike `exit`, it takes no stream's lock.
                unsafe { libc::_exit(cause.status().into()) }
            }
            (_, cause) => {
                self.control.stop(cause);
                (Phase::EngineStopping, ENGINE_GRACE)
            }
        };
        self.control.announce();
        self.phase = phase;
        self.arm(grace);
    }

    fn take_signal(&mut self) {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        self.signals.read_exact(&mut info).expect("epoll reported a signal");
        // The number is the structure's first field.
        match c_int::from_ne_bytes([info[0], info[1], info[2], info[3]]) {
            SIGWINCH => {
                self.control.news().resized.store(true, SeqCst);
                self.control.announce();
            }
            signal => self.escalate(Outcome::Signal(signal)),
        }
    }
}

impl MutEventSubscriber for Watcher {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(Events::new(&self.signals, EventSet::IN)).expect("a signalfd can be polled");
        ops.add(Events::new(&self.timer, EventSet::IN)).expect("a timerfd can be polled");
        // epoll refuses files and /dev/null, which are always ready and so need no watching.
        let _ = ops.add(Events::new(&io::stdin(), EventSet::IN | EventSet::EDGE_TRIGGERED));
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if events.fd() == self.signals.as_raw_fd() {
            self.take_signal();
        } else if events.fd() == self.timer.as_raw_fd() {
            // Every step arms the timer again, which also clears this expiry.
            self.escalate(Outcome::Timeout);
        } else {
            self.control.news().stdin.store(true, SeqCst);
            self.control.announce();
        }
    }
}
