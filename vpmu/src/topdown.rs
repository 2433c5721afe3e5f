//! IA32_PERF_METRICS: how the issue slots since the register was last written divide up.
//!
//! Each micro-op fills one retiring slot. Without the timing model, every other is back-end bound.

use std::array;

use crate::signal::{Signal, Signals, Tally};

/// The four shares of level 1 add up to this.
const WHOLE: u128 = 0xFF;

/// Fills in [`Signals::SLOT_KINDS`] for a run, with so many slots in a cycle.
pub fn divide(tally: &mut Tally, width: u64) {
    let wasted = tally.get(Signal::WrongPathMicroOp) + width * tally.get(Signal::Recovery);
    let others = tally.get(Signal::MicroOp) + wasted + tally.get(Signal::UndeliveredSlot);
    let memory = width * tally.sum(Signals::range(Signal::L1Stall, Signal::StoreStall));
    tally.set(Signal::WastedSlot, wasted);
    tally.set(Signal::BackEndSlot, tally.get(Signal::Slot).saturating_sub(others));
    tally.set(Signal::MemorySlot, memory);
}

/// Slots that were retiring, bad speculation, front-end bound and back-end bound. Then a part of each:
/// heavy operations, mispredictions, fetch latency and memory. All are in 255ths of a slot, so that a
/// written value reads back unchanged.
#[derive(Clone, Debug, Default)]
pub struct Metrics([u128; 8]);

impl Metrics {
    /// Takes in a run that has been through [`divide`]. No operation counts as heavy.
    pub fn add(&mut self, tally: &Tally, width: u64) {
        use Signal::*;
        let [retiring, wasted, starved, stalled, fetch_stalls, memory] =
            [MicroOp, WastedSlot, UndeliveredSlot, BackEndSlot, FetchStall, MemorySlot]
                .map(|it| tally.get(it));
        let slots = [retiring, wasted, starved, stalled, 0, wasted, width * fetch_stalls, memory];
        for (share, slots) in self.0.iter_mut().zip(slots) {
            *share += u128::from(slots) * WHOLE;
        }
    }

    pub fn read(&self) -> u64 {
        let total: u128 = self.0[..4].iter().sum();
        if total == 0 {
            return 0;
        }
        let rounded = |slots: u128| (slots * WHOLE + total / 2) / total;
        // Rounding the running sum, not each share, keeps the whole exact.
        let reached = |count: usize| rounded(self.0[..count].iter().sum());
        let share = |number: usize| reached(number + 1) - reached(number);
        u64::from_le_bytes(array::from_fn(|byte| match byte.checked_sub(4) {
            None => share(byte) as u8,
            Some(whole) if self.0[byte] >= self.0[whole] => share(whole) as u8,
            Some(whole) => rounded(self.0[byte]).min(share(whole)) as u8,
        }))
    }

    /// Takes `value` as the shares of the `slots` now in the slots counter.
    pub fn write(&mut self, value: u64, slots: u64) {
        self.0 = value.to_le_bytes().map(|share| u128::from(share) * u128::from(slots.max(1)));
    }
}
