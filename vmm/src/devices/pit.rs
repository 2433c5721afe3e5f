//! Counter 2 of the 8254 timer, with its gate and output in port 0x61: a known rate to calibrate
//! the TSC against.
//!
//! It always counts in binary and in mode 0, the one that calibration uses. Counters 0 and 1 and
//! the read-back command are left out; timer interrupts come from the local APICs.

use super::periods;

const PIT_HZ: u64 = 1_193_182;

const SELECT_SHIFT: u8 = 6;
const ACCESS_LOW: u8 = 1 << 4;
const ACCESS_HIGH: u8 = 1 << 5;
const ACCESS: u8 = ACCESS_LOW | ACCESS_HIGH;

/// Bits of port 0x61. The two highest name the cause of an NMI, and stay clear.
const GATE: u8 = 1 << 0;
const WRITABLE: u8 = 0x0F;
const OUTPUT: u8 = 1 << 5;

pub struct Pit {
    clock_hz: u64,
    /// Which bytes of the count a read or write covers.
    access: u8,
    count: [u8; 2],
    latched: Option<u16>,
    /// The low byte of a two-byte access has passed.
    high_is_next: bool,
    /// Machine-clock ticks with the gate open, from the loading of the count until `since`.
    counted: u64,
    since: u64,
    status: u8,
}

impl Pit {
    pub fn new(clock_hz: u64) -> Self {
        Self {
            clock_hz,
            access: ACCESS,
            count: [0; 2],
            latched: None,
            high_is_next: false,
            counted: 0,
            since: 0,
            status: 0,
        }
    }

    pub fn write_control(&mut self, now: u64, value: u8) {
        if value >> SELECT_SHIFT != 2 {
            return;
        }
        if value & ACCESS == 0 {
            self.latched = self.latched.or(Some(self.current(now)));
        } else {
            self.access = value & ACCESS;
            (self.count, self.latched, self.high_is_next) = ([0; 2], None, false);
        }
    }

    pub fn write_counter(&mut self, now: u64, value: u8) {
        self.count[self.next_byte()] = value;
        (self.counted, self.since) = (0, now);
    }

    pub fn read_counter(&mut self, now: u64) -> u8 {
        let count = self.latched.unwrap_or_else(|| self.current(now));
        let byte = count.to_le_bytes()[self.next_byte()];
        if !self.high_is_next {
            self.latched = None;
        }
        byte
    }

    pub fn write_status(&mut self, now: u64, value: u8) {
        (self.counted, self.since) = (self.ticks(now), now);
        self.status = value & WRITABLE;
    }

    pub fn read_status(&self, now: u64) -> u8 {
        // A count of zero stands for 65536.
        let last = u16::from_le_bytes(self.count).wrapping_sub(1);
        self.status | if self.elapsed(now) > last.into() { OUTPUT } else { 0 }
    }

    fn next_byte(&mut self) -> usize {
        let high = self.access == ACCESS_HIGH || self.high_is_next;
        self.high_is_next = self.access == ACCESS && !high;
        high.into()
    }

    fn ticks(&self, now: u64) -> u64 {
        let running = if self.status & GATE != 0 { now.saturating_sub(self.since) } else { 0 };
        self.counted.saturating_add(running)
    }

    fn elapsed(&self, now: u64) -> u64 {
        periods(self.ticks(now), self.clock_hz, PIT_HZ)
    }

    fn current(&self, now: u64) -> u16 {
        u16::from_le_bytes(self.count).wrapping_sub(self.elapsed(now) as u16)
    }
}
