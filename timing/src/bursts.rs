//! Bursts of misses, which can cost more than all the instructions around them and yet fall between
//! two windows. The footprints show them afterwards.

/// A burst has this many times the recent rate of misses,
const JUMP: u64 = 8;
/// and may have cost this part of all the time so far.
const SIGNIFICANT: u64 = 512;
/// The recent rate follows each trail by this part.
const RECENCY: u64 = 4;
/// Rates are for so many of the CPU's own cycles.
const SCALE: u64 = 1 << 20;

/// Those of one processor's programs.
#[derive(Default)]
pub struct Bursts {
    rate: u64,
}

impl Bursts {
    /// Takes in a trail of so many cycles with so many scattered misses of this latency.
    pub fn begins(&mut self, cycles: u64, misses: u64, latency: u64, time_so_far: u64) -> bool {
        let rate = misses * SCALE / cycles.max(1);
        let begins = rate > JUMP * self.rate && misses * latency > time_so_far / SIGNIFICANT;
        self.rate = if begins { rate } else { self.rate - self.rate / RECENCY + rate / RECENCY };
        begins
    }
}
