//! The x87 instructions.

use iced_x86::Instruction;

use crate::op::{Handler, Op};

pub(super) fn decode(_instruction: &Instruction, _op: &mut Op) -> Option<Handler> {
    None
}
