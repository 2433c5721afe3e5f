//! One processor writes to a console that nobody reads.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bare::interrupts::{self, Frame};
use bare::pmu::Pmu;
use bare::{apic, console, cpu, smp, timer};

bare::tests![while_another_naps];

const VECTOR: u8 = 0x50;
const NAP: u64 = 1_000_000_000;
/// What a pipe holds.
const PIPE_SIZE: u64 = 1 << 16;

fn while_another_naps() {
    let written = AtomicU64::new(0);
    let flood = || {
        loop {
            cpu::write_port(console::DATA_PORT, b'.');
            written.fetch_add(1, Relaxed);
        }
    };
    smp::run_on(1, flood, || {
        let mut before = 0;
        while before < PIPE_SIZE / 2 || written.load(Relaxed) != before {
            before = written.load(Relaxed);
            timer::start(timer::Mode::OneShot, VECTOR, NAP);
            let acknowledge = |_: &mut Frame| apic::end_of_interrupt();
            interrupts::with_handler(VECTOR, acknowledge, cpu::wait_for_interrupt);
        }
        Pmu::detect().preset(0, 0x600D);
    });
}
