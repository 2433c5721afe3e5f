//! The encodings of the few instructions that fixed sequences need in any size and with any operand
//! (Intel SDM, volume 2, "Instruction Format"). Sizes are in bytes.

use super::layout::R15;
use super::memory::Place;
use super::section::Section;

/// A sum of host registers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Sum {
    pub base: Option<u8>,
    pub index: Option<u8>,
    /// The index is shifted left by this much.
    pub scale: u8,
    pub displacement: i32,
}

impl Sum {
    pub fn of(base: u8, displacement: i32) -> Self {
        Self { base: Some(base), displacement, ..Self::default() }
    }
}

/// What the r/m field of a ModR/M byte may name.
#[derive(Clone, Copy)]
pub(super) enum Rm {
    Register(u8),
    /// A displacement from R15.
    Core(i32),
    Guest(Place),
}

/// The operations of the first opcodes, by their number there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alu {
    Add = 0,
    Or = 1,
    And = 4,
    Sub = 5,
    Xor = 6,
    Cmp = 7,
}

/// An instruction with two operands of one size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Binary {
    Mov,
    Test,
    Alu(Alu),
}

impl Section {
    /// The first operand is the register.
    pub fn onto_register(&mut self, operation: Binary, size: usize, register: u8, source: Rm) {
        let opcode = match operation {
            Binary::Mov => 0x8A,
            Binary::Test => 0x84,
            Binary::Alu(alu) => (alu as u8) << 3 | 2,
        };
        self.with_modrm(size, size == 1, &[opcode | u8::from(size > 1)], register, source);
    }

    /// The second operand is the register.
    pub fn with_register(&mut self, operation: Binary, size: usize, first: Rm, register: u8) {
        let opcode = match operation {
            Binary::Mov => 0x88,
            Binary::Test => 0x84,
            Binary::Alu(alu) => (alu as u8) << 3,
        };
        self.with_modrm(size, size == 1, &[opcode | u8::from(size > 1)], register, first);
    }

    pub fn with_immediate(&mut self, operation: Binary, size: usize, first: Rm, value: i32) {
        let is_short = size > 1 && i8::try_from(value).is_ok();
        let (opcode, extension, length) = match operation {
            Binary::Mov => (0xC6, 0, size.min(4)),
            Binary::Test => (0xF6, 0, size.min(4)),
            Binary::Alu(alu) if is_short => (0x82, alu as u8, 1),
            Binary::Alu(alu) => (0x80, alu as u8, size.min(4)),
        };
        self.with_modrm(size, size == 1, &[opcode | u8::from(size > 1)], extension, first);
        self.ops.extend_from_slice(&value.to_le_bytes()[..length]);
    }

    /// MOVZX, MOVSX or MOVSXD.
    pub fn widen(&mut self, signed: bool, size: usize, register: u8, from: usize, source: Rm) {
        let two_bytes = [0x0F, 0xB6 | u8::from(signed) << 3 | u8::from(from > 1)];
        let opcode: &[u8] = if from == 4 { &[0x63] } else { &two_bytes };
        self.with_modrm(size, from == 1, opcode, register, source);
    }

    /// Moves eight bytes through the host's stack, and so needs no register.
    pub fn copy(&mut self, to: Rm, from: Rm) {
        self.with_modrm(4, false, &[0xFF], 6, from);
        self.with_modrm(4, false, &[0x8F], 0, to);
    }

    /// Keeps the flags.
    pub fn lea(&mut self, size: usize, register: u8, sum: Sum) {
        match sum {
            Sum { base: Some(base), index: None, displacement: 0, .. } => {
                if (base, size) != (register, 8) {
                    self.onto_register(Binary::Mov, size, register, Rm::Register(base));
                }
            }
            _ => self.with_sum(size, false, &[0x8D], register, sum),
        }
    }

    fn with_modrm(&mut self, size: usize, bytes: bool, opcode: &[u8], register: u8, rm: Rm) {
        match rm {
            Rm::Register(other) => {
                self.up_to_opcode(size, bytes, opcode, [register, 0, other]);
                self.ops.push(fields(3, register, other));
            }
            Rm::Core(at) => self.with_sum(size, bytes, opcode, register, Sum::of(R15, at)),
            Rm::Guest(place) => self.with_sum(size, bytes, opcode, register, place.sum()),
        }
    }

    fn with_sum(&mut self, size: usize, bytes: bool, opcode: &[u8], register: u8, sum: Sum) {
        /// In the r/m field and as an index, and as a base with no displacement.
        const SIB_OR_NO_INDEX: u8 = 4;
        const NO_BASE: u8 = 5;
        let (base, index) = (sum.base.unwrap_or(NO_BASE), sum.index.unwrap_or(SIB_OR_NO_INDEX));
        self.up_to_opcode(size, bytes, opcode, [register, index, base]);
        let (mode, length) = match sum.displacement {
            _ if sum.base.is_none() => (0, 4),
            0 if base % 8 != NO_BASE => (0, 0),
            -128..128 => (1, 1),
            _ => (2, 4),
        };
        if sum.index.is_some() || sum.base.is_none() || base % 8 == SIB_OR_NO_INDEX {
            let sib = fields(sum.scale, index, base);
            self.ops.extend([fields(mode, register, SIB_OR_NO_INDEX), sib]);
        } else {
            self.ops.push(fields(mode, register, base));
        }
        self.ops.extend_from_slice(&sum.displacement.to_le_bytes()[..length]);
    }

    /// With `bytes` there is always a REX prefix, so that no number means a high byte.
    fn up_to_opcode(&mut self, size: usize, bytes: bool, opcode: &[u8], registers: [u8; 3]) {
        if size == 2 {
            self.ops.push(0x66);
        }
        let wrxb = registers.iter().fold(u8::from(size == 8), |bits, number| 2 * bits + number / 8);
        if wrxb != 0 || bytes {
            self.ops.push(0x40 | wrxb);
        }
        self.ops.extend_from_slice(opcode);
    }
}

/// A ModR/M or SIB byte.
fn fields(top: u8, middle: u8, bottom: u8) -> u8 {
    top << 6 | (middle % 8) << 3 | (bottom % 8)
}
