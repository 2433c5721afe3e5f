//! The runtime of the bare-metal guests: the self-test, and the test kernels in `guest-tests`.
//!
//! It takes a Multiboot start to long mode, with the first 4 GiB mapped one to one for both rings,
//! and runs the program's [`suite!`]. A test runs a [`snippet!`] of assembly and compares what
//! happened with what should have, through [`expect`].
//!
//! Tests exist to misuse the machine, so privileged operations are not marked `unsafe` here. A test
//! that damages its own kernel ends in a panic or a triple fault, and so fails.
#![no_std]

pub mod apic;
mod boot;
#[path = "../builtins.rs"]
mod builtins;
pub mod console;
pub mod cpu;
pub mod interrupts;
pub mod memory;
pub mod pmu;
pub mod segments;
pub mod smp;
mod snippet;
mod suite;
pub mod timer;

pub use boot::{arguments, exit};
pub use snippet::{Ending, Mode, Snippet, try_read_msr, try_write_msr};
pub use suite::{
    Group, Hex, Test, Value, expect, expect_count, expect_within, is_exact, run_suite, skip,
};

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    println!("\nthe test kernel {info}");
    exit(1)
}
