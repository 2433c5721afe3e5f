//! Driving Processor Trace.

use super::Pmu;
use crate::activity::Activity;
use crate::cpu::Guest;
use crate::legs::Leg;
use crate::registers::status;
use crate::trace::Report;

impl Pmu {
    /// Whether Processor Trace is on, or still has packets to write. While it is:
    ///
    /// - call [`Self::sync_trace`] ahead of each [`Self::demand`];
    /// - end the run with each far branch, delivery, and instruction that has an
    ///   [`Effect`](crate::Effect), whether or not branches are demanded.
    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.trace.is_busy()
    }

    /// Lets Processor Trace start, finish, and see how much time has passed since the last run. That
    /// may raise a PMI.
    pub fn sync_trace(&mut self, guest: &mut impl Guest) {
        let Some(offer) = self.config.trace() else { return };
        let report = self.trace.sync(offer, guest);
        if self.note_trace(report) {
            self.raise_pmi();
        }
    }

    /// Whether the next run's near branches may come as legs: see [`crate::legs`].
    #[doc(hidden)]
    #[inline]
    pub fn takes_legs(&self) -> bool {
        self.trace.takes_legs() && !self.active.branches && !self.wants_timing()
    }

    /// Reports them, ahead of the run's other branches.
    #[doc(hidden)]
    #[inline]
    pub fn legs(&mut self, legs: impl Iterator<Item = Leg>) {
        self.trace.legs(legs);
    }

    /// Returns whether to interrupt.
    pub(super) fn note_trace(&mut self, report: Option<Report>) -> bool {
        let Some(Report { bytes, stalled, failure }) = report else { return false };
        self.log.note(Activity::Trace { bytes, stalled });
        if let Some(failure) = failure {
            self.notices.trace_stopped(failure);
        }
        if bytes.reached_threshold {
            self.global_status |= status::TRACE_TOPA_PMI;
        }
        bytes.reached_threshold
    }
}
