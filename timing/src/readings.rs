//! Telling when the guest may have begun to measure something.
//!
//! Linux also reads and enables counters in its interrupt handlers and at each switch of tasks. If
//! those counted, a program that waits for a pipe would never be thinned.

/// For so many of the kernel's cycles after an interrupt or a switch, it is taken to be busy with that.
const BUSY: u64 = 1 << 16;
/// After programs have run for so many cycles with nothing counting, counting is a new measurement.
const GAP: u64 = 1 << 14;

/// What the guest has done between two runs.
#[derive(Clone, Copy)]
pub enum Incident {
    Interrupt,
    /// It has emptied the predictor, with IBPB.
    Barrier,
    /// It has switched tasks, and made no system call since.
    Switch,
    /// It is about to run a string instruction of more than a page.
    LongString {
        user: bool,
    },
    Rdtsc {
        user: bool,
    },
    Rdpmc {
        user: bool,
    },
    /// It has called the function that `vmm stat` counts.
    Call,
    /// It has written to the PMU, which now does or does not count with the model.
    Programming {
        counts: bool,
    },
}

#[derive(PartialEq, Eq)]
pub enum Certainty {
    Sure,
    /// Linux turns to its counters before it changes any register that shows a switch.
    UnlessItSwitches,
}

/// Those of one processor.
pub struct Readings {
    counts: bool,
    busy: u64,
    uncounted: u64,
}

impl Readings {
    pub fn new() -> Self {
        Self { counts: true, busy: 0, uncounted: 0 }
    }

    pub fn pass(&mut self, [kernel, user]: [u64; 2]) {
        self.busy = if user == 0 { self.busy.saturating_sub(kernel) } else { 0 };
        self.uncounted = if self.counts { 0 } else { self.uncounted + user };
    }

    pub fn begins_measurement(&mut self, incident: Incident) -> Option<Certainty> {
        let by_kernel = (self.busy == 0).then_some(Certainty::UnlessItSwitches);
        match incident {
            Incident::Interrupt | Incident::Switch => {
                self.busy = BUSY;
                None
            }
            Incident::Call | Incident::Rdtsc { user: true } => Some(Certainty::Sure),
            Incident::Rdpmc { user: true } if self.counts => Some(Certainty::Sure),
            Incident::Rdpmc { user: false } if self.counts => by_kernel,
            Incident::Programming { counts } => match std::mem::replace(&mut self.counts, counts) {
                false if counts && self.uncounted >= GAP => Some(Certainty::Sure),
                false if counts => by_kernel,
                _ => None,
            },
            _ => None,
        }
    }
}
