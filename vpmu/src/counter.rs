//! One counter: what it is set to count, and how far a run moves it.
//!
//! CMASK, INV and edge detection look at single cycles. Here an instruction's events all happen
//! in the last of its cycles. Where a run's totals cannot give the answer, the counter asks for
//! runs of one instruction.

use std::fmt;

use crate::arithmetic::{MOST_COUNTS, MOST_FLOPS};
use crate::signal::{Signal, Signals, Tally};

pub(crate) const MAX_GENERAL: usize = 8;
pub(crate) const MAX_FIXED: usize = 4;
/// Where the fixed counters' bits begin in the global registers.
pub(crate) const FIRST_FIXED_BIT: usize = 32;

/// A counter of one logical processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CounterId {
    /// IA32_PMCx, or AMD's PERF_CTRx.
    General(u8),
    /// IA32_FIXED_CTRx.
    Fixed(u8),
}

impl CounterId {
    /// The number of counters that a PMU can have.
    pub const COUNT: usize = MAX_GENERAL + MAX_FIXED;

    /// A number below [`Self::COUNT`] that is this counter's alone.
    pub fn index(self) -> usize {
        match self {
            Self::General(number) => number.into(),
            Self::Fixed(number) => MAX_GENERAL + usize::from(number),
        }
    }

    /// `PMC0` or `FIXED_CTR0`, as in the fields of the global registers.
    pub fn short_name(self) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::General(number) => write!(f, "PMC{number}"),
            Self::Fixed(number) => write!(f, "FIXED_CTR{number}"),
        })
    }

    /// The counter that has bit number `bit` in the global registers.
    pub(crate) fn from_bit(bit: usize) -> Self {
        match bit.checked_sub(FIRST_FIXED_BIT) {
            Some(fixed) => Self::Fixed(fixed as u8),
            None => Self::General(bit as u8),
        }
    }

    /// The counter's bit in the global registers, as a mask.
    pub(crate) fn bit(self) -> u64 {
        match self {
            Self::General(number) => 1 << number,
            Self::Fixed(number) => 1 << FIRST_FIXED_BIT << number,
        }
    }
}

impl fmt::Display for CounterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::General(number) => write!(f, "general counter {number}"),
            Self::Fixed(number) => write!(f, "fixed counter {number}"),
        }
    }
}

/// A counter's control bits, decoded. The default counts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Program {
    pub signals: Signals,
    pub rings: [bool; 2],
    pub interrupt: bool,
    pub adaptive: bool,
    /// The PEBS record of a store has a source and a latency, as that of a load does.
    pub store_latency: bool,
    pub filter: Option<Filter>,
}

/// Counts the cycles in which a condition holds, in place of the events themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Filter {
    /// The condition is that a cycle has at least this many events. Never 0.
    pub threshold: u8,
    pub invert: bool,
    /// Count only the cycles in which the condition becomes true.
    pub edge: bool,
}

impl Program {
    /// Under the timing model, a condition on single cycles is a signal of its own where there is one.
    pub fn for_timing(self, slots: u64) -> Self {
        let Some(filter) = self.filter else { return self };
        let has = |signal| self.signals.contains(signal);
        let signals = match () {
            () if filter.edge && has(Signal::Recovery) => {
                return Self { signals: Signals::FROM_PREDICTOR, filter: None, ..self };
            }
            () if has(Signal::UndeliveredSlot) => Signals::of(&[Signal::FetchStall]),
            () if has(Signal::PendingMiss) => Signals::of(&[Signal::PendingCycle]),
            () if has(Signal::MicroOp)
                || has(Signal::Instruction) && filter.invert && !filter.edge =>
            {
                let is_reached = u64::from(filter.threshold) <= slots;
                if is_reached { Signals::of(&[Signal::BusyCycle]) } else { Signals::NONE }
            }
            // Intel's CYCLE_ACTIVITY has a CMASK as a part of each event's number.
            () if self.signals.intersects(Signals::ONLY_TIMED) => self.signals,
            () => return self,
        };
        let filter =
            Some(Filter { threshold: 1, ..filter }).filter(|filter| filter.invert || filter.edge);
        Self { signals, filter, ..self }
    }

    /// Whether it would count otherwise under the timing model. A filter on an exact event does not,
    /// unless it counts the cycles without one.
    pub fn depends_on_timing(&self) -> bool {
        let counts_gaps = self.filter.is_some_and(|filter| filter.invert && !filter.edge);
        counts_gaps || self.signals.without(Signals::EXACT) != Signals::NONE
    }

    /// Whether the counter can ever move.
    pub fn counts(&self) -> bool {
        let inverted = self.filter.is_some_and(|filter| filter.invert);
        self.rings != [false; 2] && (self.signals != Signals::NONE || inverted)
    }

    /// Whether runs must be of one instruction, in every ring.
    pub fn needs_steps(&self) -> bool {
        let several = self.signals.intersects(Signals::BURSTS.with(Signals::FROM_ARITHMETIC))
            || self.loads_and_stores();
        self.filter.is_some_and(|filter| filter.edge || several)
    }

    /// Whether many cycles can pass without an event.
    pub fn may_be_rare(&self) -> bool {
        let steady = Signals::range(Signal::Cycle, Signal::Instruction).with(Signals::SLOT_KINDS);
        self.filter.is_none() && !self.signals.intersects(steady)
    }

    /// The most that the counter moves in a cycle, bursts aside.
    pub fn fastest_rate(&self, slots: u64) -> u64 {
        match self.filter {
            None if self.signals.contains(Signal::Slot) => slots,
            None if self.signals.intersects(Signals::SLOT_KINDS) => slots,
            None if self.loads_and_stores() => 2,
            None if self.signals.intersects(Signals::FLOPS) => MOST_FLOPS,
            None if self.signals.intersects(Signals::FROM_ARITHMETIC) => MOST_COUNTS,
            _ => 1,
        }
    }

    fn loads_and_stores(&self) -> bool {
        self.signals.contains(Signal::Load) && self.signals.contains(Signal::Store)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counter {
    pub value: u64,
    pub program: Program,
    /// Whether the filter's condition held in the last cycle.
    condition: bool,
}

impl Counter {
    pub fn set_program(&mut self, program: Program) {
        if program != self.program {
            self.program = program;
            self.condition = false;
        }
    }

    /// A counter at zero is a whole lap from overflow, so this is never zero.
    pub fn until_overflow(&self, mask: u64) -> u64 {
        mask - self.value + 1
    }

    /// Adds `events`. If that overflows, returns how many of them came after the first overflow.
    pub fn add(&mut self, events: u64, mask: u64) -> Option<u64> {
        let excess = events.checked_sub(self.until_overflow(mask));
        self.value = self.value.wrapping_add(events) & mask;
        excess
    }

    /// How far a run with these tallies moves the counter.
    pub fn increment(&mut self, tallies: &[Tally; 2]) -> u64 {
        let mut total = 0;
        for (tally, counted) in tallies.iter().zip(self.program.rings) {
            match self.program.filter {
                None if counted => total += tally.sum(self.program.signals),
                Some(filter) if counted => total += self.filtered(filter, tally),
                _ => self.condition &= tally.get(Signal::OwnCycle) == 0,
            }
        }
        total
    }

    fn filtered(&mut self, filter: Filter, tally: &Tally) -> u64 {
        let cycles = tally.get(if self.program.depends_on_timing() {
            Signal::Cycle
        } else {
            Signal::OwnCycle
        });
        if cycles == 0 {
            return 0;
        }
        let events = tally.sum(self.program.signals);
        let threshold = u64::from(filter.threshold);
        let every_cycle = self.program.signals.intersects(Signals::EVERY_CYCLE);
        let cycles_at_threshold = if every_cycle {
            if events / cycles >= threshold { cycles } else { 0 }
        } else if self.program.needs_steps() {
            u64::from(events >= threshold)
        } else if threshold == 1 {
            events.min(cycles)
        } else {
            0
        };
        if !filter.edge {
            return if filter.invert { cycles - cycles_at_threshold } else { cycles_at_threshold };
        }

        let last = (cycles_at_threshold > 0) != filter.invert;
        let first = if every_cycle || cycles == 1 { last } else { filter.invert };
        let before = std::mem::replace(&mut self.condition, last);
        u64::from(!before && first) + u64::from(!first && last)
    }
}
