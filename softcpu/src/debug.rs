//! The debug registers' breakpoints. There are no I/O breakpoints.

use crate::core::Core;
use crate::state::{cr0, rflags};

/// The causes of a #DB in DR6.
pub(crate) mod dr6 {
    pub const BREAKPOINTS: u64 = 0xF;
    pub const BD: u64 = 1 << 13;
    pub const BS: u64 = 1 << 14;
    pub const BT: u64 = 1 << 15;
    pub const FIXED: u64 = 0xFFFF_0FF0;
}

pub(crate) mod dr7 {
    pub const ENABLES: u64 = 0xFF;
    pub const FIXED: u64 = 1 << 10;
    pub const GD: u64 = 1 << 13;
    pub const WRITABLE: u64 = 0xFFFF_23FF;
}

/// Values of DR7's R/W fields.
const EXECUTE: u64 = 0;
const WRITE: u64 = 1;
const READ_WRITE: u64 = 3;

impl Core {
    pub fn checks_alignment(&self) -> bool {
        self.rflags & rflags::AC != 0 && self.sys.cr0 & cr0::AM != 0 && self.cpl() == 3
    }

    /// The DR6 bits of the enabled breakpoints that overlap these bytes and are `wanted`.
    fn breakpoints(&self, linear: u64, size: usize, wanted: impl Fn(u64) -> bool) -> u8 {
        let dr7 = self.sys.dr7;
        let hit = |&i: &usize| {
            let field = dr7 >> (16 + 4 * i);
            let length = [1, 2, 8, 4][(field >> 2 & 3) as usize];
            let start = self.sys.dr[i] & !(length - 1);
            let overlaps =
                linear.wrapping_sub(start) < length || start.wrapping_sub(linear) < size as u64;
            dr7 >> (2 * i) & 3 != 0 && wanted(field & 3) && overlaps
        };
        if dr7 & dr7::ENABLES == 0 { 0 } else { (0..4).filter(hit).map(|i| 1 << i).sum() }
    }

    pub fn instruction_breakpoints(&self) -> u8 {
        self.breakpoints(self.linear_ip(), 1, |kind| kind == EXECUTE)
    }

    pub fn match_watchpoints(&mut self, linear: u64, size: usize, write: bool) {
        self.flight.watchpoints |=
            self.breakpoints(linear, size, |kind| kind == READ_WRITE || write && kind == WRITE);
    }
}
