//! The transcendental functions. Processors differ in their last bit, so we sum Taylor series to
//! more than 80 bits and round once. No operand here is a NaN or unsupported.

use std::cmp::Ordering;

use super::extended::Class::{Infinity, Zero};
use super::extended::{Extended, Outcome};
use super::wide::Wide;
use super::words::{C2, Mode, PE, UE, when};

/// 1/n!, with enough terms for sine and cosine up to π/4, and for the exponential up to ln 2.
const INVERSE_FACTORIALS: [Wide; 26] = {
    let mut table = [Wide::ONE; 26];
    let mut n = 2;
    while n < table.len() {
        table[n] = table[n - 1].over(Wide::integer(n as i32));
        n += 1;
    }
    table
};

/// 1/(2n + 1), with enough terms for the arctangent up to 7/16.
const INVERSE_ODDS: [Wide; 34] = {
    let mut table = [Wide::ONE; 34];
    let mut n = 1;
    while n < table.len() {
        table[n] = Wide::ONE.over(Wide::integer(2 * n as i32 + 1));
        n += 1;
    }
    table
};

/// Enough of those for the inverse hyperbolic tangent up to 1/5.
const LOGARITHM_TERMS: usize = 18;

/// The polynomial whose coefficients are every `step`th of `table`, lowest first.
fn polynomial(x: Wide, table: &[Wide], step: usize) -> Wide {
    table.iter().step_by(step).rfold(Wide::integer(0), |sum, &term| sum.times(x).plus(term))
}

/// Rounds a result that the processor calls inexact even when it is not.
fn approximate(result: Wide, mode: Mode) -> Outcome {
    let Outcome { value, flags } = result.round(mode);
    Outcome { value, flags: flags | PE | when(value.exponent() == 0, UE) }
}

/// An angle as a number of right angles, and what is left: at most π/4 either way.
struct Angle {
    quadrant: u8,
    rest: Wide,
}

impl Angle {
    /// Reduces by the 66-bit π that the manual gives, as processors do. `x` is below 2^63.
    fn reduce(x: Wide) -> Self {
        /// π/2 in units of 2^-65.
        const RIGHT_ANGLE: u128 = Wide::PI.significand >> 62;
        if x.exponent < -1 {
            return Self { quadrant: 0, rest: x };
        }
        let units = x.significand >> (62 - x.exponent);
        let (turns, rest) = (units / RIGHT_ANGLE, units % RIGHT_ANGLE);
        let past_half = 2 * rest > RIGHT_ANGLE;
        let quadrant = (turns as u8).wrapping_add(past_half.into());
        let rest = if past_half { RIGHT_ANGLE - rest } else { rest };
        Self {
            quadrant: if x.negative { quadrant.wrapping_neg() } else { quadrant },
            rest: Wide::new(x.negative != past_half, rest, -65),
        }
    }

    fn sine(&self) -> Wide {
        let square = self.rest.times(self.rest).negated();
        let value = if self.quadrant & 1 == 0 {
            self.rest.times(polynomial(square, &INVERSE_FACTORIALS[1..], 2))
        } else {
            polynomial(square, &INVERSE_FACTORIALS, 2)
        };
        if self.quadrant & 2 == 0 { value } else { value.negated() }
    }

    fn cosine(&self) -> Wide {
        Self { quadrant: self.quadrant.wrapping_add(1), ..*self }.sine()
    }
}

/// An operand out of range stays as it is, with C2 set.
fn circular(x: Extended, at_zero: Extended, function: fn(&Angle) -> Wide, mode: Mode) -> Outcome {
    match x.class() {
        Zero => Outcome::exact(at_zero),
        Infinity => Outcome::INVALID,
        _ if Wide::of(x).exponent >= 63 => Outcome { value: x, flags: C2 },
        _ => approximate(function(&Angle::reduce(Wide::of(x))), mode),
    }
}

pub fn sine(x: Extended, mode: Mode) -> Outcome {
    circular(x, x, Angle::sine, mode)
}

pub fn cosine(x: Extended, mode: Mode) -> Outcome {
    circular(x, Extended::ONE, Angle::cosine, mode)
}

pub fn sine_and_cosine(x: Extended, mode: Mode) -> (Outcome, Extended) {
    (sine(x, mode), cosine(x, mode).value)
}

pub fn tangent_and_one(x: Extended, mode: Mode) -> (Outcome, Extended) {
    let tangent = circular(x, x, |angle| angle.sine().over(angle.cosine()), mode);
    (tangent, if tangent.value.is_number() { Extended::ONE } else { tangent.value })
}

/// For a ratio from 0 to 1.
fn arctangent(ratio: Wide) -> Wide {
    const SERIES_LIMIT: Wide = Wide::integer(7).scaled(-4);
    let series = |t: Wide| t.times(polynomial(t.times(t).negated(), &INVERSE_ODDS, 1));
    if ratio.exceeds(SERIES_LIMIT) {
        Wide::PI.scaled(-2).plus(series(ratio.minus(Wide::ONE).over(ratio.plus(Wide::ONE))))
    } else {
        series(ratio)
    }
}

/// FPATAN: the angle of the point (`x`, `y`).
pub fn angle(y: Extended, x: Extended, mode: Mode) -> Outcome {
    let right_angle = Wide::PI.scaled(-1);
    let (rise, run) = (Wide::of(y).signed(false), Wide::of(x).signed(false));
    let acute = match (y.class(), x.class()) {
        (Infinity, Infinity) => Wide::PI.scaled(-2),
        (Zero, _) | (_, Infinity) if x.is_negative() => Wide::integer(0),
        (Zero, _) | (_, Infinity) => return Outcome::exact(Extended::ZERO.signed(y.is_negative())),
        (Infinity, _) | (_, Zero) => right_angle,
        _ if rise.exceeds(run) => right_angle.minus(arctangent(run.over(rise))),
        _ => arctangent(rise.over(run)),
    };
    let magnitude = if x.is_negative() { Wide::PI.minus(acute) } else { acute };
    approximate(magnitude.signed(y.is_negative()), mode)
}

/// F2XM1. Beyond ±1 the result is undefined, and we return the operand.
pub fn power_of_two_minus_one(x: Extended, mode: Mode) -> Outcome {
    let minus_one = Extended::ONE.signed(true);
    match (x.class(), x.signed(false).compare(Extended::ONE)) {
        (Infinity, _) if x.is_negative() => Outcome::exact(minus_one),
        (Zero | Infinity, _) => Outcome::exact(x),
        (_, Some(Ordering::Less)) => {
            let power = Wide::of(x).times(Wide::LN_2);
            approximate(power.times(polynomial(power, &INVERSE_FACTORIALS[1..], 1)), mode)
        }
        _ if x == minus_one => approximate(Wide::of(x).scaled(-1), mode),
        _ => Outcome { value: x, flags: PE },
    }
}

/// log2(1 + `x`), for `x` from -1/4 to 1/2.
fn log2_near_one(x: Wide) -> Wide {
    let s = x.over(x.plus(Wide::integer(2)));
    let half_ln = s.times(polynomial(s.times(s), &INVERSE_ODDS[..LOGARITHM_TERMS], 1));
    half_ln.scaled(1).times(Wide::LOG2_E)
}

/// `x` is above zero.
fn log2(x: Wide) -> Wide {
    let at_least_one_and_a_half = x.significand >> 126 & 1 != 0;
    let power = x.exponent + i32::from(at_least_one_and_a_half);
    Wide::integer(power).plus(log2_near_one(x.scaled(-power).minus(Wide::ONE)))
}

/// `y` times a finite logarithm.
fn times_logarithm(y: Extended, logarithm: Wide, mode: Mode) -> Outcome {
    let negative = y.is_negative() != logarithm.negative;
    match (y.class(), logarithm.is_zero()) {
        (Infinity, true) => Outcome::INVALID,
        (Infinity, false) => Outcome::exact(y.signed(negative)),
        (Zero, _) | (_, true) => Outcome::exact(Extended::ZERO.signed(negative)),
        _ => approximate(Wide::of(y).times(logarithm), mode),
    }
}

/// FYL2X.
pub fn y_log2(y: Extended, x: Extended, mode: Mode) -> Outcome {
    match (y.class(), x.class()) {
        (Zero, Zero | Infinity) => Outcome::INVALID,
        (Infinity, Zero) => Outcome::exact(y.signed(!y.is_negative())),
        (_, Zero) => Outcome::zero_divide(!y.is_negative()),
        _ if x.is_negative() => Outcome::INVALID,
        (_, Infinity) => Outcome::exact(x.signed(y.is_negative())),
        _ => times_logarithm(y, log2(Wide::of(x)), mode),
    }
}

/// FYL2XP1. Beyond ±(1 - √2/2) the result is undefined, and we carry on with the same function.
pub fn y_log2_one_plus(y: Extended, x: Extended, mode: Mode) -> Outcome {
    let (small, sum) = (Wide::of(x), Wide::of(x).plus(Wide::ONE));
    match x.class() {
        Zero => times_logarithm(y, small, mode),
        Infinity => y_log2(y, x, mode),
        _ if small.exponent < -2 => times_logarithm(y, log2_near_one(small), mode),
        _ if sum.is_zero() => y_log2(y, Extended::ZERO, mode),
        _ if sum.negative => Outcome::INVALID,
        _ => times_logarithm(y, log2(sum), mode),
    }
}

/// The differential tests allow the host its own error. These values are the nearest to the truth,
/// worked out to 260 bits with mpmath.
#[cfg(test)]
mod tests {
    use super::*;

    const MODE: Mode = Mode { control: 0x37F, status: 0 };

    fn number(value: f64) -> Extended {
        Extended::from_binary(value.to_bits(), 11, 52).value
    }

    #[track_caller]
    fn check(outcome: Outcome, expected: u128) {
        assert_eq!(format!("{:X}", outcome.value.to_bits()), format!("{expected:X}"));
    }

    #[test]
    fn circular_functions_are_nearest_in_each_quadrant() {
        check(sine(number(0.78), MODE), 0x3FFE_B40A_1EB9_6A67_23DD);
        check(sine(number(2.0), MODE), 0x3FFE_E8C7_B756_8DA2_2EFD);
        check(sine(number(-3.0), MODE), 0xBFFC_9081_C36D_B6AA_DA79);
        check(sine(number(5.0), MODE), 0xBFFE_F57C_0FAF_04C9_9913);
        check(cosine(number(0.78), MODE), 0x3FFE_B5FE_6DFC_0BDF_D2A5);
        check(cosine(number(-2.0), MODE), 0xBFFD_D511_32BA_9B90_2522);
        check(cosine(number(1e-5), MODE), 0x3FFE_FFFF_FFFF_C906_404C);
        check(tangent_and_one(number(1.5), MODE).0, 0x4002_E19F_6A85_C43B_BAD3);
        check(tangent_and_one(number(-0.1), MODE).0, 0xBFFB_CD7C_43BA_185C_00DE);
    }

    #[test]
    fn reduction_uses_the_66_bit_pi() {
        check(sine(number(1e18), MODE), 0xBFFE_FE29_3239_D98B_5DC4);
        check(cosine(number(-123456789.0), MODE), 0x3FFC_8FA0_3BE4_8A13_C7C9);
    }

    #[test]
    fn angles_are_nearest_in_each_octant() {
        check(angle(number(0.43), number(1.0), MODE), 0x3FFD_CFEC_15AE_E2F2_F852);
        check(angle(number(-0.44), number(1.0), MODE), 0xBFFD_D43A_3EBC_9E1E_DC22);
        check(angle(number(1.0), number(0.3), MODE), 0x3FFF_A3C1_65D5_E40A_B6CC);
        check(angle(number(-1.0), number(-1e-9), MODE), 0xBFFF_C90F_DAA4_472A_3F3A);
        check(angle(number(2.0), number(-7.0), MODE), 0x4000_B740_3142_A6DA_F3DF);
    }

    #[test]
    fn powers_and_logarithms_are_nearest() {
        check(power_of_two_minus_one(number(0.99), MODE), 0x3FFE_FC76_9E9B_9C35_DB73);
        check(power_of_two_minus_one(number(-0.99), MODE), 0xBFFD_FE38_293B_FB0F_44FF);
        check(power_of_two_minus_one(number(1e-30), MODE), 0x3F9A_E0F0_6A33_9BB3_D939);
        check(y_log2(number(1.0), number(1.49), MODE), 0x3FFE_9347_AB3D_49BF_83F1);
        check(y_log2(number(-3.0), number(0.9999), MODE), 0x3FF3_E2ED_7ADA_96AE_3E26);
        check(y_log2(number(0.1), number(1e300), MODE), 0x4005_C750_D0C7_1049_D56D);
        check(y_log2_one_plus(number(1.0), number(-0.29), MODE), 0xBFFD_FCFB_DD32_EF00_418D);
        check(y_log2_one_plus(number(5.0), number(1e-30), MODE), 0x3F9E_924E_8130_4B42_78DA);
    }
}
