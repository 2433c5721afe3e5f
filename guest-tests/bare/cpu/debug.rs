//! Single-stepping and the debug registers.

use bare::cpu::{self, RFLAGS_RF, RFLAGS_TF};
use bare::interrupts::DEBUG;
use bare::segments::KERNEL_DATA;
use bare::{Ending, Hex, Mode, Snippet, expect, memory, snippet};

use crate::{HOT, call_hot, expect_fault, returning};

bare::tests![
    single_step,
    popf_starts_stepping_late,
    mov_ss_hides_a_step,
    stepping_a_rep,
    a_fault_comes_before_the_step,
    instruction_breakpoints,
    a_breakpoint_in_hot_code,
    data_breakpoints,
    a_watchpoint_deep_in_a_loop,
    register_access,
    general_detect,
];

pub const DB: Ending = Ending::vector(DEBUG);

const DR6_CLEAR: u64 = 0xFFFF_0FF0;
const DR6_BD: u64 = 1 << 13;
const DR6_BS: u64 = 1 << 14;
const DR7_GD: u64 = 1 << 13;

// The R/W and LEN fields of DR7, together.
const EXECUTE: u64 = 0b0000;
const WRITE_4_BYTES: u64 = 0b1101;
pub const ACCESS_4_BYTES: u64 = 0b1111;

/// What DR6 reports, which is then cleared.
pub fn take_causes() -> Hex {
    let causes = cpu::dr6() ^ DR6_CLEAR;
    cpu::set_dr6(DR6_CLEAR);
    Hex(causes)
}

fn stepping(code: Snippet) -> Snippet {
    take_causes();
    code.with(|r| r.rflags |= RFLAGS_TF)
}

/// Runs `body` with breakpoint 1 set.
pub fn with_breakpoint<T>(address: u64, kind: u64, body: impl FnOnce() -> T) -> T {
    const G1: u64 = 1 << 3;
    take_causes();
    cpu::set_dr1(address);
    cpu::set_dr7(kind << 20 | G1);
    let result = body();
    cpu::set_dr7(0);
    result
}

pub const BREAKPOINT_1: Hex = Hex(1 << 1);

fn single_step() {
    for mode in [Mode::Kernel, Mode::User] {
        let mut code = stepping(snippet!("inc eax", "jmp 2f", "nop", "2: inc eax").mode(mode));
        for offset in [2, 5, 7] {
            code = code.run();
            expect("a step", DB, code.ending());
            expect("its offset", offset, code.rip - code.start);
            expect("DR6", Hex(DR6_BS), take_causes());
        }
        expect("TF in the frame", RFLAGS_TF, code.rflags & RFLAGS_TF);
    }
}

fn popf_starts_stepping_late() {
    let set = snippet!("push rcx", "popfq", "inc eax", "inc eax").with(|r| r.rcx = RFLAGS_TF).run();
    expect("instructions after the POPF that sets TF", 1, set.rax);
    let clear = stepping(snippet!("popfq").with(|r| r.rsp -= 8));
    memory::write(clear.rsp, 0u64);
    expect("the POPF that clears TF still traps", DB, clear.run().ending());
}

fn mov_ss_hides_a_step() {
    let code = snippet!("mov ss, ecx", "inc eax", "inc eax").with(|r| r.rcx = KERNEL_DATA.into());
    let after = stepping(code).run();
    expect("the trap", DB, after.ending());
    expect("instructions after MOV SS", 1, after.rax);
}

fn stepping_a_rep() {
    let page = memory::reserve(1);
    let mut code =
        stepping(snippet!("rep stosb").mode(Mode::User).with(|r| (r.rdi, r.rcx) = (page, 3)));
    for (left, rip) in [(2, code.start), (1, code.start), (0, code.end)] {
        code = code.run();
        expect("RCX", left, code.rcx);
        expect("RIP", Hex(rip), Hex(code.rip));
    }
}

fn a_fault_comes_before_the_step() {
    expect_fault("UD2", Ending::INVALID_OPCODE, stepping(snippet!("ud2")));
    expect("DR6", Hex(0), take_causes());
}

fn instruction_breakpoints() {
    let code = snippet!("2: inc eax", "inc ebx", "loop 2b").with(|r| r.rcx = 2);
    with_breakpoint(code.start + 2, EXECUTE, || {
        let first = code.run();
        expect("the fault", DB, first.ending());
        expect("RIP", Hex(code.start + 2), Hex(first.rip));
        expect("DR6", BREAKPOINT_1, take_causes());
        expect(
            "resumed without RF, it does not run",
            0,
            first.with(|r| r.rflags &= !RFLAGS_RF).run().rbx,
        );
        let second = first.with(|r| r.rflags |= RFLAGS_RF).run();
        expect("RF lasts one instruction", DB, second.ending());
        expect("which ran", 1, second.rbx);
    });
    let inside = with_breakpoint(code.start + 1, EXECUTE, || code.run().ending());
    expect("a breakpoint inside an instruction", Ending::Finished, inside);
}

fn a_breakpoint_in_hot_code() {
    let function = memory::reserve(1);
    memory::write(function, returning(5));
    call_hot(function);
    let call = snippet!("call rdi").with(|r| r.rdi = function);
    let after = with_breakpoint(function + 5, EXECUTE, || call.run());
    expect("RIP", Hex(function + 5), Hex(after.rip));
    expect("without the breakpoint", 5, call_hot(function));
}

fn data_breakpoints() {
    let watched = memory::allocate(1) + 0x100;
    for (label, kind, code, hits) in [
        ("a store", WRITE_4_BYTES, snippet!("mov [rdi], eax"), true),
        ("a load, with stores watched", WRITE_4_BYTES, snippet!("mov eax, [rdi]"), false),
        ("a load", ACCESS_4_BYTES, snippet!("mov al, [rdi + 3]"), true),
        ("a load that overlaps by a byte", ACCESS_4_BYTES, snippet!("mov rax, [rdi - 7]"), true),
        ("the byte after", ACCESS_4_BYTES, snippet!("mov al, [rdi + 4]"), false),
        ("an SSE store", WRITE_4_BYTES, snippet!("movups [rdi - 8], xmm0"), true),
        ("a push", WRITE_4_BYTES, snippet!("lea rsp, [rdi + 8]", "push rax"), true),
    ] {
        let code = code.mode(Mode::User).with(|r| r.rdi = watched);
        let after = with_breakpoint(watched, kind, || code.run());
        expect(label, if hits { DB } else { Ending::Finished }, after.ending());
        expect("RIP is past it", Hex(after.end), Hex(after.rip));
        expect("DR6", if hits { BREAKPOINT_1 } else { Hex(0) }, take_causes());
    }
}

fn a_watchpoint_deep_in_a_loop() {
    let page = memory::reserve(1);
    let code = snippet!("2: mov [rdi + rbx], al", "inc ebx", "cmp ebx, 0x1000", "jne 2b");
    let code = code.mode(Mode::User).with(|r| r.rdi = page);
    code.finish();
    expect("the lap that hits", HOT, with_breakpoint(page + HOT, WRITE_4_BYTES, || code.run()).rbx);
}

fn register_access() {
    cpu::set_dr6(0);
    expect("DR6's fixed bits", Hex(DR6_CLEAR), Hex(cpu::dr6()));
    cpu::set_dr7(0);
    expect("DR7's fixed bit", Hex(0x400), Hex(cpu::dr7()));
    let upper_half = snippet!("mov dr7, rax").with(|r| r.rax = 1 << 32);
    expect_fault("DR7's upper half", Ending::GENERAL_PROTECTION, upper_half);
    expect_fault("DR4 with CR4.DE", Ending::INVALID_OPCODE, snippet!("mov rax, dr4"));
}

fn general_detect() {
    take_causes();
    cpu::set_dr7(DR7_GD);
    expect_fault("reading DR0", DB, snippet!("mov rax, dr0"));
    expect("GD is cleared for the handler", 0, cpu::dr7() & DR7_GD);
    expect("DR6", Hex(DR6_BD), take_causes());
}
