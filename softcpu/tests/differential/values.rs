//! Seeded operands that favour the edges.

use fastrand::Rng;
use iced_x86::MemorySize;

pub struct Values {
    pub rng: Rng,
    /// Seeds that a case draws from again and again, so that its operands are often equal.
    palette: Vec<u64>,
}

impl Values {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), palette: Vec::new() }
    }

    /// Call for each case.
    pub fn change_palette(&mut self) {
        let size = self.pick(&[0, 0, 1, 3]);
        self.palette = (0..size).map(|_| self.rng.u64(..)).collect();
    }

    pub fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// The source of one value.
    pub fn source(&mut self) -> Self {
        let reused = !self.palette.is_empty() && self.rng.bool();
        Self::new(if reused {
            self.palette[self.rng.usize(..self.palette.len())]
        } else {
            self.rng.u64(..)
        })
    }

    /// Often at an edge of one of the four operand sizes, with or without noise above it.
    pub fn integer(&mut self) -> u64 {
        let mut source = self.source();
        let bits = source.pick(&[8, 16, 32, 64, 64]);
        let value = source.lane(bits);
        match source.rng.u32(..3) {
            0 => value,
            1 => ((value << (64 - bits)) as i64 >> (64 - bits)) as u64,
            _ => value | source.rng.u64(..).unbounded_shl(bits),
        }
    }

    fn lane(&mut self, bits: u32) -> u64 {
        let near = self.rng.i64(-2..=2) as u64;
        let value = match self.rng.u32(..10) {
            0 => 0,
            1 => near,
            2 => near.wrapping_add(1 << (bits - 1)),
            3 => near.wrapping_add(1 << self.rng.u32(..bits)),
            4 => self.rng.i64(-18..=18) as u64,
            5 => self.rng.u64(..=66),
            6 => self.rng.u64(..) >> self.rng.u32(..64),
            _ => self.rng.u64(..),
        };
        value & u64::MAX >> (64 - bits)
    }

    /// The bits of a binary floating-point number with fields of these widths.
    pub fn float(&mut self, exponent_bits: u32, fraction_bits: u32) -> u64 {
        let mut source = self.source();
        let (top, ones) = ((1 << exponent_bits) - 1, (1u64 << fraction_bits) - 1);
        let bias: i64 = top / 2;
        let near = source.rng.i64(-2..=2);
        let exponent = match source.rng.u32(..16) {
            0 | 1 => 0,
            2 => top,
            3 => near.abs(),
            4 | 5 => top - 1 - near.abs() / 2,
            // Where products leave the range, integers end, and singles end.
            6 => bias + source.pick(&[-bias / 2, bias / 2]) + near,
            7 => bias + source.pick(&[23, 31, 52, 63]) + near,
            8 => bias + source.pick(&[-149, -126, 127]) + near,
            9 => source.rng.i64(0..=top),
            10..13 => bias + source.rng.i64(-30..=30),
            _ => bias + near,
        };
        let shift = source.rng.u32(..fraction_bits);
        let fraction = match source.rng.u32(..8) {
            0 | 1 => 0,
            2 => ones << source.pick(&[0, shift]),
            3 => 1 << shift,
            4 => source.rng.u64(..) << shift,
            _ => source.rng.u64(..),
        };
        let sign = u64::from(self.rng.bool()) << exponent_bits;
        (sign | exponent.clamp(0, top) as u64) << fraction_bits | fraction & ones
    }

    /// 128 bits of lanes of one type.
    pub fn vector(&mut self, element: MemorySize) -> u128 {
        let bits = match element.size() {
            size @ (1 | 2 | 4 | 8) => 8 * size as u32,
            _ => self.pick(&[8, 16, 32, 64]),
        };
        let mut lane = || match element {
            MemorySize::Float16 => self.float(5, 10),
            MemorySize::Float32 => self.float(8, 23),
            MemorySize::Float64 => self.float(11, 52),
            _ => self.source().lane(bits),
        };
        let vector = (0..128 / bits).map(|i| u128::from(lane()) << (i * bits)).sum();
        // A shift count is a whole quadword.
        if !element.is_signed() && self.one_in(8) {
            vector >> 64 << 64 | self.rng.u128(..=66)
        } else {
            vector
        }
    }

    /// Four singles around the range of half precision, many of which it holds exactly.
    pub fn narrowable(&mut self) -> u128 {
        let mut lane = || {
            let exponent = 127 + self.pick(&[-25, -19, -14, 0, 15]) + self.rng.i64(-2..=2);
            let dropped = self.pick(&[0, 12, 13, 13, 18, 23]);
            let kept = 1 << 31 | ((1 << 23) - (1 << dropped));
            u128::from(self.float(8, 23) & kept | (exponent as u64) << 23)
        };
        (0..4).map(|i| lane() << (32 * i)).sum()
    }

    /// A string of bytes or words from a small alphabet, which may end early.
    pub fn text(&mut self) -> u128 {
        let mut bytes = [0; 16].map(|_| self.pick(b"aaaaabbz\xE9"));
        let end = 2 * self.rng.usize(..12);
        bytes.iter_mut().skip(end).take(2).for_each(|byte| *byte = 0);
        u128::from_le_bytes(bytes)
    }
}
