//! What `Core::leave_mark` does, in translated code.

use std::mem::offset_of;

use super::Constant;
use super::builder::Builder;
use super::layout::{GUEST_RSP, NEXT_MARK};
use super::tally::{Charge, Reserve, Tally};
use crate::core::Core;
use crate::marks::Mark;

impl Builder {
    /// For a branch to the address in R11. Keeps that, and the flags.
    pub fn leave_mark(&mut self) {
        const TALLY: i8 = offset_of!(Mark, counts) as i8;
        emit!(self.code ; mov rax, [r15 + NEXT_MARK]);
        // The progress stays uncharged, since the records of branches take their times from it.
        let progress = Charge(self.progress.counts, Reserve::Keep);
        self.add_to_tally(progress);
        if self.vectors.wide {
            emit!(self.code ; vmovdqu [BYTE rax + TALLY], xmm15 ; vpsubq xmm15, xmm15, [rip + 0]);
        } else {
            emit!(self.code ; movdqu [BYTE rax + TALLY], xmm15 ; psubq xmm15, [rip + 0]);
        }
        self.refer_to(Constant::Charge(progress));
        emit!(self.code
            ; mov [BYTE rax + offset_of!(Mark, to) as i8], r11
            ; mov [BYTE rax + offset_of!(Mark, stack) as i8], Rq(GUEST_RSP)
            ; lea rax, [BYTE rax + size_of::<Mark>() as i8]
            ; mov [r15 + NEXT_MARK], rax
        );
    }
}

impl Core {
    fn earlier_counts(&self) -> Tally {
        Tally::of(self.records.retired.rings[self.arch.privilege()])
    }

    /// Makes room for the marks of so many cycles, and has the tally go on from the earlier stays.
    pub(super) fn open_marks(&mut self, cycles: usize) {
        self.frame.tally = Tally(self.frame.tally).plus(self.earlier_counts()).0;
        let marks = &mut self.records.trace.marks;
        marks.reserve(cycles);
        self.frame.next_mark = marks.spare_capacity_mut().as_mut_ptr().expose_provenance();
    }

    /// Takes in the new marks, and leaves the tally with the counts of this stay.
    ///
    /// # Safety
    ///
    /// Since [`Self::open_marks`], whole marks must have been written up to the frame's pointer.
    pub(super) unsafe fn close_marks(&mut self) {
        self.frame.tally = Tally(self.frame.tally).minus(self.earlier_counts()).0;
        let marks = &mut self.records.trace.marks;
        let bytes = self.frame.next_mark - marks.as_ptr().addr();
        // SAFETY: the caller's promise.
        unsafe { marks.set_len(bytes / size_of::<Mark>()) };
    }
}
