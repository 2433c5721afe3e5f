//! The string comparisons of SSE4.2.

use std::arch::asm;
use std::array::from_fn;

use iced_x86::Mnemonic;
use x86::Gpr::{RAX, RCX, RDX};

use super::operand::{self, Inputs};
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, Op};
use crate::status::Status;
use crate::word::Word;

/// In the immediate: the elements are words, not bytes.
const WORDS: u8 = 1 << 0;
/// In the immediate: give the last index, or a mask of whole elements. The bits below it say how
/// to compare.
const OUTPUT_SELECTION: u8 = 1 << 6;

/// A bit for each element that matches.
type Matches = u16;
type Compare = fn(&mut Core, Vector, Vector, u8) -> Matches;

pub(super) fn decode(mnemonic: Mnemonic) -> Option<Handler> {
    Some(match mnemonic {
        Mnemonic::Pcmpistri => |core, op| to_index(core, op, implicit),
        Mnemonic::Pcmpistrm => |core, op| to_mask(core, op, implicit),
        Mnemonic::Pcmpestri => |core, op| to_index(core, op, explicit::<u32>),
        Mnemonic::Pcmpestrm => |core, op| to_mask(core, op, explicit::<u32>),
        Mnemonic::Pcmpestri64 => |core, op| to_index(core, op, explicit::<u64>),
        Mnemonic::Pcmpestrm64 => |core, op| to_mask(core, op, explicit::<u64>),
        _ => return None,
    })
}

fn elements(imm: u8) -> u32 {
    if imm & WORDS == 0 { 16 } else { 8 }
}

fn to_index(core: &mut Core, op: &Op, compare: Compare) -> Result {
    let [Inputs { a, b, .. }] = operand::read(core, op)?;
    let imm = op.imm as u8;
    let index = match compare(core, a, b, imm) {
        0 => elements(imm),
        matches if imm & OUTPUT_SELECTION == 0 => matches.trailing_zeros(),
        matches => matches.ilog2(),
    };
    core.arch.regs[RCX] = index.into();
    Ok(())
}

fn to_mask(core: &mut Core, op: &Op, compare: Compare) -> Result {
    let [Inputs { a, b, .. }] = operand::read(core, op)?;
    let imm = op.imm as u8;
    let matches = compare(core, a, b, imm);
    let byte = |i: usize| if matches >> (i >> (imm & WORDS)) & 1 == 0 { 0 } else { u8::MAX };
    let expanded = || u128::from_le_bytes(from_fn(byte));
    let mask = if imm & OUTPUT_SELECTION == 0 { matches.into() } else { expanded() };
    operand::set_xmm(core, op, 0, mask.into());
    Ok(())
}

/// The strings end at their first zero element.
fn implicit(core: &mut Core, a: Vector, b: Vector, imm: u8) -> Matches {
    let length = |text: Vector| {
        let zero = Vector::from_low(0);
        let (zeroes, element_bits) = match imm & WORDS {
            0 => (host!(pcmpeqb, text, zero), u8::BITS),
            _ => (host!(pcmpeqw, text, zero), u16::BITS),
        };
        zeroes.bits().trailing_zeros() / element_bits
    };
    compare(core, a, b, [length(a), length(b)], imm)
}

/// The lengths are the magnitudes of rAX and rDX.
fn explicit<T: Word>(core: &mut Core, a: Vector, b: Vector, imm: u8) -> Matches {
    let length = |register| T::signed(core.arch.regs[register]).unsigned_abs().min(16) as u32;
    let lengths = [RAX, RDX].map(length);
    compare(core, a, b, lengths, imm)
}

/// Runs the host's PCMPESTRM, which sets the flags as all four instructions do.
fn compare(core: &mut Core, a: Vector, b: Vector, lengths: [u32; 2], imm: u8) -> Matches {
    let mut matches = Vector::from_low(0);
    let flags: u32;
    macro_rules! by_control {
        ($($control:literal)* or $last:literal) => {
            match imm % OUTPUT_SELECTION {
                $($control => by_control!($control),)*
                _ => by_control!($last),
            }
        };
        ($control:literal) => {
            // SAFETY: every x86-64-v2 host has these instructions, and their outputs are declared.
            unsafe {
                asm!(
                    concat!("pcmpestrm {}, {}, ", $control),
                    "lahf",
                    "seto al",
                    in(xmm_reg) a.0,
                    in(xmm_reg) b.0,
                    inout("eax") lengths[0] => flags,
                    in("edx") lengths[1],
                    out("xmm0") matches.0,
                    options(pure, nomem, nostack),
                )
            }
        };
    }
    by_control!(
        0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
        32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
        62 or 63
    );
    core.arch.status = Status(flags as u16 & Status::ALL);
    matches.words()[0]
}
