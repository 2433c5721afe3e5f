//! Where translated code finds things: host registers, and displacements from R15 into the core.

use std::mem::offset_of;

use x86::{Linear, PAGE_SIZE, Physical, Segment, Sreg};

use super::memory::MAX_ACCESS;
use super::section::Section;
use super::x87;
use crate::arithmetic::Totals;
use crate::blocks::CodePage;
use crate::core::Core;
use crate::legs::Leg;
use crate::memory::TableLayout;
use crate::observe::Piece;
use crate::retired::{Access, Branch, Trace};

/// The part of a core that only translated code uses. One-byte displacements reach all but its
/// first five fields.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Frame {
    pub(super) tally: [u64; 2],
    /// Where the next mark goes.
    pub(super) next_mark: usize,
    half_vector: [u64; 2],
    /// Stands in for the bytes of an access across two pages whose frames do not adjoin.
    pub(super) bounce: Bounce,
    pub(super) x87_image: x87::Image,
    /// The guest's registers that have no host register.
    spilled: [u64; SPILLED.len()],
    /// The operands of a flags' recipe whose registers have changed since.
    stash: [u64; 2],
    /// Guest registers that have lent their host register to one instruction.
    displaced: [u64; 3],
    /// A register whose high byte is an operand.
    high_byte: u64,
    scratch: u64,
    /// What `LAHF; SETO AL` leaves in EAX.
    status: u32,
    /// Bits of [`ready`]. With any, the host's MXCSR is the guest's.
    vector_ready: u8,
    pub(super) x87_place: x87::Place,
    /// The size of the access that missed the TLB, perhaps with [`WIDE_MISS`].
    pub(super) miss_size: u8,
    pub(super) miss_address: Linear,
    pub(super) targets: usize,
    /// Where the canonical addresses of the current ring's usual half end, or begin.
    pub(super) canonical_bound: u64,
    /// The host's stack pointer with an empty shadow stack, and at the last stop.
    pub(super) shadow_base: usize,
    pub(super) shadow_top: usize,
    pub(super) tsc_at_slice_end: u64,
    /// Kept while branches are traced: the time-stamp counter when the tally was last charged.
    /// For legs, it is less its base.
    pub(super) tsc: u64,
    /// Where the running region's first record of each kind goes.
    next_branch: usize,
    next_access: usize,
    next_piece: usize,
    /// The most accesses that translated code may add to the trace unchecked.
    access_room: u32,
}

#[repr(transparent)]
pub(super) struct Bounce(pub [u8; MAX_ACCESS]);

impl Default for Bounce {
    fn default() -> Self {
        Self([0; _])
    }
}

/// The region that missed has upper halves in use.
pub(super) const WIDE_MISS: u8 = 1 << 7;

/// What the guest has enabled.
pub(super) mod ready {
    pub const SSE: u8 = 1 << 0;
    /// Never without SSE.
    pub const AVX: u8 = 1 << 1;
    /// An inexact result changes nothing in MXCSR, and is rounded to nearest.
    pub const INEXACT: u8 = 1 << 2;
}

impl Core {
    /// Makes room for the records of so many cycles.
    pub(super) fn open_trace(&mut self, cycles: usize) {
        let Trace { branches, legs, .. } = &mut self.records.trace;
        self.frame.next_branch = if self.run.makes_legs() {
            self.frame.tsc = self.frame.tsc.wrapping_sub(self.records.tsc_base);
            // An indirect call makes two.
            legs.reserve(2 * cycles);
            legs.spare_capacity_mut().as_mut_ptr().expose_provenance()
        } else {
            branches.reserve(cycles);
            branches.spare_capacity_mut().as_mut_ptr().expose_provenance()
        };
        let pieces = &mut self.records.pieces;
        pieces.reserve(if self.run.has_observer { cycles + 1 } else { 0 });
        self.frame.next_piece = pieces.spare_capacity_mut().as_mut_ptr().expose_provenance();
        self.frame.access_room = 2 * cycles as u32;
        self.reopen_accesses();
    }

    /// Makes that room again, after the interpreter has added accesses.
    pub(super) fn reopen_accesses(&mut self) {
        let accesses = &mut self.records.trace.accesses;
        accesses.reserve(self.frame.access_room as usize);
        self.frame.next_access = accesses.spare_capacity_mut().as_mut_ptr().expose_provenance();
    }

    /// Takes in the new records. Translated code gives a host address for the physical one.
    ///
    /// # Safety
    ///
    /// Since [`Self::open_trace`], whole records must have been written up to the frame's pointers.
    pub(super) unsafe fn close_trace(&mut self) {
        let trace = &mut self.records.trace;
        let accesses = self.frame.next_access - trace.accesses.as_ptr().addr();
        let pieces = self.frame.next_piece - self.records.pieces.as_ptr().addr();
        let known = trace.accesses.len();
        // SAFETY: the caller's promise.
        unsafe {
            let end = self.frame.next_branch;
            if self.run.makes_legs() {
                trace.legs.set_len((end - trace.legs.as_ptr().addr()) / size_of::<Leg>());
            } else {
                trace
                    .branches
                    .set_len((end - trace.branches.as_ptr().addr()) / size_of::<Branch>());
            }
            trace.accesses.set_len(accesses / size_of::<Access>());
            self.records.pieces.set_len(pieces / size_of::<Piece>());
        }
        for Access { physical, .. } in &mut trace.accesses[known..] {
            let Physical(host) = *physical;
            *physical = self.ram.physical_address(host as usize).expect("the access was to RAM");
        }
    }
}

pub(super) const RAX: u8 = 0;
pub(super) const R11: u8 = 11;
pub(super) const R15: u8 = 15;
pub(super) const SCRATCH_VECTOR: u8 = 14;
pub(super) const GUEST_RAX: u8 = 9;
pub(super) const GUEST_RSP: u8 = 10;

/// The rarest guest registers, which stay in the frame.
pub(super) const SPILLED: [u8; 4] = [9, 10, 11, 15];

/// The host register of each other guest register.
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

/// R15 points this far into the core, so that one-byte displacements reach the frame and the first
/// column of the TLB.
pub(super) const BIAS: i32 = offset_of!(Core, tlb) as i32 - 116;

/// R15 is also the control operand of the BEXTR that takes a slot's number from an address. So its
/// two lowest bytes give the start and the length of that field, which decides where a core lies.
const SLOT_FIELD: usize =
    (PAGE_SIZE.ilog2() | TableLayout::data(true).slots.ilog2() << u8::BITS) as usize;
pub(crate) const CORE_ALIGNMENT: usize = 1 << u16::BITS;
pub(crate) const CORE_PHASE: usize = SLOT_FIELD.wrapping_sub(BIAS as usize) % CORE_ALIGNMENT;

const fn far(offset: usize) -> i32 {
    offset as i32 - BIAS
}

const fn near(offset: usize) -> i8 {
    assert!(far(offset) as i8 as i32 == far(offset));
    far(offset) as i8
}

pub(super) const HIGH_BYTE_PARENT: i8 = near(offset_of!(Core, frame.high_byte));
pub(super) const SCRATCH: i8 = near(offset_of!(Core, frame.scratch));
pub(super) const STATUS: i8 = near(offset_of!(Core, frame.status));
pub(super) const VECTOR_READY: i8 = near(offset_of!(Core, frame.vector_ready));
pub(super) const X87_PLACE: i8 = near(offset_of!(Core, frame.x87_place));
pub(super) const MISS_SIZE: i8 = near(offset_of!(Core, frame.miss_size));
pub(super) const MISS_ADDRESS: i8 = near(offset_of!(Core, frame.miss_address));
pub(super) const TARGETS: i8 = near(offset_of!(Core, frame.targets));
pub(super) const CANONICAL_BOUND: i8 = near(offset_of!(Core, frame.canonical_bound));
pub(super) const SHADOW_BASE: i8 = near(offset_of!(Core, frame.shadow_base));
pub(super) const SHADOW_TOP: i8 = near(offset_of!(Core, frame.shadow_top));
pub(super) const TSC_AT_SLICE_END: i8 = near(offset_of!(Core, frame.tsc_at_slice_end));
pub(super) const TSC: i8 = near(offset_of!(Core, frame.tsc));
pub(super) const NEXT_BRANCH: i8 = near(offset_of!(Core, frame.next_branch));
pub(super) const NEXT_ACCESS: i8 = near(offset_of!(Core, frame.next_access));
pub(super) const NEXT_PIECE: i8 = near(offset_of!(Core, frame.next_piece));
pub(super) const FOOTPRINTS: i32 = far(offset_of!(Core, footprints.data));
pub(super) const CODE_FOOTPRINTS: i32 = far(offset_of!(Core, footprints.code));
pub(super) const NEXT_MARK: i32 = far(offset_of!(Core, frame.next_mark));
pub(super) const TALLY: i32 = far(offset_of!(Core, frame.tally));
pub(super) const HALF_VECTOR: i32 = far(offset_of!(Core, frame.half_vector));
pub(super) const BOUNCE: i32 = far(offset_of!(Core, frame.bounce));
pub(super) const X87_IMAGE: i32 = far(offset_of!(Core, frame.x87_image));
pub(super) const X87_CONTROL: i32 = far(offset_of!(Core, arch.fpu.0.control));
pub(super) const X87_STATUS: i32 = far(offset_of!(Core, arch.fpu.0.status));
pub(super) const X87_LAST_IP: i32 = far(offset_of!(Core, arch.fpu.0.last_ip));
pub(super) const ARCH_STATUS: i32 = far(offset_of!(Core, arch.status));
pub(super) const RFLAGS: i32 = far(offset_of!(Core, arch.rflags));
pub(super) const CR0: i32 = far(offset_of!(Core, arch.sys.cr0));
pub(super) const CR4: i32 = far(offset_of!(Core, arch.sys.cr4));
pub(super) const XCR0: i32 = far(offset_of!(Core, arch.sys.xcr0));
pub(super) const TSC_AUX: i32 = far(offset_of!(Core, arch.sys.tsc_aux));
pub(super) const MXCSR: i32 = far(offset_of!(Core, arch.fpu.0.mxcsr));
pub(super) const INTERPRETED: i32 = far(offset_of!(Core, run.interpreted));

/// Where the interpreter keeps a general register, or RIP.
pub(super) const fn arch_register(number: usize) -> i32 {
    far(offset_of!(Core, arch.regs) + 8 * number)
}

/// One of [`SPILLED`].
pub(super) fn spilled(number: u8) -> i8 {
    let place = SPILLED.iter().position(|&guest| guest == number).expect("it is spilled");
    near(offset_of!(Core, frame.spilled) + 8 * place)
}

pub(super) const fn stash(place: usize) -> i8 {
    near(offset_of!(Core, frame.stash) + 8 * place)
}

pub(super) const fn displaced(place: usize) -> i8 {
    near(offset_of!(Core, frame.displaced) + 8 * place)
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

/// The linear address at which a page of code is bound.
pub(super) fn page_base(page: CodePage, user: bool) -> i32 {
    far(offset_of!(Core, tlb) + TableLayout::base(page, user))
}

/// One of the TLB's tables.
#[derive(Clone, Copy)]
pub(super) struct TlbPlace(TableLayout);

impl TlbPlace {
    pub fn data(user: bool) -> Self {
        Self(TableLayout::data(user))
    }

    pub fn code(user: bool) -> Self {
        Self(TableLayout::code(user))
    }

    /// Finds the entry for the linear address in RAX. Leaves its slot in R11, and the address less
    /// its tag in RAX.
    pub fn look_up(self, code: &mut Section, write: bool) {
        let slots = self.0.slots;
        if is_x86_feature_detected!("bmi1") && slots == 1 << (SLOT_FIELD >> u8::BITS) {
            emit!(code ; bextr r11d, eax, r15d);
        } else {
            let shift = PAGE_SIZE.ilog2() as i8;
            emit!(code ; mov r11d, eax ; shr r11d, shift ; and r11d, slots as i32 - 1);
        }
        match i8::try_from(self.tags(write)) {
            Ok(tags) => emit!(code ; sub rax, [BYTE r15 + r11 * 8 + tags]),
            Err(_) => emit!(code ; sub rax, [r15 + r11 * 8 + self.tags(write)]),
        }
    }

    pub fn tags(self, write: bool) -> i32 {
        far(offset_of!(Core, tlb) + if write { self.0.write_tags } else { self.0.read_tags })
    }

    pub fn hosts(self) -> i32 {
        far(offset_of!(Core, tlb) + self.0.hosts)
    }
}
