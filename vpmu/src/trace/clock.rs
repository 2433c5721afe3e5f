//! The timing packets. TSC and MTC follow the time-stamp counter, and CYC counts only the cycles in
//! which this processor ran.

use super::packets::Packets;
use super::registers::Control;

/// The ticks of the TSC in one of the crystal clock, which MTC counts.
pub const TICKS_PER_CRYSTAL: u64 = 128;
/// An MTC holds eight bits, so a decoder can bridge no more periods.
const LONGEST_GAP: u64 = 255;

#[derive(Clone, Debug)]
pub struct Clock {
    control: Control,
    /// The latest time that it has been told.
    now: u64,
    /// When the next MTC is due, or `u64::MAX`.
    pub next_mtc: u64,
    /// Those since the last CYC.
    cycles: u64,
}

impl Clock {
    pub fn new(control: Control, now: u64) -> Self {
        let mut clock = Self { control, now, next_mtc: u64::MAX, cycles: 0 };
        clock.schedule();
        clock
    }

    fn period(&self) -> u64 {
        TICKS_PER_CRYSTAL << self.control.mtc_freq()
    }

    fn schedule(&mut self) {
        if self.control.mtc_en() {
            self.next_mtc = (self.now | (self.period() - 1)).saturating_add(1);
        }
    }

    /// The processor has run until `now`.
    #[inline]
    pub fn advance(&mut self, now: u64, packets: &mut Packets) {
        if now >= self.next_mtc {
            self.tick(now, true, packets);
        }
        self.move_to(now, true);
    }

    /// The processor has stood still until `now`, or its TSC has been written.
    pub fn skip(&mut self, now: u64, packets: &mut Packets) {
        if now < self.now {
            self.now = now;
            self.restart(packets);
        } else if now >= self.next_mtc {
            self.tick(now, false, packets);
        }
        self.now = now;
    }

    #[inline]
    fn move_to(&mut self, now: u64, is_running: bool) {
        let ticks = now.saturating_sub(self.now);
        self.now += ticks;
        self.cycles = self.cycles.saturating_add(if is_running { ticks } else { 0 });
    }

    /// Gives the MTCs up to `now`, or after a long gap the whole time again.
    #[inline]
    fn tick(&mut self, now: u64, is_running: bool, packets: &mut Packets) {
        let period = self.period();
        let shift = period.ilog2();
        if (now - self.next_mtc) >> shift >= LONGEST_GAP {
            self.move_to(now, is_running);
            return self.restart(packets);
        }
        while self.next_mtc <= now && self.next_mtc != u64::MAX {
            self.move_to(self.next_mtc, is_running);
            self.count_cycles(packets);
            packets.mtc(self.next_mtc >> shift);
            self.next_mtc = self.next_mtc.saturating_add(period);
        }
    }

    fn restart(&mut self, packets: &mut Packets) {
        self.stamp(packets);
        self.schedule();
    }

    /// The whole time, if that is enabled.
    pub fn stamp(&mut self, packets: &mut Packets) {
        if self.control.tsc_en() {
            self.count_cycles(packets);
            packets.tsc(self.now);
            if self.control.mtc_en() {
                packets.tma(self.now / TICKS_PER_CRYSTAL, self.now % TICKS_PER_CRYSTAL);
            }
        }
    }

    /// Call ahead of each packet that a CYC may precede.
    #[inline]
    pub fn count_cycles(&mut self, packets: &mut Packets) {
        if self.control.cyc_en() && self.cycles >= 1 << self.control.cyc_thresh().saturating_sub(1)
        {
            packets.cyc(std::mem::take(&mut self.cycles));
        }
    }
}
