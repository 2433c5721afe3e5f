//! The counting rules: what is an instruction, what is a branch, and in which ring.

use bare::cpu::{self, read_msr, write_msr};
use bare::interrupts::{self, Frame};
use bare::pmu::*;
use bare::{Mode, Snippet, expect_count, expect_within, memory, skip, snippet};

use crate::{INTEL_ONLY, NO_GLOBAL};

bare::tests![
    a_known_loop,
    kinds_of_instruction,
    fixed_counters,
    global_control_gates_counters,
    the_stopping_wrmsr_counts,
    a_rep_string_is_one_instruction,
    loop_and_jrcxz_are_branches,
    a_fault_does_not_retire,
    syscall_and_sysret,
    int_and_iret,
    instructions_that_leave_the_guest,
];

/// Few enough that the counts fit 16 bits, the least width.
const LAPS: u64 = 10_000;

/// A ring-0 snippet between a WRMSR that starts a counter and one that stops it.
/// A counter that counts ring 0 sees [`STOPPING`] instructions after the given lines.
macro_rules! bracketed {
    ($($line:expr),* $(,)?) => {
        snippet!(
            "mov r15, rcx", "wrmsr",
            $($line,)*
            "mov rcx, r15", "xor eax, eax", "xor edx, edx", "wrmsr",
        )
    };
}

const STOPPING: u64 = 4;

/// Runs a [`bracketed!`] snippet with `select` on counter 0.
fn count(select: u64, code: Snippet) -> u64 {
    let pmu = Pmu::detect();
    pmu.preset(0, 0);
    code.with(|r| r.set_wrmsr_operands(pmu.select_msr(0), select | EN)).finish();
    pmu.read(0)
}

fn run_known_loop() {
    known_loop(LAPS).finish();
}

fn a_known_loop() {
    let pmu = Pmu::detect();
    let [instructions, branches] = pmu.count_user([INSTRUCTIONS, pmu.branches()], run_known_loop);
    expect_count("instructions", known_loop_instructions(LAPS), instructions);
    expect_count("branches", known_loop_branches(LAPS), branches);

    let last = pmu.general_counters - 1;
    pmu.preset(last, 0);
    pmu.select(last, INSTRUCTIONS | USR | EN);
    run_known_loop();
    expect_count("instructions, on the last counter", instructions, pmu.read(last));
    pmu.select(last, 0);

    let [beside_cycles, _] = pmu.count_user([INSTRUCTIONS, pmu.cycles()], run_known_loop);
    expect_count("instructions, with cycles armed too", instructions, beside_cycles);
}

fn kinds_of_instruction() {
    const CORE2: u32 = 0x17;
    const NEHALEM: u32 = 0x1A;
    const ICELAKE: u32 = 0x7E;
    const SAPPHIRE_RAPIDS: u32 = 0x8F;
    let pmu = Pmu::detect();
    let (conditional, loads_and_stores) = match (pmu.intel, pmu.model) {
        (false, _) => (Some(0xD1), None),
        (true, CORE2) => (None, Some([0x01C0, 0x02C0])),
        (true, NEHALEM) => (Some(0x01C4), Some([0x010B, 0x020B])),
        (true, ICELAKE | SAPPHIRE_RAPIDS) => (Some(0x11C4), Some([0x81D0, 0x82D0])),
        (true, _) => (Some(0x01C4), Some([0x81D0, 0x82D0])),
    };
    if let Some(event) = conditional {
        expect_count("conditional branches", LAPS, pmu.count_user([event], run_known_loop)[0]);
    }
    if let Some(events) = loads_and_stores {
        let [loads, stores] = pmu.count_user(events, run_known_loop);
        expect_count("loads: a MOV and a RET each lap", 2 * LAPS, loads);
        expect_count("stores: a CALL and a MOV each lap", 2 * LAPS, stores);
    }
}

fn fixed_counters() {
    if !Pmu::detect().intel {
        return skip(INTEL_ONLY);
    }
    write_msr(IA32_FIXED_CTR_CTRL, FIXED_USR | FIXED_USR << 4 | FIXED_USR << 8);
    run_known_loop();
    write_msr(IA32_FIXED_CTR_CTRL, 0);
    expect_count("instructions", known_loop_instructions(LAPS), read_msr(IA32_FIXED_CTR0));
    expect_within("cycles (not an exact event)", 1..=u64::MAX, read_msr(IA32_FIXED_CTR0 + 1));
    expect_within("reference cycles (likewise)", 1..=u64::MAX, read_msr(IA32_FIXED_CTR0 + 2));
}

fn global_control_gates_counters() {
    let pmu = Pmu::detect();
    let Some(global) = pmu.global() else { return skip(NO_GLOBAL) };
    write_msr(global.control, 0b10);
    let [gated, open] = pmu.count_user([INSTRUCTIONS; 2], run_known_loop);
    expect_count("a counter whose bit is clear", 0, gated);
    expect_count("a counter whose bit is set", known_loop_instructions(LAPS), open);
}

fn the_stopping_wrmsr_counts() {
    expect_count("WRMSR; MOV, XOR, XOR, WRMSR", STOPPING, count(INSTRUCTIONS | OS, bracketed!()));
}

fn a_rep_string_is_one_instruction() {
    const PAGES: u64 = 3;
    let buffer = memory::reserve(2 * PAGES);
    let size = PAGES * memory::PAGE_SIZE;
    let strings = snippet!("rep movsb", "rep stosq")
        .mode(Mode::User)
        .with(|r| (r.rsi, r.rdi, r.rcx) = (buffer, buffer + size, size));
    let [instructions] = Pmu::detect().count_user([INSTRUCTIONS], || _ = strings.finish());
    expect_count("REP MOVSB of 12 KiB, REP STOSQ of nothing", 2, instructions);
}

fn loop_and_jrcxz_are_branches() {
    let pmu = Pmu::detect();
    let code = snippet!("2: loop 2b", "jrcxz 99f").mode(Mode::User).with(|r| r.rcx = LAPS);
    let [branches] = pmu.count_user([pmu.branches()], || _ = code.finish());
    expect_count("branches", LAPS + 1, branches);
}

fn a_fault_does_not_retire() {
    const PAGES: u64 = 8;
    let pmu = Pmu::detect();
    let (region, page) = (memory::unmapped_region(), memory::reserve(1));
    let touch_pages = snippet!("2: mov [rdi], al", "add rdi, 0x1000", "dec ecx", "jnz 2b")
        .mode(Mode::User)
        .with(|r| (r.rdi, r.rcx) = (region, PAGES));
    let map_page = |_: &mut Frame| memory::map(cpu::cr2(), page | memory::OPEN);
    let [instructions, branches] = pmu.count_user([INSTRUCTIONS, pmu.branches()], || {
        interrupts::with_handler(interrupts::PAGE_FAULT, map_page, || touch_pages.finish());
    });
    expect_count("instructions of 8 laps with a page fault each", 4 * PAGES, instructions);
    expect_count("branches: delivering a fault is not one", PAGES, branches);
}

fn syscall_and_sysret() {
    let code = bracketed!(
        "lea rcx, [rip + 2f]",
        "sysretq",
        "2: mov edi, 1000",
        "3: dec edi",
        "jnz 3b",
        "syscall",
    );
    // SYSCALL continues with the instructions that stop the counter.
    let stopping = snippet!("mov rcx, r15", "xor eax, eax", "xor edx, edx", "wrmsr", "jmp r14");
    write_msr(cpu::IA32_LSTAR, stopping.start);
    let code = code.with(|r| (r.r11, r.r14) = (cpu::RFLAGS_FIXED, code.end));
    let (user, kernel, branches) = (2 + 2 * 1000, 2 + STOPPING, Pmu::detect().branches());
    expect_count("ring 3 instructions, with SYSCALL", user, count(INSTRUCTIONS | USR, code));
    expect_count("ring 0 instructions, with SYSRET", kernel, count(INSTRUCTIONS | OS, code));
    expect_count("instructions in both", user + kernel, count(INSTRUCTIONS | USR | OS, code));
    expect_count("ring 3 branches, with SYSCALL", 1000 + 1, count(branches | USR, code));
    expect_count("ring 0 branches: SYSRET", 1, count(branches | OS, code));
}

fn int_and_iret() {
    const VECTOR: u8 = 0x80;
    let branches = Pmu::detect().branches();
    let (code, handler) = (bracketed!("int 0x80"), snippet!("iretq"));
    interrupts::with_gate(
        VECTOR,
        |gate| gate.entry = handler.start,
        || {
            expect_count("instructions", 2 + STOPPING, count(INSTRUCTIONS | OS, code));
            expect_count("branches", 2, count(branches | OS, code));
        },
    );
}

fn instructions_that_leave_the_guest() {
    let code = bracketed!(
        "xor eax, eax",
        "cpuid",
        "mov edx, 0x3FD",
        "in al, dx",
        "mov ecx, r15d",
        "rdmsr",
        "mov eax, 0xFEE00020",
        "mov eax, [rax]",
    );
    expect_count("CPUID, IN, RDMSR, an APIC read", 8 + STOPPING, count(INSTRUCTIONS | OS, code));
}
