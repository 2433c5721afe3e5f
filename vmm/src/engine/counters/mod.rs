//! Feeding one processor's PMU from the host, while KVM runs it.
//!
//! Each armed counter has a feed of its own, which only ever adds events. Width, overflow and the
//! PMI stay in the PMU, so a late signal makes a PMI late and loses no count.

mod backing;
mod event;
mod quantity;

use std::time::Duration;

use vpmu::{Armed, Pmu};

use super::rate::Rate;
pub use backing::{Backing, KnownLoop, Obstacle, Source};
use event::{Event, Kind};
pub use quantity::Quantity;

/// Stopped events are kept, since Linux stops its counters at every context switch.
const SPARE_EVENTS: usize = 16;
/// A clock also runs during exits. With less time than this between overflows, a guest could be
/// left none outside its PMI handler.
const SHORTEST_CLOCK_PERIOD: Duration = Duration::from_micros(100);

/// The host cannot serve the PMU as it is now. No feed is left running.
#[derive(Debug, PartialEq, Eq)]
pub struct Unserved;

struct Feed {
    armed: Armed,
    source: Source,
    /// `None` for the machine clock.
    event: Option<Event>,
    /// The source's total, up to which the PMU has been told.
    told: u64,
}

/// It belongs to the thread that runs the processor, which must have blocked SIGIO.
pub struct Counters {
    backing: Backing,
    rate: Rate,
    feeds: Vec<Feed>,
    spare: Vec<Event>,
    /// The ticks spent running the guest.
    ticks: u64,
    /// The value of `ticks` at which a counter on the machine clock next interrupts.
    overflow_at: Option<u64>,
}

impl Counters {
    pub fn new(backing: Backing, rate: Rate) -> Self {
        Self { backing, rate, feeds: Vec::new(), spare: Vec::new(), ticks: 0, overflow_at: None }
    }

    /// What the host can do, less what it has failed to.
    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    pub fn is_idle(&self) -> bool {
        self.feeds.is_empty()
    }

    /// Reports time spent running the guest.
    pub fn ran(&mut self, ticks: u64) {
        self.ticks += ticks;
    }

    /// How long the guest may run before the caller must collect. Other sources send SIGIO.
    pub fn ticks_until_overflow(&self) -> Option<u64> {
        self.overflow_at.map(|at| at.saturating_sub(self.ticks))
    }

    /// Counts an instruction that vmm has completed for the guest, and hardware never saw retire.
    /// `access` says if it is a load or a store. The result says whether any counter took it.
    pub fn add_back(&self, pmu: &mut Pmu, user: bool, access: Option<Quantity>) -> bool {
        let counts = |armed: &Armed| {
            [Some(Quantity::Instructions), access].contains(&Quantity::of(armed))
                && armed.rings[usize::from(user)]
        };
        let takers = self.feeds.iter().map(|feed| &feed.armed).filter(|armed| counts(armed));
        takers.inspect(|armed| pmu.add(armed.id, 1)).count() > 0
    }

    /// Gives the PMU what has been counted since the last call. Call [`Self::follow`] next.
    pub fn collect(&mut self, pmu: &mut Pmu) {
        let mut index = 0;
        while let Some(feed) = self.feeds.get_mut(index) {
            match feed.event.as_mut().map_or(Ok(self.ticks), Event::read) {
                Ok(count) => {
                    let total = feed.total(count, self.rate);
                    pmu.add(feed.armed.id, total - feed.told);
                    feed.told = total;
                    index += 1;
                }
                Err(error) => {
                    let Feed { armed, source, .. } = self.feeds.remove(index);
                    log::warn!(
                        "{} has missed some {} because {error}; vmm counts on without it",
                        armed.id,
                        Quantity::of(&armed).map_or("events", Quantity::name),
                    );
                    self.narrow(armed, source);
                }
            }
        }
    }

    /// Makes the feeds match what the guest has armed, and calls `started` for each new one.
    pub fn follow(
        &mut self,
        pmu: &Pmu,
        mut started: impl FnMut(&Armed, Source),
    ) -> Result<(), Unserved> {
        // Each failure narrows the backing, so this ends.
        while self.backing.covers(pmu) {
            match self.try_follow(pmu, &mut started) {
                Ok(()) => return Ok(()),
                Err((armed, source)) => self.narrow(armed, source),
            }
        }
        self.stop();
        Err(Unserved)
    }

    /// Stops every feed. Collect first.
    pub fn stop(&mut self) {
        self.overflow_at = None;
        while let Some(feed) = self.feeds.pop() {
            self.retire(feed);
        }
    }

    /// The error is the counter whose source failed.
    fn try_follow(
        &mut self,
        pmu: &Pmu,
        started: &mut impl FnMut(&Armed, Source),
    ) -> Result<(), (Armed, Source)> {
        // Hardware counters are scarce, so make room first.
        while let Some(index) = self.feeds.iter().position(|feed| !self.is_wanted(feed, pmu)) {
            let feed = self.feeds.swap_remove(index);
            self.retire(feed);
        }
        self.overflow_at = None;
        for armed in pmu.armed() {
            let source = self.backing.source(&armed);
            let running = self.feeds.iter().position(|feed| feed.armed.id == armed.id);
            let mut feed = match running {
                Some(index) => self.feeds.swap_remove(index),
                None => self.start(armed, source).map_err(|_| (armed, source))?,
            };
            self.aim(&mut feed, &armed).map_err(|_| (armed, source))?;
            self.feeds.push(feed);
            if running.is_none() {
                started(&armed, source);
            }
        }
        Ok(())
    }

    fn is_wanted(&self, feed: &Feed, pmu: &Pmu) -> bool {
        let what = |armed: &Armed| (armed.id, Quantity::of(armed), armed.rings);
        feed.source == self.backing.source(&feed.armed)
            && pmu.armed().any(|armed| what(&armed) == what(&feed.armed))
    }

    fn start(&mut self, armed: Armed, source: Source) -> Result<Feed, event::Error> {
        let kind = self.backing.kind(&armed, source);
        let mut event = kind.map(|kind| self.reuse_or_open(kind)).transpose()?;
        let count = event.as_mut().map_or(Ok(self.ticks), Event::start)?;
        let mut feed = Feed { armed, source, event, told: 0 };
        feed.told = feed.total(count, self.rate);
        Ok(feed)
    }

    fn reuse_or_open(&mut self, kind: Kind) -> std::io::Result<Event> {
        match self.spare.iter().rposition(|event| event.kind() == kind) {
            Some(index) => Ok(self.spare.remove(index)),
            None => Event::open(kind),
        }
    }

    /// Arranges to be woken when the counter interrupts. Its value and its status bit need no
    /// signal, since the guest cannot look at them without an exit.
    fn aim(&mut self, feed: &mut Feed, armed: &Armed) -> std::io::Result<()> {
        let events = if armed.interrupt { armed.until_overflow } else { u64::MAX };
        let ticks = events.max(self.rate.ticks(SHORTEST_CLOCK_PERIOD));
        match &mut feed.event {
            Some(event) if feed.source == Source::Hardware => event.signal_after(events)?,
            Some(event) => {
                event.signal_after(
                    self.rate.duration(ticks).as_nanos().try_into().unwrap_or(u64::MAX),
                )?;
            }
            None => {
                let at = feed.told.saturating_add(ticks);
                self.overflow_at = Some(self.overflow_at.map_or(at, |other| other.min(at)));
            }
        }
        Ok(())
    }

    fn retire(&mut self, feed: Feed) {
        if let Some(event) = feed.event
            && event.stop().is_ok()
        {
            if self.spare.len() == SPARE_EVENTS {
                self.spare.remove(0);
            }
            self.spare.push(event);
        }
    }

    fn narrow(&mut self, failed: Armed, source: Source) {
        let in_hardware = self.feeds.iter().filter(|feed| feed.source == Source::Hardware);
        let others: Vec<_> = in_hardware.map(|feed| feed.armed).collect();
        self.backing.narrow(failed, source, &others);
    }
}

impl Feed {
    /// A count from the source, in the guest's events.
    fn total(&self, count: u64, rate: Rate) -> u64 {
        match self.source {
            Source::TaskClock => rate.ticks(Duration::from_nanos(count)),
            _ => count,
        }
    }
}
