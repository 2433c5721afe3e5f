//! Which lines a run has touched, so that a model's caches stay warm while it looks away.
//!
//! An instruction leaves its own line in one table and its operand's address in another, over whatever
//! was in those slots. It does so when it is attempted, so attempting it again changes nothing, and
//! translated code leaves the same tables as the interpreter. The stack is left out: it is few
//! lines, and always in use.

use x86::Gpr::{RBP, RSP};
use x86::{Linear, PAGE_SIZE, Physical};

use crate::arch::ZERO;
use crate::core::Core;
use crate::cpu::Cpu;
use crate::memory::{Intent, LINE_SIZE};
use crate::op::Op;
use crate::privilege::Privilege;

/// A linear address that was accessed, and what it maps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub linear: Linear,
    pub physical: Physical,
}

impl Footprint {
    /// The table keeps no more.
    pub const SLOTS: usize = 1 << 14;
    /// A slot's number is the top of the line's number times this. So neighbours stay neighbours,
    /// and strides that are powers of two are spread.
    pub(crate) const SHIFT: u32 = u32::BITS - Self::SLOTS.ilog2();
    pub(crate) const MULTIPLIER: u32 = 1 << Self::SHIFT | 1 << 12 | 1 << 5 | 1;
}

/// No two lines of one page share a slot.
const CODE_SLOTS: usize = 1 << 12;

/// An empty slot holds zero.
#[repr(C)]
pub(crate) struct Footprints {
    /// The lower halves of linear addresses, which are enough to find them in the TLB.
    pub data: [u32; Footprint::SLOTS],
    /// The numbers of physical lines.
    pub code: [u32; CODE_SLOTS],
    gathered: Trail,
}

/// What some runs have touched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trail {
    pub data: Vec<Footprint>,
    pub code: Vec<Physical>,
}

impl Footprints {
    pub fn new() -> Self {
        Self { data: [0; _], code: [0; _], gathered: Trail::default() }
    }

    /// The slot and the entry for an instruction.
    #[inline(always)]
    pub fn of_code(physical: Physical) -> (usize, u32) {
        let (line, page) = (physical.0 / LINE_SIZE, physical.0 / PAGE_SIZE);
        ((line + page / LINE_SIZE * 23) as usize % CODE_SLOTS, line as u32)
    }

    #[inline(always)]
    pub fn leave(&mut self, address: u64) {
        let hash = ((address / LINE_SIZE) as u32).wrapping_mul(Footprint::MULTIPLIER);
        self.data[(hash >> Footprint::SHIFT) as usize] = address as u32;
    }
}

impl Op {
    #[inline(always)]
    pub(crate) fn leaves_footprint(&self) -> bool {
        let (base, is_indexed) = (usize::from(self.base), usize::from(self.index) != ZERO);
        let is_local = base == RSP as usize || base == RBP as usize && self.displacement < 0;
        self.is(Self::LOADS | Self::STORES)
            && (is_indexed || !is_local && base != ZERO)
            && self.address_size >= 4
            && !self.segment.keeps_base()
    }
}

impl Core {
    /// Call just before the handler of the instruction at this address.
    #[inline(always)]
    pub fn leave_footprints(&mut self, op: &Op, ip: Linear) {
        if let Some(physical) = self.tlb.physical(ip, Intent::Fetch, self.arch.privilege()) {
            let (slot, line) = Footprints::of_code(physical);
            self.footprints.code[slot] = line;
        }
        if op.leaves_footprint() {
            self.footprints.leave(self.offset(op));
        }
    }

    /// Empties the table of data, while the TLB still tells what its addresses meant.
    pub fn gather_footprints(&mut self) {
        let (Footprints { data, gathered, .. }, tlb) = (&mut self.footprints, &self.tlb);
        gathered.data.extend(drain(data).filter_map(|address| {
            let find = |privilege| tlb.data_by_lower_half(address, privilege);
            let (linear, physical) = find(Privilege::User).or_else(|| find(Privilege::Kernel))?;
            Some(Footprint { linear, physical })
        }));
    }
}

impl Cpu {
    /// That of the runs under [`Limits::footprints`](crate::Limits::footprints), for the embedder to
    /// empty.
    pub fn trail(&mut self) -> &mut Trail {
        self.core.gather_footprints();
        let Footprints { code, gathered, .. } = &mut self.core.footprints;
        gathered.code.extend(drain(code).map(|line| Physical(u64::from(line) * LINE_SIZE)));
        gathered
    }
}

/// Takes a table's entries. Moving them to the front first takes the host no branch for each slot.
fn drain<const N: usize>(table: &mut [u32; N]) -> impl Iterator<Item = u32> {
    const GROUP: usize = 8;
    let mut count = 0;
    for start in (0..N).step_by(GROUP) {
        if table[start..start + GROUP].iter().fold(0, |any, &slot| any | slot) != 0 {
            for slot in start..start + GROUP {
                let entry = std::mem::take(&mut table[slot]);
                table[count % N] = entry;
                count += usize::from(entry != 0);
            }
        }
    }
    table[..count].iter_mut().map(std::mem::take)
}
