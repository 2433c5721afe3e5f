//! What the instructions that store a system register give, in each size and ring.

use bare::cpu::{self, TablePointer};
use bare::segments::{KERNEL_CODE, TSS};
use bare::{Hex, Mode, Snippet, expect, interrupts, memory, snippet};

bare::tests![sgdt_and_sidt, sldt_and_str, smsw];

const ONES: u64 = u64::MAX;

/// RAX and the 16 bytes at RDI, which all start as ones, after `code` has run in ring 0 and in 3.
fn stored(code: Snippet, modes: [Mode; 2]) -> (u64, u128) {
    let page = memory::reserve(1);
    let [kernel, user] = modes.map(|mode| {
        memory::write(page, u128::MAX);
        let rax = code.mode(mode).with(|r| (r.rax, r.rdi) = (ONES, page)).finish().rax;
        (rax, memory::read::<u128>(page))
    });
    expect("ring 3 sees the same", true, kernel == user);
    kernel
}

fn in_rax(code: Snippet) -> Hex {
    Hex(stored(code, [Mode::Kernel, Mode::User]).0)
}

fn in_memory(code: Snippet) -> u128 {
    stored(code, [Mode::Kernel, Mode::User]).1
}

fn sgdt_and_sidt() {
    // The runtime finds its own data by SGDT, so only the limit is free to change.
    let (gdt, idt) = (cpu::gdt(), interrupts::table());
    let longer = TablePointer { limit: 0x1234, base: gdt.base };
    cpu::set_gdt(longer);
    let code = memory::read::<u64>(gdt.base + u64::from(KERNEL_CODE));
    expect("the GDT's base leads to it", Hex(0x00AF_9B00_0000_FFFF), Hex(code));
    for (label, table, long, short) in [
        ("SGDT", longer, snippet!("sgdt [rdi]"), snippet!(".code32", "sgdt [edi]")),
        ("SIDT", idt, snippet!("sidt [rdi]"), snippet!(".code32", "sidt [edi]")),
    ] {
        let image = u128::from(table.base) << 16 | u128::from(table.limit);
        expect(format_args!("{label}: 10 bytes"), true, in_memory(long) == u128::MAX << 80 | image);
        let short = stored(short, [Mode::Kernel32, Mode::User32]).1;
        expect(format_args!("{label}: 6 in 32-bit code"), true, short == u128::MAX << 48 | image);
    }
    cpu::set_gdt(gdt);
}

/// A 32-bit or 64-bit register gets `value` whole, and a 16-bit one or memory only its low word.
fn expect_each_size(label: &str, value: u64, [word, double, quad, memory]: [Snippet; 4]) {
    let low_word = Hex(ONES << 16 | value & 0xFFFF);
    expect(format_args!("{label} AX"), low_word, in_rax(word));
    expect(format_args!("{label} EAX"), Hex(value), in_rax(double));
    expect(format_args!("{label} RAX"), Hex(value), in_rax(quad));
    expect(format_args!("{label} to memory"), low_word, Hex(in_memory(memory) as u64));
}

macro_rules! each_size {
    ($name:literal) => {
        [
            snippet!(concat!($name, " ax")),
            snippet!(concat!($name, " eax")),
            snippet!(concat!($name, " rax")),
            snippet!(concat!($name, " word ptr [rdi]")),
        ]
    };
}

fn sldt_and_str() {
    expect_each_size("STR", TSS.into(), each_size!("str"));
    // A null selector needs no descriptor, and keeps its RPL.
    for selector in [3, 0] {
        snippet!("lldt cx").with(|r| r.rcx = selector).finish();
        expect_each_size("SLDT", selector, each_size!("sldt"));
    }
}

fn smsw() {
    expect_each_size("SMSW", cpu::cr0(), each_size!("smsw"));
}
