//! The state of a region under construction, and the loop over its instructions.

use iced_x86::{Instruction, InstructionInfoFactory};
use x86::{PAGE_SIZE, Physical};

use super::Constant;
use super::address::Address;
use super::copies::Vectors;
use super::exits::{Cold, Lap};
use super::flags::{Flags, writes_flags};
use super::flow::Edge;
use super::gate::{Gate, Grant, Registers};
use super::item::{Fate, Item};
use super::layout::{self, RAX, TlbPlace};
use super::memory::{Checked, Shared};
use super::operands::names_vectors;
use super::plan::{Plan, Start, has_plain_address};
use super::routines::Routines;
use super::section::{Condition, Section, Site};
use super::stack::Pushed;
use super::tally::{Progress, Reserve};
use crate::arch::RIP;
use crate::blocks::Variant;
use crate::op::Op;

/// A point between two instructions.
#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    pub offset: u64,
    pub progress: Progress,
    /// None of them is in the host's.
    pub flags: Flags,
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
    pub region: Start,
    pub variant: Variant,
    /// Where jumps from within the page come in.
    pub near_entry: usize,
    pub flags: Flags,
    /// That of the flags before the current instruction.
    pub fate: Fate,
    /// Whether that instruction writes memory.
    pub stores: bool,
    pub vectors: Vectors,
    pub x87_on_host: bool,
    /// The host's unit is known to have the guest's state.
    pub x87_ready: bool,
    pub shared: Option<Shared>,
    /// RAX holds this address, if the code ends there.
    pub in_rax: Option<(Address, usize)>,
    /// The page, and the line in it that is known to be among the footprints.
    pub frame: Physical,
    pub trodden: Option<u32>,
    pub lap: Option<Lap>,
    pub progress: Progress,
    /// Just before the current instruction.
    pub start: Point,
    pub side_exits: Vec<(Site, Edge)>,
    /// Each with the jumps that lead to it, repeated if there is only one, and the copies there.
    pub cold: Vec<([Site; 2], Cold, Vectors)>,
    /// The words of all runs of pushes.
    pub pushed: Vec<Pushed>,
    /// For [`Region::link`] to place and aim at.
    pub constants: Vec<(Site, Constant)>,
}

/// Finished code in which nothing was refused. The cache takes no other.
pub(super) struct Region<'a>(&'a mut Builder);

impl<'a> Region<'a> {
    /// Any code before it is the entry from other pages.
    pub fn near_entry(&self) -> usize {
        self.0.near_entry
    }

    /// The hot and the cold code, once `place` has found an offset for each constant.
    pub fn link(self, mut place: impl FnMut(Constant) -> usize) -> [&'a [u8]; 2] {
        while let Some((site, constant)) = self.0.constants.pop() {
            self.0.aim(site, place(constant));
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
            region: Start::default(),
            variant: Variant::default(),
            near_entry: 0,
            flags: Flags::default(),
            fate: Fate::default(),
            stores: false,
            vectors: Vectors::default(),
            x87_on_host: false,
            x87_ready: false,
            shared: None,
            in_rax: None,
            frame: Physical(0),
            trodden: None,
            lap: None,
            progress: Progress::default(),
            start: Point::default(),
            side_exits: Vec::new(),
            cold: Vec::new(),
            pushed: Vec::new(),
            constants: Vec::new(),
        }
    }

    fn restart(&mut self, region: Start, [hot, cold]: [usize; 2]) {
        self.pushed.clear();
        self.code.restart(hot);
        self.other_code.restart(cold);
        self.side_exits.clear();
        self.cold.clear();
        self.constants.clear();
        (self.region, self.variant, self.refused) = (region, region.variant, false);
        (self.flags, self.vectors, self.lap, self.progress) = Default::default();
        (self.shared, self.in_rax, self.trodden) = (None, None, None);
    }

    /// Builds hot and cold code for these offsets in the arena, or tells which item was refused.
    pub fn build(
        &mut self,
        plan: &Plan,
        with_far_entry: bool,
        origins: [usize; 2],
    ) -> Result<Region<'_>, usize> {
        self.restart(plan.start, origins);
        (self.x87_on_host, self.x87_ready) = (!plan.x87_unmasked, false);
        self.frame = plan.frame;
        if with_far_entry {
            self.far_entry();
        }
        self.near_entry = self.code.here();
        let mut rest = &plan.items[..];
        let mut current = 0;
        while let (false, [item, ..]) = (self.refused, rest) {
            current = plan.items.len() - rest.len();
            self.begin(item, plan);
            let run;
            (run, rest) = rest.split_at(self.run_length(rest));
            if item.op.branch.is_some() {
                self.branch(item, rest.first());
                continue;
            }
            self.plain(run, rest);
            run[1..].iter().for_each(|item| self.leave_footprints(item));
            run.iter().for_each(|item| self.retire(item));
            if let (Some(last), []) = (run.last(), rest) {
                self.fall_out(last, plan.end);
            }
        }
        self.finish();
        if self.refused { Err(current) } else { Ok(Region(self)) }
    }

    /// Builds an entry from other pages for a region that was built without one.
    pub fn build_far_entry(
        &mut self,
        start: Start,
        near: usize,
        origins: [usize; 2],
    ) -> Region<'_> {
        self.restart(start, origins);
        self.far_entry();
        self.code.jump_to(Condition::ALWAYS, near);
        self.near_entry = near;
        self.finish();
        Region(self)
    }

    /// Emits what must be checked before `item`.
    fn begin(&mut self, item: &Item, plan: &Plan) {
        (self.fate, self.stores) = (item.fate, item.op.is(Op::STORES));
        if item.fate == Fate::Dead {
            self.flags = Flags::default();
        }
        let offset = item.instruction.ip();
        if item.checks_tally {
            self.clobber_flags();
            self.charge(Reserve::Keep);
            if item.starts_lap {
                self.begin_lap(item);
            }
            let spent = self.test_tally();
            self.branch_to_cold(spent, Cold::Spent { offset, flags: self.flags });
        }
        if let Some(piece) = item.piece {
            let at = i32::from(self.progress.pieces) * size_of_val(&piece) as i32;
            emit!(self.code
                ; mov rax, QWORD piece.to_bits() as i64
                ; mov r11, [BYTE r15 + layout::NEXT_PIECE]
                ; mov [r11 + at], rax
            );
            self.progress.pieces += 1;
        }
        self.start = Point { offset, progress: self.progress, flags: self.flags };
        if item.overhang() > 0 {
            self.require_next_page(&plan.next_page[..item.overhang()]);
        }
        self.leave_footprints(item);
    }

    /// Emits a run of instructions that are no branches.
    fn plain(&mut self, run: &[Item], following: &[Item]) {
        let item = &run[0];
        let after = following.first().map_or(Fate::Saved, |next| next.fate);
        if !writes_flags(&item.instruction) {
            self.protect_recipe(run.iter().fold(0, |all, item| all | item.written), after);
        }
        let is_emitted = has_plain_address(item, self.variant)
            && (self.basic(item, following)
                || self.stack(run)
                || self.integer(item, following, after)
                || self.vector(item, following)
                || self.estimate(item, following)
                || self.x87(item, following)
                || self.system(item));
        if !is_emitted {
            self.interpret(item);
        }
    }

    /// Keeps the flags.
    fn retire(&mut self, item: &Item) {
        self.follow_addresses(item);
        self.progress.add(item.op.counts());
        if let Some(class) = item.op.arithmetic().filter(|_| self.variant.counts_arithmetic()) {
            let total = layout::arithmetic_total(self.variant.is_user(), class);
            emit!(self.code ; mov rax, [r15 + total] ; lea rax, [rax + 1] ; mov [r15 + total], rax);
        }
    }

    /// Where the core has the linear address of this page.
    pub fn page_base(&self) -> i32 {
        layout::page_base(self.region.page, self.variant.is_user())
    }

    /// Bails out unless the next page can be fetched from, and starts with `bytes`.
    fn require_next_page(&mut self, bytes: &[u8]) {
        let tlb = TlbPlace::code(self.variant.is_user());
        self.clobber_flags();
        self.address_in_page(RAX, PAGE_SIZE);
        tlb.look_up(&mut self.code, false);
        self.bail_if(Condition::NE);
        emit!(self.code ; mov rax, [r15 + r11 * 8 + tlb.hosts()]);
        for (offset, &byte) in (0..).zip(bytes) {
            emit!(self.code ; cmp BYTE [BYTE rax + offset], byte as i8);
            self.bail_if(Condition::NE);
        }
    }

    /// Calls the interpreter's handler.
    fn interpret(&mut self, item: &Item) {
        self.retire_flags();
        self.release_vectors();
        self.x87_ready = false;
        // The handler's accesses go after those that the region has recorded so far.
        let access_records = std::mem::take(&mut self.progress.access_records);
        self.keep_records(Progress { access_records, ..Progress::default() });
        self.start.progress.access_records = 0;
        self.address_in_page(RAX, item.instruction.next_ip());
        emit!(self.code ; mov [r15 + layout::arch_register(RIP)], rax ; lea r11, [rip + 0]);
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
        let (vectors_ready, x87_ready) = (self.vectors.are_ready(), self.x87_ready);
        if self.variant.has_unmasked_simd() && names_vectors(instruction) {
            self.mark();
        }
        let grant = Grant { memory, lent, vectors_ready, x87_ready };
        let admitted = self.gate.emit(&mut self.code, instruction, grant).is_ok();
        self.require(admitted);
    }

    /// Has the region built again without the current instruction, unless `condition` holds.
    pub fn require(&mut self, condition: bool) {
        self.refused |= !condition;
    }

    /// The RIP-relative operand that ends the last instruction is this constant.
    pub fn refer_to(&mut self, constant: Constant) {
        self.constants.push((self.code.site(), constant));
    }

    /// For a site in either section.
    pub fn aim(&mut self, site: Site, target: usize) {
        if self.code.holds(site) { &mut self.code } else { &mut self.other_code }.aim(site, target);
    }
}
