//! Each processor's GDT, TSS and stacks. The selectors suit SYSCALL and SYSRET.

use crate::cpu::{self, TablePointer};
use crate::memory;

pub const KERNEL_CODE_32: u16 = 0x08;
pub const KERNEL_CODE: u16 = 0x10;
pub const KERNEL_DATA: u16 = 0x18;
pub const USER_CODE_32: u16 = 0x20 | 3;
pub const USER_DATA: u16 = 0x28 | 3;
pub const USER_CODE: u16 = 0x30 | 3;
/// A slot for tests to fill with [`set_spare`].
pub const SPARE: u16 = 0x38;
pub const TSS: u16 = 0x40;

pub(crate) static BOOT_GDT: [u64; 8] = [
    0,
    0x00CF_9B00_0000_FFFF,
    0x00AF_9B00_0000_FFFF,
    0x00CF_9300_0000_FFFF,
    0x00CF_FB00_0000_FFFF,
    0x00CF_F300_0000_FFFF,
    0x00AF_FB00_0000_FFFF,
    0,
];

const PRESENT_AVAILABLE_TSS: u64 = 0x89;

/// The stack that a gate switches to: its IST field.
///
/// `core` is compiled to use the red zone, so Rust code is never interrupted on its own stack.
#[derive(Clone, Copy)]
pub enum Stack {
    Current,
    Exception,
    Nmi,
    Interrupt,
}

#[repr(C, packed(4))]
#[derive(Default)]
struct TaskState {
    reserved_0: u32,
    rsp: [u64; 3],
    reserved_1: u64,
    ist: [u64; 7],
    reserved_2: [u16; 5],
    io_map_base: u16,
}

/// What belongs to one processor. The GDT comes first, so that SGDT finds the rest.
#[repr(C)]
pub(crate) struct Processor {
    gdt: [u64; 8],
    tss_descriptor: [u64; 2],
    tss: TaskState,
    /// The stack pointer of the code that waits for a snippet to end, or 0.
    pub waiting_rsp: u64,
    snippet_stack: u64,
}

/// Gives this processor its own tables.
pub(crate) fn load() {
    let base = memory::reserve(1);
    let tss_offset = core::mem::offset_of!(Processor, tss) as u64;
    let (tss, tss_size) = (base + tss_offset, size_of::<TaskState>() as u64);
    let low = (tss_size - 1) | (tss & 0xFF_FFFF) << 16 | PRESENT_AVAILABLE_TSS << 40;
    let stack = memory::allocate_stack;
    let processor = Processor {
        gdt: BOOT_GDT,
        tss_descriptor: [low | (tss >> 24) << 56, 0],
        tss: TaskState {
            rsp: [stack(), 0, 0],
            ist: [stack(), stack(), stack(), 0, 0, 0, 0],
            io_map_base: tss_size as u16,
            ..TaskState::default()
        },
        waiting_rsp: 0,
        snippet_stack: stack(),
    };
    // SAFETY: the page is new, and larger than the structure.
    unsafe { (base as *mut Processor).write(processor) };
    cpu::set_gdt(TablePointer { limit: tss_offset as u16 - 1, base });
    cpu::set_task_register(TSS);
    cpu::write_msr(cpu::IA32_STAR, u64::from(USER_CODE_32) << 48 | u64::from(KERNEL_CODE) << 32);
}

pub(crate) fn snippet_stack() -> u64 {
    memory::read(cpu::gdt().base + core::mem::offset_of!(Processor, snippet_stack) as u64)
}

/// Sets the descriptor that [`SPARE`] selects on this processor, and returns its address.
pub fn set_spare(descriptor: u64) -> u64 {
    let address = cpu::gdt().base + u64::from(SPARE);
    memory::write(address, descriptor);
    address
}
