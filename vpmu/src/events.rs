//! Each model's event encodings, and what they count.

pub mod quantity;

use std::fmt;

use crate::model::Model;
use crate::signal::Signals;
use quantity::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code {
    pub event: u16,
    pub umask: u8,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cpu/event={:#04x},umask={:#04x}/", self.event, self.umask)
    }
}

#[derive(Debug)]
pub struct Event {
    code: Code,
    quantity: Quantity,
}

const fn event(event: u16, umask: u8, quantity: Quantity) -> Event {
    Event { code: Code { event, umask }, quantity }
}

const ARCHITECTURAL: &[Event] = &[
    event(0x3C, 0x00, CYCLES),
    event(0x3C, 0x01, REFERENCE_CYCLES),
    event(0xC0, 0x00, INSTRUCTIONS),
    event(0xC0, 0x01, INSTRUCTIONS),
    event(0x2E, 0x4F, LLC_REFERENCES),
    event(0x2E, 0x41, LLC_MISSES),
    event(0xC4, 0x00, BRANCHES),
    event(0xC5, 0x00, MISPREDICTED),
];
pub const CORE2: &[&[Event]] = &[ARCHITECTURAL];
pub const NEHALEM: &[&[Event]] = CORE2;
pub const HASWELL: &[&[Event]] = CORE2;
pub const SKYLAKE: &[&[Event]] = CORE2;
pub const ICELAKE: &[&[Event]] = CORE2;
pub const ZEN2: &[&[Event]] = &[&[
    event(0x76, 0, CYCLES),
    event(0xC0, 0, INSTRUCTIONS),
    event(0xC2, 0, BRANCHES),
    event(0xC3, 0, MISPREDICTED),
]];
pub const FIXED: [Signals; 4] =
    [INSTRUCTIONS.signals, CYCLES.signals, REFERENCE_CYCLES.signals, SLOTS.signals];

pub fn signals(model: Model, code: Code, _: [u64; 2]) -> Option<Signals> {
    let mut events = model.spec().events.iter().copied().flatten();
    events.find(|event| event.code == code).map(|event| event.quantity.signals)
}

pub fn family(_: Model, _: Code) -> Option<&'static str> {
    None
}
