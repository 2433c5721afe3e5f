//! IA32_PERF_METRICS: how the issue slots since the register was last written divide up.
//!
//! Each micro-op fills one retiring slot. Without the timing model, every other is back-end bound.

use crate::signal::{Signal, Signals, Tally};

/// The four shares add up to this.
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

/// Slots that were retiring, bad speculation, front-end bound and back-end bound, in 255ths of
/// a slot so that a written value reads back unchanged.
#[derive(Clone, Debug, Default)]
pub struct Metrics([u128; 4]);

impl Metrics {
    /// Takes in a run that has been through [`divide`].
    pub fn add(&mut self, tally: &Tally) {
        use Signal::*;
        for (share, kind) in
            self.0.iter_mut().zip([MicroOp, WastedSlot, UndeliveredSlot, BackEndSlot])
        {
            *share += u128::from(tally.get(kind)) * WHOLE;
        }
    }

    pub fn read(&self) -> u64 {
        let total: u128 = self.0.iter().sum();
        if total == 0 {
            return 0;
        }
        // Rounding the running sum, not each share, keeps the whole exact.
        let (mut slots, mut given) = (0, 0);
        let shares = self.0.map(|part| {
            slots += part;
            let reached = (slots * WHOLE + total / 2) / total;
            (reached - std::mem::replace(&mut given, reached)) as u8
        });
        u32::from_le_bytes(shares).into()
    }

    /// Takes `value` as the shares of the `slots` now in the slots counter.
    pub fn write(&mut self, value: u64, slots: u64) {
        let shares = (value as u32).to_le_bytes();
        self.0 = shares.map(|share| u128::from(share) * u128::from(slots.max(1)));
    }
}
