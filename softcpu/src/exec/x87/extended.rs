//! The 80-bit double extended-precision format, and exact conversions into it.

use std::cmp::Ordering;

use super::words::{IE, ZE};

/// Laid out as in memory, so that the host's x87 can load it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Extended {
    pub significand: u64,
    sign_exponent: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Zero,
    /// Pseudo-denormals included.
    Denormal,
    Normal,
    Infinity,
    QuietNan,
    SignallingNan,
    /// Unnormals, pseudo-infinities and pseudo-NaNs.
    Unsupported,
}

impl Extended {
    pub const BYTES: usize = 10;
    pub const BIAS: i32 = 0x3FFF;
    /// The biased exponent of infinities and NaNs.
    pub const SPECIAL: u16 = 0x7FFF;
    pub const INTEGER_BIT: u64 = 1 << 63;
    pub const QUIET_BIT: u64 = 1 << 62;

    pub const ZERO: Self = Self::new(false, 0, 0);
    pub const ONE: Self = Self::new(false, Self::BIAS as u16, Self::INTEGER_BIT);
    pub const LARGEST: Self = Self::new(false, Self::SPECIAL - 1, u64::MAX);
    pub const INFINITY: Self = Self::new(false, Self::SPECIAL, Self::INTEGER_BIT);
    pub const INDEFINITE: Self =
        Self::new(true, Self::SPECIAL, Self::INTEGER_BIT | Self::QUIET_BIT);

    /// The exponent is biased.
    pub const fn new(negative: bool, exponent: u16, significand: u64) -> Self {
        Self { significand, sign_exponent: (negative as u16) << 15 | exponent }
    }

    pub fn from_bits(bits: u128) -> Self {
        Self { significand: bits as u64, sign_exponent: (bits >> 64) as u16 }
    }

    pub fn to_bits(self) -> u128 {
        u128::from(self.sign_exponent) << 64 | u128::from(self.significand)
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [significand @ .., low, high] = bytes;
        let sign_exponent = u16::from_le_bytes([low, high]);
        Self { significand: u64::from_le_bytes(significand), sign_exponent }
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let bytes = self.to_bits().to_le_bytes();
        std::array::from_fn(|i| bytes[i])
    }

    /// `magnitude` times two to the `power`, which must be zero or in the normal range.
    fn scaled(negative: bool, magnitude: u64, power: i32) -> Self {
        let Some(top) = magnitude.checked_ilog2() else { return Self::ZERO.signed(negative) };
        Self::new(negative, (Self::BIAS + power + top as i32) as u16, magnitude << (63 - top))
    }

    pub fn from_integer(value: i64) -> Self {
        Self::scaled(value < 0, value.unsigned_abs(), 0)
    }

    /// Eighteen packed digits and a sign. A digit above nine has its binary value.
    pub fn from_decimal(packed: Self) -> Self {
        let digit = |i: u32| (packed.to_bits() >> (4 * i)) as u64 & 0xF;
        Self::scaled(packed.is_negative(), (0..18).rev().fold(0, |sum, i| sum * 10 + digit(i)), 0)
    }

    /// Widens an IEEE format with fields of these widths. A signalling NaN stays one.
    #[inline]
    pub fn from_binary(bits: u64, exponent_bits: u32, fraction_bits: u32) -> Operand {
        let special = (1 << exponent_bits) - 1;
        let negative = bits >> (exponent_bits + fraction_bits) != 0;
        let exponent = (bits >> fraction_bits) as i32 & special;
        let fraction = bits & ((1 << fraction_bits) - 1);
        let significand = Self::INTEGER_BIT | fraction << (63 - fraction_bits);
        let value = if exponent == 0 {
            Self::scaled(negative, fraction, 1 - special / 2 - fraction_bits as i32)
        } else if exponent == special {
            Self::new(negative, Self::SPECIAL, significand)
        } else {
            Self::new(negative, (exponent - special / 2 + Self::BIAS) as u16, significand)
        };
        Operand { value, denormal: exponent == 0 && fraction != 0 }
    }

    pub fn is_negative(self) -> bool {
        self.sign_exponent > Self::SPECIAL
    }

    /// The same magnitude with this sign.
    pub fn signed(self, negative: bool) -> Self {
        Self::new(negative, self.exponent(), self.significand)
    }

    /// Biased.
    pub fn exponent(self) -> u16 {
        self.sign_exponent & Self::SPECIAL
    }

    pub fn class(self) -> Class {
        match (self.exponent(), self.significand) {
            (0, 0) => Class::Zero,
            (0, _) => Class::Denormal,
            (_, ..Self::INTEGER_BIT) => Class::Unsupported,
            (Self::SPECIAL, Self::INTEGER_BIT) => Class::Infinity,
            (Self::SPECIAL, bits) if bits & Self::QUIET_BIT != 0 => Class::QuietNan,
            (Self::SPECIAL, _) => Class::SignallingNan,
            _ => Class::Normal,
        }
    }

    pub fn is_number(self) -> bool {
        !matches!(self.class(), Class::QuietNan | Class::SignallingNan | Class::Unsupported)
    }

    /// `None` if the two are unordered.
    pub fn compare(self, other: Self) -> Option<Ordering> {
        let key = |number: Self| {
            let exponent = number.exponent().max(1) - 1;
            let magnitude = i128::from(exponent) << 64 | i128::from(number.significand);
            if number.is_negative() { -magnitude } else { magnitude }
        };
        (self.is_number() && other.is_number()).then(|| key(self).cmp(&key(other)))
    }
}

/// A source operand, widened.
#[derive(Clone, Copy)]
pub struct Operand {
    pub value: Extended,
    /// It was denormal in the format that it came from.
    pub denormal: bool,
}

impl From<Extended> for Operand {
    fn from(value: Extended) -> Self {
        Self { value, denormal: value.exponent() == 0 && value.significand != 0 }
    }
}

/// A result, and the bits that it sets in the status word.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub value: Extended,
    pub flags: u16,
}

impl Outcome {
    pub const INVALID: Self = Self { value: Extended::INDEFINITE, flags: IE };

    pub fn exact(value: Extended) -> Self {
        Self { value, flags: 0 }
    }

    /// The masked response to an invalid operation, a stack fault included.
    pub fn indefinite(flags: u16) -> Self {
        Self { value: Extended::INDEFINITE, flags }
    }

    pub fn zero_divide(negative: bool) -> Self {
        Self { value: Extended::INFINITY.signed(negative), flags: ZE }
    }
}
