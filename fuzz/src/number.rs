//! Numbers that are cheap to spell if they lie near an edge.

use arbitrary::Arbitrary;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Byte(u8),
    Word(u16),
    Negative(u8),
    NearPower(u8, i8),
    Half(u32),
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Byte(value) => value.into(),
            Self::Word(value) => value.into(),
            Self::Negative(value) => !u64::from(value),
            Self::NearPower(power, near) => (1u64 << (power % 64)).wrapping_add_signed(near.into()),
            Self::Half(value) => value.into(),
            Self::Any(value) => value,
        }
    }
}
