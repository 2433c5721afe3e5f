//! The user's terminal: its size, and raw mode with its undoing.

use std::io::{self, IsTerminal, Write};
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{STDIN_FILENO, c_int};

use super::Output;
use super::signals::is_ignored;

/// Clears from the cursor to the end of its line.
pub const ERASE_LINE: &str = "\x1b[K";

/// Signals that end the process and that the event thread does not take. SIGFPE is the software
/// CPU's.
const FATAL_SIGNALS: [c_int; 10] = [
    libc::SIGABRT,
    libc::SIGALRM,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXCPU,
];

/// The settings to go back to. Global, since a signal handler needs them.
static ORIGINAL: OnceLock<libc::termios> = OnceLock::new();
static IS_RAW: AtomicBool = AtomicBool::new(false);

/// While it lives, each key on standard input goes to the guest as typed, Ctrl-C included.
pub struct RawMode(());

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        // SAFETY: zeroes are a valid `termios`, and each call gets a pointer to that live value.
        unsafe {
            let mut settings: libc::termios = std::mem::zeroed();
            if libc::tcgetattr(STDIN_FILENO, &mut settings) != 0 {
                return Err(io::Error::last_os_error());
            }
            ORIGINAL.get_or_init(|| settings);
            restore_on_fatal_signals();
            libc::cfmakeraw(&mut settings);
            IS_RAW.store(true, SeqCst);
            if libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &settings) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

/// While it lives, any raw mode is off, so that Ctrl-C is vmm's.
pub struct CookedMode {
    was_raw: bool,
}

impl CookedMode {
    pub fn enter() -> Self {
        let was_raw = IS_RAW.load(SeqCst);
        restore();
        Self { was_raw }
    }
}

impl Drop for CookedMode {
    fn drop(&mut self) {
        if self.was_raw {
            // The first `RawMode` is still there to undo it.
            std::mem::forget(RawMode::enter());
        }
    }
}

/// Undoes raw mode, if it is on. Safe in a signal handler.
pub fn restore() {
    if let Some(original) = ORIGINAL.get().filter(|_| IS_RAW.swap(false, SeqCst)) {
        // SAFETY: the pointer is to settings that `tcgetattr` filled in.
        unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, original) };
    }
}

fn restore_on_fatal_signals() {
    extern "C" fn restore_and_die(signal: c_int) {
        restore();
        // SAFETY: `raise` is async-signal-safe, and SA_RESETHAND has put back the default action.
        unsafe { libc::raise(signal) };
    }
    for signal in FATAL_SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
        // SAFETY: zeroes are a valid `sigaction`, and the handler is async-signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = restore_and_die as *const () as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// False if the terminal on standard input belongs to another job for now.
pub(super) fn in_foreground() -> bool {
    // SAFETY: neither call takes a pointer.
    let (owner, group) = unsafe { (libc::tcgetpgrp(STDIN_FILENO), libc::getpgrp()) };
    // A terminal that does not control us has no jobs to speak of.
    owner == -1 || owner == group
}

/// Writes one of vmm's own messages to standard error. On a terminal it takes the place of the
/// progress line, and keeps its shape in raw mode.
pub fn tell(message: &str) {
    let mut text = format!("vmm: {message}\n");
    if io::stderr().is_terminal() {
        let line_end = if IS_RAW.load(SeqCst) { "\r\n" } else { "\n" };
        text = format!("{ERASE_LINE}{}", text.replace('\n', line_end));
    }
    // There is nowhere left to report a failure.
    let _ = Output::stderr().write_all(text.as_bytes());
}

/// The rows and columns of the terminal on `fd`.
pub fn window_size(fd: RawFd) -> Option<(u16, u16)> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`.
    let known = unsafe { libc::ioctl(fd, libc::TIOCGWINSZ, &mut size) } == 0;
    known.then_some((size.ws_row, size.ws_col))
}
