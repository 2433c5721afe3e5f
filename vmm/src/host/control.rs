//! The handle through which the host's events reach an engine and the console.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use crate::outcome::Outcome;

/// Shared by the event thread, the engine's threads and the console.
#[derive(Clone, Default)]
pub struct Control(Arc<Shared>);

#[derive(Default)]
struct Shared {
    outcome: Mutex<Option<Outcome>>,
    stopping: AtomicBool,
    input: AtomicBool,
    pausing: AtomicBool,
    paced: OnceLock<bool>,
    woken: Condvar,
    kick: Mutex<Option<Box<dyn Fn() + Send>>>,
    news: News,
}

/// What the event thread and the console have to tell each other.
#[derive(Default)]
pub struct News {
    /// Standard input may have become readable.
    pub stdin: AtomicBool,
    /// The terminal has changed size.
    pub resized: AtomicBool,
    /// A signal for the command, or 0.
    pub signal: AtomicI32,
    /// A command is running, so a signal should go to it before it ends the machine.
    pub command_running: AtomicBool,
    /// The guest holds files that it would lose if it were stopped without warning.
    pub files_to_save: AtomicBool,
    /// A debugger may keep the guest still for any time.
    pub debugged: AtomicBool,
    /// Why vmm is ending the command. It stands in place of the command's status.
    pub verdict: OnceLock<Outcome>,
}

impl Control {
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks the engine to end. The first outcome stands.
    pub fn stop(&self, outcome: Outcome) {
        {
            let mut slot = self.0.outcome.lock().unwrap();
            if !self.0.stopping.swap(true, SeqCst) {
                *slot = Some(outcome);
            }
        }
        self.wake();
    }

    /// Whether `stop` has been called. One atomic load, and it stays true.
    pub fn stopping(&self) -> bool {
        self.0.stopping.load(SeqCst)
    }

    /// The outcome given to `stop`, once.
    pub fn take_outcome(&self) -> Option<Outcome> {
        self.0.outcome.lock().unwrap().take()
    }

    /// Whether the console may have something new, in which case the engine advances the board.
    pub fn has_input(&self) -> bool {
        self.0.input.load(SeqCst)
    }

    pub fn take_input(&self) -> bool {
        self.has_input() && self.0.input.swap(false, SeqCst)
    }

    /// Asks the engine to stand still for a moment.
    pub fn pause(&self) {
        {
            let _guard = self.0.outcome.lock().unwrap();
            self.0.pausing.store(true, SeqCst);
        }
        self.wake();
    }

    /// Whether a `pause` has yet to be taken. One atomic load.
    pub fn pausing(&self) -> bool {
        self.0.pausing.load(SeqCst)
    }

    pub fn take_pause(&self) -> bool {
        self.pausing() && self.0.pausing.swap(false, SeqCst)
    }

    /// Sleeps until there is input, a stop or a pause, or for `limit`. It consumes none of them.
    pub fn wait(&self, limit: Option<Duration>) {
        let guard = self.0.outcome.lock().unwrap();
        let idle = |_: &mut _| !self.stopping() && !self.pausing() && !self.0.input.load(SeqCst);
        match limit {
            Some(limit) => drop(self.0.woken.wait_timeout_while(guard, limit, idle)),
            None => drop(self.0.woken.wait_while(guard, idle)),
        }
    }

    /// Has `kick` called after each stop, pause or input, for threads that sleep outside `wait`.
    /// It runs on the thread that brought the news, which may be holding the board.
    pub fn on_wake(&self, kick: impl Fn() + Send + 'static) {
        *self.0.kick.lock().unwrap() = Some(Box::new(kick));
    }

    /// Whether the guest's idle time must pass on the host too, as when someone is typing at it.
    pub fn paced(&self) -> bool {
        self.0.paced.get() == Some(&true)
    }

    /// The first choice stands.
    pub fn set_pacing(&self, paced: bool) {
        _ = self.0.paced.set(paced);
    }

    pub fn news(&self) -> &News {
        &self.0.news
    }

    /// Tells the engine that `news` has changed.
    pub(super) fn announce(&self) {
        {
            // Under the lock, so that `wait` cannot miss it between its check and its sleep.
            let _guard = self.0.outcome.lock().unwrap();
            self.0.input.store(true, SeqCst);
        }
        self.wake();
    }

    fn wake(&self) {
        self.0.woken.notify_all();
        if let Some(kick) = &*self.0.kick.lock().unwrap() {
            kick();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stop_stands() {
        let control = Control::new();
        control.stop(Outcome::Timeout);
        control.stop(Outcome::Exit(0));
        assert!(matches!(control.take_outcome(), Some(Outcome::Timeout)));
        assert!(control.stopping());
    }

    #[test]
    fn input_ends_a_wait_and_is_taken_once() {
        let control = Control::new();
        std::thread::scope(|scope| {
            scope.spawn(|| control.announce());
            control.wait(None);
        });
        assert!(control.take_input());
        assert!(!control.take_input());
    }
}
