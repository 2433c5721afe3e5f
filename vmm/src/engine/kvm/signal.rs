//! How a vCPU's thread is interrupted: by another thread, by its timer or by a host counter.
//!
//! All three send SIGIO, which is blocked except inside KVM_RUN. So one that comes at any other
//! time stays pending and ends the next run, and no handler has anything to do.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use vmm_sys_util::signal::{create_sigset, register_signal_handler};

pub const SIGNAL: c_int = libc::SIGIO;

/// Names a thread for others to interrupt.
#[derive(Default)]
pub struct Kicker(AtomicI32);

impl Kicker {
    /// Does nothing until the thread has made its [`Alarm`].
    pub fn kick(&self) {
        let thread = self.0.load(SeqCst);
        if thread != 0 {
            // SAFETY: the call takes only integers.
            unsafe { libc::tgkill(libc::getpid(), thread, SIGNAL) };
        }
    }
}

/// The signal and the timer of the thread that makes it.
///
/// The timer signals the thread itself. Going through the event thread would make each of the
/// guest's timer interrupts wait for the host's scheduler.
pub struct Alarm {
    timer: libc::timer_t,
    signal: libc::sigset_t,
}

impl Alarm {
    pub fn new(kicker: &Kicker) -> io::Result<Self> {
        extern "C" fn ignore(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
        register_signal_handler(SIGNAL, ignore)?;
        let signal = create_sigset(&[SIGNAL])?;
        // SAFETY: the set is initialised, and the old one is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &signal, null_mut()) };

        // SAFETY: `sigevent` is plain data, and gettid cannot fail.
        let (mut event, thread) = unsafe { (zeroed::<libc::sigevent>(), libc::gettid()) };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = SIGNAL;
        event.sigev_notify_thread_id = thread;
        let mut timer = null_mut();
        // SAFETY: both pointers are to live values of the types that the call takes.
        if unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) } != 0 {
            return Err(io::Error::last_os_error());
        }
        kicker.0.store(thread, SeqCst);
        Ok(Self { timer, signal })
    }

    pub fn ring_in(&self, delay: Duration) {
        // A delay of zero would stop the timer.
        self.set(delay.max(Duration::from_nanos(1)));
    }

    pub fn cancel(&self) {
        self.set(Duration::ZERO);
    }

    /// Sleeps until the signal comes, and takes it.
    pub fn wait(&self) {
        // SAFETY: the set is initialised, and no details are asked for.
        unsafe { libc::sigwaitinfo(&self.signal, null_mut()) };
    }

    /// Takes the signal if it is pending.
    pub fn clear(&self) {
        // SAFETY: the set and the time are initialised, and no details are asked for.
        unsafe { libc::sigtimedwait(&self.signal, null_mut(), &timespec(Duration::ZERO)) };
    }

    fn set(&self, delay: Duration) {
        let once =
            libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
        // SAFETY: the timer lives as long as `self`, and the old setting is not asked for.
        unsafe { libc::timer_settime(self.timer, 0, &once, null_mut()) };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.timer) };
    }
}

fn timespec(duration: Duration) -> libc::timespec {
    libc::timespec { tv_sec: duration.as_secs() as i64, tv_nsec: duration.subsec_nanos().into() }
}
