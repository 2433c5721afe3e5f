//! The processor's system behaviour. Expected values are those on which Intel's and AMD's manuals
//! agree.
#![no_std]
#![no_main]

mod compatibility;
mod debug;
mod delivery;
mod exceptions;
mod interrupts;
mod modified_code;
mod paging;
mod shadow;
mod smp;
mod strings;
mod tables;

use core::fmt::Display;

use bare::cpu::{self, RFLAGS_RF};
use bare::interrupts::Frame;
use bare::memory::{self, OPEN};
use bare::pmu::{CMASK_SHIFT, EN, INSTRUCTIONS, INV, OS, Pmu, USR};
use bare::{Ending, Snippet, expect};

bare::suite! {
    title: "System behaviour of the processor",
    before_each: arm_if_asked,
    groups: [
        exceptions, delivery, paging, strings, interrupts, debug, shadow, modified_code,
        compatibility, smp, tables,
    ],
}

/// With the argument `counter=armed`, counts what no host can, and so keeps the machine off KVM.
fn arm_if_asked() {
    if bare::arguments().any(|word| word == "counter=armed") {
        Pmu::detect().select(0, INSTRUCTIONS | 1 << CMASK_SHIFT | INV | OS | USR | EN);
    }
}

/// Enough laps of a loop for the software CPU to translate it.
const HOT: u64 = 3000;
const NON_CANONICAL: u64 = 1 << 47;
const RET: u8 = 0xC3;

/// Checks that the first instruction of `code` raises `fault`, and changes no register.
fn expect_fault(label: impl Display, fault: Ending, code: Snippet) {
    let after = code.run();
    expect(&label, fault, after.ending());
    let registers = Frame { vector: 0, error_code: 0, rflags: after.rflags & !RFLAGS_RF, ..*after };
    expect(format_args!("{label}: nothing changed"), true, registers == *code);
}

/// Runs `body` with some bits of CR0 inverted.
fn with_cr0_flipped<T>(bits: u64, body: impl FnOnce() -> T) -> T {
    let cr0 = cpu::cr0();
    cpu::set_cr0(cr0 ^ bits);
    let result = body();
    cpu::set_cr0(cr0);
    result
}

/// A new page with nothing mapped around it.
#[derive(Clone, Copy)]
struct Page {
    linear: u64,
    physical: u64,
}

impl Page {
    fn new() -> Self {
        Self::at(memory::unmapped_region() + memory::PAGE_SIZE)
    }

    fn at(linear: u64) -> Self {
        let page = Self { linear, physical: memory::allocate(1) };
        page.set_flags(OPEN);
        page
    }

    fn set_flags(self, flags: u64) {
        memory::map(self.linear, self.physical | flags);
    }

    /// The linear address of the page after this one.
    fn end(self) -> u64 {
        self.linear + memory::PAGE_SIZE
    }
}

/// The code of a function that returns `value` in EAX. The value starts at its second byte.
fn returning(value: u32) -> [u8; 6] {
    let [a, b, c, d] = value.to_le_bytes();
    [0xB8, a, b, c, d, RET]
}

/// Calls `function` until it is hot, and gives the average of what it returned.
fn call_hot(function: u64) -> u64 {
    let calls = bare::snippet!("2: call rdi", "add rbx, rax", "dec ecx", "jnz 2b");
    let total = calls.with(|r| (r.rdi, r.rcx) = (function, HOT)).finish().rbx;
    assert!(total.is_multiple_of(HOT), "the function's result changed between calls");
    total / HOT
}
