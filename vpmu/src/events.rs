//! Each model's event encodings, and what they count. An encoding that is in none of a model's
//! tables is unsupported.

mod amd;
#[rustfmt::skip]
mod families;
mod intel;
pub(crate) mod quantity;

use std::fmt;

use crate::signal::Signals;
use quantity::Quantity;

pub(crate) use amd::{ZEN2, ZEN4};
pub(crate) use intel::{CORE2, HASWELL, ICELAKE, NEHALEM, SAPPHIRE_RAPIDS, SKYLAKE};

/// What each of Intel's fixed counters counts.
pub(crate) const FIXED: [Signals; 4] = [
    quantity::INSTRUCTIONS.signals,
    quantity::CYCLES.signals,
    quantity::REFERENCE_CYCLES.signals,
    quantity::SLOTS.signals,
];

/// MEM_TRANS_RETIRED.STORE_SAMPLE.
pub(crate) const STORE_SAMPLE: Code = Code { event: 0xCD, umask: 0x02 };

/// How far an event's count can be trusted, when the PMU sees every instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Equal to what the program retires.
    Exact,
    /// Repeatable, but from a small model of a processor and not a measurement of any.
    Modelled,
}

/// An event that a model's general counters support.
#[derive(Debug)]
pub struct Event {
    code: Code,
    name: &'static str,
    quantity: Quantity,
}

impl Event {
    /// The event select and unit mask, placed as in an event-select register.
    pub fn encoding(&self) -> u64 {
        let Code { event, umask } = self.code;
        u64::from(event >> 8) << 32 | u64::from(umask) << 8 | u64::from(event & 0xFF)
    }

    /// The vendor's name for it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it is exact or modelled.
    pub fn class(&self) -> Class {
        self.quantity.class
    }

    /// What it counts here, in a few words.
    pub fn description(&self) -> &'static str {
        self.quantity.description
    }
}

const fn event(event: u16, umask: u8, name: &'static str, quantity: Quantity) -> Event {
    Event { code: Code { event, umask }, name, quantity }
}

/// One model's events.
#[derive(Debug)]
pub(crate) struct Catalogue {
    tables: &'static [&'static [Event]],
    /// The names of event selects, whatever the unit mask. They serve to name unsupported events.
    families: &'static [(u16, &'static str)],
}

impl Catalogue {
    /// Those that need no timing model.
    pub fn events(&self) -> impl Iterator<Item = &'static Event> + use<> {
        self.all().filter(|event| !event.quantity.needs_timing)
    }

    pub fn timed_events(&self) -> impl Iterator<Item = &'static Event> + use<> {
        self.all().filter(|event| event.quantity.needs_timing)
    }

    fn all(&self) -> impl Iterator<Item = &'static Event> + use<> {
        self.tables.iter().copied().flatten()
    }

    /// What an event counts, given the MSR_OFFCORE_RSP_x values. `None` if it is unsupported.
    pub fn signals(
        &self,
        code: Code,
        spec: Option<&OffcoreSpec>,
        offcore_response: [u64; 2],
        is_timed: bool,
    ) -> Option<Signals> {
        let Some(Event { quantity, .. }) = self.all().find(|event| event.code == code) else {
            return self.arithmetic(code);
        };
        match quantity.offcore_register {
            Some(register) => offcore(spec?, offcore_response[register]),
            None if is_timed => Some(quantity.signals),
            None => Some(quantity.signals.without(Signals::ONLY_TIMED))
                .filter(|_| !quantity.needs_timing),
        }
    }

    /// Each bit of a floating-point event's unit mask adds its own kind of arithmetic, if it has one.
    fn arithmetic(&self, code: Code) -> Option<Signals> {
        let kinds = self.events().filter(|Event { code: kind, quantity, .. }| {
            kind.event == code.event && quantity.signals.intersects(Signals::FROM_ARITHMETIC)
        });
        let chosen = kinds.filter(|kind| kind.code.umask & !code.umask == 0);
        chosen.map(|kind| kind.quantity.signals).reduce(Signals::with)
    }

    /// The event's own name, or else its family's.
    pub fn name(&self, code: Code) -> Option<&'static str> {
        self.events().find(|event| event.code == code).map(Event::name).or(self.family(code))
    }

    pub fn family(&self, code: Code) -> Option<&'static str> {
        self.families.iter().find(|(event, _)| *event == code.event).map(|&(_, name)| name)
    }
}

/// The fields of an event-select register that choose the event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Code {
    pub event: u16,
    pub umask: u8,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cpu/event={:#04x},umask={:#04x}/", self.event, self.umask)
    }
}

/// The MSR_OFFCORE_RSP_x registers. The masks name the bits that select each thing.
#[derive(Debug)]
pub(crate) struct OffcoreSpec {
    pub registers: u8,
    pub prefetch: u64,
    pub llc_hit: u64,
    pub local_dram: u64,
}

/// An offcore event counts the kinds of request that it selects, if they get a response that it
/// selects. Snoop results are not compared, and there is no remote memory.
fn offcore(spec: &OffcoreSpec, selection: u64) -> Option<Signals> {
    const DEMAND_DATA_RD: u64 = 1 << 0;
    const DEMAND_RFO: u64 = 1 << 1;
    let chosen = |choices: &[(u64, Quantity)]| {
        let chosen = choices.iter().filter(|(bits, _)| selection & bits != 0);
        chosen.map(|(_, quantity)| quantity.signals).reduce(Signals::with)
    };
    let requests = chosen(&[
        (DEMAND_DATA_RD, quantity::LLC_LOADS),
        (DEMAND_RFO, quantity::LLC_STORES),
        (spec.prefetch, quantity::PREFETCHES),
    ])?;
    let responses = chosen(&[
        (spec.llc_hit, quantity::LLC_HITS),
        (spec.local_dram, quantity::LLC_MISSES),
        (spec.local_dram, quantity::PREFETCHES),
    ]);
    Some(requests.within(responses.unwrap_or_default()))
}
