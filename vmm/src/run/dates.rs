//! What the guest is told of the date.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::cli::{Date, Options};
use crate::engine::Engine;
use crate::fuse;

/// 2030-01-01, the date of every repeatable run. It is later than the files that a guest is given,
/// since make and tar complain of files from the future.
pub fn fixed_date() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000)
}

/// Each date is the one at which the machine clock reads zero.
pub struct Dates {
    /// What the guest is to believe.
    guest: SystemTime,
    /// The same, unless the RTC's default tells it exactly.
    pub for_init: Option<SystemTime>,
    is_repeatable: bool,
    /// For the times of files, if the guest can write any.
    pub of_shares: Option<Arc<Mutex<fuse::Clock>>>,
}

impl Dates {
    pub fn new(options: &Options, engine: &Engine) -> Self {
        let (now, is_repeatable) = (SystemTime::now(), engine.is_repeatable());
        let has_share = !options.command.share.is_empty();
        let chosen = match options.date {
            Some(Date::At(date)) => Some(date),
            Some(Date::Now) => Some(now),
            None => (has_share || !is_repeatable).then_some(now),
        };
        let at_start = chosen.unwrap_or(fixed_date());
        let guest = at_start - engine.clock_at_start();
        let clock = || fuse::Clock::new(now, at_start, engine.first_tick(), engine.clock_hz());
        let of_shares = has_share.then(|| Arc::new(Mutex::new(clock())));
        Self { guest, for_init: chosen.map(|_| guest), is_repeatable, of_shares }
    }

    /// Where our init sets the date, the boot before it is the same whatever the date.
    pub fn rtc(&self, has_init: bool) -> SystemTime {
        let is_fixed = has_init && self.is_repeatable;
        if is_fixed { fixed_date() } else { self.guest }
    }
}
