//! The x87, MMX and SSE registers, and their FXSAVE image.

/// The bits of MXCSR that software may set.
pub(crate) const MXCSR_MASK: u32 = 0xFFFF;

/// The floating-point and vector registers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Fpu {
    pub xmm: [u128; 16],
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
            xmm: [0; 16],
            registers: [0; 8],
            control: 0x37F,
            status: 0,
            tags: 0,
            last_opcode: 0,
            last_ip: 0,
            last_dp: 0,
            mxcsr: 0x1F80,
        }
    }
}

impl Fpu {
    /// The physical number of ST(`i`).
    pub(crate) fn physical(&self, i: usize) -> usize {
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
        put(28, &MXCSR_MASK.to_le_bytes());
        for i in 0..8 {
            put(32 + 16 * i, &self.registers[self.physical(i)].to_le_bytes());
        }
        for (i, xmm) in self.xmm.iter().enumerate() {
            put(160 + 16 * i, &xmm.to_le_bytes());
        }
        image
    }

    /// The registers in an image that FXSAVE64 wrote. Reserved bits of MXCSR are dropped.
    pub fn from_fxsave(image: &[u8; 512]) -> Self {
        let (rows, _) = image.as_chunks::<16>();
        let row = |i: usize| u128::from_le_bytes(rows[i]);
        let mut fpu = Self {
            xmm: std::array::from_fn(|i| row(10 + i)),
            registers: [0; 8],
            control: row(0) as u16,
            status: (row(0) >> 16) as u16,
            tags: image[4],
            last_opcode: (row(0) >> 48) as u16 & 0x7FF,
            last_ip: (row(0) >> 64) as u64,
            last_dp: row(1) as u64,
            mxcsr: (row(1) >> 64) as u32 & MXCSR_MASK,
        };
        for i in 0..8 {
            fpu.registers[fpu.physical(i)] = row(2 + i) & ((1 << 80) - 1);
        }
        fpu
    }
}
