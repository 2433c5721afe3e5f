//! Near branches, and their records.
//!
//! A guest call is a host call too. The host's stack is a *shadow stack*, whose frames each hold
//! the host's return address and above it the guest's. A return to that guest address is a host
//! return, with no look-up. The shadow stack starts empty at each stay in translated code, during
//! which no page is bound anew and no region changes.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use x86::PAGE_SIZE;

use super::builder::Builder;
use super::copies::Vectors;
use super::encode::Binary;
use super::exits::{Cold, Destination, Transfer};
use super::flags::Flags;
use super::item::{Fate, Item, Successor};
use super::layout::{CANONICAL_BOUND, NEXT_BRANCH, R11, RAX, SCRATCH, TSC};
use super::section::Condition;
use super::tally::{Progress, Reserve};
use super::targets;
use crate::blocks::Variant;
use crate::marks::Mark;
use crate::retired::{Branch, BranchKind};

/// A side exit that takes this share is worth work on the main path, to save a second jump.
const WARM: f32 = 0.25;

/// What a branch's record says.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub from: u64,
    /// An offset from the start of the page, or else the linear address is in R11.
    pub to: Option<u64>,
    pub kind: BranchKind,
    pub length: u8,
    pub taken: bool,
}

impl Outcome {
    fn taken(Item { instruction, op, .. }: &Item, to: Option<u64>) -> Self {
        let kind = op.branch.expect("it is a branch");
        Self { from: instruction.ip(), to, kind, length: op.length, taken: true }
    }
}

/// One way on from a direct jump, with all that is needed to emit it later.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    outcome: Outcome,
    to: u64,
    successor: Successor,
    flags: Flags,
    vectors: Vectors,
    progress: Progress,
}

impl Edge {
    pub fn share(&self) -> f32 {
        self.successor.share
    }
}

/// Whether [`Builder::branch`] knows this one.
pub(super) fn is_translated(instruction: &Instruction, variant: Variant) -> bool {
    use Code::*;
    match instruction.code() {
        Jmp_rel8_64 | Jmp_rel32_64 | Jmp_rm64 | Call_rel32_64 | Call_rm64 => true,
        Jmp_rel8_32 | Jmp_rel32_32 | Jmp_rm32 | Call_rel32_32 | Call_rm32 => true,
        Retnq | Retnq_imm16 | Retnd | Retnd_imm16 => true,
        Loop_rel8_64_RCX | Jrcxz_rel8_64 => true,
        Loop_rel8_32_ECX | Jecxz_rel8_32 => variant.bitness() == 32,
        _ => instruction.is_jcc_short_or_near() && instruction.op0_kind() != OpKind::NearBranch16,
    }
}

impl Builder {
    /// Emits a branch. The region goes on with `following`, which is one of its targets.
    pub fn branch(&mut self, item: &Item, following: Option<&Item>) {
        match item.op.branch {
            Some(BranchKind::Conditional) => self.conditional(item, following),
            Some(BranchKind::Jump) => {
                self.progress.add(item.op.counts());
                self.go_on(self.edge(item, true), following);
            }
            Some(BranchKind::Call) => self.call(item),
            Some(BranchKind::Return) => self.ret(item),
            _ => self.computed(item),
        }
        if item.op.branch.is_some_and(BranchKind::is_call) {
            (self.flags, self.trodden, self.x87_ready) = (Flags::default(), None, false);
            if following.is_none() {
                self.leave_to(item.instruction.next_ip(), item.next);
            }
        }
    }

    /// From the state as it is now.
    fn edge(&self, item: &Item, taken: bool) -> Edge {
        let (to, successor) = match taken {
            true => (item.target(), item.taken),
            false => (item.instruction.next_ip(), item.next),
        };
        let is_zero =
            item.instruction.mnemonic() == if taken { Mnemonic::Je } else { Mnemonic::Jne };
        Edge {
            outcome: Outcome { taken, ..Outcome::taken(item, Some(to)) },
            to,
            successor,
            flags: if is_zero { self.flags.if_zero() } else { self.flags },
            vectors: self.vectors,
            progress: self.progress,
        }
    }

    fn conditional(&mut self, item: &Item, following: Option<&Item>) {
        self.progress.add(item.op.counts());
        let next = item.instruction.next_ip();
        let leaves_if_taken = match following {
            Some(following) => following.instruction.ip() == next,
            None => next != self.region.offset,
        };
        let side = self.edge(item, leaves_if_taken);
        let destination = self.destination(side.to, side.successor, side.flags);
        let is_direct = self.suits_direct_exit(item, &side, &destination, following.is_none());
        if is_direct {
            if destination.needs_saved_flags() {
                self.save_flags_gently();
            }
            self.prepare(&destination, Reserve::Keep);
            if let Destination::Far(offset) = destination {
                self.address_in_page(R11, offset);
            }
        }
        let taken = self.branch_condition(&item.instruction);
        let leaves = if leaves_if_taken { taken } else { taken.inverse() };
        if is_direct {
            self.depart(&destination, Transfer::Jump(leaves));
        } else if following.is_none() && side.share() > 0.5 {
            let site = self.code.jump(leaves.inverse());
            self.side_exits.push((site, self.edge(item, !leaves_if_taken)));
            return self.leave_by(self.edge(item, leaves_if_taken));
        } else {
            let site = self.keeping_scratch(|builder| builder.code.jump(leaves));
            self.side_exits.push((site, self.edge(item, leaves_if_taken)));
        }
        self.follow_addresses(item);
        self.go_on(self.edge(item, !leaves_if_taken), following);
    }

    /// Whether to do all that a side exit needs before the branch, which then goes straight there.
    fn suits_direct_exit(&self, item: &Item, side: &Edge, to: &Destination, is_last: bool) -> bool {
        let goes_round = matches!(to, Destination::Lap(_));
        item.instruction.is_jcc_short_or_near()
            && !self.variant.is_traced()
            && !self.marks(side.outcome)
            && (!to.needs_saved_flags() || self.flags.survive_saving())
            && side.share() >= WARM
            && (is_last || goes_round || !self.vectors.are_ready())
    }

    fn branch_condition(&mut self, instruction: &Instruction) -> Condition {
        if instruction.is_jcc_short_or_near() {
            return self.condition(instruction);
        }
        self.retire_flags();
        match (instruction.is_loop(), self.word()) {
            (true, 8) => emit!(self.code ; sub rcx, 1),
            (true, _) => emit!(self.code ; sub ecx, 1),
            (false, 8) => emit!(self.code ; test rcx, rcx),
            (false, _) => emit!(self.code ; test ecx, ecx),
        }
        if instruction.is_loop() { Condition::NE } else { Condition::E }
    }

    fn go_on(&mut self, edge: Edge, following: Option<&Item>) {
        if following.is_some() { self.follow(edge) } else { self.leave_by(edge) }
    }

    fn follow(&mut self, edge: Edge) {
        (self.flags, self.vectors, self.progress) = (edge.flags, edge.vectors, edge.progress);
        self.record_branch(edge.outcome);
    }

    pub fn leave_by(&mut self, edge: Edge) {
        self.follow(edge);
        self.leave_to(edge.to, edge.successor);
    }

    /// Pushes on the guest's stack, and half a frame on the shadow stack. Leaves it in RAX too.
    fn push_return_address(&mut self, item: &Item) {
        let offset = item.instruction.next_ip();
        // A return that the shadow stack expects is not checked.
        if offset == PAGE_SIZE {
            self.address_in_page(R11, offset);
            self.require_canonical();
        }
        let room = self.push_one();
        self.address_in_page(RAX, offset);
        self.code.with_register(Binary::Mov, self.word(), room, RAX);
        emit!(self.code ; push rax);
    }

    fn call(&mut self, item: &Item) {
        let target = item.target();
        self.retire_flags();
        self.push_return_address(item);
        self.progress.add(item.op.counts());
        let destination = self.other_region(target, item.taken);
        if self.variant.traces_branches() || self.variant.leaves_marks() {
            self.record_branch(Outcome::taken(item, Some(target)));
            self.address_in_page(R11, target);
        } else if target >= PAGE_SIZE {
            let distance = target.wrapping_sub(item.instruction.next_ip()) as i64;
            self.add_constant(R11, RAX, distance, self.word());
        }
        self.prepare(&destination, Reserve::Take);
        self.depart(&destination, Transfer::Call);
    }

    fn ret(&mut self, item: &Item) {
        let word = self.word();
        self.retire_flags();
        let top = self.peek_stack(1);
        let top = self.within(&top, 0, word, false);
        self.code.onto_register(Binary::Mov, word, R11, top);
        self.progress.add(item.op.counts());
        let (bytes, length) = (word as i32 + item.op.imm as i32, item.op.length);
        let (start, progress) = (self.start, self.progress);
        emit!(self.code ; cmp r11, [rsp + 8]);
        self.branch_to_cold(Condition::NE, Cold::Return { bytes, length, start, progress });
        self.finish_return(bytes, start.offset, length, Reserve::Release);
        emit!(self.code ; ret 8);
    }

    /// Does the rest of a return to R11, but for going there.
    pub fn finish_return(&mut self, bytes: i32, from: u64, length: u8, reserve: Reserve) {
        self.move_stack(bytes);
        let kind = BranchKind::Return;
        self.record_branch(Outcome { from, to: None, kind, length, taken: true });
        self.release_vectors();
        self.charge(reserve);
    }

    /// An indirect jump or call.
    fn computed(&mut self, item: &Item) {
        let calls = item.op.branch == Some(BranchKind::IndirectCall);
        self.fate = Fate::Saved;
        self.retire_flags();
        self.operand_to_r11(item, item.op.dst, self.word());
        self.require_canonical();
        if calls {
            emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
            self.push_return_address(item);
            emit!(self.code ; mov r11, [BYTE r15 + SCRATCH]);
        }
        self.progress.add(item.op.counts());
        self.record_branch(Outcome::taken(item, None));
        self.release_vectors();
        self.charge(if calls { Reserve::Take } else { Reserve::Keep });
        targets::look_up(&mut self.code);
        self.detour(Condition::NE, |resume, _| Cold::Target { resume });
        match calls {
            true => emit!(self.code ; call QWORD [rax + targets::CODE]),
            false => emit!(self.code ; jmp QWORD [rax + targets::CODE]),
        }
    }

    /// Bails out unless R11 is.
    fn require_canonical(&mut self) {
        if self.word() == 8 {
            emit!(self.code ; cmp r11, [BYTE r15 + CANONICAL_BOUND]);
            let unusual = if self.variant.is_user() { Condition::AE } else { Condition::B };
            self.detour(unusual, |resume, start| Cold::Canonical { resume, start });
        }
    }

    /// Sets the flags to "above" unless R11 is canonical.
    pub fn test_canonical(&mut self) {
        emit!(self.code ; mov rax, r11 ; sar rax, 47 ; inc eax ; cmp eax, 1);
    }

    fn marks(&self, Outcome { kind, length, taken, .. }: Outcome) -> bool {
        self.variant.leaves_marks() && taken && Mark::is_left_by(kind, length)
    }

    /// If branches are traced or marked. Keeps the flags, and a computed target in R11.
    fn record_branch(&mut self, outcome: Outcome) {
        const TAIL: usize = offset_of!(Branch, kind);
        if self.marks(outcome) {
            outcome.to.inspect(|&offset| self.address_in_page(R11, offset));
            self.leave_mark();
        }
        if self.variant.makes_legs() {
            return self.record_legs(outcome);
        } else if !self.variant.traces_branches() {
            return;
        }
        let mut tail = [0; 8];
        tail[0] = outcome.kind as u8;
        tail[offset_of!(Branch, taken) - TAIL] = outcome.taken.into();
        tail[offset_of!(Branch, length) - TAIL] = outcome.length;
        tail[offset_of!(Branch, from_user) - TAIL] = self.variant.is_user().into();
        tail[offset_of!(Branch, to_user) - TAIL] = self.variant.is_user().into();
        let record = i32::from(self.progress.branch_records) * size_of::<Branch>() as i32;
        let field = |offset: usize| record + offset as i32;
        self.progress.branch_records += 1;

        if let Some(offset) = outcome.to {
            self.address_in_page(R11, offset);
        }
        emit!(self.code
            ; mov rax, [BYTE r15 + NEXT_BRANCH]
            ; mov [rax + field(offset_of!(Branch, to))], r11
        );
        match outcome.to {
            Some(to) => {
                self.add_constant(R11, R11, outcome.from.wrapping_sub(to) as i64, self.word())
            }
            None => self.address_in_page(R11, outcome.from),
        }
        emit!(self.code
            ; mov [rax + field(offset_of!(Branch, from))], r11
            ; mov r11, [BYTE r15 + TSC]
            ; lea r11, [BYTE r11 + self.progress.cycles() as i8]
            ; mov [rax + field(offset_of!(Branch, tsc))], r11
            ; mov r11, QWORD i64::from_le_bytes(tail)
            ; mov [rax + field(TAIL)], r11
        );
        if outcome.to.is_none() {
            emit!(self.code ; mov r11, [rax + field(offset_of!(Branch, to))]);
        }
    }
}
