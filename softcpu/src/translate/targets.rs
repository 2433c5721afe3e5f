//! The table in which translated code looks up a jump to a computed address.
//!
//! It leads to far entries, which check the address, so a stale slot does no harm.

use std::mem::offset_of;

use x86::Linear;

use super::layout::TARGETS;
use super::section::Section;

const PAIRS: usize = 1 << 15;
const MULTIPLIER: u32 = 0x9E37_79B1;
/// The bits of the product that give the offset of a pair.
const MASK: u32 = ((PAIRS - 1) * size_of::<Pair>()) as u32;

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct Slot {
    linear: Linear,
    code: usize,
}

pub(super) const CODE: i32 = offset_of!(Slot, code) as i32;

/// The first is the one that was used last.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Pair([Slot; 2]);

/// No jump goes there, since it is not canonical.
const EMPTY: Slot = Slot { linear: Linear(1 << 63), code: 0 };

/// Those of one variant.
pub(super) struct Targets(Box<[Pair]>);

impl Default for Targets {
    fn default() -> Self {
        Self(vec![Pair([EMPTY; 2]); PAIRS].into())
    }
}

impl Targets {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.iter().flat_map(|pair| &pair.0).filter(|slot| slot.linear != EMPTY.linear).count()
    }

    /// Translated code may exchange the slots of a pair.
    pub fn address(&mut self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    pub fn insert(&mut self, linear: Linear, code: usize) {
        let offset = (linear.0 as u32).wrapping_mul(MULTIPLIER) & MASK;
        let Pair([first, second]) = &mut self.0[offset as usize / size_of::<Pair>()];
        if first.linear != linear {
            *second = *first;
        }
        *first = Slot { linear, code };
    }
}

/// Emits code that points RAX at the pair for the linear address in R11, and sets ZF if that is in
/// the first slot.
pub(super) fn look_up(code: &mut Section) {
    emit!(code
        ; imul eax, r11d, MULTIPLIER as i32
        ; and eax, MASK as i32
        ; add rax, [BYTE r15 + TARGETS]
        ; cmp r11, [rax]
    );
}
