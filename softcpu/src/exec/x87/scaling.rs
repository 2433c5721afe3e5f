//! FSCALE, FXTRACT, FPREM and FPREM1: the operations that move exponents and leave no error.
//! No operand here is a NaN or unsupported.

use super::extended::Class::{Infinity, Zero};
use super::extended::{Extended, Outcome};
use super::wide::Wide;
use super::words::{C0, C1, C2, C3, Mode, when};

pub fn scale(value: Extended, power: Extended, mode: Mode) -> Outcome {
    /// Scaling by this much takes any value out of the range of even an unmasked response.
    const SATURATED_BITS: i32 = 17;
    match (value.class(), power.class(), power.is_negative()) {
        (Zero, Infinity, false) | (Infinity, Infinity, true) => Outcome::INVALID,
        (Zero | Infinity, ..) => Outcome::exact(value),
        (_, Infinity, false) => Outcome::exact(Extended::INFINITY.signed(value.is_negative())),
        (_, Infinity, true) => Outcome::exact(Extended::ZERO.signed(value.is_negative())),
        (.., negative) => {
            let power = Wide::of(power);
            let shift = power.exponent.min(SATURATED_BITS).abs_diff(127);
            let power = power.significand.unbounded_shr(shift) as i32;
            Wide::of(value).scaled(if negative { -power } else { power }).round(mode)
        }
    }
}

/// The exponent, and the significand.
pub fn extract(value: Extended, mode: Mode) -> (Outcome, Extended) {
    match value.class() {
        Zero => (Outcome::zero_divide(true), value),
        Infinity => (Outcome::exact(Extended::INFINITY), value),
        _ => {
            let wide = Wide::of(value);
            let exponent = Extended::from_integer(wide.exponent.into());
            (Outcome::exact(exponent), wide.scaled(-wide.exponent).round(mode).value)
        }
    }
}

/// FPREM1 rounds the quotient to `NEAREST`, and FPREM truncates it. The flags hold its low bits.
pub fn remainder<const NEAREST: bool>(
    dividend: Extended,
    divisor: Extended,
    mode: Mode,
) -> Outcome {
    match (dividend.class(), divisor.class()) {
        (Infinity, _) | (_, Zero) => return Outcome::INVALID,
        (Zero, _) => return Outcome::exact(dividend),
        (_, Infinity) => return Wide::of(dividend).round(mode),
        _ => {}
    }
    let (dividend, divisor) = (Wide::of(dividend), Wide::of(divisor));
    let distance = dividend.exponent - divisor.exponent;
    if distance < -1 {
        return dividend.round(mode);
    }
    // Intel's manual lets a partial reduction take from 32 to 63 bits. This is what AMD's CPUs do.
    let partial = distance >= 64;
    let bits = if partial { 32 + distance % 32 } else { distance };
    // Both in halves of the divisor's last place, so that the dividend may be the smaller.
    let (numerator, denominator) = (dividend.significand >> (63 - bits), divisor.significand >> 63);
    let (mut quotient, mut rest) = (numerator / denominator, numerator % denominator);
    let mut negative = dividend.negative;
    if NEAREST && !partial && 2 * rest + (quotient & 1) > denominator {
        (quotient, rest, negative) = (quotient + 1, denominator - rest, !negative);
    }
    let mut outcome = Wide::new(negative, rest, dividend.exponent - bits - 64).round(mode);
    outcome.flags |= if partial {
        C2
    } else {
        when(quotient & 4 != 0, C0) | when(quotient & 2 != 0, C3) | when(quotient & 1 != 0, C1)
    };
    outcome
}
