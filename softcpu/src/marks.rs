//! Marks: the counts at each branch that may lead to another function, for a profile by function.

use x86::Gpr::RSP;

use crate::core::Core;
use crate::privilege::Privilege;
use crate::retired::{BranchKind, Counts};
use crate::translate::Tally;

/// The longest conditional branch with an 8-bit displacement, and a few prefixes.
const SHORT: u8 = 5;

/// A taken branch, or a delivery, that has stayed in its ring. Short conditional branches leave
/// none, since compilers keep those within a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Mark {
    /// Those of its ring since [`Cpu::take_retired`](crate::Cpu::take_retired).
    pub counts: Packed,
    /// The linear address of the next instruction, and the stack pointer there.
    pub to: u64,
    pub stack: u64,
}

impl Mark {
    /// Whether a branch of this length leaves one when it is taken.
    pub(crate) fn is_left_by(kind: BranchKind, length: u8) -> bool {
        kind != BranchKind::Conditional || length > SHORT
    }
}

/// [`Counts`] without the cycles, in a form that is quick to add and has room for one run.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Packed(Tally);

impl Packed {
    pub fn new(counts: Counts) -> Self {
        Self(Tally::of(counts))
    }

    #[inline(always)]
    pub fn unpack(self) -> Counts {
        Counts { cycles: 0, ..self.0.counts(0) }
    }

    /// Adds what has retired from one point to a later one.
    #[inline(always)]
    pub fn add(&mut self, from: Self, to: Self) {
        self.0 = self.0.plus(to.0.minus(from.0));
    }
}

/// Translated code leaves its slice in the place of the cycles.
impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.unpack() == other.unpack()
    }
}

impl Eq for Packed {}

impl Core {
    /// Control has just come to RIP from this ring.
    pub fn leave_mark(&mut self, from: Privilege) {
        if self.run.limits.marks && from == self.arch.privilege() {
            self.records.trace.marks.push(Mark {
                counts: Packed::new(self.records.retired.rings[from]),
                to: self.arch.linear_ip().0,
                stack: self.arch.regs[RSP],
            });
        }
    }
}
