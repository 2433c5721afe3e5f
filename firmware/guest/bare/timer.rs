//! The local APIC's timer, with its intervals in ticks of the TSC.

use core::arch::x86_64::{__cpuid, _rdtsc};

use crate::{apic, cpu};

const IA32_TSC_DEADLINE: u32 = 0x6E0;
const CPUID_TSC_DEADLINE: u32 = 1 << 24;
const DIVIDE_BY_1: u32 = 0b1011;
/// In vmm's machine.
const TICKS_PER_APIC_CLOCK: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    OneShot = 0 << 17,
    Periodic = 1 << 17,
    TscDeadline = 2 << 17,
}

pub fn tsc() -> u64 {
    // SAFETY: the instruction only reads.
    unsafe { _rdtsc() }
}

pub fn has_tsc_deadline() -> bool {
    __cpuid(1).ecx & CPUID_TSC_DEADLINE != 0
}

pub fn start(mode: Mode, vector: u8, ticks: u64) {
    apic::write(apic::LVT_TIMER, mode as u32 | u32::from(vector));
    if mode == Mode::TscDeadline {
        cpu::write_msr(IA32_TSC_DEADLINE, tsc() + ticks);
    } else {
        apic::write(apic::TIMER_DIVIDE, DIVIDE_BY_1);
        apic::write(apic::TIMER_INITIAL_COUNT, ticks.div_ceil(TICKS_PER_APIC_CLOCK) as u32);
    }
}

pub fn stop() {
    apic::write(apic::LVT_TIMER, apic::MASKED);
    apic::write(apic::TIMER_INITIAL_COUNT, 0);
}
