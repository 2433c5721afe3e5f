//! What the processors of a machine note together: what the user has been told, so that it is said
//! once, and where each counter's counts came from.

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;

use vpmu::{Armed, CounterId, Notice, Pmu};

use super::counters::{Quantity, Source};

#[derive(Default)]
pub struct Journal {
    told: Mutex<HashSet<Notice>>,
    failed_checks: Mutex<HashSet<&'static str>>,
    uses: Mutex<Vec<Use>>,
}

/// One counter has counted one event from one source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Use {
    pub counter: CounterId,
    pub event: Event,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Event {
    quantity: Option<Quantity>,
    rings: [bool; 2],
}

impl Journal {
    pub fn tell(&self, notice: Notice) {
        let mut told = self.told.lock().unwrap();
        if !told.contains(&notice) {
            log::warn!("{notice}");
            told.insert(notice);
        }
    }

    /// A processor gives its hypervisor only a number for this.
    pub fn tell_of_failed_crossing(&self, check: &'static str) {
        if self.failed_checks.lock().unwrap().insert(check) {
            log::warn!("a VM entry or exit has failed, as {check}");
        }
    }

    /// Notes that `source` feeds a counter, and warns when an event gets its second source.
    ///
    /// Linux moves events between counters and CPUs, so the event is what may be mixed.
    pub fn record(&self, armed: &Armed, source: Source) {
        let event = Event { quantity: Quantity::of(armed), rings: armed.rings };
        let new = Use { counter: armed.id, event, source };
        let mut uses = self.uses.lock().unwrap();
        if uses.contains(&new) {
            return;
        }
        let mut earlier = uses.iter().filter(|old| old.event == event).map(|old| old.source);
        if let Some(first) = earlier.clone().next()
            && !earlier.any(|old| old == source)
        {
            log::warn!(
                "{event} have been counted by {first} and now by {source}, so a total may mix the \
                 two; --engine soft keeps to one source"
            );
        }
        uses.push(new);
    }

    /// Notes that the software CPU feeds all that `pmu` has armed.
    pub fn record_exact(&self, pmu: &Pmu) {
        pmu.armed().for_each(|armed| self.record(&armed, Source::SoftwareCpu));
    }

    pub fn uses(&self) -> Vec<Use> {
        self.uses.lock().unwrap().clone()
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.quantity.map_or("precise or model-specific events", Quantity::name);
        let rings = match self.rings {
            [true, true] => "all rings",
            [true, false] => "kernel mode",
            _ => "user mode",
        };
        write!(f, "{name} in {rings}")
    }
}
