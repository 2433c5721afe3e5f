//! Code with labels for gdb to stop at. Its one argument names what to run.
#![no_std]
#![no_main]

use core::sync::atomic::AtomicU64;

use bare::cpu::write_msr;
use bare::pmu::{self, Pmu};
use bare::{memory, println, smp};

const LAPS: u64 = 100;

#[unsafe(no_mangle)]
static CELL: AtomicU64 = AtomicU64::new(0);

core::arch::global_asm!(
    ".globl sum, sum_ready, laps, lap, after_store, after_load",
    "sum:        xor eax, eax",
    "            pxor xmm3, xmm3",
    "            fldz",
    "sum_ready:  add rax, [rip + CELL]",
    "            movq rdx, xmm3",
    "            add rax, rdx",
    "            fistp qword ptr [rip + CELL]",
    "            add rax, [rip + CELL]",
    "            ret",
    "laps:       nop",
    "lap:        mov [rip + CELL], rdi",
    "after_store: mov rax, [rip + CELL]",
    "after_load: pause",
    "            dec rdi",
    "            jnz lap",
    "            ret",
);

unsafe extern "C" {
    /// RAX + CELL + XMM3 + ST0 as they are at `sum_ready`, where all are 0.
    safe fn sum() -> u8;
    /// Stores each number from `count` down to 1 in CELL, and loads it.
    safe fn laps(count: u64);
}

#[unsafe(no_mangle)]
fn bare_main() -> ! {
    match bare::arguments().next() {
        Some("sum") => bare::exit(sum()),
        Some("laps") => counted_laps(),
        Some("traced_laps") => traced_laps(),
        Some("two_processors") => smp::run_on(1, counted_laps, counted_laps),
        _ => panic!("nothing to run"),
    }
    bare::exit(0)
}

fn counted_laps() {
    let pmu = Pmu::detect();
    pmu.reset();
    pmu.select(0, pmu::INSTRUCTIONS | pmu::OS | pmu::EN);
    laps(LAPS);
    println!("counted {}", pmu.read(0));
}

/// With Processor Trace of ring 0, to one page.
fn traced_laps() {
    const RTIT_CTL: u32 = 0x570;
    write_msr(0x560, memory::allocate(1));
    write_msr(0x561, memory::PAGE_SIZE - 1);
    write_msr(RTIT_CTL, 0x2005);
    laps(LAPS);
    write_msr(RTIT_CTL, 0);
}
