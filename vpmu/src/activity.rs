//! What the PMU does of its own accord, for an embedder that wants to show it.

use std::collections::VecDeque;

use crate::counter::CounterId;

/// One thing that has happened, from [`Pmu::take_activity`](crate::Pmu::take_activity).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// A counter has wrapped.
    Overflow {
        /// Which one.
        counter: CounterId,
        /// More than 1 only if one report, or one instruction, spanned several periods.
        times: u64,
    },
    /// The overflow of a counter has made PEBS records.
    Pebs {
        /// Which one.
        counter: CounterId,
        /// What became of them.
        records: Records,
    },
    /// A run's taken branches have made BTS records.
    Bts(Records),
    /// IBS has sampled the op at this linear address.
    IbsOp(u64),
    /// IBS has sampled the fetch from this linear address.
    IbsFetch(u64),
    /// Processor Trace has filled a region that interrupts, or has stopped.
    Trace {
        /// What has become of its bytes since the last such activity.
        bytes: Records,
        /// How long the CPU has waited meanwhile: see [`Pmu::take_stall`](crate::Pmu::take_stall).
        stalled: u64,
    },
}

/// A batch of records for the debug store, or of the bytes of a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Records {
    /// How many reached guest memory.
    pub written: u64,
    /// How many found their buffer full or unmapped.
    pub lost: u64,
    /// Whether they reached the interrupt threshold.
    pub reached_threshold: bool,
}

/// Empty, and never filled, until someone asks for it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log(Option<VecDeque<Activity>>);

impl Log {
    pub fn start(&mut self) {
        self.0.get_or_insert_default();
    }

    pub fn note(&mut self, activity: Activity) {
        if let Some(log) = &mut self.0 {
            log.push_back(activity);
        }
    }

    pub fn take(&mut self) -> Option<Activity> {
        self.0.as_mut()?.pop_front()
    }
}
