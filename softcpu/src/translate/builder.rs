//! The state of a region under construction, and the loop over its instructions.

use dynasmrt::SimpleAssembler;
use iced_x86::{Encoder, Instruction};

use super::exits::{Cold, Constant};
use super::flags::Flags;
use super::layout::{self, PAGE};
use super::plan::{End, Item};
use super::routines::Routines;
use super::vector::Vectors;
use crate::blocks::Variant;
use crate::core::RIP;
use crate::op::Op;
use crate::retired::Counts;

/// The low four bits of a Jcc opcode, or none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Condition(pub u8);

impl Condition {
    pub const AE: Self = Self(3);
    pub const E: Self = Self(4);
    pub const NE: Self = Self(5);
    pub const BE: Self = Self(6);
    pub const A: Self = Self(7);
    pub const ALWAYS: Self = Self(16);

    pub fn inverse(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// The end of a 32-bit displacement that is still to be filled in.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Site(pub usize);

/// Jumps between offsets of one buffer. Labels would cost more than all the rest of assembly.
pub(super) trait Jumps {
    fn here(&self) -> usize;
    /// A jump that goes on to the next instruction until it is aimed.
    fn jump(&mut self, condition: Condition) -> Site;
    fn aim(&mut self, site: Site, target: usize);

    fn land(&mut self, site: Site) {
        self.aim(site, self.here());
    }

    fn jump_to(&mut self, condition: Condition, target: usize) {
        let site = self.jump(condition);
        self.aim(site, target);
    }
}

impl Jumps for SimpleAssembler {
    fn here(&self) -> usize {
        self.ops.len()
    }

    fn jump(&mut self, condition: Condition) -> Site {
        match condition {
            Condition::ALWAYS => self.ops.extend([0xE9, 0, 0, 0, 0]),
            Condition(code) => self.ops.extend([0x0F, 0x80 | code, 0, 0, 0, 0]),
        }
        Site(self.here())
    }

    fn aim(&mut self, Site(end): Site, target: usize) {
        self.ops[end - 4..end].copy_from_slice(&(target.wrapping_sub(end) as u32).to_le_bytes());
    }
}

/// What has happened since the region was entered. Exits add it up; instructions pay nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub counts: Counts,
    pub branch_records: i32,
    pub access_records: i32,
}

/// A point between two instructions.
#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    pub offset: u64,
    pub progress: Progress,
}

pub(super) struct Builder {
    pub code: SimpleAssembler,
    encoder: Encoder,
    pub routines: Routines,
    /// Where in the arena the code will lie.
    pub origin: usize,
    pub variant: Variant,
    pub flags: Flags,
    pub vectors: Vectors,
    pub progress: Progress,
    /// Just before the current instruction.
    pub start: Point,
    pub cold: Vec<(Site, Cold)>,
    pub constants: Vec<(Site, Constant)>,
}

impl Builder {
    pub fn new(routines: Routines) -> Self {
        Self {
            code: SimpleAssembler::new(),
            encoder: Encoder::new(64),
            routines,
            origin: 0,
            variant: Variant::default(),
            flags: Flags::default(),
            vectors: Vectors::default(),
            progress: Progress::default(),
            start: Point::default(),
            cold: Vec::new(),
            constants: Vec::new(),
        }
    }

    pub fn build(&mut self, origin: usize, variant: Variant, items: &[Item], end: End) -> &[u8] {
        self.code.ops.clear();
        (self.origin, self.variant) = (origin, variant);
        (self.flags, self.vectors, self.progress) = Default::default();
        let mut rest = items;
        while let [item, following @ ..] = rest {
            self.start = Point { offset: item.instruction.ip(), progress: self.progress };
            if item.op.branch.is_some() {
                self.branch(item, following.first());
                rest = following;
                continue;
            }
            let done;
            (done, rest) = rest.split_at(self.plain(rest));
            done.iter().for_each(|item| self.progress.counts += item.op.counts());
            if let (Some(last), []) = (done.last(), rest) {
                self.fall_out(last.instruction.next_ip(), end);
            }
        }
        self.finish();
        &self.code.ops
    }

    /// Emits the first of `items`, which is no branch, and perhaps more. Returns how many.
    fn plain(&mut self, items: &[Item]) -> usize {
        if let Some(count) = self.stack(items) {
            return count;
        }
        let item = &items[0];
        if !(self.integer(item, &items[1..]) || self.vector(item) || self.system(item)) {
            self.interpret(item);
        }
        1
    }

    /// Calls the interpreter's handler.
    fn interpret(&mut self, item: &Item) {
        self.clobber_flags();
        let accesses = item.op.is(Op::LOADS | Op::STORES)
            || item.op.has_memory()
            || item.instruction.is_string_instruction();
        if accesses && self.variant.traces_accesses() {
            return self.bail_if(Condition::ALWAYS);
        }
        emit!(self.code
            ; mov rax, [BYTE r15 + PAGE]
            ; add rax, item.instruction.next_ip() as i32
            ; mov [r15 + layout::register(RIP as u8)], rax
            ; lea r11, [rip + 0]
        );
        self.refer_to(Constant::Op(item.op));
        self.call(self.routines.interpret);
        self.bail_if(Condition::NE);
        self.vectors = Vectors::default();
    }

    /// Appends an instruction whose operands are the host's.
    pub fn encode(&mut self, instruction: &Instruction) {
        self.encoder.set_buffer(std::mem::take(&mut self.code.ops));
        self.encoder.encode(instruction, 0).expect("renamed operands suit their instruction");
        self.code.ops = self.encoder.take_buffer();
    }

    /// Jumps to an offset in the arena.
    pub fn jump_out(&mut self, condition: Condition, routine: usize) {
        self.code.jump_to(condition, routine.wrapping_sub(self.origin));
    }

    pub fn call(&mut self, routine: usize) {
        self.code.ops.extend([0xE8, 0, 0, 0, 0]);
        self.code.aim(Site(self.code.here()), routine.wrapping_sub(self.origin));
    }
}
