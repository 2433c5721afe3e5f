//! A time limit for a case on the host, whose kernel or hypervisor may retry a fault for ever.

use std::ptr::null_mut;

use crate::host::check;

pub const SIGNAL: libc::c_int = libc::SIGXCPU;
/// Of the thread's own processor time, so that a busy host does not use it up.
const SECONDS: i64 = 1;

/// Sends [`SIGNAL`] to this thread, unless it is dropped in time.
pub struct Watchdog(libc::timer_t);

impl Watchdog {
    pub fn start() -> Self {
        let mut timer = null_mut();
        // SAFETY: zeroes are valid in both structures, and the calls use them only while they run.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = libc::gettid();
            check(libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer));
            let mut limit: libc::itimerspec = std::mem::zeroed();
            limit.it_value.tv_sec = SECONDS;
            check(libc::timer_settime(timer, 0, &limit, null_mut()));
        }
        Self(timer)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        check(unsafe { libc::timer_delete(self.0) });
    }
}
