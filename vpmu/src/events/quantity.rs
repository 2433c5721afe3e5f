//! The things that events count, whatever a model calls them.

use crate::signal::Signal::{self, *};
use crate::signal::Signals;

#[derive(Clone, Copy, Debug)]
pub struct Quantity {
    pub signals: Signals,
}

const fn sum(signals: &[Signal]) -> Quantity {
    Quantity { signals: Signals::of(signals) }
}

pub const CYCLES: Quantity = sum(&[Cycle]);
pub const REFERENCE_CYCLES: Quantity = sum(&[ReferenceCycle]);
pub const SLOTS: Quantity = sum(&[Slot]);
pub const INSTRUCTIONS: Quantity = sum(&[Instruction]);
pub const BRANCHES: Quantity = sum(&[Branch]);
pub const MISPREDICTED: Quantity = Quantity { signals: Signals::FROM_PREDICTOR };
pub const LLC_REFERENCES: Quantity =
    sum(&[LoadLlc, LoadRam, FurtherLoadLlc, FurtherLoadRam, StoreLlc, StoreRam]);
pub const LLC_MISSES: Quantity = sum(&[LoadRam, FurtherLoadRam, StoreRam]);
