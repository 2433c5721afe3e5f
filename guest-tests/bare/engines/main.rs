//! What a guest must not notice: which engine runs it, and the moves between them.
#![no_std]
#![no_main]

mod clock;
mod moves;
mod processors;
mod rdpmc;

use bare::apic;
use bare::cpu::{self, write_msr};
use bare::interrupts::{self, Frame};
use bare::pmu::Pmu;
use bare::timer::{self, tsc};

bare::suite! {
    title: "The engines",
    before_each: || {
        Pmu::detect().reset();
        return_to_kvm();
    },
    groups: [clock, rdpmc, moves, processors],
}

const IA32_DEBUGCTL: u32 = 0x1D9;
const DEBUGCTL_LBR: u64 = 1;
const TIMER_VECTOR: u8 = 0x50;
/// At any host's rate, longer than the machine waits before it returns to KVM.
const LONG_NAP: u64 = 400_000_000;

/// Runs `body` with the APIC's timer set to interrupt once, in `ticks`.
fn with_timer<T>(ticks: u64, body: impl FnOnce() -> T) -> T {
    let mode =
        if timer::has_tsc_deadline() { timer::Mode::TscDeadline } else { timer::Mode::OneShot };
    timer::start(mode, TIMER_VECTOR, ticks);
    interrupts::with_handler(TIMER_VECTOR, |_: &mut Frame| apic::end_of_interrupt(), body)
}

fn nap(ticks: u64) {
    with_timer(ticks, cpu::wait_for_interrupt);
}

/// No host counter can stand in for the LBR, so this moves any machine off KVM.
fn on_the_software_cpu<T>(body: impl FnOnce() -> T) -> T {
    write_msr(IA32_DEBUGCTL, DEBUGCTL_LBR);
    let result = body();
    write_msr(IA32_DEBUGCTL, 0);
    result
}

fn return_to_kvm() {
    nap(LONG_NAP);
}
