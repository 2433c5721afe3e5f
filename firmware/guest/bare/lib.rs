//! The runtime of the bare-metal guests.
#![no_std]

#[path = "../builtins.rs"]
mod builtins;

core::arch::global_asm!(
    ".pushsection .multiboot, \"ax\"",
    ".long 0x1BADB002, 0, -0x1BADB002",
    ".code32",
    ".globl multiboot_entry",
    "multiboot_entry: mov eax, 1",
    "out 0xF4, eax",
    ".code64",
    ".popsection",
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
