//! Standard input and output, without the standard library's buffers and locks.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::{Control, terminal};

/// How long a pipe that has begun to flow may take to fill a read.
const PATIENCE: Duration = Duration::from_millis(200);

fn standard(fd: RawFd) -> ManuallyDrop<File> {
    // SAFETY: Rust's runtime opens /dev/null on a closed standard descriptor, and we never close one.
    ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })
}

/// Whether `file` became ready within `limit`. A hang-up or an error counts as ready.
fn poll(file: &File, events: i16, limit: Option<Duration>) -> bool {
    let mut entry = libc::pollfd { fd: file.as_raw_fd(), events, revents: 0 };
    let milliseconds = limit.map_or(-1, |limit| limit.as_millis() as i32);
    loop {
        // SAFETY: the pointer is to one live entry.
        let ready = unsafe { libc::poll(&mut entry, 1, milliseconds) };
        if ready >= 0 || io::Error::last_os_error().kind() != ErrorKind::Interrupted {
            return ready > 0;
        }
    }
}

/// Standard input, read only when the guest has room for it.
///
/// A pipe that keeps up is cut into the same pieces as a file, so that its timing cannot show in
/// the guest. Once it falls behind it is live, and is passed on as it comes.
pub struct Input {
    file: ManuallyDrop<File>,
    control: Control,
    /// Some of it has arrived.
    flowing: bool,
    live: bool,
    ended: bool,
    /// The last read emptied it, and the event thread will say when there is more.
    drained: bool,
}

impl Input {
    pub fn new(control: &Control) -> Self {
        let file = standard(libc::STDIN_FILENO);
        let live = file.is_terminal();
        // A background job that read its terminal would be stopped.
        let ended = live && !terminal::in_foreground();
        Self { file, control: control.clone(), flowing: false, live, ended, drained: false }
    }

    /// Whether someone can type at it.
    pub fn is_keyboard(&self) -> bool {
        self.file.is_terminal() && terminal::in_foreground()
    }

    /// Whether `read` is sure to find nothing. Makes no system call.
    pub fn is_silent(&self) -> bool {
        self.drained && !self.control.news().stdin.load(SeqCst)
    }

    /// Gives `None` if nothing has arrived, and `Some(0)` at the end, which an error also is.
    pub fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        if self.is_silent() {
            return None;
        }
        self.control.news().stdin.store(false, SeqCst);
        self.drained = false;
        let deadline = Instant::now() + PATIENCE;
        let mut filled = 0;
        while filled < buffer.len() && !self.ended {
            let patient = self.flowing && !self.live;
            let left = deadline.saturating_duration_since(Instant::now());
            let limit = if patient { left } else { Duration::ZERO };
            if !poll(&self.file, libc::POLLIN, Some(limit)) {
                self.live = true;
                self.drained = true;
                return (filled > 0).then_some(filled);
            }
            match self.file.read(&mut buffer[filled..]) {
                Ok(count) if count > 0 => (filled, self.flowing) = (filled + count, true),
                Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                _ => self.ended = true,
            }
        }
        Some(filled)
    }

    /// Leaves the last `count` bytes for the next program, if the input is a file.
    pub fn give_back(&mut self, count: u32) {
        let _ = self.file.seek(SeekFrom::Current(-i64::from(count)));
    }
}

/// Standard output or standard error.
pub struct Output(ManuallyDrop<File>);

impl Output {
    pub fn stdout() -> Self {
        Self(standard(libc::STDOUT_FILENO))
    }

    pub fn stderr() -> Self {
        Self(standard(libc::STDERR_FILENO))
    }
}

impl Write for Output {
    /// Blocks even if the parent made the descriptor non-blocking, as some CI runners do.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(e) if e.kind() == ErrorKind::WouldBlock => poll(&self.0, libc::POLLOUT, None),
                result => return result,
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
