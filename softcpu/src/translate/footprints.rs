//! What `Core::leave_footprints` does, in translated code.

use super::address::Address;
use super::builder::Builder;
use super::item::Item;
use super::layout::{CODE_FOOTPRINTS, FOOTPRINTS};
use crate::memory::LINE_SIZE;
use crate::observe::{Footprint, Footprints};

impl Builder {
    /// Keeps the flags, RAX and R11, unless the instruction's operand leaves a footprint.
    pub fn leave_footprints(&mut self, item: &Item) {
        if !self.variant.leaves_footprints() {
            return;
        }
        let (slot, line) = Footprints::of_code(self.frame + item.instruction.ip());
        if self.trodden.replace(line) != Some(line) {
            let place = CODE_FOOTPRINTS + (slot * size_of_val(&line)) as i32;
            self.keeping_scratch(
                |builder| emit!(builder.code ; mov DWORD [r15 + place], line as i32),
            );
        }
        if item.op.leaves_footprint() {
            self.leave_footprint(Address::of(item));
        }
    }

    fn leave_footprint(&mut self, address: Address) {
        let line_shift = LINE_SIZE.ilog2() as i8;
        self.clobber_flags();
        self.linear_address(&address);
        if is_x86_feature_detected!("bmi2") {
            emit!(self.code ; rorx r11, rax, line_shift);
        } else {
            emit!(self.code ; mov r11, rax ; shr r11, line_shift);
        }
        emit!(self.code
            ; imul r11d, r11d, Footprint::MULTIPLIER as i32
            ; shr r11d, Footprint::SHIFT as i8
            ; mov [r15 + r11 * 4 + FOOTPRINTS], eax
        );
        self.in_rax = Some((address, self.code.here()));
    }
}
