//! The x87 register stack, and how exceptions reach the status word.

use std::ops::{Deref, DerefMut};

use x86::Fpu;

use super::extended::{Extended, Outcome};
use super::words::{BUSY, C1, DE, ES, IE, Mode, SF, STACK_OVERFLOW, TOP, ZE, when};

/// The floating-point registers, with the x87's operations on them.
#[derive(Clone, Default)]
#[repr(transparent)]
pub(crate) struct FloatUnit(pub Fpu);

impl Deref for FloatUnit {
    type Target = Fpu;

    #[inline(always)]
    fn deref(&self) -> &Fpu {
        &self.0
    }
}

impl DerefMut for FloatUnit {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Fpu {
        &mut self.0
    }
}

impl FloatUnit {
    pub(super) fn mode(&self) -> Mode {
        Mode { control: self.control, status: self.status }
    }

    /// The bits in ST(`i`), even if it is empty.
    pub(super) fn contents(&self, i: u8) -> Extended {
        Extended::from_bits(self.registers[self.physical(i.into())])
    }

    /// ST(`i`), unless it is empty.
    pub(super) fn st(&self, i: u8) -> Option<Extended> {
        (self.tags >> self.physical(i.into()) & 1 != 0).then(|| self.contents(i))
    }

    pub(super) fn set_st(&mut self, i: u8, value: Extended) {
        let physical = self.physical(i.into());
        self.registers[physical] = value.to_bits();
        self.tags |= 1 << physical;
    }

    pub(super) fn free(&mut self, i: u8) {
        self.tags &= !(1 << self.physical(i.into()));
    }

    /// Makes ST(`i`) the top of the stack.
    pub(super) fn rotate(&mut self, i: u8) {
        let top = self.physical(i.into()) as u16;
        self.status = self.status & !TOP | top << TOP.trailing_zeros();
    }

    pub(super) fn is_full(&self) -> bool {
        self.st(7).is_some()
    }

    pub(super) fn push(&mut self, value: Extended) {
        self.rotate(7);
        self.set_st(0, value);
    }

    pub(super) fn pop(&mut self, count: u8) {
        for _ in 0..count {
            self.free(0);
            self.rotate(1);
        }
    }

    /// Derives ES and B from the exception flags and their masks.
    pub(super) fn summarize(&mut self) {
        self.status = self.status & !(ES | BUSY) | when(self.mode().traps(self.status), ES | BUSY);
    }

    /// Adds `flags` to the status word, in place of the old C1. Returns whether the instruction
    /// goes on, which it does not after an unmasked exception about its operands.
    #[inline]
    pub(super) fn raise(&mut self, mut flags: u16) -> bool {
        let stops = self.mode().traps(flags & (IE | DE | ZE));
        if stops && flags & SF == 0 {
            flags &= IE | DE | ZE;
        }
        self.status = self.status & !C1 | flags | when(self.mode().traps(flags), ES | BUSY);
        !stops
    }

    /// Raises the flags, and if the instruction goes on, writes ST(`i`) and pops.
    #[inline]
    pub(super) fn deliver(&mut self, i: u8, outcome: Outcome, pops: u8) {
        if self.raise(outcome.flags) {
            self.set_st(i, outcome.value);
            self.pop(pops);
        }
    }

    /// Pushes what an instruction has loaded. An unmasked denormal exception does not stop a load.
    #[inline]
    pub(super) fn load(&mut self, outcome: Outcome) {
        let overflows = self.is_full();
        let outcome = if overflows { Outcome::indefinite(STACK_OVERFLOW) } else { outcome };
        if self.raise(outcome.flags) || outcome.flags == DE {
            self.push(outcome.value);
        }
    }
}
