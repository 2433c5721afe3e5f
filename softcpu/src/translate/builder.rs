//! The state of a region under construction, and the loop over its instructions.

use iced_x86::{Instruction, InstructionInfoFactory};
use x86::PAGE_SIZE;

use super::Constant;
use super::copies::Vectors;
use super::exits::Cold;
use super::flags::{Flags, Stride};
use super::flow::Edge;
use super::gate::{Gate, Grant, Registers};
use super::layout::{self, GUEST_RIP, PAGE, TlbPlace};
use super::memory::Checked;
use super::plan::{Item, Plan};
use super::routines::Routines;
use super::section::{Condition, Section, Site};
use crate::blocks::Variant;
use crate::retired::Counts;

/// What has happened since the tally was last charged. Exits add it up; instructions pay nothing.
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
    /// What gave the flags, if the core lacks them.
    pub stride: Option<Stride>,
}

/// The start of a region that may come back there with its vector registers still in the host's.
#[derive(Clone, Copy)]
pub(super) struct Loop {
    pub offset: u64,
    pub code: usize,
    pub vectors: Vectors,
}

pub(super) struct Builder {
    /// The main path and its side exits.
    pub code: Section,
    /// The cold code. It changes places with `code` while it is emitted.
    pub other_code: Section,
    gate: Gate,
    pub info: InstructionInfoFactory,
    /// Something has failed a check, so the code so far must never run.
    refused: bool,
    pub routines: Routines,
    pub variant: Variant,
    pub flags: Flags,
    stride: Option<Stride>,
    pub vectors: Vectors,
    pub own_loop: Option<Loop>,
    pub progress: Progress,
    /// Just before the current instruction.
    pub start: Point,
    pub side_exits: Vec<(Site, Edge)>,
    /// Each with the jumps that lead to it, repeated if they are fewer, and the copies there.
    pub cold: Vec<([Site; 3], Cold, Vectors)>,
    /// For [`Region::link`] to place and aim at.
    pub constants: Vec<(Site, Constant)>,
}

/// Finished code in which nothing was refused. The cache takes no other.
pub(super) struct Region<'a>(&'a mut Builder);

impl<'a> Region<'a> {
    /// The hot and the cold code, once `place` has found an offset for each constant.
    pub fn link(self, mut place: impl FnMut(Constant) -> usize) -> [&'a [u8]; 2] {
        while let Some((site, constant)) = self.0.constants.pop() {
            self.0.code.aim(site, place(constant));
        }
        [&self.0.code.ops, &self.0.other_code.ops]
    }
}

impl Builder {
    pub fn new(routines: Routines) -> Self {
        Self {
            code: Section::new(),
            other_code: Section::new(),
            gate: Gate::new(),
            info: InstructionInfoFactory::new(),
            refused: false,
            routines,
            variant: Variant::default(),
            flags: Flags::default(),
            stride: None,
            vectors: Vectors::default(),
            own_loop: None,
            progress: Progress::default(),
            start: Point::default(),
            side_exits: Vec::new(),
            cold: Vec::new(),
            constants: Vec::new(),
        }
    }

    /// Builds hot and cold code for these offsets in the arena, or tells which item was refused.
    pub fn build(
        &mut self,
        variant: Variant,
        plan: &Plan,
        [hot, cold]: [usize; 2],
    ) -> Result<Region<'_>, usize> {
        self.code.restart(hot);
        self.other_code.restart(cold);
        self.side_exits.clear();
        self.cold.clear();
        self.constants.clear();
        (self.variant, self.refused) = (variant, false);
        (self.flags, self.stride, self.vectors, self.progress) = Default::default();
        let offset = plan.items.first().map_or(0, |item| item.instruction.ip());
        self.start = Point { offset, ..Point::default() };
        self.own_loop = self.begin_loop(&plan.items);
        let mut rest = &plan.items[..];
        let mut current = 0;
        while let (false, [item, following @ ..]) = (self.refused, rest) {
            current = plan.items.len() - rest.len();
            self.start = Point {
                offset: item.instruction.ip(),
                progress: self.progress,
                stride: self.stride,
            };
            if item.overhang() > 0 {
                self.require_next_page(&plan.next_page[..item.overhang()]);
            }
            if item.op.branch.is_some() {
                self.branch(item, following.first());
                rest = following;
                continue;
            }
            // Nothing looks ahead past that check.
            let within = following.iter().take_while(|item| item.overhang() == 0).count();
            let done;
            (done, rest) = rest.split_at(self.plain(&rest[..=within]));
            done.iter().for_each(|item| self.retire(item));
            if let (Some(last), []) = (done.last(), rest) {
                self.fall_out(last.instruction.next_ip(), plan.end);
            }
        }
        self.finish();
        if self.refused { Err(current) } else { Ok(Region(self)) }
    }

    /// Emits the first of `items`, which is no branch, and perhaps more. Returns how many.
    fn plain(&mut self, items: &[Item]) -> usize {
        if let Some(count) = self.stack(items) {
            return count;
        }
        let (item, following) = (&items[0], &items[1..]);
        if !(self.integer(item, following) || self.vector(item, following) || self.system(item)) {
            self.interpret(item);
        }
        if item.instruction.rflags_modified() != 0 {
            self.stride = Stride::of(item, following);
            if self.stride.is_some() {
                self.discard_flags();
            }
        }
        1
    }

    /// Keeps the flags.
    fn retire(&mut self, item: &Item) {
        self.progress.counts += item.op.counts();
        if let Some(class) = item.op.arithmetic().filter(|_| self.variant.counts_arithmetic()) {
            let total = layout::arithmetic_total(self.variant.is_user(), class);
            emit!(self.code ; mov rax, [r15 + total] ; lea rax, [rax + 1] ; mov [r15 + total], rax);
        }
    }

    /// Bails out unless the next page can be fetched from, and starts with `bytes`.
    fn require_next_page(&mut self, bytes: &[u8]) {
        let tlb = TlbPlace::code(self.variant.is_user());
        self.clobber_flags();
        self.address_in_page(PAGE_SIZE);
        tlb.look_up(&mut self.code, false);
        self.bail_if(Condition::NE);
        emit!(self.code ; mov rax, [r15 + rax + tlb.host()]);
        for (offset, &byte) in (0..).zip(bytes) {
            emit!(self.code ; cmp BYTE [BYTE rax + offset], byte as i8);
            self.bail_if(Condition::NE);
        }
    }

    /// Calls the interpreter's handler.
    fn interpret(&mut self, item: &Item) {
        self.clobber_flags();
        self.release_vectors();
        // The handler's accesses go after those that the region has recorded so far.
        let access_records = std::mem::take(&mut self.progress.access_records);
        self.keep_records(Progress { access_records, ..Progress::default() });
        self.start.progress.access_records = 0;
        emit!(self.code
            ; mov rax, [BYTE r15 + PAGE]
            ; add rax, item.instruction.next_ip() as i32
            ; mov [r15 + GUEST_RIP], rax
            ; lea r11, [rip + 0]
        );
        self.refer_to(Constant::Op(item.op));
        self.code.call_to(self.routines.interpret);
        self.bail_if(Condition::NE);
    }

    /// Appends an instruction whose operands are the host's, if it passes the gate.
    pub fn emit_gated(
        &mut self,
        instruction: &Instruction,
        memory: Option<&Checked>,
        lent: Registers,
    ) {
        let grant = Grant { memory, lent, vectors_ready: self.vectors.are_ready() };
        let admitted = self.gate.emit(&mut self.code, instruction, grant).is_ok();
        self.require(admitted);
    }

    /// Has the region built again without the current instruction, unless `condition` holds.
    pub fn require(&mut self, condition: bool) {
        self.refused |= !condition;
    }
}
