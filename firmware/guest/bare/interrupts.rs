//! The IDT, which all processors share.
//!
//! An exception or interrupt goes to the closure that [`with_handler`] set for its vector. Without
//! one it ends the running [`Snippet`](crate::Snippet), and outside a snippet it is a panic.

use core::mem::offset_of;
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use crate::cpu::{self, TablePointer};
use crate::segments::{self, Stack};
use crate::{Ending, memory};

pub const DIVIDE_ERROR: u8 = 0;
pub const DEBUG: u8 = 1;
pub const NMI: u8 = 2;
pub const BREAKPOINT: u8 = 3;
pub const OVERFLOW: u8 = 4;
pub const BOUND_RANGE: u8 = 5;
pub const INVALID_OPCODE: u8 = 6;
pub const DEVICE_NOT_AVAILABLE: u8 = 7;
pub const DOUBLE_FAULT: u8 = 8;
pub const SEGMENT_NOT_PRESENT: u8 = 11;
pub const STACK_FAULT: u8 = 12;
pub const GENERAL_PROTECTION: u8 = 13;
pub const PAGE_FAULT: u8 = 14;
pub const X87_ERROR: u8 = 16;
pub const ALIGNMENT_CHECK: u8 = 17;
pub const SIMD_ERROR: u8 = 19;
pub const FIRST_INTERRUPT: u8 = 32;

const VECTORS: usize = 256;
const STUB_SIZE: u64 = 32;
const GATE_SIZE: u64 = 16;

/// The registers of interrupted code.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Frame {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub vector: u64,
    /// Zero where the processor pushes none.
    pub error_code: u64,
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    pub rsp: u64,
    pub ss: u64,
}

impl Frame {
    pub fn set_wrmsr_operands(&mut self, msr: u32, value: u64) {
        (self.rcx, self.rdx, self.rax) = (msr.into(), value >> 32, value & 0xFFFF_FFFF);
    }

    pub(crate) fn event(&self) -> Ending {
        Ending::Event { vector: self.vector as u8, error_code: self.error_code as u32 }
    }
}

type Handler<'a> = &'a (dyn Fn(&mut Frame) + Sync);

static HANDLERS: [AtomicPtr<Handler>; VECTORS] =
    [const { AtomicPtr::new(ptr::null_mut()) }; VECTORS];
static IDT: AtomicU64 = AtomicU64::new(0);

core::arch::global_asm!(
    include_str!("interrupts.s"),
    stub_size = const STUB_SIZE,
    frame_size = const size_of::<Frame>(),
    frame_vector = const offset_of!(Frame, vector),
    waiting_rsp = const offset_of!(segments::Processor, waiting_rsp),
    kernel_code = const segments::KERNEL_CODE,
    kernel_data = const segments::KERNEL_DATA,
    rflags_fixed = const cpu::RFLAGS_FIXED,
    handlers = sym HANDLERS,
    dispatch = sym dispatch,
);

unsafe extern "C" {
    static interrupt_stubs: u8;
    /// Resumes `frame` until an event that has no handler, and stores that event's frame.
    pub(crate) safe fn run_frame(frame: &mut Frame);
}

extern "C" fn dispatch(frame: &mut Frame) {
    // SAFETY: `with_handler` takes its pointer out of the table before the closure goes away.
    match unsafe { HANDLERS[frame.vector as usize].load(SeqCst).as_ref() } {
        Some(handler) => handler(frame),
        None => panic!("unexpected {}, CR2 {:#x}: {frame:x?}", frame.event(), cpu::cr2()),
    }
}

/// Runs `body` with `handler` serving `vector`. The handler sends its own EOI.
pub fn with_handler<T>(
    vector: u8,
    handler: impl Fn(&mut Frame) + Sync,
    body: impl FnOnce() -> T,
) -> T {
    let mut handler: Handler = &handler;
    let slot = &HANDLERS[usize::from(vector)];
    let previous = slot.swap((&raw mut handler).cast(), SeqCst);
    let result = body();
    slot.store(previous, SeqCst);
    result
}

/// An entry of the IDT.
#[derive(Clone, Copy)]
pub struct Gate {
    pub entry: u64,
    pub stack: Stack,
    pub dpl: u8,
    /// A trap gate leaves IF alone.
    pub trap: bool,
    pub present: bool,
}

impl Gate {
    fn standard(vector: u8) -> Self {
        let stack = match vector {
            NMI => Stack::Nmi,
            FIRST_INTERRUPT.. => Stack::Interrupt,
            _ => Stack::Exception,
        };
        let entry = &raw const interrupt_stubs as u64 + STUB_SIZE * u64::from(vector);
        Self { entry, stack, dpl: 0, trap: false, present: true }
    }

    fn install(self, vector: u8) {
        let kind = if self.trap { 0xF } else { 0xE };
        let low = self.entry & 0xFFFF
            | u64::from(segments::KERNEL_CODE) << 16
            | (self.stack as u64) << 32
            | kind << 40
            | u64::from(self.dpl) << 45
            | u64::from(self.present) << 47
            | (self.entry >> 16) << 48;
        memory::write(IDT.load(Relaxed) + GATE_SIZE * u64::from(vector), [low, self.entry >> 32]);
    }
}

/// Runs `body` with the gate of `vector` as `change` leaves it.
pub fn with_gate<T>(vector: u8, change: impl FnOnce(&mut Gate), body: impl FnOnce() -> T) -> T {
    let mut gate = Gate::standard(vector);
    change(&mut gate);
    gate.install(vector);
    let result = body();
    Gate::standard(vector).install(vector);
    result
}

pub(crate) fn init() {
    IDT.store(memory::reserve(1), Relaxed);
    for vector in 0..=u8::MAX {
        Gate::standard(vector).install(vector);
    }
}

/// The operand of LIDT for the runtime's IDT.
pub fn table() -> TablePointer {
    TablePointer { limit: VECTORS as u16 * GATE_SIZE as u16 - 1, base: IDT.load(Relaxed) }
}
