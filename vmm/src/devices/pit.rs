//! Counters 0 and 2 of the 8254 timer.
//!
//! Counter 2, with its gate and output in port 0x61, is a known rate to calibrate the TSC against.
//! Counter 0 interrupts. Linux starts on it when it has neither ACPI nor TSC deadlines: see
//! `apic_needs_pit`. Both count in binary and by ones. Counter 1, the modes that a gate triggers and
//! the read-back command are left out.

use serde::{Deserialize, Serialize};

use super::periods;

const PIT_HZ: u64 = 1_193_182;

const SELECT_SHIFT: u8 = 6;
const ACCESS_LOW: u8 = 1 << 4;
const ACCESS_HIGH: u8 = 1 << 5;
const ACCESS: u8 = ACCESS_LOW | ACCESS_HIGH;
/// Set in modes 2 and 3, which reload the count.
const MODE_PERIODIC: u8 = 1 << 2;

/// Bits of port 0x61. The two highest name the cause of an NMI, and stay clear.
const GATE: u8 = 1 << 0;
const WRITABLE: u8 = 0x0F;
const OUTPUT: u8 = 1 << 5;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pit {
    pub counter_0: Counter,
    pub counter_2: Counter,
    status: u8,
}

impl Pit {
    pub fn new(clock_hz: u64) -> Self {
        let counter = |gate| Counter { clock_hz, gate, access: ACCESS, ..Counter::default() };
        Self { counter_0: counter(true), counter_2: counter(false), status: 0 }
    }

    pub fn write_control(&mut self, now: u64, value: u8) {
        match value >> SELECT_SHIFT {
            0 => self.counter_0.write_control(now, value),
            2 => self.counter_2.write_control(now, value),
            _ => {}
        }
    }

    pub fn write_status(&mut self, now: u64, value: u8) {
        let counter = &mut self.counter_2;
        (counter.counted, counter.since) = (counter.ticks(now), now);
        (counter.gate, self.status) = (value & GATE != 0, value & WRITABLE);
    }

    pub fn read_status(&self, now: u64) -> u8 {
        let has_ended = self.counter_2.elapsed(now) >= self.counter_2.period();
        self.status | if has_ended { OUTPUT } else { 0 }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counter {
    clock_hz: u64,
    /// Which bytes of the count a read or write covers.
    access: u8,
    periodic: bool,
    gate: bool,
    count: [u8; 2],
    latched: Option<u16>,
    /// The low byte of a two-byte access has passed.
    high_is_next: bool,
    /// Machine-clock ticks with the gate open, from the loading of the count until `since`.
    counted: u64,
    since: u64,
    /// When the output next rises, if the gate has been open all along.
    edge: Option<u64>,
}

impl Counter {
    pub fn write(&mut self, now: u64, value: u8) {
        self.count[self.next_byte()] = value;
        (self.counted, self.since) = (0, now);
        self.edge = (!self.high_is_next).then(|| self.end_of_period(1));
    }

    pub fn read(&mut self, now: u64) -> u8 {
        let count = self.latched.unwrap_or_else(|| self.current(now));
        let byte = count.to_le_bytes()[self.next_byte()];
        if !self.high_is_next {
            self.latched = None;
        }
        byte
    }

    pub fn next_edge(&self) -> Option<u64> {
        self.edge
    }

    /// Whether the output has risen since the last call. Missed periods rise as one.
    pub fn advance(&mut self, now: u64) -> bool {
        let has_risen = self.edge.is_some_and(|edge| edge <= now);
        if has_risen {
            let next = self.elapsed(now) / self.period() + 1;
            self.edge = self.periodic.then(|| self.end_of_period(next));
        }
        has_risen
    }

    fn write_control(&mut self, now: u64, value: u8) {
        if value & ACCESS == 0 {
            self.latched = self.latched.or(Some(self.current(now)));
        } else {
            (self.access, self.periodic) = (value & ACCESS, value & MODE_PERIODIC != 0);
            (self.count, self.latched, self.high_is_next, self.edge) = ([0; 2], None, false, None);
        }
    }

    fn next_byte(&mut self) -> usize {
        let high = self.access == ACCESS_HIGH || self.high_is_next;
        self.high_is_next = self.access == ACCESS && !high;
        high.into()
    }

    /// A count of zero stands for 65536.
    fn period(&self) -> u64 {
        u64::from(u16::from_le_bytes(self.count).wrapping_sub(1)) + 1
    }

    fn end_of_period(&self, number: u64) -> u64 {
        let ticks = u128::from(number * self.period()) * u128::from(self.clock_hz);
        self.since.saturating_add(ticks.div_ceil(PIT_HZ.into()).try_into().unwrap_or(u64::MAX))
    }

    fn ticks(&self, now: u64) -> u64 {
        let running = if self.gate { now.saturating_sub(self.since) } else { 0 };
        self.counted.saturating_add(running)
    }

    fn elapsed(&self, now: u64) -> u64 {
        periods(self.ticks(now), self.clock_hz, PIT_HZ)
    }

    fn current(&self, now: u64) -> u16 {
        let elapsed = self.elapsed(now);
        let counted = if self.periodic { elapsed % self.period() } else { elapsed };
        u16::from_le_bytes(self.count).wrapping_sub(counted as u16)
    }
}
