//! The times that `--out` files get on the host.
//!
//! A guest's clock may be years ahead, or have skipped idle hours, and make never rebuilds a file
//! from the future. Times are nanoseconds since 1970.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

/// File systems stamp files by a clock that is up to one tick behind.
const TICK: Duration = Duration::from_millis(10);

/// No file that is written from now on has an earlier time.
pub fn now() -> i64 {
    let since = (SystemTime::now() - TICK).duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_nanos() as i64
}

/// When the command ran, by both clocks.
pub struct Dates {
    pub guest: RangeInclusive<i64>,
    pub host: RangeInclusive<i64>,
}

impl Dates {
    /// Keeps a time that is past for both. One within a run that is ahead goes to the same part of
    /// the run on the host, so that files keep their order.
    pub fn on_host(&self, time: i64) -> i64 {
        let [[guest_start, guest_end], [start, end]] =
            [&self.guest, &self.host].map(|run| [*run.start(), *run.end()].map(i128::from));
        let time = i128::from(time);
        let moved = if guest_end <= end {
            time
        } else if time <= guest_start {
            time.min(start)
        } else if time >= guest_end {
            end
        } else {
            start + (time - guest_start) * (end - start) / (guest_end - guest_start)
        };
        moved.min(end) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_their_order_and_none_is_in_the_future() {
        let ahead = Dates { guest: 1000..=1100, host: 500..=510 };
        let times = [-7, 499, 505, 999, 1000, 1050, 1100, i64::MAX];
        assert_eq!(times.map(|time| ahead.on_host(time)), [-7, 499, 500, 500, 500, 505, 510, 510]);
        let behind = Dates { guest: 100..=200, host: 500..=510 };
        assert_eq!([50, 150, 600].map(|time| behind.on_host(time)), [50, 150, 510]);
    }
}
