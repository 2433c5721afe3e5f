//! Waiting for the kernel's last messages. Newer kernels print them from a thread, which has often
//! not run yet when the command ends.

use core::time::Duration;

use crate::linux::{self, Fd, O_NONBLOCK, O_RDONLY};
use crate::mailbox::Mailbox;
use crate::protocol::Request;

/// Longer than a tick, which is when that thread is woken.
const PAUSE: Duration = Duration::from_millis(12);
/// A kernel may never fall silent.
const MOST_PAUSES: usize = 200;

pub struct KernelLog(Option<Fd>);

impl KernelLog {
    pub fn open() -> Self {
        let log = Fd::open(c"/dev/kmsg", O_RDONLY | O_NONBLOCK);
        Self(log.and_then(|log| log.seek_to_end().map(|()| log)).ok())
    }

    /// Returns at once if there has been no message since `open`.
    pub fn drain(&self, mailbox: &mut Mailbox) {
        if self.0.as_ref().is_none_or(|log| log.read(mailbox.data()) == Err(linux::EAGAIN)) {
            return;
        }
        for _ in 0..MOST_PAUSES {
            let has_paused = linux::poll_with_children(&mut [], Some(PAUSE)).is_ok();
            if has_paused && mailbox.call(Request::Heard, &[], 0).values[0] == 0 {
                return;
            }
        }
    }
}
