//! The PMU of a hypervisor's processor. Intel's registers are switched by plain writes.

use super::{Pmu, counters_in};
use crate::activity::{Activity, Records};
use crate::counter::{Counter, CounterId};
use crate::cpu::Guest;
use crate::ds::{Buffer, Loss};
use crate::uarch::Served;

/// A PEBS record that waits for its buffer to be mapped.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub counter: CounterId,
    pub ip: u64,
    pub last: Option<[Served; 2]>,
}

#[doc(hidden)]
impl Pmu {
    /// Says whether AMD's HostOnly and GuestOnly counters count. Neither does while EFER.SVME is
    /// clear, which is why Linux has `perf_ctr_virt_mask`. At first, HostOnly ones do.
    pub fn set_side(&mut self, is_host: bool, is_guest: bool) {
        if std::mem::replace(&mut self.side, [is_host, is_guest]) != self.side {
            self.refresh();
        }
    }

    /// After a VM entry, writes the records that have caused an exit: see [`Guest::exits_for_access`].
    pub fn write_held_records(&mut self, guest: &mut impl Guest) {
        for id in counters_in(self.active.pebs) {
            if let Some(Held { ip, last, .. }) = self.held[id.index()].take()
                && self.sample(id, self.counters[id.index()].value, ip, last, guest)
            {
                self.raise_pmi();
            }
        }
    }
}

impl Pmu {
    /// Those whose counter a write has given another value or event.
    pub(super) fn lose_held_records(&mut self, before: &[Counter]) {
        for ((held, old), new) in self.held.iter_mut().zip(before).zip(&self.counters) {
            let has_changed = (old.value, old.program) != (new.value, new.program);
            let Some(Held { counter, .. }) = held.take_if(|_| has_changed) else { continue };
            self.notices.lost(Buffer::Pebs, Loss::Unmapped);
            let records = Records { lost: 1, ..Records::default() };
            self.log.note(Activity::Overflow { counter, times: 1 });
            self.log.note(Activity::Pebs { counter, records });
        }
    }

    /// The general counters that are for the other side, by their global bits.
    pub(super) fn of_other_side(&self) -> u64 {
        let [is_host, is_guest] = self.side;
        let rests = self.selects.iter().map(|select| {
            let (host, guest) = (select.host_only(), select.guest_only());
            (host || guest) && !(host && is_host || guest && is_guest)
        });
        (0..).zip(rests).map(|(bit, rests)| u64::from(rests) << bit).sum()
    }
}
