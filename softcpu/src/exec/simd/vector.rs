//! A 128-bit value that stays in a vector register of the host, and its views as lanes.

use std::arch::x86_64::__m128i;
use std::mem::transmute;

use vm_memory::ByteValued;

/// Narrower operands lie in the low bits, with zeroes above.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Vector(pub __m128i);

// SAFETY: it is 16 bytes of which every pattern is a value.
unsafe impl ByteValued for Vector {}

macro_rules! views {
    ($($name:ident: $type:ty),*) => {$(
        impl Vector {
            #[inline(always)]
            pub fn $name(self) -> $type {
                // SAFETY: both types are 16 bytes of which every pattern is a value.
                unsafe { transmute::<Self, $type>(self) }
            }
        }

        impl From<$type> for Vector {
            #[inline(always)]
            fn from(value: $type) -> Self {
                // SAFETY: both types are 16 bytes of which every pattern is a value.
                unsafe { transmute::<$type, Self>(value) }
            }
        }
    )*};
}
views!(bytes: [u8; 16], words: [u16; 8], dwords: [u32; 4], qwords: [u64; 2], bits: u128);

impl Vector {
    #[inline(always)]
    pub fn from_low(value: u64) -> Self {
        [value, 0].into()
    }

    #[inline(always)]
    pub fn low(self) -> u64 {
        self.qwords()[0]
    }
}
