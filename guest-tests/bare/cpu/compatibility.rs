//! Compatibility mode: 32-bit and 16-bit code under a 64-bit kernel.

use bare::interrupts::{BOUND_RANGE, OVERFLOW};
use bare::segments::{self, KERNEL_CODE, KERNEL_CODE_32, SPARE};
use bare::{Ending, Hex, Mode, Snippet, expect, memory, snippet};

use crate::HOT;

bare::tests![
    the_same_bytes_in_each_mode,
    legacy_instructions,
    addresses_wrap,
    segment_limits,
    far_calls,
    sixteen_bit_code,
];

const GP: Ending = Ending::GENERAL_PROTECTION;

macro_rules! code32 {
    ($($line:expr),+ $(,)?) => { snippet!(".code32", $($line),+).mode(Mode::Kernel32) };
}

fn low(register: u64) -> u64 {
    register & 0xFFFF_FFFF
}

fn the_same_bytes_in_each_mode() {
    // 0x40 is INC EAX in 32-bit code, and an idle prefix in 64-bit code.
    let code = snippet!("2: .byte 0x40", "dec ecx", "jnz 2b").with(|r| r.rcx = HOT);
    for (mode, increments) in
        [(Mode::User, 0), (Mode::User32, HOT), (Mode::Kernel, 0), (Mode::Kernel32, HOT)]
    {
        expect(format_args!("{mode:?}"), increments, low(code.mode(mode).finish().rax));
    }
}

fn legacy_instructions() {
    let user = |code: Snippet| code.mode(Mode::User32);
    let saved = user(code32!(
        "pushad",
        "mov edx, [esp + 16]",
        "mov [esp + 28], edx",
        "xor ebx, ebx",
        "popad"
    ));
    let after = saved.with(|r| r.rbx = 5).finish();
    expect("PUSHAD's order", 5, low(after.rax));
    expect("POPAD", 5, low(after.rbx));
    let decimal = user(code32!("mov al, 0x38", "add al, 0x45", "daa"));
    expect("DAA", Hex(0x83), Hex(low(decimal.finish().rax)));
    let into = code32!("into", "mov al, 0x7F", "inc al", "into").run();
    expect("INTO", Ending::vector(OVERFLOW), into.ending());
    expect("only the second", Hex(into.end), Hex(into.rip));
    let bound = user(code32!("push 9", "push 3", "bound eax, [esp]"));
    expect("BOUND, inside", Ending::Finished, bound.with(|r| r.rax = 9).run().ending());
    expect(
        "BOUND, outside",
        Ending::vector(BOUND_RANGE),
        bound.with(|r| r.rax = 10).run().ending(),
    );
}

fn addresses_wrap() {
    let page = memory::reserve(1);
    memory::write(page, 42u32);
    let load =
        code32!("mov eax, [edi + esi]").with(|r| (r.rdi, r.rsi) = (0xFFFF_F000, page + 0x1000));
    expect("at 4 GiB", 42, low(load.finish().rax));
    let lea = code32!("lea eax, [bx + si]").with(|r| (r.rbx, r.rsi) = (0x1_F000, 0x1234));
    expect("at 64 KiB, with a prefix", Hex(0x234), Hex(low(lea.finish().rax)));
}

/// A present ring-0 descriptor whose limit is in bytes.
fn descriptor(base: u64, limit: u16, kind: u64, big: bool) -> u64 {
    const PRESENT_CODE_OR_DATA: u64 = 0x90;
    let attributes = (PRESENT_CODE_OR_DATA | kind) << 40 | u64::from(big) << 54;
    u64::from(limit) | (base & 0xFF_FFFF) << 16 | attributes | (base >> 24) << 56
}

fn segment_limits() {
    const READ_ONLY: u64 = 1;
    const WRITABLE: u64 = 3;
    const EXPAND_DOWN: u64 = 7;
    let page = memory::allocate(1);
    memory::write(page + 0xFC, 42u32);
    let load = code32!("mov fs, ecx", "mov eax, fs:[edi]");
    let store = code32!("mov fs, ecx", "mov fs:[edi], eax");
    let run = |kind, code: Snippet, offset| {
        segments::set_spare(descriptor(page, 0xFF, kind, true));
        code.with(|r| (r.rcx, r.rdi) = (SPARE.into(), offset)).run()
    };
    expect("the base", 42, low(run(WRITABLE, load, 0xFC).rax));
    expect("a byte past the limit", GP, run(WRITABLE, load, 0xFD).ending());
    expect("a store to a read-only segment", GP, run(READ_ONLY, store, 0).ending());
    expect("expand-down, at the limit", GP, run(EXPAND_DOWN, load, 0xFF).ending());
    expect("expand-down, above it", Ending::Finished, run(EXPAND_DOWN, load, 0x100).ending());
    let walk = code32!("mov fs, ecx", "2: inc edi", "mov al, fs:[edi]", "jmp 2b");
    expect("a loop stops at the limit", 0x100, low(run(WRITABLE, walk, 0).rdi));
    expect("a null selector", GP, load.with(|r| r.rdi = page).run().ending());
}

fn far_calls() {
    let code = code32!(
        "push ebx",
        "lea eax, [3f]",
        "push eax",
        "2: call fword ptr [esp]",
        "dec ecx",
        "jnz 2b",
        "jmp 99f",
        ".code64",
        "3: inc r8",
        "mov edx, r8d",
        "retf",
    );
    let after = code.with(|r| (r.rbx, r.rcx) = (KERNEL_CODE.into(), 100)).finish();
    expect("calls into 64-bit code", 100, low(after.rdx));
    expect("CS afterwards", Hex(KERNEL_CODE_32.into()), Hex(after.cs));
    expect("the stack", Hex(code.rsp - 8), Hex(low(after.rsp)));
}

fn sixteen_bit_code() {
    const CODE: u64 = 0xB;
    let code = snippet!(".code16", "2: add ax, 0x100", "loop 2b", "nop");
    let length = (code.end - code.start) as u16;
    let run = |limit| {
        segments::set_spare(descriptor(code.start, limit, CODE, false));
        code.with(|r| (r.cs, r.rip, r.rcx) = (SPARE.into(), 0, 0x1_0101)).run()
    };
    let after = run(length + 1);
    expect("IP", length.into(), after.rip);
    expect("AX wraps", Hex(0x100), Hex(low(after.rax)));
    expect("LOOP counts in CX", Hex(0x1_0000), Hex(low(after.rcx)));
    expect("running past the limit", GP, run(length - 1).ending());
}
