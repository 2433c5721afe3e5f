//! What may follow MOV SS and POP SS, which put off interrupts and debug traps for one instruction
//! (Intel SDM 3A, 6.8.3).

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bare::cpu::{self, IA32_FMASK, IA32_LSTAR, RFLAGS_IF};
use bare::interrupts::{
    BREAKPOINT, DEBUG, Frame, OVERFLOW, PAGE_FAULT, SEGMENT_NOT_PRESENT, with_gate, with_handler,
};
use bare::segments::KERNEL_DATA;
use bare::{Ending, Hex, Mode, Snippet, apic, expect, memory, snippet};

use crate::Page;
use crate::debug::{ACCESS_4_BYTES, BREAKPOINT_1, DB, take_causes, with_breakpoint};
use crate::interrupts::{VECTOR, start_timer};

bare::tests![
    a_watchpoint_waits_for_the_next_instruction,
    a_watchpoint_follows_a_system_call,
    a_watchpoint_follows_a_software_interrupt,
    int1_is_the_only_trap,
    a_fault_in_delivering_int1_is_external,
    a_fault_loses_the_watchpoint,
    a_rep_makes_progress,
    no_interrupt_comes_between,
];

/// Runs `code` with RSI pointing to a watched copy of its stack's selector.
fn watched(code: Snippet) -> Snippet {
    let word = memory::reserve(1);
    memory::write(word, code.ss);
    with_breakpoint(word, ACCESS_4_BYTES, || code.with(|r| r.rsi = word).run())
}

fn expect_trap(label: &str, rip: u64, after: Snippet) {
    expect(label, DB, after.ending());
    expect("RIP", Hex(rip), Hex(after.rip));
    expect("DR6", BREAKPOINT_1, take_causes());
}

fn a_watchpoint_waits_for_the_next_instruction() {
    for (label, code) in [
        ("MOV SS", snippet!("mov ss, [rsi]", "inc eax")),
        ("POP SS", snippet!(".code32", "mov esp, esi", "pop ss", "inc eax").mode(Mode::User32)),
    ] {
        expect_trap(label, code.end, watched(code));
    }
}

fn a_watchpoint_follows_a_system_call() {
    const IA32_SYSENTER_CS: u32 = 0x174;
    const IA32_SYSENTER_EIP: u32 = 0x176;
    let entry = snippet!("nop");
    cpu::write_msr(IA32_LSTAR, entry.start);
    cpu::write_msr(IA32_FMASK, 0);
    expect_trap(
        "SYSCALL",
        entry.start,
        watched(snippet!("mov ss, [rsi]", "syscall").mode(Mode::User)),
    );

    cpu::write_msr(IA32_SYSENTER_CS, bare::segments::KERNEL_CODE.into());
    cpu::write_msr(IA32_SYSENTER_EIP, entry.start);
    let after = watched(snippet!("mov ss, [rsi]", "sysenter").mode(Mode::User));
    // AMD has no SYSENTER in long mode.
    if after.ending() != Ending::INVALID_OPCODE {
        expect_trap("SYSENTER", entry.start, after);
    }
}

fn a_watchpoint_follows_a_software_interrupt() {
    let entry = snippet!("nop");
    let into = snippet!(".code32", "mov al, 0x7F", "inc al", "mov ss, [esi]", "into");
    for (label, vector, code) in [
        ("INT3", BREAKPOINT, snippet!("mov ss, [rsi]", "int3")),
        ("INT n", 0x80, snippet!("mov ss, [rsi]", "int 0x80")),
        ("INTO", OVERFLOW, into.mode(Mode::Kernel32)),
    ] {
        let after = with_gate(vector, |gate| gate.entry = entry.start, || watched(code));
        expect_trap(label, entry.start, after);
    }
}

fn int1_is_the_only_trap() {
    let after = watched(snippet!("mov ss, [rsi]", ".byte 0xF1"));
    expect("INT1", DB, after.ending());
    expect("RIP", Hex(after.end), Hex(after.rip));
}

fn a_fault_in_delivering_int1_is_external() {
    const GATE_1_EXTERNAL: u32 = 1 << 3 | 0b11;
    let ending =
        with_gate(DEBUG, |gate| gate.present = false, || snippet!(".byte 0xF1").run().ending());
    expect("#NP", Ending::with_code(SEGMENT_NOT_PRESENT, GATE_1_EXTERNAL), ending);
}

fn a_fault_loses_the_watchpoint() {
    let after = watched(snippet!("mov ss, [rsi]", "ud2", "nop"));
    expect("a fault in running", Ending::INVALID_OPCODE, after.ending());

    const MOV_SS_RSI: [u8; 2] = [0x8E, 0x16];
    let page = Page::new();
    memory::write(page.end() - 2, MOV_SS_RSI);
    let after = watched(Snippet::new(page.end() - 2, 0));
    expect("a fault in fetching", PAGE_FAULT.into(), after.vector);
    expect("RIP", Hex(page.end()), Hex(after.rip));
}

fn a_rep_makes_progress() {
    let code =
        snippet!("mov ss, [rsi]", "rep stosb").with(|r| (r.rdi, r.rcx) = (memory::reserve(1), 8));
    expect("iterations before any trap", true, watched(code).rcx < 8);
}

fn no_interrupt_comes_between() {
    const INTERRUPTS: u64 = 30;
    let laps = snippet!("2: mov ss, edx", "cmp [rdi], rcx", "jb 2b");
    let (taken, in_shadow) = (AtomicU64::new(0), AtomicU64::new(0));
    let handler = |frame: &mut Frame| {
        in_shadow.fetch_add((frame.rip == laps.start + 2).into(), SeqCst);
        let count = taken.fetch_add(1, SeqCst) + 1;
        apic::end_of_interrupt();
        if count < INTERRUPTS {
            start_timer(100 + count as u32);
        }
    };
    let code = laps.with(|r| {
        (r.rdi, r.rcx, r.rdx) = (taken.as_ptr() as u64, INTERRUPTS, KERNEL_DATA.into());
        r.rflags |= RFLAGS_IF;
    });
    start_timer(100);
    with_handler(VECTOR, handler, || code.finish());
    expect("interrupts in the shadow", 0, in_shadow.into_inner());
}
