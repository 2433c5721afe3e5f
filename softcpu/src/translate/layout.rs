//! Where translated code finds things: host registers, and displacements from R15 into the core.

use std::mem::offset_of;

use x86::{Linear, Segment, Sreg};

use super::section::Section;
use crate::arch::RIP;
use crate::arithmetic::Totals;
use crate::core::Core;
use crate::memory::TableLayout;
use crate::retired::{Access, Branch};

/// The part of a core that only translated code uses.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Frame {
    pub(super) tally: [u16; 8],
    pub(super) tsc_at_slice_end: u64,
    /// The host's stack pointer with an empty shadow stack.
    shadow_base: usize,
    /// The linear address of the running region's page. The code itself holds only offsets.
    pub(super) page: Linear,
    pub(super) targets: usize,
    /// The host's stack pointer with a full shadow stack.
    shadow_limit: usize,
    /// Kept while branches are traced: the time-stamp counter when the tally was last charged.
    pub(super) tsc: u64,
    /// A copy of the TLB's entry for the page of the last stack access.
    stack_page: u64,
    stack_physical: u64,
    stack_host: usize,
    /// The offsets in that page below which a stack access may start: 0, or nearly a page.
    stack_readable: u64,
    stack_writable: u64,
    scratch: u64,
    /// Where the running region's first record of each kind goes.
    next_branch: usize,
    next_access: usize,
    /// Bits of [`ready`]. With any, the host's MXCSR is the guest's and masks every exception.
    vector_ready: u8,
    /// The size of the access that missed the TLB.
    pub(super) miss_size: u8,
    /// The region that missed has upper halves in use.
    miss_is_wide: bool,
    /// The most accesses that translated code may add to the trace unchecked.
    access_room: u32,
}

/// What the guest has enabled.
pub(super) mod ready {
    pub const SSE: u8 = 1 << 0;
    /// Never without SSE.
    pub const AVX: u8 = 1 << 1;
}

impl Core {
    /// Makes room for the records of so many cycles.
    pub(super) fn open_trace(&mut self, cycles: usize) {
        let branches = &mut self.records.trace.branches;
        branches.reserve(cycles);
        self.frame.next_branch = branches.spare_capacity_mut().as_mut_ptr().expose_provenance();
        self.frame.access_room = 2 * cycles as u32;
        self.reopen_accesses();
    }

    /// Makes that room again, after the interpreter has added accesses.
    pub(super) fn reopen_accesses(&mut self) {
        let accesses = &mut self.records.trace.accesses;
        accesses.reserve(self.frame.access_room as usize);
        self.frame.next_access = accesses.spare_capacity_mut().as_mut_ptr().expose_provenance();
    }

    /// # Safety
    ///
    /// Since [`Self::open_trace`], whole records must have been written up to the frame's pointers.
    pub(super) unsafe fn close_trace(&mut self) {
        let trace = &mut self.records.trace;
        let branches = self.frame.next_branch - trace.branches.as_ptr().addr();
        let accesses = self.frame.next_access - trace.accesses.as_ptr().addr();
        // SAFETY: the caller's promise.
        unsafe {
            trace.branches.set_len(branches / size_of::<Branch>());
            trace.accesses.set_len(accesses / size_of::<Access>());
        }
    }
}

/// The most bytes that one check of the stack covers.
pub(super) const MAX_STACK_ACCESS: usize = 64;

pub(super) const RAX: u8 = 0;
pub(super) const R11: u8 = 11;
pub(super) const SCRATCH_VECTOR: u8 = 14;
pub(super) const GUEST_RAX: u8 = 9;
pub(super) const GUEST_RSP: u8 = 10;

/// The host register of each guest register. The four rarest stay in the core.
pub(super) const HOST_REGISTERS: [Option<u8>; 16] = {
    let mut map = [None; 16];
    let mut guest = 0;
    while guest < 16 {
        map[guest as usize] = match guest {
            0 => Some(GUEST_RAX),
            4 => Some(GUEST_RSP),
            9 | 10 | 11 | 15 => None,
            same => Some(same),
        };
        guest += 1;
    }
    map
};

/// R15 points this far into the core, so that one-byte displacements reach the busiest fields.
pub(super) const BIAS: i32 = offset_of!(Core, arch.regs) as i32;

const fn far(offset: usize) -> i32 {
    offset as i32 - BIAS
}

const fn near(offset: usize) -> i8 {
    assert!(far(offset) as i8 as i32 == far(offset));
    far(offset) as i8
}

pub(super) const STATUS: i8 = near(offset_of!(Core, arch.status));
pub(super) const RFLAGS: i8 = near(offset_of!(Core, arch.rflags));
pub(super) const PAGE: i8 = near(offset_of!(Core, frame.page));
pub(super) const TARGETS: i8 = near(offset_of!(Core, frame.targets));
pub(super) const SHADOW_BASE: i32 = far(offset_of!(Core, frame.shadow_base));
pub(super) const SHADOW_LIMIT: i8 = near(offset_of!(Core, frame.shadow_limit));
pub(super) const STACK_PAGE: i8 = near(offset_of!(Core, frame.stack_page));
pub(super) const STACK_PHYSICAL: i8 = near(offset_of!(Core, frame.stack_physical));
pub(super) const STACK_HOST: i8 = near(offset_of!(Core, frame.stack_host));
pub(super) const STACK_READABLE: i8 = near(offset_of!(Core, frame.stack_readable));
pub(super) const STACK_WRITABLE: i8 = near(offset_of!(Core, frame.stack_writable));
pub(super) const SCRATCH: i8 = near(offset_of!(Core, frame.scratch));
pub(super) const NEXT_BRANCH: i8 = near(offset_of!(Core, frame.next_branch));
pub(super) const NEXT_ACCESS: i8 = near(offset_of!(Core, frame.next_access));
pub(super) const VECTOR_READY: i8 = near(offset_of!(Core, frame.vector_ready));
pub(super) const MISS_SIZE: i8 = near(offset_of!(Core, frame.miss_size));
pub(super) const MISS_IS_WIDE: i8 = near(offset_of!(Core, frame.miss_is_wide));
pub(super) const TSC_AT_SLICE_END: i32 = far(offset_of!(Core, frame.tsc_at_slice_end));
pub(super) const GUEST_RIP: i32 = far(offset_of!(Core, arch.regs) + 8 * RIP);
pub(super) const TSC: i8 = near(offset_of!(Core, frame.tsc));
pub(super) const TALLY: i32 = far(offset_of!(Core, frame.tally));
pub(super) const CR0: i32 = far(offset_of!(Core, arch.sys.cr0));
pub(super) const CR4: i32 = far(offset_of!(Core, arch.sys.cr4));
pub(super) const XCR0: i32 = far(offset_of!(Core, arch.sys.xcr0));
pub(super) const TSC_AUX: i32 = far(offset_of!(Core, arch.sys.tsc_aux));
pub(super) const MXCSR: i32 = far(offset_of!(Core, arch.fpu.0.mxcsr));
pub(super) const INTERRUPT_WINDOW: i32 = far(offset_of!(Core, run.limits.interrupt_window));

const _: () = assert!(offset_of!(Frame, stack_page).is_multiple_of(16), "SSE loads it");

/// A general register.
pub(super) const fn register(number: u8) -> i8 {
    near(offset_of!(Core, arch.regs) + 8 * number as usize)
}

pub(super) const fn xmm(number: u8) -> i32 {
    far(offset_of!(Core, arch.fpu.0.ymm) + 32 * number as usize)
}

pub(super) const fn arithmetic_total(user: bool, class: u8) -> i32 {
    far(offset_of!(Core, records.arithmetic) + Totals::offset(user, class))
}

pub(super) const fn segment_base(register: Sreg) -> i32 {
    let segment = offset_of!(Core, arch.sys.segments) + size_of::<Segment>() * register as usize;
    far(segment + offset_of!(Segment, base))
}

/// The first entry of one of the TLB's tables.
#[derive(Clone, Copy)]
pub(super) struct TlbPlace {
    entries: i32,
    /// Turns an address shifted right by [`Self::SHIFT`] into the offset of its entry.
    pub mask: i32,
}

impl TlbPlace {
    pub const SHIFT: i8 = 12 - TableLayout::ENTRY_SIZE.ilog2() as i8;

    fn new(TableLayout { offset, slots }: TableLayout) -> Self {
        let entries = far(offset_of!(Core, tlb) + offset);
        Self { entries, mask: ((slots - 1) * TableLayout::ENTRY_SIZE) as i32 }
    }

    pub fn data(user: bool) -> Self {
        Self::new(TableLayout::data(user))
    }

    pub fn code(user: bool) -> Self {
        Self::new(TableLayout::code(user))
    }

    /// Finds the entry for the linear address in R11. Leaves the entry's offset in RAX, and the
    /// address less the entry's tag in R11.
    pub fn look_up(self, code: &mut Section, write: bool) {
        if is_x86_feature_detected!("bmi2") {
            const { assert!(Self::SHIFT == 7) };
            emit!(code ; rorx eax, r11d, BYTE 7);
        } else {
            emit!(code ; mov eax, r11d ; shr eax, Self::SHIFT);
        }
        emit!(code ; and eax, self.mask ; sub r11, [r15 + rax + self.tag(write)]);
    }

    pub fn tag(self, write: bool) -> i32 {
        self.entries + if write { TableLayout::WRITE_TAG } else { TableLayout::TAG } as i32
    }

    pub fn host(self) -> i32 {
        self.entries + TableLayout::HOST as i32
    }

    pub fn physical(self) -> i32 {
        self.entries + TableLayout::PHYSICAL as i32
    }
}
