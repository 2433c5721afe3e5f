//! The beginning and the end of a run.

use core::ffi::CStr;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{cpu, interrupts, memory, segments, smp};

const EXIT_PORT: u16 = 0xF4;

core::arch::global_asm!(
    include_str!("boot.s"),
    efer = const cpu::IA32_EFER,
    kernel_code = const segments::KERNEL_CODE,
    kernel_code_32 = const segments::KERNEL_CODE_32,
    kernel_data = const segments::KERNEL_DATA,
    user_data = const segments::USER_DATA,
    gdt = sym segments::BOOT_GDT,
    gdt_limit = const size_of_val(&segments::BOOT_GDT) - 1,
    stack_size = const memory::STACK_SIZE,
    start_up_stack = sym smp::START_UP_STACK,
    first_processor = sym first_processor,
    other_processor = sym smp::other_processor,
);

/// The start of the Multiboot information structure.
#[repr(C)]
struct MultibootInfo {
    flags: u32,
    mem_lower: u32,
    mem_upper: u32,
    boot_device: u32,
    cmdline: u32,
}

const HAS_CMDLINE: u32 = 1 << 2;

static COMMAND_LINE: AtomicU32 = AtomicU32::new(0);

unsafe extern "Rust" {
    /// Defined by [`suite!`](crate::suite).
    safe fn bare_main() -> !;
}

extern "C" fn first_processor(info: &MultibootInfo) -> ! {
    if info.flags & HAS_CMDLINE != 0 {
        COMMAND_LINE.store(info.cmdline, Relaxed);
    }
    memory::init(u64::from(info.mem_upper) << 10, info.cmdline.into());
    interrupts::init();
    smp::init_processor();
    bare_main()
}

/// The words of the command line, after the kernel's own name.
pub fn arguments() -> impl Iterator<Item = &'static str> + Clone {
    let text = match COMMAND_LINE.load(Relaxed) {
        0 => c"",
        // SAFETY: the loader put a C string there, and `memory` does not hand its pages out.
        address => unsafe { CStr::from_ptr(address as *const _) },
    };
    text.to_str().expect("the command line is not UTF-8").split_ascii_whitespace().skip(1)
}

/// Ends the machine, with `status` as vmm's exit status.
pub fn exit(status: u8) -> ! {
    cpu::write_port_32(EXIT_PORT, status.into());
    loop {
        cpu::wait_for_interrupt();
    }
}
