//! The TSC, and counters that a clock can back.

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{RFLAGS_IF, read_msr, write_msr};
use bare::pmu::*;
use bare::{Ending, Mode, expect, expect_within, snippet, timer};

use crate::{LONG_NAP, TIMER_VECTOR, nap, on_the_software_cpu, return_to_kvm, tsc};

bare::tests![
    cycles_interrupt,
    cycles_stop_in_a_halt,
    the_tsc_never_goes_back,
    the_tsc_can_be_set,
    a_deadline_comes_whatever_cpuid_says
];

const IA32_TIME_STAMP_COUNTER: u32 = 0x10;
const IA32_TSC_ADJUST: u32 = 0x3B;
const REFERENCE_CYCLES: u64 = 0x013C;

fn cycles_interrupt() {
    const PERIOD: u64 = 2_000_000;
    let pmu = Pmu::detect();
    for _ in 0..10 {
        pmu.acknowledge();
        apic::write(LVT_PERFORMANCE, DELIVER_NMI);
        pmu.preset(0, -(PERIOD as i32));
        let mut spin = snippet!("wrmsr", "mov ecx, 0xFFFFFFFF", "2: dec ecx", "jnz 2b");
        // With IF clear, Bochs's VMX does not always exit for the host's own interrupts.
        spin.rflags |= RFLAGS_IF;
        spin.set_wrmsr_operands(IA32_PERFEVTSEL0, REFERENCE_CYCLES | USR | OS | EN | INT);
        let start = tsc();
        let ending = spin.run().ending();
        pmu.select(0, 0);
        let elapsed = tsc() - start;
        expect("what ends a long loop", Ending::NMI, ending);
        // The host's clocks may run a little faster than its TSC.
        expect_within(
            "the period and the count since",
            PERIOD..=elapsed + elapsed / 100,
            PERIOD + pmu.read(0),
        );
    }
}

fn cycles_stop_in_a_halt() {
    const LAPS: u64 = 2_000_000;
    let pmu = Pmu::detect();
    pmu.select(0, REFERENCE_CYCLES | USR | OS | EN);
    nap(2 * LONG_NAP);
    let halted = pmu.read(0);
    expect_within("reference cycles in a long halt", 1..=LONG_NAP, halted);
    snippet!("2: dec rcx", "jnz 2b").mode(Mode::User).with(|r| r.rcx = LAPS).finish();
    expect_within("and in a loop", LAPS / 8..=u64::MAX, pmu.read(0) - halted);
}

fn the_tsc_never_goes_back() {
    let before = tsc();
    let (first, last) = on_the_software_cpu(|| (tsc(), tsc()));
    expect_within("the TSC after a move", before..=last, first);
    return_to_kvm();
    expect_within("and after a nap and a move back", last + LONG_NAP..=u64::MAX, tsc());
}

fn the_tsc_can_be_set() {
    const LEAP: u64 = 1 << 60;
    let before = tsc();
    write_msr(IA32_TIME_STAMP_COUNTER, before + LEAP);
    expect_within("the TSC after a leap", LEAP..=LEAP + LEAP / 2, tsc() - before);
    expect_within("IA32_TSC_ADJUST", LEAP / 2..=LEAP, read_msr(IA32_TSC_ADJUST));
    let start = tsc();
    nap(LONG_NAP);
    expect_within("a nap by the new TSC", LONG_NAP..=LEAP / 2, tsc() - start);
    write_msr(IA32_TSC_ADJUST, 0);
    expect_within("the TSC with the leap undone", LONG_NAP..=LEAP / 2, tsc() - before);
}

fn a_deadline_comes_whatever_cpuid_says() {
    const TICKS: u64 = 1_000_000;
    let start = tsc();
    timer::start(timer::Mode::TscDeadline, TIMER_VECTOR, TICKS);
    let ending = snippet!("sti", "hlt").run().ending();
    apic::end_of_interrupt();
    timer::stop();
    expect("what ends a halt", Ending::vector(TIMER_VECTOR), ending);
    expect_within("ticks", TICKS..=u64::MAX, tsc() - start);
}
