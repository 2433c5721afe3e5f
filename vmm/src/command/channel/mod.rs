//! The console of a guest that runs our init: kernel messages, with init's signals among them.
//!
//! Each request is answered within the port write that announces it, however long the host takes.
//! So no guest time passes, and a slow reader of the output cannot change a run.

mod dates;
mod mailbox;
mod out;
mod server;

use std::sync::{Arc, Mutex};

use firmware::protocol::{Request, signal, wake};

use self::mailbox::Mailbox;
pub use self::server::Server;
use super::kernel_log::KernelLog;
use crate::dma::Dma;
use crate::host::Console;

const LAST_DIGIT: u8 = signal::DIGIT + 3;

pub struct Channel {
    log: Arc<Mutex<KernelLog>>,
    memory: Dma,
    server: Server,
    /// The digits of the mailbox's frame number so far.
    frame: u64,
    mailbox: Option<Mailbox>,
    /// Init is owed a `wake::ANSWERED`.
    answered: bool,
}

impl Channel {
    pub fn new(log: Arc<Mutex<KernelLog>>, memory: Dma, server: Server) -> Self {
        Self { log, memory, server, frame: 0, mailbox: None, answered: false }
    }

    fn open(&mut self) {
        self.mailbox = Mailbox::open(&self.memory, self.frame);
        if self.mailbox.is_none() {
            self.server.fail("the guest's init gave an address that is not in its memory".into());
        }
    }

    fn lacks(&self, option: &str) {
        self.server.fail(format!("to run a command, the kernel needs {option}"));
    }
}

impl Console for Channel {
    fn transmit(&mut self, byte: u8) {
        match (&mut self.mailbox, byte) {
            (Some(mailbox), signal::RING) => {
                if let Some(message) = mailbox.read() {
                    self.log.lock().unwrap().awaits_init &= message.request != Request::Starting;
                    let answer = self.server.serve(message, mailbox);
                    self.answered |= mailbox.write(answer);
                }
            }
            (None, signal::DIGIT..=LAST_DIGIT) => {
                self.frame = self.frame << 2 | u64::from(byte - signal::DIGIT);
            }
            (None, signal::OPEN) => self.open(),
            (None, signal::NO_PROC) => self.lacks("CONFIG_PROC_FS"),
            (None, signal::NO_PAGEMAP) => self.lacks("CONFIG_PROC_PAGE_MONITOR"),
            _ => {
                self.server.has_heard = true;
                self.log.lock().unwrap().push(byte);
            }
        }
    }

    fn receive(&mut self) -> Option<u8> {
        if std::mem::take(&mut self.answered) {
            return Some(wake::ANSWERED);
        }
        self.server.should_call().then_some(wake::ATTENTION)
    }

    fn is_ready(&self) -> bool {
        self.mailbox.is_some()
    }

    fn notice_pmi_storm(&mut self) {
        self.server.has_storm = true;
    }
}
