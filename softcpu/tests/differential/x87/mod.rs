//! The x87 instructions, WAIT, FXSAVE and FXRSTOR.

pub mod manual;
mod operands;
mod undefined;

pub use operands::prepare;
pub use undefined::reconcile;

// The status word. The control word has the masks in the places of the exception flags.
const IE: u16 = 1 << 0;
const DE: u16 = 1 << 1;
const ZE: u16 = 1 << 2;
const OE: u16 = 1 << 3;
const UE: u16 = 1 << 4;
const PE: u16 = 1 << 5;
const EXCEPTIONS: u16 = IE | DE | ZE | OE | UE | PE;
const SF: u16 = 1 << 6;
const ES: u16 = 1 << 7;
const C0: u16 = 1 << 8;
const C1: u16 = 1 << 9;
const C2: u16 = 1 << 10;
const C3: u16 = 1 << 14;
const BUSY: u16 = 1 << 15;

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
fn physical(fpu: &softcpu::Fpu, i: usize) -> usize {
    (usize::from(fpu.status >> 11) + i) % 8
}
