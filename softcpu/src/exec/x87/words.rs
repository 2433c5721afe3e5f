//! The x87 control and status words.

pub use x86::x87::*;

pub const STACK_UNDERFLOW: u16 = IE | SF;
pub const STACK_OVERFLOW: u16 = IE | SF | C1;

/// `bits` if `condition` holds, and otherwise none.
pub fn when(condition: bool, bits: u16) -> u16 {
    if condition { bits } else { 0 }
}

/// The two words as an instruction finds them.
#[derive(Clone, Copy)]
pub struct Mode {
    pub control: u16,
    pub status: u16,
}

impl Mode {
    /// Whether any exception in `flags` is unmasked.
    pub fn traps(self, flags: u16) -> bool {
        flags & EXCEPTIONS & !self.control != 0
    }

    pub fn rounding(self) -> u16 {
        self.control & RC
    }

    /// Whether rounding is directed at the infinity of this sign.
    pub fn rounds_outward(self, negative: bool) -> bool {
        self.rounding() == if negative { DOWN } else { UP }
    }
}
