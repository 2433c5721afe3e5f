//! Gates, stack switches, double faults, and the ways between the rings.

use bare::cpu::{self, IA32_EFER, IA32_FMASK, IA32_LSTAR, RFLAGS_FIXED, RFLAGS_IF, RFLAGS_RF};
use bare::interrupts::*;
use bare::segments::{KERNEL_CODE, KERNEL_DATA, Stack, USER_CODE, USER_DATA};
use bare::{Ending, Hex, Mode, Snippet, expect, memory, snippet};

use crate::{NON_CANONICAL, expect_fault};

bare::tests![
    software_interrupts,
    int_from_ring_3,
    the_frame,
    the_frame_from_ring_3,
    trap_gates_keep_if,
    double_faults,
    iret_checks,
    popf_in_ring_3,
    syscall_and_sysret,
];

const VECTOR: u8 = 0x80;
const RFLAGS_DF: u64 = 1 << 10;
const RFLAGS_IOPL: u64 = 3 << 12;
const RFLAGS_NT: u64 = 1 << 14;
const GP: Ending = Ending::GENERAL_PROTECTION;

/// The error code that names an entry of the IDT.
fn gate_code(vector: u8) -> u32 {
    u32::from(vector) << 3 | 2
}

fn absent(gate: &mut Gate) {
    gate.present = false;
}

fn software_interrupts() {
    let int = snippet!("int 0x80");
    for (label, vector, code) in [("INT3", BREAKPOINT, snippet!("int3")), ("INT n", VECTOR, int)] {
        let after = code.run();
        expect(label, Ending::vector(vector), after.ending());
        expect("it returns to the next instruction", Hex(after.end), Hex(after.rip));
    }
    let after = snippet!("int 14").run();
    expect("INT 14 pushes no error code", Hex(after.end), Hex(after.rip));

    let not_present = Ending::with_code(SEGMENT_NOT_PRESENT, gate_code(VECTOR));
    with_gate(VECTOR, absent, || expect_fault("a gate that is not present", not_present, int));
    cpu::set_idt(cpu::TablePointer { limit: 16 * u16::from(VECTOR) + 14, ..table() });
    let past_limit = Ending::with_code(GENERAL_PROTECTION, gate_code(VECTOR));
    expect_fault("a gate past the IDT's limit", past_limit, int);
    cpu::set_idt(table());
}

fn int_from_ring_3() {
    let int = snippet!("int 0x80").mode(Mode::User);
    expect_fault("DPL 0", Ending::with_code(GENERAL_PROTECTION, gate_code(VECTOR)), int);
    let ending = with_gate(VECTOR, |gate| gate.dpl = 3, || int.run().ending());
    expect("DPL 3", Ending::vector(VECTOR), ending);
}

/// Runs `code`, which must raise #GP, with a handler on no IST stack that does nothing.
fn enter_handler(code: Snippet, trap: bool) -> Snippet {
    let handler = snippet!("mov eax, ss");
    let change = |gate: &mut Gate| {
        (gate.entry, gate.stack, gate.trap) = (handler.start, Stack::Current, trap)
    };
    with_gate(GENERAL_PROTECTION, change, || code.run())
}

fn expect_frame(code: Snippet, handler: Snippet) {
    let pushed: [u64; 6] = memory::read(handler.rsp);
    let expected = [0, code.start, code.cs, code.rflags | RFLAGS_RF, code.rsp, code.ss];
    let names = ["the error code", "RIP", "CS", "RFLAGS, with RF", "RSP", "SS"];
    for ((name, expected), pushed) in names.into_iter().zip(expected).zip(pushed) {
        expect(name, Hex(expected), Hex(pushed));
    }
}

fn general_protection() -> Snippet {
    snippet!("mov al, [rdi]").with(|r| (r.rdi, r.rflags) = (NON_CANONICAL, r.rflags | RFLAGS_IF))
}

fn the_frame() {
    let code = general_protection().with(|r| r.rsp -= 8);
    let handler = enter_handler(code, false);
    expect("the stack is aligned first", Hex((code.rsp & !15) - 6 * 8), Hex(handler.rsp));
    expect_frame(code, handler);
}

fn the_frame_from_ring_3() {
    let code = general_protection().mode(Mode::User);
    let handler = enter_handler(code, false);
    expect("the handler's SS is null", Hex(0), Hex(handler.rax));
    expect_frame(code, handler);
}

fn trap_gates_keep_if() {
    let interrupts_on = |trap| enter_handler(general_protection(), trap).rflags & RFLAGS_IF != 0;
    expect("IF behind an interrupt gate", false, interrupts_on(false));
    expect("IF behind a trap gate", true, interrupts_on(true));
}

fn double_faults() {
    const EXTERNAL: u32 = 1;
    let double_fault = Ending::vector(DOUBLE_FAULT);
    let ending = with_gate(GENERAL_PROTECTION, absent, || general_protection().run().ending());
    expect("#NP while delivering #GP", double_fault, ending);

    let on_this_stack = |gate: &mut Gate| gate.stack = Stack::Current;
    let nowhere = memory::unmapped_region() + memory::PAGE_SIZE;
    let push = snippet!("push rax").with(|r| r.rsp = nowhere);
    let ending = with_gate(PAGE_FAULT, on_this_stack, || push.run().ending());
    expect("#PF while delivering #PF", double_fault, ending);

    let code = general_protection().with(|r| r.rsp = nowhere);
    let ending = with_gate(GENERAL_PROTECTION, on_this_stack, || code.run().ending());
    expect("#PF while delivering #GP is no double fault", Ending::with_code(PAGE_FAULT, 2), ending);

    let ending = with_gate(INVALID_OPCODE, absent, || snippet!("ud2").run().ending());
    let expected = Ending::with_code(SEGMENT_NOT_PRESENT, gate_code(INVALID_OPCODE) | EXTERNAL);
    expect("nor is #NP while delivering #UD", expected, ending);
}

fn iret_checks() {
    let iret = |rip: Option<u64>, cs: u16, ss: u16| {
        let code = snippet!("iretq").with(|r| r.rsp -= 5 * 8);
        let frame = [rip.unwrap_or(code.end), cs.into(), RFLAGS_FIXED, code.rsp, ss.into()];
        memory::write(code.rsp, frame);
        code
    };
    let naming = |selector: u16| Ending::with_code(GENERAL_PROTECTION, selector.into());
    expect("a sound frame", Ending::Finished, iret(None, KERNEL_CODE, 0).run().ending());
    expect_fault("a non-canonical RIP", GP, iret(Some(NON_CANONICAL), KERNEL_CODE, KERNEL_DATA));
    expect_fault("a null CS", GP, iret(None, 0, KERNEL_DATA));
    expect_fault("data as CS", naming(KERNEL_DATA), iret(None, KERNEL_DATA, KERNEL_DATA));
    expect_fault(
        "ring 0's stack in ring 3",
        naming(KERNEL_DATA),
        iret(None, USER_CODE, KERNEL_DATA),
    );
    expect_fault(
        "with NT",
        GP,
        iret(None, KERNEL_CODE, KERNEL_DATA).with(|r| r.rflags |= RFLAGS_NT),
    );
    let inward = iret(None, KERNEL_CODE, KERNEL_DATA).mode(Mode::User);
    expect("from ring 3 to ring 0", naming(KERNEL_CODE), inward.run().ending());
}

fn popf_in_ring_3() {
    let popf = snippet!("push rax", "popfq").mode(Mode::User);
    let after =
        popf.with(|r| (r.rax, r.rflags) = (RFLAGS_IOPL | RFLAGS_DF, r.rflags | RFLAGS_IF)).finish();
    let expected = RFLAGS_FIXED | RFLAGS_IF | RFLAGS_DF;
    expect("IF and IOPL stay", Hex(expected), Hex(after.rflags & !RFLAGS_RF));
}

fn syscall_and_sysret() {
    const EFER_SCE: u64 = 1;
    let flags = RFLAGS_FIXED | RFLAGS_IF | RFLAGS_DF;
    let syscall = snippet!("syscall").mode(Mode::User).with(|r| r.rflags = flags);
    let entry = snippet!("nop");
    cpu::write_msr(IA32_LSTAR, entry.start);
    cpu::write_msr(IA32_FMASK, RFLAGS_IF);
    let after = syscall.run();
    expect("SYSCALL goes to LSTAR", Hex(entry.end), Hex(after.rip));
    expect("CS", Hex(KERNEL_CODE.into()), Hex(after.cs));
    expect("SS", Hex(KERNEL_DATA.into()), Hex(after.ss));
    expect("RCX", Hex(syscall.end), Hex(after.rcx));
    expect("R11", Hex(flags), Hex(after.r11));
    expect("RFLAGS", Hex(flags & !RFLAGS_IF), Hex(after.rflags & !RFLAGS_RF));

    let sysret = snippet!("sysretq");
    let after = sysret.with(|r| (r.rcx, r.r11) = (sysret.end, flags)).finish();
    expect("CS after SYSRET", Hex(USER_CODE.into()), Hex(after.cs));
    expect("SS after SYSRET", Hex(USER_DATA.into()), Hex(after.ss));
    expect("RFLAGS after SYSRET", Hex(flags), Hex(after.rflags & !RFLAGS_RF));

    let efer = cpu::read_msr(IA32_EFER);
    cpu::write_msr(IA32_EFER, efer & !EFER_SCE);
    expect_fault("without EFER.SCE", Ending::INVALID_OPCODE, syscall);
    cpu::write_msr(IA32_EFER, efer);
}
