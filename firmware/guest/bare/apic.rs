//! The local APIC, in xAPIC mode at its default address.

use crate::memory;

pub const BASE: u64 = 0xFEE0_0000;

pub const ID: u64 = 0x20;
pub const TASK_PRIORITY: u64 = 0x80;
pub const EOI: u64 = 0xB0;
pub const SPURIOUS_VECTOR: u64 = 0xF0;
pub const IRR: u64 = 0x200;
pub const ICR_LOW: u64 = 0x300;
pub const ICR_HIGH: u64 = 0x310;
pub const LVT_TIMER: u64 = 0x320;
pub const LVT_PERFORMANCE: u64 = 0x340;
pub const LVT_LINT0: u64 = 0x350;
pub const TIMER_INITIAL_COUNT: u64 = 0x380;
pub const TIMER_DIVIDE: u64 = 0x3E0;
pub const EXTENDED_LVT: u64 = 0x500;

pub const DELIVER_NMI: u32 = 4 << 8;
pub const DELIVER_INIT: u32 = 5 << 8;
pub const DELIVER_START_UP: u32 = 6 << 8;
pub const LEVEL_ASSERT: u32 = 1 << 14;
pub const MASKED: u32 = 1 << 16;
const SOFTWARE_ENABLE: u32 = 1 << 8;
const SPURIOUS: u32 = 0xFF;

pub fn read(register: u64) -> u32 {
    memory::read(BASE + register)
}

pub fn write(register: u64, value: u32) {
    memory::write(BASE + register, value);
}

pub(crate) fn enable() {
    write(SPURIOUS_VECTOR, SOFTWARE_ENABLE | SPURIOUS);
    // A BIOS may have left the 8259's timer interrupt coming in here.
    write(LVT_LINT0, MASKED);
}

pub fn id() -> u8 {
    (read(ID) >> 24) as u8
}

pub fn end_of_interrupt() {
    write(EOI, 0);
}

/// Sends an IPI. `command` is a vector, or a delivery mode with its operand.
pub fn send(apic_id: u8, command: u32) {
    write(ICR_HIGH, u32::from(apic_id) << 24);
    write(ICR_LOW, LEVEL_ASSERT | command);
}
