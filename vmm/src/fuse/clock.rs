//! One clock for the shares: the times of the host's files, as the guest would have read them.
//!
//! The guest's clock falls behind the host's while it is busy, and leaps ahead when idle time is
//! skipped. So moments of the run are noted on both clocks, and a time is converted by the two
//! moments around it. Times keep their order and their age, and neither side sees the other's
//! future. A time from before the run moves only by the difference that `--date` makes.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds since 1970.
pub type Time = i128;
pub const SECOND: Time = 1_000_000_000;

/// How much of the guest's time may share one of the host's stamps: a tick, at Debian's HZ.
const TICK: Time = SECOND / 250;
/// The longest that the host's own tick can be, at HZ=100, with some to spare.
const HOST_TICK_MILLISECONDS: u32 = 25;
/// Linux rounds the TSC's rate. Its clock is slow by less than one part in this many.
const ROUNDING: Time = 1_000_000;
const MAX_MOMENTS: usize = 1 << 20;
const MAX_GIVEN: usize = 1 << 20;

/// One of a file's stamps: its device, its inode number, and the time that the host holds.
pub type Stamp = (u64, u64, Time);

#[derive(Clone, Copy)]
struct Moment {
    host: Time,
    guest: Time,
}

pub struct Clock {
    hz: Time,
    /// The machine clock and the date at the start.
    first_tick: u64,
    start: Moment,
    /// The guest's date.
    now: Time,
    /// In order on both clocks, from `start` on.
    moments: Vec<Moment>,
    /// When the guest's latest change was over.
    changed: Moment,
    /// Times that the guest has given to files, and that it would not get back by converting.
    given: HashMap<Stamp, Time>,
}

impl Clock {
    /// For a guest whose date is `date` when the host's is `host_date`, and the machine clock, of
    /// `hz`, reads `first_tick`.
    pub fn new(host_date: SystemTime, date: SystemTime, first_tick: u64, hz: u64) -> Self {
        let start = Moment { host: time(host_date), guest: time(date) };
        let (moments, given) = (vec![start], HashMap::new());
        Self { hz: hz.into(), first_tick, start, now: start.guest, moments, changed: start, given }
    }

    pub(super) fn advance(&mut self, tick: u64) {
        let elapsed = Time::from(tick.saturating_sub(self.first_tick)) * SECOND / self.hz;
        self.now = self.now.max(self.start.guest + elapsed - elapsed / ROUNDING);
    }

    /// Sees to it that what the host stamps from here on converts to the guest's present.
    pub(super) fn begin_change(&mut self) {
        if self.now - self.changed.guest > TICK {
            self.note(self.changed);
        }
        // A stamp is only as fine as the host's tick, in which hours can pass in the guest.
        for _ in 0..HOST_TICK_MILLISECONDS {
            if earliest_stamp() > self.last().host || self.now - self.last().guest <= TICK {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.note(Moment { host: earliest_stamp(), guest: self.now });
    }

    pub(super) fn end_change(&mut self) {
        self.changed = Moment { host: time(SystemTime::now()), guest: self.now };
    }

    pub(super) fn guest_time(&mut self, stamp: Stamp) -> Time {
        let (.., host) = stamp;
        if let Some(&given) = self.given.get(&stamp) {
            return given;
        }
        // What the guest has once been told must stand, so a new stamp needs a moment after it.
        if host > self.last().host && host <= self.changed.host {
            self.note(Moment { host, ..self.changed });
        } else if host > self.last().host && host <= time(SystemTime::now()) {
            self.note(self.changed);
            self.note(Moment { host: host.max(earliest_stamp()), guest: self.now });
        }
        match self.around(|moment| moment.host < host) {
            Some([from, to]) => scale(host, [from.host, to.host], [from.guest, to.guest]),
            None => host - self.start.host + self.start.guest,
        }
    }

    /// What the host is to hold for a time that the guest gives to a file, in a change.
    pub(super) fn host_time(&mut self, device: u64, inode: u64, guest: Time) -> Time {
        let host = match self.around(|moment| moment.guest <= guest) {
            Some([from, to]) => scale(guest + 1, [from.guest, to.guest], [from.host, to.host]),
            None if guest < self.start.guest => return guest - self.start.guest + self.start.host,
            // The present, but not the very stamp that a write would now leave.
            None => self.last().host + 1,
        };
        if self.given.len() == MAX_GIVEN {
            self.given.clear();
        }
        self.given.insert((device, inode, host), guest);
        host
    }

    fn last(&self) -> Moment {
        *self.moments.last().expect("the start is a moment")
    }

    fn note(&mut self, moment: Moment) {
        if moment.host <= self.last().host || moment.guest < self.last().guest {
            return;
        }
        if self.moments.len() == MAX_MOMENTS {
            let older = self.moments[..MAX_MOMENTS / 2].iter().step_by(2);
            self.moments = older.chain(&self.moments[MAX_MOMENTS / 2..]).copied().collect();
        }
        self.moments.push(moment);
    }

    /// The last moment that `is_before`, and the next.
    fn around(&self, is_before: impl FnMut(&Moment) -> bool) -> Option<[Moment; 2]> {
        let index = self.moments.partition_point(is_before).checked_sub(1)?;
        self.moments[index..].first_chunk().copied()
    }
}

/// The time that lies in the span `to` as `time` does in the span `from`.
fn scale(time: Time, from: [Time; 2], to: [Time; 2]) -> Time {
    to[0] + (time - from[0]) * (to[1] - to[0]) / (from[1] - from[0])
}

/// No file that changes from now on gets an earlier time. See Linux's `current_time`.
fn earliest_stamp() -> Time {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Time::from(now.tv_sec) * SECOND + Time::from(now.tv_nsec)
}

fn time(date: SystemTime) -> Time {
    date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as Time
}
