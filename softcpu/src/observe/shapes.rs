//! The shapes of the decoded instructions that have been observed.

use iced_x86::{Instruction, InstructionInfoFactory};
use x86::{PAGE_SIZE, Physical};

use super::Shape;
use crate::blocks::CodePage;
use crate::op::Op;

/// 48 MiB of them.
const MAX_SHAPES: usize = 1 << 22;
/// More than one region can add.
const MARGIN: usize = 1 << 10;

/// Some shapes, and where their instructions start: what translated code records of a block.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Piece {
    /// The first shape, and in the lowest byte their number.
    shapes: u32,
    page: CodePage,
    offset: u16,
}

impl Piece {
    pub fn new(first: u32, count: usize, page: CodePage, physical: Physical) -> Self {
        Self {
            shapes: first << u8::BITS | count as u32,
            page,
            offset: physical.page_offset() as u16,
        }
    }

    pub fn to_bits(self) -> u64 {
        u64::from(self.shapes) | u64::from(self.page.0) << 32 | u64::from(self.offset) << 48
    }

    #[inline(always)]
    pub fn page(self) -> CodePage {
        self.page
    }

    #[inline(always)]
    pub fn offset(self) -> u64 {
        u64::from(self.offset) % PAGE_SIZE
    }
}

pub(crate) struct Shapes {
    shapes: Vec<Shape>,
    /// The address of each [`CodePage`].
    pub frames: Vec<Physical>,
    factory: InstructionInfoFactory,
}

impl Shapes {
    pub fn new() -> Self {
        Self { shapes: Vec::new(), frames: Vec::new(), factory: InstructionInfoFactory::new() }
    }

    pub fn is_full(&self) -> bool {
        self.shapes.len() + MARGIN > MAX_SHAPES
    }

    pub fn clear(&mut self) {
        self.shapes.clear();
        self.frames.clear();
    }

    pub fn describe(&mut self, instruction: &Instruction, op: &Op) -> Shape {
        Shape::of(instruction, op, &mut self.factory)
    }

    /// Returns the place of the first.
    pub fn add<'a>(&mut self, instructions: impl Iterator<Item = (Instruction, &'a Op)>) -> u32 {
        let first = self.shapes.len();
        let describe = |(instruction, op)| Shape::of(&instruction, op, &mut self.factory);
        self.shapes.extend(instructions.map(describe));
        first as u32
    }

    #[inline(always)]
    pub fn of(&self, Piece { shapes, .. }: Piece) -> &[Shape] {
        &self.shapes[(shapes >> u8::BITS) as usize..][..usize::from(shapes as u8)]
    }

    #[inline(always)]
    pub fn frame(&self, page: CodePage) -> Physical {
        self.frames[page.index()]
    }
}
