//! The XSAVE area (SDM 1, 13.4). With AVX as its only extended component, the standard and the
//! compacted format put everything in the same places.

use core::ops::Range;

use crate::{Fpu, Xcr0};

/// The x87 component lies on both sides of MXCSR and its mask.
pub const X87_WORDS: Range<usize> = 0..24;
pub const MXCSR: Range<usize> = 24..32;
pub const X87_REGISTERS: Range<usize> = 32..160;
pub const XMM: Range<usize> = 160..416;
/// It starts with XSTATE_BV and XCOMP_BV.
pub const HEADER: Range<usize> = 512..576;
pub const YMM_HI128: Range<usize> = 576..832;
pub const SIZE: usize = YMM_HI128.end;

/// In XCOMP_BV: the area has the compacted format.
pub const COMPACTED: u64 = 1 << 63;

impl Xcr0 {
    /// The size in bytes of an area for these components.
    pub const fn area_size(self) -> usize {
        if self.has(Self::AVX) { YMM_HI128.end } else { HEADER.end }
    }
}

impl Fpu {
    /// XINUSE, for a mode with so many vector registers: the components that differ from their
    /// initial configuration (SDM 1, 13.6).
    pub fn in_use(&self, vectors: usize) -> Xcr0 {
        let half_in_use = |half: usize| self.ymm[..vectors].iter().any(|ymm| ymm[half] != 0);
        let initial = Self { ymm: self.ymm, mxcsr: self.mxcsr, ..Self::default() };
        Xcr0::X87.when(*self != initial)
            | Xcr0::SSE.when(half_in_use(0))
            | Xcr0::AVX.when(half_in_use(1))
    }

    /// An area with every component filled in, and this XSTATE_BV.
    pub fn to_xsave(&self, xstate_bv: Xcr0) -> [u8; SIZE] {
        let mut area = [0; SIZE];
        area[..HEADER.start].copy_from_slice(&self.to_fxsave());
        area[HEADER.start..][..8].copy_from_slice(&xstate_bv.0.to_le_bytes());
        for (row, [_, upper]) in area[YMM_HI128].as_chunks_mut().0.iter_mut().zip(&self.ymm) {
            *row = upper.to_le_bytes();
        }
        area
    }

    /// The registers in an area with every component filled in. Its header is ignored.
    pub fn from_xsave(area: &[u8; SIZE]) -> Self {
        let mut fpu = Self::from_fxsave(area.first_chunk().expect("it starts with that image"));
        for (&row, [_, upper]) in area[YMM_HI128].as_chunks().0.iter().zip(&mut fpu.ymm) {
            *upper = u128::from_le_bytes(row);
        }
        fpu
    }
}
