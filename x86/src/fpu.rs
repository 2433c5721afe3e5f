//! The x87, MMX, SSE and AVX registers, and their FXSAVE image.

use crate::bits::bits;

/// The x87 status and control words. These stay integers, since results are computed in them.
pub mod x87 {
    /// Exception flags in the status word. The control word has their masks in the same places.
    pub const IE: u16 = 1 << 0;
    pub const DE: u16 = 1 << 1;
    pub const ZE: u16 = 1 << 2;
    pub const OE: u16 = 1 << 3;
    pub const UE: u16 = 1 << 4;
    pub const PE: u16 = 1 << 5;
    pub const EXCEPTIONS: u16 = IE | DE | ZE | OE | UE | PE;

    /// The rest of the status word.
    pub const SF: u16 = 1 << 6;
    pub const ES: u16 = 1 << 7;
    pub const C0: u16 = 1 << 8;
    pub const C1: u16 = 1 << 9;
    pub const C2: u16 = 1 << 10;
    pub const TOP: u16 = 7 << 11;
    pub const C3: u16 = 1 << 14;
    pub const BUSY: u16 = 1 << 15;

    /// The rest of the control word.
    pub const CONTROL_FIXED: u16 = 1 << 6;
    pub const PC: u16 = 3 << 8;
    pub const RC: u16 = 3 << 10;
    pub const INFINITY_CONTROL: u16 = 1 << 12;

    /// Values of RC.
    pub const NEAREST: u16 = 0;
    pub const DOWN: u16 = 1 << 10;
    pub const UP: u16 = 2 << 10;
    pub const TOWARD_ZERO: u16 = 3 << 10;
}

/// MXCSR, likewise.
pub mod mxcsr {
    pub const IE: u32 = 1 << 0;
    pub const DE: u32 = 1 << 1;
    pub const ZE: u32 = 1 << 2;
    pub const OE: u32 = 1 << 3;
    pub const UE: u32 = 1 << 4;
    pub const PE: u32 = 1 << 5;
    pub const FLAGS: u32 = IE | DE | ZE | OE | UE | PE;
    pub const DAZ: u32 = 1 << 6;
    /// Each flag's mask is this far above it.
    pub const MASKS_SHIFT: u32 = 7;
    pub const MASKS: u32 = FLAGS << MASKS_SHIFT;
    pub const RC_SHIFT: u32 = 13;
    pub const RC: u32 = 3 << RC_SHIFT;
    pub const FTZ: u32 = 1 << 15;
    /// MXCSR_MASK: the bits that software may set.
    pub const WRITABLE: u32 = 0xFFFF;
}

bits! {
    /// The components of the state, in XCR0 and in an XSAVE image's XSTATE_BV.
    Xcr0(u64) {
        X87 = 1 << 0,
        SSE = 1 << 1,
        /// The upper halves of the YMM registers.
        AVX = 1 << 2,
    }
}

/// The floating-point and vector registers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Fpu {
    /// The lower half of each, which is the XMM register, and then the upper.
    pub ymm: [[u128; 2]; 16],
    /// R0 to R7, by physical number, in the low 80 bits. The low 64 are MM0 to MM7.
    pub registers: [u128; 8],
    pub control: u16,
    /// The status word, TOP included.
    pub status: u16,
    /// The abridged tag word: a bit for each physical register that is not empty.
    pub tags: u8,
    pub last_opcode: u16,
    pub last_ip: u64,
    pub last_dp: u64,
    pub mxcsr: u32,
}

impl Default for Fpu {
    /// The registers as FNINIT and RESET leave them.
    fn default() -> Self {
        Self {
            ymm: [[0; 2]; 16],
            registers: [0; 8],
            control: 0x37F,
            status: 0,
            tags: 0,
            last_opcode: 0,
            last_ip: 0,
            last_dp: 0,
            mxcsr: mxcsr::MASKS,
        }
    }
}

impl Fpu {
    /// The physical number of ST(`i`).
    #[inline]
    pub fn physical(&self, i: usize) -> usize {
        (usize::from(self.status >> 11) + i) & 7
    }

    /// The image that FXSAVE64 writes.
    pub fn to_fxsave(&self) -> [u8; 512] {
        let mut image = [0; 512];
        let mut put = |at: usize, bytes: &[u8]| image[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, &self.control.to_le_bytes());
        put(2, &self.status.to_le_bytes());
        put(4, &[self.tags]);
        put(6, &self.last_opcode.to_le_bytes());
        put(8, &self.last_ip.to_le_bytes());
        put(16, &self.last_dp.to_le_bytes());
        put(24, &self.mxcsr.to_le_bytes());
        put(28, &mxcsr::WRITABLE.to_le_bytes());
        for i in 0..8 {
            put(32 + 16 * i, &self.registers[self.physical(i)].to_le_bytes());
        }
        for (i, [xmm, _]) in self.ymm.iter().enumerate() {
            put(160 + 16 * i, &xmm.to_le_bytes());
        }
        image
    }

    /// The registers in an image that FXSAVE64 wrote. Reserved bits of MXCSR are dropped.
    pub fn from_fxsave(image: &[u8; 512]) -> Self {
        let (rows, _) = image.as_chunks::<16>();
        let row = |i: usize| u128::from_le_bytes(rows[i]);
        let mut fpu = Self {
            ymm: core::array::from_fn(|i| [row(10 + i), 0]),
            registers: [0; 8],
            control: row(0) as u16,
            status: (row(0) >> 16) as u16,
            tags: image[4],
            last_opcode: (row(0) >> 48) as u16 & 0x7FF,
            last_ip: (row(0) >> 64) as u64,
            last_dp: row(1) as u64,
            mxcsr: (row(1) >> 64) as u32 & mxcsr::WRITABLE,
        };
        for i in 0..8 {
            fpu.registers[fpu.physical(i)] = row(2 + i) & ((1 << 80) - 1);
        }
        fpu
    }
}
