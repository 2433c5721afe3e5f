//! The machine clock under `--engine kvm`: the host's TSC, plus an offset that each move sets.

use std::arch::x86_64::{_mm_lfence, _rdtsc};
use std::thread;
use std::time::{Duration, Instant};

use super::error::Error;
use crate::engine::rate::Rate;

/// Far more than the TSCs of two host cores differ by.
const RESTART: Duration = Duration::from_millis(100);
/// CLOCK_MONOTONIC keeps to the TSC's rate within one part in this many, however NTP slews it.
const SLEW: u64 = 1000;

pub struct Clock {
    rate: Rate,
    /// Whether KVM honours a TSC offset. PVM does not.
    adjustable: bool,
    offset: u64,
    /// The latest reading of the host's TSC, and when it was taken.
    last: (u64, Instant),
    /// The host's TSC has gone back since the vCPUs were given the offset.
    restarted: bool,
}

impl Clock {
    pub fn new(rate: Rate, adjustable: bool) -> Self {
        Self { rate, adjustable, offset: 0, last: (host_tsc(), Instant::now()), restarted: false }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The clock as it was last read.
    pub fn now(&self) -> u64 {
        self.last.0.wrapping_add(self.offset)
    }

    /// Whether the vCPUs must leave KVM, for their TSCs to be set again.
    pub fn has_restarted(&self) -> bool {
        self.restarted
    }

    #[inline]
    pub fn read(&mut self) {
        self.follow(host_tsc(), Instant::now());
    }

    /// A host that suspends may restart its TSC, and `kvm_arch_enable_virtualization_cpu` then
    /// corrects only KVM's own offsets. The guest may have read its TSC for as long as the host has
    /// been awake since our last reading, so the clock goes on from there.
    fn follow(&mut self, tsc: u64, instant: Instant) {
        let (last_tsc, last_instant) = self.last;
        if tsc >= last_tsc {
            self.last = (tsc, instant);
        } else if last_tsc - tsc > self.rate.ticks(RESTART) {
            let awake = self.rate.ticks(instant - last_instant);
            self.offset = (self.now() + awake + awake / SLEW).wrapping_sub(tsc);
            (self.last, self.restarted) = ((tsc, instant), true);
        }
    }

    /// Carries on from where the software CPU left the clock. One that cannot be set jumps
    /// forward, or is waited for.
    pub fn resume(&mut self, now: u64) -> Result<(), Error> {
        self.read();
        if self.adjustable {
            (self.offset, self.restarted) = (now.wrapping_sub(self.last.0), false);
            return Ok(());
        }
        while !self.restarted && self.now() < now {
            thread::sleep(self.rate.duration(now - self.now()));
            self.read();
        }
        if self.restarted { Err(Error::TscRestarted) } else { Ok(()) }
    }
}

pub fn host_tsc() -> u64 {
    // SAFETY: every x86-64 processor has both instructions.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GHZ: u64 = 1_000_000_000;

    /// It reads 5 s, on a host that has been up for 1000.
    fn clock(start: Instant) -> Clock {
        let offset = (5 * GHZ).wrapping_sub(1000 * GHZ);
        Clock { offset, last: (1000 * GHZ, start), ..Clock::new(Rate { hz: GHZ }, true) }
    }

    #[test]
    fn a_core_that_is_a_little_behind_does_not_turn_it_back() {
        let start = Instant::now();
        let mut clock = clock(start);
        clock.follow(1000 * GHZ - 500, start);
        assert_eq!((clock.now(), clock.has_restarted()), (5 * GHZ, false));
    }

    #[test]
    fn it_goes_on_after_a_suspend_that_restarts_the_tsc() {
        let start = Instant::now();
        let mut clock = clock(start);
        clock.follow(GHZ, start + Duration::from_secs(2));
        let resumed = clock.now();
        assert!((7 * GHZ..7 * GHZ + GHZ / 100).contains(&resumed) && clock.has_restarted());
        clock.follow(2 * GHZ, start + Duration::from_secs(3));
        assert_eq!(clock.now(), resumed + GHZ);
    }
}
