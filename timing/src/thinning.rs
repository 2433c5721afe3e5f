//! Which instructions the model looks at.
//!
//! At first it looks at all. The longer the guest goes without reading a clock or a counter, the fewer
//! it looks at: one window, at a random place in each interval. An instruction outside a window costs
//! only the slot in which it retires. What one inside costs beyond that is multiplied by the
//! *thinning*, the interval's length in windows. So each instruction costs on average just what it
//! would if all were looked at, and samples of cycles land where they would.
//!
//! Lengths are in the CPU's own cycles, which are nearly its instructions. Each ring has its own
//! schedule, so that the kernel's work does not move the windows in a program.

use std::ops::RangeInclusive;

use fastrand::Rng;
use vpmu::modelled::Budget;

use crate::readings::{Certainty, Incident, Readings};

/// Unless the user says otherwise.
pub const MOST: u64 = 1000;

const WINDOWS: RangeInclusive<u64> = 1 << 9..=1 << 11;
/// The windows' lengths for which the model warms up before each.
const WARM_UP: u64 = 3;
/// With less, nothing would be left out.
const LEAST: u64 = WARM_UP + 2;
/// No interval is a greater part of the time since the guest's last reading.
const INTERVALS: u64 = 16;
/// Thinning grows by one in each *span* after a reading. These are the longest, for each ring.
const SPANS: [u64; 2] = [1 << 17, 1 << 19];
const SHORTEST_SPAN: u64 = INTERVALS * *WINDOWS.start();
/// A ring's *credit* pays for what the model looks at while thinning grows, which is about so many
/// spans. No span is longer than that affords, so a guest that keeps reading gets short ones.
const COST: u64 = 20;
/// In the longest spans.
const MOST_CREDIT: u64 = 48;
/// This part of all that runs is credited.
const INCOME: u64 = 512;
/// The model goes without footprints for no greater part of the time since a reading.
const BLINDNESS: u64 = 4096;
/// An interrupt's handler is taken to be no longer.
const HANDLER: u64 = 1 << 13;
/// A sampling period has room for so many of a window's cycles, and so many of its events.
const PER_PERIOD: [u64; 2] = [1 << 12, 16];

/// What the model does with some instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// It hears only of their number and their footprints.
    Skims,
    /// It lets them train its predictors and its smallest caches.
    WarmsUp,
    /// It times them, and multiplies what they cost beyond retiring by this.
    Weighs(u64),
}

impl Attention {
    pub const FULL: Self = Self::Weighs(1);
}

/// That of one ring.
#[derive(Clone)]
struct Schedule {
    /// What is left of the interval and the length of each part, last first.
    parts: Vec<(Attention, u64)>,
    /// So much gets full attention first. The interval waits for it.
    certain: u64,
    since_reading: u64,
    span: u64,
    longest_span: u64,
    is_growing: bool,
    credit: u64,
    rng: Rng,
}

impl Schedule {
    fn new(longest_span: u64) -> Self {
        Self {
            parts: Vec::new(),
            certain: 0,
            since_reading: 0,
            span: longest_span,
            longest_span,
            is_growing: true,
            credit: MOST_CREDIT * longest_span,
            rng: Rng::with_seed(longest_span),
        }
    }

    fn start_afresh(&mut self) {
        self.parts.clear();
        self.since_reading = 0;
        self.span = (self.credit / COST).clamp(SHORTEST_SPAN, self.longest_span);
    }

    fn next(&mut self, most: u64) -> (Attention, u64) {
        if self.certain != 0 {
            return (Attention::FULL, self.certain);
        }
        if self.parts.is_empty() {
            self.plan_interval(most);
        }
        *self.parts.last().expect("an interval has parts")
    }

    fn plan_interval(&mut self, most: u64) {
        let thinning = (self.since_reading / self.span).min(most);
        self.is_growing = thinning < most;
        if thinning < LEAST {
            return self.parts.push((Attention::FULL, SHORTEST_SPAN.max(self.span / INTERVALS)));
        }
        let window = self.since_reading / thinning / INTERVALS;
        let window = window.clamp(*WINDOWS.start(), *WINDOWS.end());
        let skimmed = (thinning - WARM_UP - 1) * window;
        let before = self.rng.u64(1..skimmed);
        self.parts.extend([
            (Attention::Skims, skimmed - before),
            (Attention::Weighs(thinning), window),
            (Attention::WarmsUp, WARM_UP * window),
            (Attention::Skims, before),
        ]);
    }

    fn pass(&mut self, cycles: u64) {
        let mut is_paid_for = false;
        if self.certain != 0 {
            self.certain = self.certain.saturating_sub(cycles);
        } else if let Some((attention, left)) = self.parts.last_mut() {
            is_paid_for = self.is_growing && *attention != Attention::Skims;
            *left = left.saturating_sub(cycles);
            self.parts.pop_if(|(_, left)| *left == 0);
        }
        self.since_reading += cycles;
        let spent = if is_paid_for { cycles } else { 0 };
        self.credit = (self.credit + cycles / INCOME)
            .saturating_sub(spent)
            .min(MOST_CREDIT * self.longest_span);
    }
}

/// That of one processor.
pub struct Thinning {
    rings: [Schedule; 2],
    readings: Readings,
    /// The schedules before the kernel's last reading, until that is known not to be part of a switch.
    before_reading: Option<[Schedule; 2]>,
    most: u64,
    /// The longest budgets of cycles and of events since the guest last programmed a counter.
    periods: [u64; 2],
    /// Whether the current run is apart from the schedules.
    is_apart: bool,
}

impl Thinning {
    pub fn new(most: u64) -> Self {
        let (rings, readings) = (SPANS.map(Schedule::new), Readings::new());
        Self { rings, readings, before_reading: None, most, periods: [0; 2], is_apart: false }
    }

    /// The attention that each ring gets next, and for how long.
    pub(crate) fn next(&mut self, budget: &Budget) -> [(Attention, u64); 2] {
        let cycles = budget.ring_cycles.into_iter().fold(budget.cycles, u64::min);
        self.periods = [self.periods[0].max(cycles), self.periods[1].max(budget.events)];
        let most = self.most.min(self.periods[0] / PER_PERIOD[0]);
        let most = most.min(self.periods[1] / PER_PERIOD[1]);
        self.is_apart = budget.needs_every_instruction() || most < LEAST;
        match self.is_apart {
            true => [(Attention::FULL, u64::MAX); 2],
            false => self.rings.each_mut().map(|ring| ring.next(most)),
        }
    }

    /// A run of so many cycles in each ring is over.
    pub fn pass(&mut self, cycles: [u64; 2], is_modelled: bool) {
        self.readings.pass(cycles);
        let is_apart = self.is_apart || !is_modelled;
        for (ring, cycles) in self.rings.iter_mut().zip(cycles) {
            match is_apart {
                true => ring.certain = ring.certain.saturating_sub(cycles),
                false => ring.pass(cycles),
            }
        }
        if cycles[1] != 0 {
            (self.rings[0].certain, self.before_reading) = (0, None);
        }
    }

    pub fn note(&mut self, incident: Incident) {
        match incident {
            // Interrupts come when time passes, so mostly in a window, whose weight their handlers
            // must not share.
            Incident::Interrupt => self.rings[0].certain = HANDLER,
            // No window would show the mispredictions that follow.
            Incident::Barrier => self.rings[0].certain = HANDLER,
            // It may cost more than a whole interval of other instructions.
            Incident::LongString { user } => {
                let ring = &mut self.rings[usize::from(user)];
                ring.certain = ring.certain.max(1);
            }
            Incident::Switch if let Some(rings) = self.before_reading.take() => self.rings = rings,
            Incident::Programming { .. } => self.periods = [0; 2],
            _ => {}
        }
        if let Some(certainty) = self.readings.begins_measurement(incident) {
            let before = self.before_reading.take().unwrap_or_else(|| self.rings.clone());
            self.before_reading = (certainty == Certainty::UnlessItSwitches).then_some(before);
            self.start_afresh();
        }
    }

    /// For how long a program may be skimmed before the model looks at its footprints.
    pub(crate) fn longest_blindness(&self) -> u64 {
        (self.rings[1].since_reading / BLINDNESS).max(SHORTEST_SPAN)
    }

    /// Whether it must hear of the kernel's return to a program before that runs.
    pub(crate) fn awaits_return(&self) -> bool {
        self.before_reading.is_some()
    }

    pub(crate) fn start_afresh(&mut self) {
        self.rings.iter_mut().for_each(Schedule::start_afresh);
    }
}
