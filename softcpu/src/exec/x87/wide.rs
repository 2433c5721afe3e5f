//! Finite numbers with 128-bit significands and no limit on the exponent, for the operations in
//! which processors differ. The arithmetic is `const` so that it can build tables.

use super::extended::{Extended, Outcome};
use super::words::{C1, Mode, NEAREST, OE, PE, UE, when};

/// An unmasked overflow or underflow moves the exponent this far back into range.
const BIAS_ADJUST: i32 = 0x6000;

#[derive(Clone, Copy)]
pub struct Wide {
    pub negative: bool,
    /// The weight of the significand's top bit, as a power of two.
    pub exponent: i32,
    /// Zero, or with its top bit set.
    pub significand: u128,
}

/// Shifts right, and sets the lowest bit if anything is lost.
const fn shift_sticky(bits: u128, count: u32) -> u128 {
    let kept = bits.unbounded_shr(count);
    kept | (kept.unbounded_shl(count) != bits) as u128
}

impl Wide {
    pub const ONE: Self = Self::integer(1);
    pub const PI: Self = Self::constant(1, 0xC90F_DAA2_2168_C234_C4C6_628B_80DC_1CD1);
    pub const LOG2_10: Self = Self::constant(1, 0xD49A_784B_CD1B_8AFE_492B_F6FF_4DAF_DB4C);
    pub const LOG2_E: Self = Self::constant(0, 0xB8AA_3B29_5C17_F0BB_BE87_FED0_691D_3E88);
    pub const LOG10_2: Self = Self::constant(-2, 0x9A20_9A84_FBCF_F798_8F89_59AC_0B7C_9178);
    pub const LN_2: Self = Self::constant(-1, 0xB172_17F7_D1CF_79AB_C9E3_B398_03F2_F6AF);

    const fn constant(exponent: i32, significand: u128) -> Self {
        Self { negative: false, exponent, significand }
    }

    /// `magnitude` times two to the `power`.
    pub const fn new(negative: bool, magnitude: u128, power: i32) -> Self {
        let zeros = magnitude.leading_zeros();
        let significand = magnitude.unbounded_shl(zeros);
        Self { negative, exponent: power + 127 - zeros as i32, significand }
    }

    pub const fn integer(value: i32) -> Self {
        Self::new(value < 0, value.unsigned_abs() as u128, 0)
    }

    /// `value` must be finite.
    pub fn of(value: Extended) -> Self {
        let exponent = i32::from(value.exponent().max(1)) - Extended::BIAS;
        Self::new(value.is_negative(), value.significand.into(), exponent - 63)
    }

    pub const fn is_zero(self) -> bool {
        self.significand == 0
    }

    /// The same magnitude with this sign.
    pub const fn signed(self, negative: bool) -> Self {
        Self { negative, ..self }
    }

    pub const fn negated(self) -> Self {
        self.signed(!self.negative)
    }

    /// Times two to the `power`.
    pub const fn scaled(self, power: i32) -> Self {
        Self { exponent: self.exponent + power, ..self }
    }

    /// Compares magnitudes, neither of them zero.
    pub const fn exceeds(self, other: Self) -> bool {
        self.exponent > other.exponent
            || self.exponent == other.exponent && self.significand > other.significand
    }

    pub const fn plus(self, other: Self) -> Self {
        if self.is_zero() || other.is_zero() {
            return if other.is_zero() { self } else { other };
        }
        let (large, small) = if self.exceeds(other) { (self, other) } else { (other, self) };
        let a = shift_sticky(large.significand, 1);
        let b = shift_sticky(small.significand, large.exponent.abs_diff(small.exponent) + 1);
        let magnitude = if large.negative == small.negative { a + b } else { a - b };
        Self::new(large.negative, magnitude, large.exponent - 126)
    }

    pub const fn minus(self, other: Self) -> Self {
        self.plus(other.negated())
    }

    /// Short of the product by at most a few units in the last place.
    pub const fn times(self, other: Self) -> Self {
        const LOW: u128 = u64::MAX as u128;
        let (a, b) = (self.significand, other.significand);
        let cross = (((a >> 64) * (b & LOW)) >> 64) + (((a & LOW) * (b >> 64)) >> 64);
        let power = self.exponent + other.exponent - 126;
        Self::new(self.negative != other.negative, (a >> 64) * (b >> 64) + cross, power)
    }

    /// Good to 120 bits. `divisor` must not be zero.
    pub const fn over(self, divisor: Self) -> Self {
        let quotient = self.rough_quotient(divisor);
        quotient.plus(self.minus(quotient.times(divisor)).rough_quotient(divisor))
    }

    /// Good to 62 bits.
    const fn rough_quotient(self, divisor: Self) -> Self {
        let magnitude = self.significand / (divisor.significand >> 64);
        Self::new(
            self.negative != divisor.negative,
            magnitude,
            self.exponent - divisor.exponent - 64,
        )
    }

    /// The upper half of `bits`, rounded, which may carry into a 65th bit; and PE and C1.
    fn round_half(self, bits: u128, mode: Mode) -> (u128, u16) {
        const HALF: u64 = 1 << 63;
        let (kept, lost) = (bits >> 64, bits as u64);
        let up = if mode.rounding() == NEAREST {
            lost > HALF || lost == HALF && kept & 1 != 0
        } else {
            lost != 0 && mode.rounds_outward(self.negative)
        };
        (kept + u128::from(up), when(lost != 0, PE) | when(up, C1))
    }

    /// Rounds to 64 bits whatever the precision control, with the responses to overflow and
    /// underflow that `mode` selects.
    pub fn round(self, mode: Mode) -> Outcome {
        const LARGEST: i32 = Extended::SPECIAL as i32 - 1;
        let special =
            |value: Extended, flags| Outcome { value: value.signed(self.negative), flags };
        let finite = |exponent: i32, significand: u128, flags| {
            special(Extended::new(false, exponent as u16, significand as u64), flags)
        };
        if self.is_zero() {
            return special(Extended::ZERO, 0);
        }
        let biased = self.exponent + Extended::BIAS;
        let (rounded, flags) = self.round_half(self.significand, mode);
        let carry = (rounded >> 64) as i32;
        let (exponent, significand) = (biased + carry, rounded >> carry);
        match exponent {
            1..=LARGEST => finite(exponent, significand, flags),
            ..=0 if !mode.traps(UE) => {
                let denormal = shift_sticky(self.significand, biased.abs_diff(1));
                let (rounded, flags) = self.round_half(denormal, mode);
                finite((rounded >> 63) as i32, rounded, flags | when(flags != 0, UE))
            }
            ..=0 if exponent + BIAS_ADJUST > 0 => {
                finite(exponent + BIAS_ADJUST, significand, flags | UE)
            }
            ..=0 => special(Extended::ZERO, UE | PE),
            _ if mode.traps(OE) && exponent - BIAS_ADJUST <= LARGEST => {
                finite(exponent - BIAS_ADJUST, significand, flags | OE)
            }
            _ if mode.traps(OE)
                || mode.rounding() == NEAREST
                || mode.rounds_outward(self.negative) =>
            {
                special(Extended::INFINITY, OE | PE | C1)
            }
            _ => special(Extended::LARGEST, OE | PE),
        }
    }
}
