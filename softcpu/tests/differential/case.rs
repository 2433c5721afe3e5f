//! One instruction with everything that it reads, and what came of running it.

use std::fmt::{self, Write};

use iced_x86::{ConstantOffsets, Instruction, OpKind, Register};
use x86::{Fpu, Gpr, Rflags, Sreg, Vector};

use crate::encode::decode;
use crate::forms::{Family, family};
use crate::layout::{self, CODE, DATA, Data, FS_BASE, GS_BASE, INT3, LOW_WINDOW};

/// The registers of ring 3.
#[derive(Clone, PartialEq, Eq)]
pub struct Context {
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: Rflags,
    pub selectors: [u16; 6],
    pub fpu: Fpu,
}

impl Context {
    /// The index, shift and mask of a general register.
    fn field(register: Register) -> (usize, u32, u64) {
        let shift = if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 };
        (register.full_register().number(), shift, u64::MAX >> (64 - 8 * register.size()))
    }

    pub fn get(&self, register: Register) -> u64 {
        let (index, shift, mask) = Self::field(register);
        self.gpr[index] >> shift & mask
    }

    /// Keeps the rest of the full register, whatever the size.
    pub fn set(&mut self, register: Register, value: u64) {
        let (index, shift, mask) = Self::field(register);
        self.gpr[index] = self.gpr[index] & !(mask << shift) | (value & mask) << shift;
    }
}

#[derive(Clone)]
pub struct Case {
    pub bitness: u32,
    pub bytes: Vec<u8>,
    pub instruction: Instruction,
    pub context: Context,
    pub data: Data,
    /// The linear address of the memory operand, if the instruction accesses one.
    pub operand: Option<u64>,
}

impl Case {
    /// 64-bit code written out by a test. RBX, RSP, RBP, RSI and RDI point to writable zeroes.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let mut context = Context {
            gpr: [0; 16],
            rip: LOW_WINDOW + CODE.start,
            rflags: Rflags::FIXED | Rflags::IF,
            selectors: [0; 6],
            fpu: Fpu::default(),
        };
        context.selectors[Sreg::CS as usize] = layout::USER_CODE;
        context.selectors[Sreg::SS as usize] = layout::USER_DATA;
        for number in Gpr::RBX as usize..=Gpr::RDI as usize {
            context.gpr[number] = LOW_WINDOW + DATA.start + 0x200 * number as u64;
        }
        let instruction = decode(bytes, 64, context.rip).0;
        let data = Data(vec![0; Data::SIZE]);
        Self { bitness: 64, bytes: bytes.to_vec(), instruction, context, data, operand: None }
    }

    pub fn segment_base(&self, segment: Sreg) -> u64 {
        match (self.bitness, segment) {
            (64, Sreg::FS) => FS_BASE,
            (64, Sreg::GS) => GS_BASE,
            (64, _) => 0,
            _ => layout::segment(self.context.selectors[segment as usize]).base,
        }
    }

    /// The instruction's offset in the window.
    pub fn code_offset(&self) -> u64 {
        let linear = self.segment_base(Sreg::CS) + self.context.rip;
        layout::window_offset(linear).expect("the instruction is in the window")
    }

    /// The register that counts, if this is a repeated string instruction.
    pub fn repeat_counter(&self) -> Option<Register> {
        use OpKind::*;
        let instruction = &self.instruction;
        let repeated = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        let counter = instruction.op_kinds().find_map(|kind| match kind {
            MemorySegSI | MemoryESDI => Some(iced_x86::Register::CX),
            MemorySegESI | MemoryESEDI => Some(iced_x86::Register::ECX),
            MemorySegRSI | MemoryESRDI => Some(iced_x86::Register::RCX),
            _ => None,
        });
        counter.filter(|_| repeated)
    }

    fn offsets(&self) -> ConstantOffsets {
        decode(&self.bytes, self.bitness, 0).1
    }

    pub fn displacement_size(&self) -> usize {
        self.offsets().displacement_size()
    }

    pub fn immediate_size(&self) -> usize {
        self.offsets().immediate_size()
    }

    /// Changes the number in `size` of the instruction's bytes.
    fn patch(&mut self, at: usize, size: usize, change: impl FnOnce(u64) -> u64) {
        let (field, mut old) = (&mut self.bytes[at..at + size], [0; 8]);
        old[..size].copy_from_slice(field);
        field.copy_from_slice(&change(u64::from_le_bytes(old)).to_le_bytes()[..size]);
        self.instruction = decode(&self.bytes, self.bitness, self.context.rip).0;
    }

    /// Sets the first immediate, or a branch's displacement, if there is one.
    pub fn set_immediate(&mut self, value: u64) {
        self.patch(self.offsets().immediate_offset(), self.immediate_size(), |_| value);
    }

    pub fn add_to_displacement(&mut self, distance: u64) {
        let at = self.offsets().displacement_offset();
        self.patch(at, self.displacement_size(), |old| old.wrapping_add(distance));
    }

    /// Fills in the code pages. The instruction may run off their end.
    pub fn write_code(&self, pages: &mut [u8]) {
        pages.fill(INT3);
        let place = &mut pages[(self.code_offset() - CODE.start) as usize..];
        place.iter_mut().zip(&self.bytes).for_each(|(to, from)| *to = *from);
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Context { gpr, rip, rflags, selectors, fpu } = &self.context;
        writeln!(out, "`{}` {:02x?} at {rip:#x}", self.instruction, self.bytes)?;
        writeln!(out, "  {rflags:?}, selectors {selectors:x?}, gpr {gpr:x?}")?;
        let Fpu { control, status, tags, mxcsr, .. } = fpu;
        writeln!(out, "  fcw {control:#x}, fsw {status:#x}, tags {tags:#x}, mxcsr {mxcsr:#x}")?;
        let named = (0..self.instruction.op_count()).map(|i| self.instruction.op_register(i));
        for register in named.chain([self.instruction.memory_index()]) {
            if register.is_vector_register() {
                let [low, high] = fpu.ymm[register.number()];
                writeln!(out, "  {register:?} {high:032x} {low:032x}")?;
            }
        }
        if family(self.instruction.code()) == Family::X87
            || self.instruction.op0_register().is_mm()
            || self.instruction.op1_register().is_mm()
        {
            writeln!(out, "  R0 to R7 {:x?}", fpu.registers)?;
        }
        if let Some(linear) = self.operand {
            let bytes = self.data.read(linear, self.instruction.memory_size().size().min(32));
            writeln!(out, "  [{linear:#x}] {bytes:02x?}")?;
        }
        Ok(())
    }
}

/// The exception that ends every run: the instruction's own, or that of the INT3 after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub vector: Vector,
    pub error_code: u64,
    /// CR2 for a page fault, and otherwise zero.
    pub address: u64,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Outcome {
    pub exception: Exception,
    pub context: Context,
    pub data: Data,
}

impl Outcome {
    /// Whether the instruction of `case` faulted.
    pub fn faulted(&self, case: &Case) -> bool {
        self.context.rip == case.context.rip
            && ![Vector::DB, Vector::BP].contains(&self.exception.vector)
    }

    /// A line for each part that differs, with `self` first.
    pub fn differences(&self, other: &Self) -> String {
        let mut lines = String::new();
        let mut compare = |name: &str, a: &dyn fmt::Debug, b: &dyn fmt::Debug| {
            let (a, b) = (format!("{a:x?}"), format!("{b:x?}"));
            if a != b {
                writeln!(lines, "  ! {name}: {a} against {b}").unwrap();
            }
        };
        compare("exception", &self.exception, &other.exception);
        let (a, b) = (&self.context, &other.context);
        macro_rules! fields {
            ($($($field:ident).+),*) => {
                $(compare(stringify!($($field).+), &a.$($field).+, &b.$($field).+);)*
            };
        }
        fields!(rip, rflags, selectors, fpu.control, fpu.status, fpu.tags, fpu.mxcsr);
        fields!(fpu.last_opcode, fpu.last_ip, fpu.last_dp);
        for i in 0..16 {
            compare(&format!("gpr {i}"), &a.gpr[i], &b.gpr[i]);
            compare(&format!("YMM{i}"), &a.fpu.ymm[i], &b.fpu.ymm[i]);
        }
        for i in 0..8 {
            compare(&format!("R{i}"), &a.fpu.registers[i], &b.fpu.registers[i]);
        }
        let rows = self.data.0.chunks(16).zip(other.data.0.chunks(16)).zip(DATA.step_by(16));
        for ((a, b), offset) in rows.filter(|((a, b), _)| a != b).take(4) {
            compare(&format!("memory at {offset:#x}"), &a, &b);
        }
        lines
    }
}
