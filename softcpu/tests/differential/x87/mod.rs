//! The x87 instructions, WAIT, FXSAVE and FXRSTOR.

use x86::Fpu;
use x86::x87::*;

pub mod manual;
mod operands;
mod undefined;

pub use operands::prepare;
pub use undefined::reconcile;

// The 80-bit format.
const BIAS: i32 = 0x3FFF;
const MAX_EXPONENT: i32 = 0x7FFF;
const INTEGER_BIT: u128 = 1 << 63;
const SIGN: u128 = 1 << 79;
const ONE: u128 = (BIAS as u128) << 64 | INTEGER_BIT;

/// Biased.
fn exponent(value: u128) -> i32 {
    (value >> 64) as i32 & MAX_EXPONENT
}

/// The physical number of ST(`i`).
fn physical(fpu: &Fpu, i: usize) -> usize {
    (usize::from(fpu.status >> 11) + i) % 8
}
