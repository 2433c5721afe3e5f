//! The local APIC's timer, in one-shot, periodic and TSC-deadline mode.

use serde::{Deserialize, Serialize};

/// Ticks of the machine clock in one period of the timer's undivided clock.
const TICKS_PER_APIC_CLOCK: u64 = 4;

const MODE_SHIFT: u32 = x86::apic::Message::PERIODIC.0.trailing_zeros();
const DIVIDE_BITS: u32 = 0b1011;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Mode {
    #[default]
    OneShot,
    Periodic,
    TscDeadline,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Timer {
    mode: Mode,
    initial_count: u32,
    divide_configuration: u32,
    /// When the count reaches zero, or the TSC deadline.
    expiry: Option<u64>,
}

impl Timer {
    pub fn expiry(&self) -> Option<u64> {
        self.expiry
    }

    /// Whether the timer has fired since the last call. Missed periods fire as one.
    pub fn advance(&mut self, now: u64) -> bool {
        let Some(expiry) = self.expiry.filter(|&expiry| expiry <= now) else { return false };
        self.expiry = (self.mode == Mode::Periodic).then(|| {
            let period = self.ticks(self.initial_count);
            now.saturating_add(period - (now - expiry) % period)
        });
        true
    }

    /// Takes the mode from the timer's LVT entry. Entering or leaving TSC-deadline mode disarms.
    pub fn set_mode(&mut self, lvt: u32) {
        let mode = match lvt >> MODE_SHIFT & 0b11 {
            0b00 => Mode::OneShot,
            0b01 => Mode::Periodic,
            _ => Mode::TscDeadline,
        };
        if (mode == Mode::TscDeadline) != (self.mode == Mode::TscDeadline) {
            (self.initial_count, self.expiry) = (0, None);
        }
        self.mode = mode;
    }

    pub fn initial_count(&self) -> u32 {
        self.initial_count
    }

    pub fn set_initial_count(&mut self, now: u64, count: u32) {
        if self.mode != Mode::TscDeadline {
            self.initial_count = count;
            self.count_down(now, count);
        }
    }

    pub fn current_count(&self, now: u64) -> u32 {
        let expiry = self.expiry.filter(|_| self.mode != Mode::TscDeadline);
        expiry.map_or(0, |expiry| expiry.saturating_sub(now).div_ceil(self.ticks(1)) as u32)
    }

    pub fn divide_configuration(&self) -> u32 {
        self.divide_configuration
    }

    pub fn set_divide_configuration(&mut self, now: u64, value: u32) {
        let count = self.current_count(now);
        self.divide_configuration = value & DIVIDE_BITS;
        if count != 0 {
            self.count_down(now, count);
        }
    }

    pub fn awaits_tsc_deadline(&self) -> bool {
        self.mode == Mode::TscDeadline
    }

    pub fn tsc_deadline(&self) -> u64 {
        self.expiry.filter(|_| self.mode == Mode::TscDeadline).unwrap_or(0)
    }

    pub fn set_tsc_deadline(&mut self, deadline: u64) {
        if self.mode == Mode::TscDeadline {
            self.expiry = (deadline != 0).then_some(deadline);
        }
    }

    fn count_down(&mut self, now: u64, count: u32) {
        self.expiry = (count != 0).then(|| now.saturating_add(self.ticks(count)));
    }

    fn ticks(&self, count: u32) -> u64 {
        // Bits 3, 1 and 0 number the divisors 2, 4, ... 128 and then 1.
        let code = self.divide_configuration >> 1 & 0b100 | self.divide_configuration & 0b11;
        (u64::from(count) * TICKS_PER_APIC_CLOCK) << ((code + 1) % 8)
    }
}
