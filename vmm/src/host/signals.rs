//! Taking signals, except those that vmm was started to ignore.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use libc::c_int;
use vmm_sys_util::signal::create_sigset;

/// Blocks `signals` and returns a file that delivers them. One that vmm was started to ignore,
/// as under nohup, stays ignored.
pub fn signal_fd(signals: &[c_int]) -> io::Result<File> {
    let wanted: Vec<_> = signals.iter().copied().filter(|&signal| !is_ignored(signal)).collect();
    let set = create_sigset(&wanted)?;
    // SAFETY: `set` is initialised, and a descriptor from signalfd has no other owner.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
