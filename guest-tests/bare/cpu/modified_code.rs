//! Stores to code that has already run, and so may be decoded or translated.

use core::arch::x86_64::__cpuid as serialize;

use bare::{expect, memory, snippet};

use crate::{HOT, Page, call_hot, returning};

bare::tests![
    the_next_instruction,
    an_earlier_instruction,
    each_kind_of_store,
    through_another_mapping,
    across_pages,
    a_loop_that_patches_its_own_exit,
    data_beside_code,
];

const SUM_TO_HOT: u64 = HOT * (HOT + 1) / 2;

fn the_next_instruction() {
    let code = snippet!(
        "2: mov [rip + 3f + 1], ecx",
        "3: mov eax, 0",
        "add rbx, rax",
        "dec ecx",
        "jnz 2b",
    );
    expect("the sum of its constants", SUM_TO_HOT, code.with(|r| r.rcx = HOT).finish().rbx);
}

fn an_earlier_instruction() {
    let code = snippet!(
        "mov [rip + 2f + 1], ecx",
        "2: mov eax, 0",
        "add rbx, rax",
        "dec ecx",
        "mov [rip + 2b + 1], ecx",
        "jnz 2b",
    );
    expect("the sum of its constants", SUM_TO_HOT, code.with(|r| r.rcx = HOT).finish().rbx);
}

fn each_kind_of_store() {
    let (function, source) = (memory::allocate(1) + 0x40, memory::allocate(1));
    memory::write(source, returning(2));
    for (label, patch) in [
        ("a byte", snippet!("mov byte ptr [rdi + 1], 2")),
        ("a locked increment", snippet!("lock inc dword ptr [rdi + 1]")),
        (
            "one that starts before the code",
            snippet!("mov rax, [rsi]", "shl rax, 48", "mov [rdi - 6], rax"),
        ),
        ("a push", snippet!("lea rsp, [rdi + 8]", "push qword ptr [rsi]")),
        ("an SSE store", snippet!("movups xmm0, [rsi]", "movups [rdi], xmm0")),
        ("REP MOVSB", snippet!("mov ecx, 256", "rep movsb")),
    ] {
        memory::write(function, returning(1));
        expect("before", 1, call_hot(function));
        patch.with(|r| (r.rsi, r.rdi) = (source, function)).finish();
        expect(label, 2, call_hot(function));
    }
}

fn through_another_mapping() {
    let page = Page::new();
    for value in 1..=3 {
        // The first store fills the TLB before the page has ever held code.
        memory::write(page.physical, returning(value));
        serialize(0);
        expect("the function", value.into(), call_hot(page.linear));
    }
}

fn across_pages() {
    let first = Page::new();
    memory::reserve(1);
    let (second, function) = (Page::at(first.end()), first.end() - 2);
    memory::write(function, returning(0x0101));
    expect("before", 0x0101, call_hot(function));
    memory::write(second.linear, 2u8);
    expect("an instruction's tail in the second page", 0x0201, call_hot(function));
    memory::write(second.linear - 1, 0x0303u16);
    expect("a store to both pages", 0x0303, call_hot(function));
}

fn a_loop_that_patches_its_own_exit() {
    // The stores walk through padding, and the last turns the JMP into a MOV to AL.
    let code = snippet!(
        "mov byte ptr [rip + 3f], 0xEB",
        "lea rdi, [rip + 3f + {laps} + 32]",
        "2: mov byte ptr [rdi], 0xB0",
        "inc ebx",
        "dec rdi",
        "cmp ebx, {laps}",
        "lea rax, [rip + 3f]",
        "cmove rdi, rax",
        "3: jmp 2b",
        "jmp 99f",
        ".skip {laps} + 32";
        laps = const HOT,
    );
    expect("laps", HOT + 1, code.finish().rbx);
}

fn data_beside_code() {
    let code = snippet!(
        "mov [rip + 3f], rax",
        "2: add [rip + 3f], rcx",
        "dec ecx",
        "jnz 2b",
        "mov rax, [rip + 3f]",
        "jmp 99f",
        "3: .quad 0",
    );
    expect("the sum", SUM_TO_HOT, code.with(|r| r.rcx = HOT).finish().rax);
}
