//! IA32_PERF_METRICS: how the issue slots since the register was last written divide up.
//!
//! The modelled pipeline never speculates or starves. Each micro-op fills one retiring slot, and
//! every other slot is back-end bound. The other two shares come only from a written value.

/// The four shares add up to this.
const WHOLE: u128 = 0xFF;
const RETIRING: usize = 0;
const BACKEND_BOUND: usize = 3;

/// Slots that were retiring, bad speculation, front-end bound and back-end bound, in 255ths of
/// a slot so that a written value reads back unchanged.
#[derive(Clone, Debug, Default)]
pub struct Metrics([u128; 4]);

impl Metrics {
    pub fn add(&mut self, slots: u64, micro_ops: u64) {
        self.0[RETIRING] += u128::from(micro_ops) * WHOLE;
        self.0[BACKEND_BOUND] += u128::from(slots.saturating_sub(micro_ops)) * WHOLE;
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
