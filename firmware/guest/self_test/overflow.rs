//! Wrapping at the advertised width, and the PMI.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE, MASKED};
use bare::cpu::{RFLAGS_IF, read_msr, write_msr};
use bare::interrupts::{self, Frame, NMI};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, Snippet};
use bare::{arguments, expect, expect_count, expect_within, is_exact, skip, snippet};

use crate::{EXACT_ONLY, INTEL_ONLY, NO_GLOBAL};

bare::tests![
    a_counter_wraps_and_goes_on,
    status_and_acknowledge,
    one_overflow_is_one_nmi,
    a_vector_waits_for_interrupts,
    the_pmi_lands_on_its_instruction,
    the_mask_bit,
    a_fixed_counter_interrupts,
    folding_loses_nothing,
];

const VECTOR: u8 = 0x40;

/// A ring-3 loop that counts RCX down, two instructions a lap.
fn countdown(instructions: u64) -> Snippet {
    snippet!("2: dec rcx", "jnz 2b").mode(Mode::User).with(|r| r.rcx = instructions / 2)
}

/// The fewest and the most instructions between an overflow and its PMI, as `--pmu skid` has it.
fn skid() -> (u64, u64) {
    let range = arguments().find_map(|word| word.strip_prefix("skid=")?.split_once(".."));
    let number = |text: &str| text.parse().expect("skid= takes two numbers");
    range.map_or((0, 0), |(least, most)| (number(least), number(most)))
}

/// A loop that runs past `instructions` and, where counters skid, well past that.
fn beyond(instructions: u64) -> Snippet {
    countdown(if is_exact() { instructions + skid().1 } else { 2_000_000 })
}

/// Arms counter 0 to overflow on the `instructions`-th instruction in ring 3.
pub fn arm(instructions: i32, flags: u64) {
    let pmu = Pmu::detect();
    pmu.preset(0, -instructions);
    pmu.select(0, INSTRUCTIONS | USR | EN | flags);
}

/// Runs `code` and counts the NMIs. The handler stops counter 0 if laps of it could go by.
fn nmis_during(code: Snippet, unmask: bool) -> u64 {
    let (pmu, long, nmis) = (Pmu::detect(), !is_exact() || skid().1 != 0, AtomicU64::new(0));
    let handler = |_: &mut Frame| {
        nmis.fetch_add(1, Relaxed);
        if long {
            pmu.select(0, 0);
        }
        if unmask {
            pmu.acknowledge();
            apic::write(LVT_PERFORMANCE, DELIVER_NMI);
        }
    };
    interrupts::with_handler(NMI, handler, || code.finish());
    nmis.into_inner()
}

fn a_counter_wraps_and_goes_on() {
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    arm(100, 0);
    expect("PMIs without INT", 0, nmis_during(countdown(300), true));
    expect_count("-100, and 300 instructions", 200, Pmu::detect().read(0));
}

fn status_and_acknowledge() {
    let Some(global) = Pmu::detect().global() else { return skip(NO_GLOBAL) };
    let status = || Hex(read_msr(global.status));
    if is_exact() {
        arm(101, 0);
        countdown(100).finish();
        expect("GLOBAL_STATUS with the counter at -1", Hex(0), status());
    }
    arm(100, 0);
    countdown(100).finish();
    expect("GLOBAL_STATUS once it has wrapped", Hex(1), status());
    write_msr(global.acknowledge, Pmu::detect().global_bits() & !1);
    expect("after acknowledging the other counters", Hex(1), status());
    write_msr(global.acknowledge, 1);
    expect("after acknowledging this one", Hex(0), status());
}

fn one_overflow_is_one_nmi() {
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    arm(100, INT);
    expect("PMIs from -100, and 200 instructions", 1, nmis_during(beyond(200), true));
}

fn a_vector_waits_for_interrupts() {
    apic::write(LVT_PERFORMANCE, VECTOR.into());
    arm(100, INT);
    expect("with IF clear", Ending::Finished, beyond(200).run().ending());
    Pmu::detect().select(0, 0);
    let open = snippet!("2: loop 2b").with(|r| (r.rcx, r.rflags) = (10_000, r.rflags | RFLAGS_IF));
    expect("with IF set", Ending::vector(VECTOR), open.run().ending());
    apic::end_of_interrupt();
}

fn the_pmi_lands_on_its_instruction() {
    if !is_exact() {
        return skip(EXACT_ONLY);
    }
    let (least, most) = skid();
    let length = 100_000 + 2 * most;
    for (label, entry, period) in [("an NMI", DELIVER_NMI, 1), ("a vector", VECTOR.into(), 20_001)]
    {
        apic::write(LVT_PERFORMANCE, entry);
        arm(period, INT);
        let stopped = countdown(length).with(|r| r.rflags |= RFLAGS_IF).run();
        let before_jnz = stopped.rip != stopped.start;
        let retired = length - 2 * stopped.rcx - u64::from(before_jnz);
        let expected = period as u64 + least..=period as u64 + most;
        expect_within(format_args!("instructions before {label}"), expected, retired);
        Pmu::detect().acknowledge();
    }
    apic::end_of_interrupt();
}

fn the_mask_bit() {
    let pmu = Pmu::detect();
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    arm(100, INT);
    nmis_during(beyond(200), false);
    let masked = apic::read(LVT_PERFORMANCE) & MASKED != 0;
    expect("a PMI masks LVTPC, on Intel only", pmu.intel, masked);

    pmu.acknowledge();
    apic::write(LVT_PERFORMANCE, DELIVER_NMI | MASKED);
    arm(100, INT);
    expect("PMIs while it is masked", 0, nmis_during(beyond(200), false));
}

fn a_fixed_counter_interrupts() {
    let pmu = Pmu::detect();
    if !pmu.intel {
        return skip(INTEL_ONLY);
    }
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    write_msr(IA32_FIXED_CTR0, 100u64.wrapping_neg() & pmu.mask());
    write_msr(IA32_FIXED_CTR_CTRL, FIXED_USR | FIXED_PMI);
    expect("PMIs", 1, nmis_during(beyond(200), false));
    let status = read_msr(IA32_PERF_GLOBAL_STATUS);
    expect("GLOBAL_STATUS", Hex(1 << GLOBAL_FIXED_SHIFT), Hex(status));
}

/// Does as an operating system does: each PMI adds the counter's progress to a 64-bit total.
fn folding_loses_nothing() {
    const LAPS: u64 = 200_000;
    const PERIOD: i32 = 30_000;
    let pmu = Pmu::detect();
    let (least, most) = skid();
    let longest = if is_exact() { PERIOD as u64 + most } else { known_loop_instructions(LAPS) };
    if pmu.mask() < longest {
        return skip("a late PMI could miss whole laps of so narrow a counter");
    }
    let (total, pmis) = (AtomicU64::new(0), AtomicU64::new(0));
    let fold = || {
        total.fetch_add(pmu.read(0).wrapping_add(PERIOD as u64) & pmu.mask(), Relaxed);
        pmu.preset(0, -PERIOD);
    };
    let handler = |_: &mut Frame| {
        pmis.fetch_add(1, Relaxed);
        fold();
        pmu.acknowledge();
        apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    };
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    arm(PERIOD, INT);
    interrupts::with_handler(NMI, handler, || {
        known_loop(LAPS).finish();
        pmu.select(0, 0);
        // A PMI may still be on its way.
        countdown(2 + most).finish();
    });
    fold();

    let instructions = known_loop_instructions(LAPS);
    expect_count("instructions, folded every 30000", instructions, total.into_inner());
    // The last period need not wait out its skid.
    let periods = |skid| (instructions + skid) / (PERIOD as u64 + skid);
    let expected = if is_exact() { periods(most)..=periods(least) } else { 1..=periods(0) + 1 };
    expect_within("PMIs", expected, pmis.into_inner());
}
