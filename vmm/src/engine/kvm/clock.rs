//! The machine clock under `--engine kvm`: the host's TSC, plus an offset that each move sets.

use std::arch::x86_64::{_mm_lfence, _rdtsc};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use crate::engine::rate::Rate;

pub struct Clock {
    pub rate: Rate,
    /// Whether KVM honours a TSC offset. PVM does not.
    pub adjustable: bool,
    offset: AtomicU64,
}

impl Clock {
    pub fn new(rate: Rate, adjustable: bool) -> Self {
        Self { rate, adjustable, offset: AtomicU64::new(0) }
    }

    pub fn offset(&self) -> u64 {
        self.offset.load(Relaxed)
    }

    #[inline]
    pub fn now(&self) -> u64 {
        host_tsc().wrapping_add(self.offset())
    }

    /// Carries on from where the software CPU left the clock. One that cannot be set jumps
    /// forward, or is waited for.
    pub fn resume(&self, now: u64) {
        if self.adjustable {
            self.offset.store(now.wrapping_sub(host_tsc()), Relaxed);
        } else if let Some(ahead) = now.checked_sub(host_tsc()) {
            thread::sleep(self.rate.duration(ahead));
            while host_tsc() < now {}
        }
    }
}

pub fn host_tsc() -> u64 {
    // SAFETY: every x86-64 processor has both instructions.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}
