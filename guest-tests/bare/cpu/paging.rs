//! Access rights, accessed and dirty bits, large pages, page boundaries and the TLB.

use core::fmt::Display;

use bare::interrupts::PAGE_FAULT;
use bare::memory::{self, *};
use bare::{Ending, Hex, Mode, Snippet, cpu, expect, snippet};

use crate::{HOT, Page, RET, call_hot, expect_fault, returning, with_cr0_flipped};

bare::tests![
    not_present,
    rights_at_each_level,
    write_protect,
    read_modify_write,
    reserved_bits,
    accessed_and_dirty,
    large_pages,
    huge_pages,
    data_across_pages,
    code_across_pages,
    the_stack_pointer_survives_a_fault,
    flushing_the_tlb,
    remapped_code,
    switching_address_spaces,
    a_loop_runs_off_its_page,
];

// Bits of a page fault's error code.
const P: u32 = 1;
const W: u32 = 2;
const U: u32 = 4;
const RSVD: u32 = 8;
const FETCH: u32 = 16;

const CR0_WP: u64 = 1 << 16;
const CR4_PGE: u64 = 1 << 7;

fn page_fault(code: u32) -> Ending {
    Ending::with_code(PAGE_FAULT, code)
}

fn at(address: u64, mode: Mode, code: Snippet) -> Snippet {
    code.mode(mode).with(|r| (r.rdi, r.rflags) = (address, r.rflags | cpu::RFLAGS_IF))
}

fn load(address: u64, mode: Mode) -> Snippet {
    at(address, mode, snippet!("mov rax, [rdi]"))
}

fn store(address: u64, mode: Mode) -> Snippet {
    at(address, mode, snippet!("mov [rdi], rax")).with(|r| r.rax = RET.into())
}

fn call(address: u64, mode: Mode) -> Snippet {
    at(address, mode, snippet!("call rdi"))
}

fn expect_allowed(label: impl Display, code: Snippet) {
    expect(label, Ending::Finished, code.run().ending());
}

/// Inverts bits of an entry, and flushes the TLB.
fn flip(linear: u64, level: Level, bits: u64) {
    let entry = entry(linear, level);
    write(entry, read::<u64>(entry) ^ bits);
    cpu::invlpg(linear);
}

fn not_present() {
    let page = Page::new();
    let address = page.end() + 0x123;
    for (mode, ring) in [(Mode::Kernel, 0), (Mode::User, U)] {
        expect_fault("a load", page_fault(ring), load(address, mode));
        expect_fault("a store", page_fault(ring | W), store(address, mode));
        cpu::set_cr2(0);
        let after = call(address, mode).run();
        expect("a fetch", page_fault(ring | FETCH), after.ending());
        expect("its RIP", Hex(address), Hex(after.rip));
        expect("CR2", Hex(address), Hex(cpu::cr2()));
    }
    write(entry(address, Level::Table), page.physical | OPEN);
    expect_allowed("a new mapping needs no flush", load(address, Mode::User));
}

fn rights_at_each_level() {
    let Page { linear, physical } = Page::new();
    write(physical, RET);
    for level in Level::ALL {
        flip(linear, level, WRITABLE);
        expect_allowed(format_args!("{level:?} read-only: a load"), load(linear, Mode::User));
        expect_fault("a store", page_fault(P | W | U), store(linear, Mode::User));
        flip(linear, level, WRITABLE | USER);
        expect_allowed(format_args!("{level:?} supervisor: ring 0"), store(linear, Mode::Kernel));
        expect_fault("a load", page_fault(P | U), load(linear, Mode::User));
        expect_allowed("a fetch in ring 0", call(linear, Mode::Kernel));
        expect("a fetch", page_fault(P | U | FETCH), call(linear, Mode::User).run().ending());
        flip(linear, level, USER | NO_EXECUTE);
        expect_allowed(format_args!("{level:?} NX: a store"), store(linear, Mode::User));
        expect("a fetch", page_fault(P | FETCH), call(linear, Mode::Kernel).run().ending());
        flip(linear, level, NO_EXECUTE);
    }
}

fn write_protect() {
    let page = Page::new();
    page.set_flags(PRESENT | USER);
    with_cr0_flipped(CR0_WP, || {
        expect_allowed("ring 0 without CR0.WP", store(page.linear, Mode::Kernel));
        expect_fault("ring 3 all the same", page_fault(P | W | U), store(page.linear, Mode::User));
        store(page.linear, Mode::Kernel).finish();
    });
    expect_fault("ring 0 with CR0.WP", page_fault(P | W), store(page.linear, Mode::Kernel));
}

fn read_modify_write() {
    let page = Page::new();
    page.set_flags(PRESENT | USER);
    write(page.physical, 1u64);
    for (label, code) in [
        ("ADD", snippet!("add qword ptr [rdi], -1")),
        ("XCHG", snippet!("xchg [rdi], rax")),
        ("XADD", snippet!("lock xadd [rdi], rax")),
        ("CMPXCHG, unequal", snippet!("lock cmpxchg [rdi], rcx")),
        ("BTS", snippet!("bts dword ptr [rdi], 0")),
    ] {
        expect_fault(label, page_fault(P | W | U), at(page.linear, Mode::User, code));
        expect_fault("not present", page_fault(W | U), at(page.end(), Mode::User, code));
    }
}

fn reserved_bits() {
    let Page { linear, .. } = Page::new();
    flip(linear, Level::Pml4, LARGE);
    expect_fault("PS in a PML4 entry", page_fault(P | RSVD), load(linear, Mode::Kernel));
    flip(linear, Level::Pml4, LARGE);
    write(entry(linear, Level::Directory), 1 << 13 | LARGE | OPEN);
    cpu::invlpg(linear);
    expect_fault("a misaligned large page", page_fault(P | RSVD), load(linear, Mode::Kernel));
}

fn accessed_and_dirty() {
    let page = Page::new();
    let bits = |level| Hex(read::<u64>(entry(page.linear, level)) & (ACCESSED | DIRTY));
    load(page.linear, Mode::User).finish();
    for level in Level::ALL {
        expect(format_args!("{level:?} after a load"), Hex(ACCESSED), bits(level));
    }
    store(page.linear, Mode::User).finish();
    expect("Table after a store", Hex(ACCESSED | DIRTY), bits(Level::Table));
    expect("Directory after a store", Hex(ACCESSED), bits(Level::Directory));
    page.set_flags(OPEN);
    call(page.linear, Mode::User).finish();
    expect("after a fetch", Hex(ACCESSED), bits(Level::Table));
    page.set_flags(PRESENT | USER | ACCESSED);
    store(page.linear, Mode::User).run();
    expect("after a refused store", Hex(ACCESSED), bits(Level::Table));
}

/// Maps the start of physical memory with one entry at `level`.
fn one_large_page(level: Level) {
    let (region, size) = (unmapped_region(), 1 << level as u32);
    let physical = reserve(1);
    let (frame, linear) = (physical & !(size - 1), region + physical % size);
    let entry = entry(region, level);
    write(entry, frame | LARGE | OPEN);
    store(linear, Mode::User).finish();
    expect("a store arrives", RET.into(), read::<u64>(physical));
    expect("the entry", Hex(frame | LARGE | OPEN | ACCESSED | DIRTY), Hex(read(entry)));
    write(entry, 0u64);
    cpu::invlpg(region + size - 1);
    expect_fault("after INVLPG of its far end", page_fault(U), load(linear, Mode::User));
}

fn large_pages() {
    one_large_page(Level::Directory);
}

fn huge_pages() {
    one_large_page(Level::Pdpt);
}

fn data_across_pages() {
    const VALUE: u64 = 0x8877_6655_4433_2211;
    let first = Page::new();
    let address = first.end() - 3;
    let store = store(address, Mode::User).with(|r| r.rax = VALUE);
    expect_fault("a load into a missing page", page_fault(U), load(address, Mode::User));
    expect("CR2", Hex(first.end()), Hex(cpu::cr2()));
    expect_fault("a store into a missing page", page_fault(W | U), store);
    let sse = at(address, Mode::User, snippet!("pcmpeqb xmm0, xmm0", "movups [rdi], xmm0"));
    expect("an SSE store", page_fault(W | U), sse.run().ending());
    expect("the first page is untouched", Hex(0), Hex(read(first.end() - 8)));

    reserve(1); // So that the two pages are not neighbours in physical memory.
    let second = Page::at(first.end());
    store.finish();
    expect("the second page's part", Hex(VALUE >> 24), Hex(read(second.physical)));
    expect("a load of both", Hex(VALUE), Hex(load(address, Mode::User).finish().rax));
    second.set_flags(PRESENT | USER);
    let add = at(address, Mode::User, snippet!("add [rdi], rdi"));
    expect_fault("ADD into a read-only page", page_fault(P | W | U), add);
    expect("both are untouched", Hex(VALUE), Hex(read(address)));
}

fn code_across_pages() {
    const INC_EBX: [u8; 2] = [0xFF, 0xC3];
    let first = Page::new();
    write(first.end() - 2, INC_EBX);
    let after = call(first.end() - 2, Mode::User).run();
    expect("the last instruction of a page runs", 1, after.rbx);
    expect("and the next faults", Hex(first.end()), Hex(after.rip));

    let second = Page::at(first.end());
    let start = first.end() - 2;
    write(start - 2, INC_EBX);
    write(start, returning(0x0101));
    expect("an instruction in two pages", 0x0101, call_hot(start));
    second.set_flags(OPEN | NO_EXECUTE);
    let after = call(start - 2, Mode::Kernel).run();
    expect("with its tail not executable", page_fault(P | FETCH), after.ending());
    expect("RIP", Hex(start), Hex(after.rip));
    expect("CR2", Hex(second.linear), Hex(cpu::cr2()));
    expect("the instruction before it ran", 1, after.rbx);
    Page::at(second.linear);
    write(start, returning(0x0201));
    expect("with its tail remapped", 0x0201, call_hot(start));
}

fn the_stack_pointer_survives_a_fault() {
    let page = Page::new();
    let on =
        |rsp, code| at(page.end(), Mode::User, code).with(|r| (r.rsp, r.rbp) = (rsp, page.end()));
    expect_fault("PUSH", page_fault(W | U), on(page.linear, snippet!("push rax")));
    expect_fault("CALL", page_fault(W | U), on(page.linear, snippet!("call 99f")));
    expect_fault("ENTER", page_fault(W | U), on(page.linear, snippet!("enter 16, 0")));
    expect_fault("POP", page_fault(U), on(page.end(), snippet!("pop rax")));
    expect_fault("RET", page_fault(U), on(page.end(), snippet!("ret 8")));
    expect_fault(
        "POP to memory",
        page_fault(W | U),
        on(page.linear, snippet!("pop qword ptr [rdi]")),
    );
    expect_fault("LEAVE", page_fault(U), on(page.linear, snippet!("leave")));
}

fn flushing_the_tlb() {
    fn toggle_pge(_: u64) {
        cpu::set_cr4(cpu::cr4() ^ CR4_PGE);
        cpu::set_cr4(cpu::cr4() ^ CR4_PGE);
    }
    for (label, global, flush) in [
        ("INVLPG", 0, cpu::invlpg as fn(u64)),
        ("a write to CR3", 0, |_| cpu::set_cr3(cpu::cr3())),
        ("INVLPG of a global page", GLOBAL, cpu::invlpg),
        ("a change of CR4.PGE", GLOBAL, toggle_pge),
    ] {
        let (page, other) = (Page::new(), allocate(1));
        page.set_flags(OPEN | global);
        write(other, 77u64);
        store(page.linear, Mode::User).finish();
        write(entry(page.linear, Level::Table), other | PRESENT | USER);
        flush(page.linear);
        expect(label, 77, load(page.linear, Mode::User).finish().rax);
        expect_fault("the new rights", page_fault(P | W | U), store(page.linear, Mode::User));
    }
}

/// Direct branches between pages, which a translator would like to chain.
fn remapped_code() {
    const JMP_TO_NEXT_PAGE: [u8; 5] = [0xE9, 0xFB, 0x0F, 0, 0];
    let caller = Page::new();
    write(caller.linear, JMP_TO_NEXT_PAGE);
    for value in [1, 2] {
        write(Page::at(caller.end()).physical, returning(value));
        expect("a jump into a remapped page", value.into(), call_hot(caller.linear));
    }
    map(caller.end(), 0);
    expect(
        "into an unmapped one",
        page_fault(FETCH),
        call(caller.linear, Mode::Kernel).run().ending(),
    );

    const LEA_RAX_RIP_RET: [u8; 8] = [0x48, 0x8D, 0x05, 0, 0, 0, 0, RET];
    let page = Page::new();
    write(page.physical, LEA_RAX_RIP_RET);
    for address in [page.linear, page.physical] {
        expect("one page of code at two addresses", Hex(address + 7), Hex(call_hot(address)));
    }
}

fn switching_address_spaces() {
    let (page, other, own_root, other_root) = (Page::new(), Page::new(), cpu::cr3(), allocate(1));
    write(page.physical, returning(1));
    write(other.physical, returning(2));
    // The other space has the other page's region in place of the first's.
    write(other_root, read::<u64>(own_root));
    let slot = entry(page.linear, Level::Pml4) - own_root;
    write(other_root + slot, read::<u64>(entry(other.linear, Level::Pml4)));
    for (root, value) in [(own_root, 1), (other_root, 2), (own_root, 1), (other_root, 2)] {
        cpu::set_cr3(root);
        expect("code", value, call_hot(page.linear));
        expect("data", value, read::<u8>(page.linear + 1).into());
    }
    cpu::set_cr3(own_root);
}

fn a_loop_runs_off_its_page() {
    const CARRY: u64 = 1;
    const { assert!(HOT < PAGE_SIZE) };
    let page = Page::new();
    let code = snippet!("2: inc rbx", "stc", "mov [rdi], bl", "clc", "inc rdi", "jmp 2b");
    let after = at(page.end() - HOT, Mode::User, code).run();
    expect("the store past the end", page_fault(W | U), after.ending());
    expect("laps begun", HOT + 1, after.rbx);
    expect("the last store", HOT % 256, memory::read::<u8>(page.end() - 1).into());
    expect("a flag that the next instruction overwrites", CARRY, after.rflags & CARRY);
}
