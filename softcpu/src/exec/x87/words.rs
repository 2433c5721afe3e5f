//! The x87 control and status words.

/// Exception flags in the status word. The control word has their masks in the same places.
pub const IE: u16 = 1 << 0;
pub const DE: u16 = 1 << 1;
pub const ZE: u16 = 1 << 2;
pub const OE: u16 = 1 << 3;
pub const UE: u16 = 1 << 4;
pub const PE: u16 = 1 << 5;
pub const EXCEPTIONS: u16 = IE | DE | ZE | OE | UE | PE;

/// The rest of the status word.
pub const SF: u16 = 1 << 6;
pub const ES: u16 = 1 << 7;
pub const C0: u16 = 1 << 8;
pub const C1: u16 = 1 << 9;
pub const C2: u16 = 1 << 10;
pub const TOP: u16 = 7 << 11;
pub const C3: u16 = 1 << 14;
pub const BUSY: u16 = 1 << 15;

pub const STACK_UNDERFLOW: u16 = IE | SF;
pub const STACK_OVERFLOW: u16 = IE | SF | C1;

/// The rest of the control word.
pub const CONTROL_FIXED: u16 = 1 << 6;
pub const PC: u16 = 3 << 8;
pub const RC: u16 = 3 << 10;
pub const INFINITY_CONTROL: u16 = 1 << 12;

/// Values of RC.
pub const NEAREST: u16 = 0;
pub const DOWN: u16 = 1 << 10;
pub const UP: u16 = 2 << 10;
pub const TOWARD_ZERO: u16 = 3 << 10;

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
