//! The records of near branches, as legs.

use std::mem::offset_of;

use super::builder::Builder;
use super::flow::Outcome;
use super::layout::{NEXT_BRANCH, R11, SCRATCH, TSC};
use crate::legs::{End, Leg};
use crate::retired::BranchKind;

/// The fields that are known as the code is written, and the time that follows them.
const FIXED: i32 = offset_of!(Leg, outcomes) as i32;
const TIME: i32 = offset_of!(Leg, cycles) as i32;

impl Builder {
    /// Keeps the flags, and a computed target in R11.
    pub(super) fn record_legs(&mut self, Outcome { from, to, kind, length, taken }: Outcome) {
        let distance = to.map_or(0, |to| to.wrapping_sub(from) as i32);
        let ends = End::of(kind, length, distance);
        if ends.is_empty() {
            return;
        }
        emit!(self.code ; mov rax, [BYTE r15 + NEXT_BRANCH]);
        if to.is_none() {
            emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
        }
        for &end in ends {
            let (mut outcomes, mut count) = std::mem::take(&mut self.progress.open_leg);
            let is_new = count == 0;
            self.progress.branch_records += u8::from(is_new);
            let at = i32::from(self.progress.branch_records - 1) * size_of::<Leg>() as i32;
            if kind == BranchKind::Conditional {
                (outcomes, count) = (outcomes << 1 | u8::from(taken), count + 1);
            }
            match end {
                End::Call => self.address_in_page(R11, from + u64::from(length)),
                End::Jump if ends.len() == 2 => emit!(self.code ; mov r11, [BYTE r15 + SCRATCH]),
                _ => {}
            }
            // What is meaningless must still be initialised.
            if is_new || !matches!(end, End::Open | End::Loop) {
                emit!(self.code ; mov [rax + at], r11);
            }
            let fixed = i32::from_le_bytes([outcomes, count, end as u8, 0]);
            emit!(self.code ; mov QWORD [rax + at + FIXED], fixed);
            if end != End::Open {
                emit!(self.code
                    ; mov r11d, [BYTE r15 + TSC]
                    ; lea r11d, [BYTE r11 + self.progress.cycles() as i8]
                    ; mov [rax + at + TIME], r11d
                );
            } else if u32::from(count) < u8::BITS {
                self.progress.open_leg = (outcomes, count);
            }
        }
        if to.is_none() {
            emit!(self.code ; mov r11, [BYTE r15 + SCRATCH]);
        }
    }
}
