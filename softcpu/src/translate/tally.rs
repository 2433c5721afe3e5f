//! The counts of one stay in translated code, which XMM15 holds.
//!
//! Each half has three fields. The topmost of the lower half is what is left of the slice, so one
//! addition charges all the counts, and one sign tells that the slice is spent.

use super::Constant;
use super::builder::Builder;
use super::layout::{NEXT_ACCESS, NEXT_BRANCH, NEXT_PIECE, TSC};
use super::section::Condition;
use crate::legs::Leg;
use crate::observe::Piece;
use crate::retired::{Access, Branch, Counts};

const FIELD_BITS: u32 = 21;
pub(super) const SLICE_SHIFT: u32 = 2 * FIELD_BITS;
/// So that no field overflows.
pub(super) const MAX_SLICE: u64 = 1 << (FIELD_BITS - 2);

/// No more cycles retire between two looks at the tally. A call sets as many aside until its
/// return, which so need not look. That also bounds the depth of the shadow stack.
pub(super) const MAX_UNCHECKED: u64 = 64;

/// A tally, or what is added to one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Tally(pub [u64; 2]);

impl Tally {
    pub fn new(slice: i64, counts: Counts) -> Self {
        let half = |[low, middle, top]: [u64; 3]| low | middle << FIELD_BITS | top << SLICE_SHIFT;
        let left = (slice as u64).wrapping_sub(counts.cycles);
        Self([
            half([counts.instructions, counts.branches, left]),
            half([counts.conditional_branches, counts.loads, counts.stores]),
        ])
    }

    /// With no slice, and so no cycles.
    pub fn of(counts: Counts) -> Self {
        Self::new(0, Counts { cycles: 0, ..counts })
    }

    #[inline(always)]
    pub fn minus(self, less: Self) -> Self {
        Self([0, 1].map(|half| self.0[half].wrapping_sub(less.0[half])))
    }

    #[inline(always)]
    pub fn plus(self, more: Self) -> Self {
        Self([0, 1].map(|half| self.0[half].wrapping_add(more.0[half])))
    }

    /// The inverse of [`Self::new`].
    #[inline(always)]
    pub fn counts(self, slice: i64) -> Counts {
        let field = |half: usize, at| (self.0[half] >> (at * FIELD_BITS)) % (1 << FIELD_BITS);
        Counts {
            cycles: (slice - (self.0[0] as i64 >> SLICE_SHIFT)) as u64,
            instructions: field(0, 0),
            branches: field(0, 1),
            conditional_branches: field(1, 0),
            loads: field(1, 1),
            stores: field(1, 2),
        }
    }
}

/// What has happened since the tally was last charged. Exits add it up; instructions pay nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// Those of [`Counts`], in its order. None is above [`MAX_UNCHECKED`].
    pub counts: [u8; 6],
    pub branch_records: u8,
    /// The outcomes of the last of those and their count, if it is a leg that can take more.
    pub open_leg: (u8, u8),
    pub access_records: u8,
    pub pieces: u8,
}

impl Progress {
    pub fn add(&mut self, counts: Counts) {
        let Counts { cycles, instructions, branches, conditional_branches, loads, stores } = counts;
        let added = [cycles, instructions, branches, conditional_branches, loads, stores];
        self.counts.iter_mut().zip(added).for_each(|(count, added)| *count += added as u8);
    }

    pub fn cycles(&self) -> u8 {
        self.counts[0]
    }
}

/// What [`Progress::counts`] stands for.
pub(super) fn unpack(counts: [u8; 6]) -> Counts {
    let [cycles, instructions, branches, conditional_branches, loads, stores] =
        counts.map(u64::from);
    Counts { cycles, instructions, branches, conditional_branches, loads, stores }
}

/// What a charge does with the cycles that a call sets aside.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reserve {
    Take = -1,
    Keep = 0,
    Release = 1,
}

/// An addition to the tally.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Charge(pub [u8; 6], pub Reserve);

impl Charge {
    pub fn tally(self) -> Tally {
        Tally::new(self.1 as i64 * MAX_UNCHECKED as i64, unpack(self.0))
    }

    pub fn key(self) -> u64 {
        self.0.iter().fold(self.1 as u64, |key, &count| key << 8 | u64::from(count))
    }
}

impl Builder {
    /// Moves the progress to the tally. Keeps the flags, unless something is traced.
    pub fn charge(&mut self, reserve: Reserve) {
        let progress = std::mem::take(&mut self.progress);
        if progress.cycles() == 0 && reserve == Reserve::Keep {
            return;
        }
        self.keeping_scratch(|builder| {
            builder.keep_records(progress);
            if builder.variant.traces_branches() {
                emit!(builder.code ; add QWORD [BYTE r15 + TSC], progress.cycles().into());
            }
            builder.add_to_tally(Charge(progress.counts, reserve));
        });
    }

    pub fn add_to_tally(&mut self, charge: Charge) {
        if self.vectors.wide {
            emit!(self.code ; vpaddq xmm15, xmm15, [rip + 0]);
        } else {
            emit!(self.code ; paddq xmm15, [rip + 0]);
        }
        self.refer_to(Constant::Charge(charge));
    }

    /// Sets the host's flags, and returns the condition that holds if the slice is spent.
    pub fn test_tally(&mut self) -> Condition {
        if is_x86_feature_detected!("avx") {
            emit!(self.code ; vtestpd xmm15, xmm15);
        } else {
            emit!(self.code ; movmskpd eax, xmm15 ; test eax, eax);
        }
        Condition::NE
    }

    pub fn keep_records(&mut self, progress: Progress) {
        let size = if self.variant.makes_legs() { size_of::<Leg>() } else { size_of::<Branch>() };
        let branches = (NEXT_BRANCH, usize::from(progress.branch_records) * size);
        let accesses = (NEXT_ACCESS, usize::from(progress.access_records) * size_of::<Access>());
        let pieces = (NEXT_PIECE, usize::from(progress.pieces) * size_of::<Piece>());
        for (pointer, bytes) in [branches, accesses, pieces] {
            if bytes != 0 {
                emit!(self.code ; add QWORD [BYTE r15 + pointer], bytes as i32);
            }
        }
    }
}
