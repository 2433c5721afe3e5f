//! Input on its way from the host to the guest.

use std::collections::VecDeque;

use firmware::protocol::INPUT_SIZE;

use crate::host::{Control, Input, RawMode};
use crate::outcome::Outcome;

/// Ctrl-]. Ctrl-C belongs to the guest, so a run of these is the way out of one that hangs.
const ESCAPE: u8 = 0x1D;
const ESCAPES_TO_QUIT: usize = 3;

pub struct Feed {
    input: Input,
    control: Control,
    queue: VecDeque<u8>,
    ended: bool,
    raw_mode: Option<RawMode>,
    escapes: usize,
}

impl Feed {
    pub fn new(input: Input, control: &Control) -> Self {
        let control = control.clone();
        Self { input, control, queue: VecDeque::new(), ended: false, raw_mode: None, escapes: 0 }
    }

    /// Says that the guest is ready for a person, if there is one. In raw mode it gets every key.
    pub fn greet(&mut self, raw: bool) {
        if self.input.is_keyboard() {
            self.control.set_pacing(true);
            match raw.then(RawMode::enter).transpose() {
                Ok(mode) => self.raw_mode = mode,
                Err(e) => {
                    self.control.stop(Outcome::Failure(format!("cannot use the terminal: {e}")))
                }
            }
        }
    }

    /// Reads keys ahead of the guest, so as to see the escape even when the guest takes none.
    pub fn watch_keys(&mut self) {
        while self.raw_mode.is_some() && self.queue.len() < INPUT_SIZE && self.read() {}
    }

    /// Whether `take` would give something. Reads only if it has to, and is cheap if it cannot.
    pub fn is_ready(&mut self) -> bool {
        if self.queue.is_empty() {
            self.read();
        }
        !self.queue.is_empty() || self.ended
    }

    /// Up to `limit` bytes. Gives none at all only when the input has ended or is not ready.
    pub fn take(&mut self, limit: usize) -> impl Iterator<Item = u8> {
        self.queue.drain(..self.queue.len().min(limit))
    }

    /// Leaves what the guest has not read to the next program, where the input allows that.
    pub fn give_back(&mut self, unread: u32) {
        self.input.give_back(unread.saturating_add(self.queue.len() as u32));
    }

    fn read(&mut self) -> bool {
        if self.ended || self.input.is_silent() {
            return false;
        }
        let mut buffer = vec![0; INPUT_SIZE];
        let Some(count) = self.input.read(&mut buffer) else { return false };
        self.ended = count == 0;
        self.queue.extend(&buffer[..count]);
        for &key in buffer[..count].iter().filter(|_| self.raw_mode.is_some()) {
            self.escapes = if key == ESCAPE { self.escapes + 1 } else { 0 };
            if self.escapes == ESCAPES_TO_QUIT {
                self.control.stop(Outcome::Signal(libc::SIGINT));
            }
        }
        !self.ended
    }
}
