//! A 128-bit value that stays in a vector register of the host, and its views as lanes.

use std::arch::x86_64::{__m128i, _mm_movemask_epi8};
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

    /// The top bit of each lane of `size` bytes.
    #[inline(always)]
    pub fn signs<const HALVES: usize>(halves: [Self; HALVES], size: usize) -> u32 {
        let lanes = size_of::<Self>() / size;
        let of_half = |half: Self| match size {
            // SAFETY: SSE2 is part of x86-64.
            1 => unsafe { _mm_movemask_epi8(half.0) as u32 },
            _ => (0..lanes).map(|i| u32::from(half.bytes()[(i + 1) * size - 1] >> 7) << i).sum(),
        };
        (0..HALVES).map(|i| of_half(halves[i]) << (i * lanes)).sum()
    }
}
