//! REP string instructions that stop part of the way.

use bare::interrupts::PAGE_FAULT;
use bare::memory::{self, PAGE_SIZE};
use bare::{Ending, Hex, Mode, cpu, expect, snippet};

use crate::Page;

bare::tests![
    a_fault_keeps_the_progress,
    backwards,
    an_element_across_pages,
    compare_resumes,
    overlapping_copies,
    a_count_of_zero,
    address_size,
];

const USER_READ: Ending = Ending::with_code(PAGE_FAULT, 4);
const USER_WRITE: Ending = Ending::with_code(PAGE_FAULT, 6);
const RFLAGS_ZF: u64 = 1 << 6;
const RFLAGS_DF: u64 = 1 << 10;

/// A page that starts with the bytes 0 to 255.
fn numbered() -> u64 {
    let page = memory::allocate(1);
    (0..=u8::MAX).for_each(|byte| memory::write(page + u64::from(byte), byte));
    page
}

fn byte(address: u64) -> u64 {
    memory::read::<u8>(address).into()
}

fn a_fault_keeps_the_progress() {
    let (source, page) = (numbered(), Page::new());
    let copy = snippet!("rep movsb").mode(Mode::User);
    let stopped = copy.with(|r| (r.rsi, r.rdi, r.rcx) = (source, page.end() - 100, 250)).run();
    expect("REP MOVSB into a missing page", USER_WRITE, stopped.ending());
    expect("RIP", Hex(stopped.start), Hex(stopped.rip));
    expect("RCX", 150, stopped.rcx);
    expect("RSI", Hex(source + 100), Hex(stopped.rsi));
    expect("RDI", Hex(page.end()), Hex(stopped.rdi));
    expect("the last byte copied", 99, byte(page.end() - 1));
    Page::at(page.end());
    expect("RCX after resuming", 0, stopped.finish().rcx);
    expect("the last byte", 249, byte(page.end() + 149));
    expect("the byte after", 0, byte(page.end() + 150));
}

fn backwards() {
    let page = Page::new();
    let fill = snippet!("rep stosq").mode(Mode::User).with(|r| r.rflags |= RFLAGS_DF);
    let stopped = fill.with(|r| (r.rax, r.rdi, r.rcx) = (7, page.linear + 80, 30)).run();
    expect("REP STOSQ down into a missing page", USER_WRITE, stopped.ending());
    expect("RCX", 19, stopped.rcx);
    expect("CR2", Hex(page.linear - 8), Hex(cpu::cr2()));
    expect("the lowest element", 7, memory::read(page.linear));
}

fn an_element_across_pages() {
    let page = Page::new();
    let fill = snippet!("rep stosq").mode(Mode::User);
    let stopped = fill.with(|r| (r.rax, r.rdi, r.rcx) = (!0, page.end() - 20, 5)).run();
    expect("RCX", 3, stopped.rcx);
    expect("CR2", Hex(page.end()), Hex(cpu::cr2()));
    expect(
        "the element that faults is not begun",
        Hex(0xFFFF_FFFF),
        Hex(memory::read(page.end() - 8)),
    );
}

fn compare_resumes() {
    let (zeros, page) = (memory::allocate(1), Page::new());
    let compare = snippet!("repe cmpsb").mode(Mode::User);
    let stopped = compare.with(|r| (r.rsi, r.rdi, r.rcx) = (zeros, page.end() - 40, 100)).run();
    expect("REPE CMPSB into a missing page", USER_READ, stopped.ending());
    expect("RCX", 60, stopped.rcx);
    memory::write(Page::at(page.end()).physical + 9, 1u8);
    let after = stopped.finish();
    expect("RCX past the difference", 50, after.rcx);
    expect("ZF", 0, after.rflags & RFLAGS_ZF);
}

fn overlapping_copies() {
    let page = numbered();
    snippet!("rep movsb").with(|r| (r.rsi, r.rdi, r.rcx) = (page + 1, page + 4, 200)).finish();
    expect(
        "forwards by 3 repeats 3 bytes",
        Hex(0x0201_0302_0103_0201),
        Hex(memory::read(page + 190)),
    );
    let page = numbered();
    let down = snippet!("rep movsb").with(|r| r.rflags |= RFLAGS_DF);
    down.with(|r| (r.rsi, r.rdi, r.rcx) = (page + 200, page + 199, 200)).finish();
    expect("backwards by 1 repeats the top byte", 200, byte(page));
}

fn a_count_of_zero() {
    let nowhere = memory::unmapped_region();
    let code = snippet!("rep movsb", "repe cmpsb", "repne scasb", "rep lodsb");
    let after =
        code.with(|r| (r.rsi, r.rdi, r.rflags) = (nowhere, nowhere, r.rflags | RFLAGS_ZF)).run();
    expect("touches no memory", Ending::Finished, after.ending());
    expect("and keeps the flags", RFLAGS_ZF, after.rflags & RFLAGS_ZF);
}

fn address_size() {
    const UPPER: u64 = 0xABCD << 32;
    let page = memory::allocate(1);
    let fill = snippet!(".byte 0x67", "rep stosb");
    let after =
        fill.with(|r| (r.rax, r.rdi, r.rcx) = (1, UPPER | page, UPPER | PAGE_SIZE)).finish();
    expect("ECX is the count", Hex(0), Hex(after.rcx));
    expect("EDI is the address", Hex(page + PAGE_SIZE), Hex(after.rdi));
    expect("the last byte", 1, byte(page + PAGE_SIZE - 1));
}
