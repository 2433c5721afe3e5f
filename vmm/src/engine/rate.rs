//! Converting between host time and ticks of the machine clock.

use std::time::Duration;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// The rate of the machine clock.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub hz: u64,
}

impl Rate {
    pub fn ticks(self, duration: Duration) -> u64 {
        (duration.as_nanos() * u128::from(self.hz) / NANOS_PER_SECOND) as u64
    }

    /// Rounded up, so that a wait of this long is never too short.
    pub fn duration(self, ticks: u64) -> Duration {
        Duration::from_nanos_u128((u128::from(ticks) * NANOS_PER_SECOND).div_ceil(self.hz.into()))
    }
}
