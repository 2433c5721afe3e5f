//! What the translator emits, without running it.

/// The bytes of 64-bit instructions.
macro_rules! code {
    ($($instructions:tt)*) => {{
        let mut code = crate::translate::section::Section::new();
        emit!(code $($instructions)*);
        std::mem::take(&mut code.ops)
    }};
}

mod audit;
mod forms;
mod gate;
mod regions;

use iced_x86::{Decoder, DecoderOptions, Instruction};

use super::item::Item;
use super::plan::Plan;
use crate::decode::{IMPLEMENTED, OpMaker, decoder};

/// The plan of straight code at the start of a page.
pub(super) fn plan(bytes: &[u8]) -> Plan {
    let mut maker = OpMaker::new(IMPLEMENTED);
    let item = |instruction| Item::new(instruction, maker.make(&instruction));
    let mut plan = Plan::default();
    plan.items = decoder(IMPLEMENTED, 64, bytes, 0).into_iter().map(item).collect();
    plan.annotate();
    plan
}

fn as_the_host_decodes(bytes: &[u8]) -> Vec<Instruction> {
    Decoder::new(64, bytes, DecoderOptions::NONE).into_iter().collect()
}
