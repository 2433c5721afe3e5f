//! The local APIC's registers in xAPIC mode (SDM 3A, "Advanced Programmable Interrupt Controller").

use crate::address::Physical;
use crate::bits::bits;

/// Where the registers are after RESET.
pub const BASE: Physical = Physical(0xFEE0_0000);

// Their offsets.
pub const ID: u64 = 0x20;
pub const VERSION: u64 = 0x30;
pub const TPR: u64 = 0x80;
pub const PPR: u64 = 0xA0;
pub const EOI: u64 = 0xB0;
pub const LDR: u64 = 0xD0;
pub const DFR: u64 = 0xE0;
pub const SVR: u64 = 0xF0;
pub const ISR: u64 = 0x100;
pub const TMR: u64 = 0x180;
pub const IRR: u64 = 0x200;
pub const ESR: u64 = 0x280;
pub const ICR_LOW: u64 = 0x300;
pub const ICR_HIGH: u64 = 0x310;
pub const LVT_TIMER: u64 = 0x320;
pub const LVT_PERFORMANCE: u64 = 0x340;
pub const LVT_LINT0: u64 = 0x350;
pub const INITIAL_COUNT: u64 = 0x380;
pub const CURRENT_COUNT: u64 = 0x390;
pub const DIVIDE_CONFIGURATION: u64 = 0x3E0;
// AMD's extended registers (APM 2, 16.3.5).
pub const EXTENDED_FEATURES: u64 = 0x400;
pub const EXTENDED_LVT: u64 = 0x500;

bits! {
    /// The spurious-interrupt vector register.
    Svr(u32) {
        SOFTWARE_ENABLE = 1 << 8,
    }

    /// The fields above the vector, in the ICR's low half and in the entries of the LVT.
    Message(u32) {
        DELIVERY_MODE = 7 << 8,
        /// Values of that field.
        NMI = 4 << 8,
        INIT = 5 << 8,
        START_UP = 6 << 8,
        LOGICAL = 1 << 11,
        ASSERT = 1 << 14,
        LEVEL_TRIGGERED = 1 << 15,
        MASKED = 1 << 16,
        /// The timer's modes other than one-shot.
        PERIODIC = 1 << 17,
        TSC_DEADLINE = 2 << 17,
    }
}
