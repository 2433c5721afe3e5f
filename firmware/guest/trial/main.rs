//! The guest that tries all that Linux will lean on, before vmm trusts KVM with a real one.
#![no_std]
#![no_main]

#[path = "../../src/trial.rs"]
mod trial;

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{self, CR4_PCE, RFLAGS_IF};
use bare::interrupts::{self, Frame, NMI};
use bare::pmu::{EN, INSTRUCTIONS, INT, OS, Pmu, USR};
use bare::{Ending, Mode, Snippet, console, snippet, timer};
use trial::Check;

const VECTOR: u8 = 0x50;
const IA32_DEBUGCTL: u32 = 0x1D9;
const IA32_KERNEL_GS_BASE: u32 = 0xC000_0102;
const DEBUGCTL_LBR: u64 = 1;
const REFERENCE_CYCLES: u64 = 0x013C;
/// A tenth of a millisecond or so, in ticks or in events.
const SOON: u64 = 300_000;

#[unsafe(no_mangle)]
fn bare_main() -> ! {
    for word in bare::arguments() {
        match Check::ALL[word.parse::<usize>().expect("a check is a number")] {
            Check::OneShotTimer => timer_interrupts(timer::Mode::OneShot),
            Check::PeriodicTimer => timer_interrupts(timer::Mode::Periodic),
            Check::TscDeadlineTimer => timer_interrupts(timer::Mode::TscDeadline),
            Check::Nmi => an_nmi_waits_for_the_last(),
            Check::Rdpmc => rdpmc_with_an_interrupt_waiting(),
            Check::Move => there_and_back(),
            Check::ClockPmi => overflow_interrupts(REFERENCE_CYCLES | OS | USR),
            Check::InstructionPmi => overflow_interrupts(INSTRUCTIONS | USR),
        }
        cpu::write_port(console::DATA_PORT, trial::PASSED);
    }
    bare::exit(0)
}

/// Gives up long after any event here should have come. It counts laps and not time, since the
/// host may keep the guest waiting.
fn spin_until_set(flag: &AtomicU32) -> Snippet {
    let spin = snippet!("2: cmp dword ptr [rbx], 0", "jne 99f", "dec rcx", "jnz 2b");
    spin.mode(Mode::User).with(|r| {
        (r.rbx, r.rcx) = (flag.as_ptr() as u64, 1 << 30);
        r.rflags |= RFLAGS_IF;
    })
}

fn spin_until_interrupted() {
    let never = AtomicU32::new(0);
    assert!(spin_until_set(&never).run().ending() == Ending::vector(VECTOR));
    apic::end_of_interrupt();
}

/// Halts until the timer, which has been started, interrupts. Then stops it.
///
/// An emulated host may let the interrupt in between STI and HLT. So the handler starts the timer
/// again, with a period that is far longer than an exit.
fn halt_until_timer(mode: timer::Mode) {
    let restart = |_: &mut Frame| {
        timer::start(mode, VECTOR, 200 * SOON);
        apic::end_of_interrupt();
    };
    interrupts::with_handler(VECTOR, restart, cpu::wait_for_interrupt);
    timer::stop();
    if has_waiting_interrupt() {
        spin_until_interrupted();
    }
}

/// Both a busy processor and a halted one.
fn timer_interrupts(mode: timer::Mode) {
    timer::start(mode, VECTOR, SOON);
    spin_until_interrupted();
    if mode != timer::Mode::Periodic {
        timer::start(mode, VECTOR, SOON);
    }
    halt_until_timer(mode);
}

fn has_waiting_interrupt() -> bool {
    apic::read(apic::IRR + u64::from(VECTOR / 32) * 0x10) & 1 << (VECTOR % 32) != 0
}

fn an_nmi_waits_for_the_last() {
    let entries = AtomicU32::new(0);
    let handler = |_: &mut Frame| {
        if entries.fetch_add(1, Relaxed) == 0 {
            apic::send(apic::id(), DELIVER_NMI);
            // An exit, after which an NMI that was free to come would have.
            apic::id();
            assert!(entries.load(Relaxed) == 1);
        }
    };
    interrupts::with_handler(NMI, handler, || {
        apic::send(apic::id(), DELIVER_NMI);
        bare::smp::spin_until(|| entries.load(Relaxed) == 2);
    });
}

fn rdpmc_with_an_interrupt_waiting() {
    const COUNT: i32 = 0x1234;
    cpu::set_cr4(cpu::cr4() | CR4_PCE);
    Pmu::detect().preset(0, COUNT);
    apic::send(apic::id(), VECTOR.into());
    for mode in [Mode::Kernel, Mode::User] {
        assert!(snippet!("rdpmc").mode(mode).finish().rax == COUNT as u64);
    }
    spin_until_interrupted();
}

/// No host counter can stand in for the LBR. The nap is longer than the machine stays away.
fn there_and_back() {
    const MARK: u64 = 0x1234_5678_9ABC;
    cpu::write_msr(IA32_KERNEL_GS_BASE, MARK);
    cpu::write_msr(IA32_DEBUGCTL, DEBUGCTL_LBR);
    cpu::write_msr(IA32_KERNEL_GS_BASE, cpu::read_msr(IA32_KERNEL_GS_BASE) + 1);
    timer::start(timer::Mode::OneShot, VECTOR, 50 * SOON);
    cpu::write_msr(IA32_DEBUGCTL, 0);
    halt_until_timer(timer::Mode::OneShot);
    assert!(cpu::read_msr(IA32_KERNEL_GS_BASE) == MARK + 1);
}

fn overflow_interrupts(event: u64) {
    let pmu = Pmu::detect();
    pmu.acknowledge();
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    pmu.preset(0, -(SOON as i32));
    let pmis = AtomicU32::new(0);
    interrupts::with_handler(
        NMI,
        |_: &mut Frame| _ = pmis.fetch_add(1, Relaxed),
        || {
            // A clock runs in ring 0 too, so the PMI may come before the loop does.
            pmu.select(0, event | EN | INT);
            spin_until_set(&pmis).finish();
            pmu.select(0, 0);
        },
    );
    assert!(pmis.load(Relaxed) == 1);
}
