//! Near branches, and their records.
//!
//! A guest call is a host call too. The host's stack is a *shadow stack*, whose frames each hold
//! the host's return address and above it the guest's. A return to that guest address is a host
//! return, with no look-up. The shadow stack starts empty at each stay in translated code, during
//! which neither the code TLB nor any region changes.

use std::mem::offset_of;

use iced_x86::{Code, Instruction};
use x86::PAGE_SIZE;

use super::builder::{Builder, Progress};
use super::copies::Vectors;
use super::exits::{Cold, Transfer};
use super::flags::Flags;
use super::layout::{GUEST_RSP, NEXT_BRANCH, PAGE, RAX, SCRATCH, SHADOW_LIMIT, TSC};
use super::plan::Item;
use super::section::Condition;
use crate::retired::{Branch, BranchKind};

/// One outcome of a branch, with all that is needed to emit it later.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    from: u64,
    /// An offset from the start of the page, or else the linear address is in R11.
    to: Option<u64>,
    kind: BranchKind,
    length: u8,
    taken: bool,
    flags: Flags,
    vectors: Vectors,
    progress: Progress,
}

/// Whether [`Builder::branch`] knows this one.
pub(super) fn is_translated(instruction: &Instruction) -> bool {
    use Code::*;
    match instruction.code() {
        Jmp_rel8_64 | Jmp_rel32_64 | Jmp_rm64 | Call_rel32_64 | Call_rm64 | Retnq | Retnq_imm16 => {
            true
        }
        Loop_rel8_64_RCX | Jrcxz_rel8_64 => true,
        _ => instruction.is_jcc_short_or_near(),
    }
}

impl Builder {
    /// Emits a branch. The region goes on with `following`, which is one of its targets.
    pub fn branch(&mut self, item: &Item, following: Option<&Item>) {
        let Item { instruction, op } = item;
        let kind = op.branch.expect("it is a branch");
        let mut to = Some(instruction.near_branch_target());
        let mut condition = Condition::ALWAYS;
        match kind {
            BranchKind::Conditional => condition = self.branch_condition(instruction),
            BranchKind::Jump => {}
            BranchKind::Call => self.push_return_address(instruction),
            _ => {
                self.computed_target(item, kind);
                to = None;
            }
        }
        self.progress.counts += op.counts();
        let (flags, progress) = (self.flags, self.progress);
        let taken = Edge {
            from: instruction.ip(),
            to,
            kind,
            length: op.length,
            taken: true,
            flags,
            vectors: self.vectors,
            progress,
        };
        let not_taken = Edge { to: Some(instruction.next_ip()), taken: false, ..taken };

        let following = following.map(|item| item.instruction.ip());
        let (onward, side, to_side) = match condition {
            Condition::ALWAYS => (taken, None, condition),
            _ if following.is_some() && following != not_taken.to => {
                (taken, Some(not_taken), condition.inverse())
            }
            _ => (not_taken, Some(taken), condition),
        };
        if matches!(kind, BranchKind::Call | BranchKind::IndirectCall) {
            self.leave_by(taken);
            return self.come_back(instruction.next_ip(), following.is_some());
        }
        match side {
            // A loop's back edge is worth a place on the main path.
            Some(side) if following.is_none() || side.to <= Some(instruction.ip()) => {
                let skip = self.code.jump(to_side.inverse());
                self.leave_by(side);
                self.code.land(skip);
            }
            Some(side) => {
                let site = self.code.jump(to_side);
                self.side_exits.push((site, side));
            }
            None => {}
        }
        if following.is_some() { self.follow(onward) } else { self.leave_by(onward) }
    }

    fn branch_condition(&mut self, instruction: &Instruction) -> Condition {
        if instruction.is_jcc_short_or_near() {
            return self.condition(instruction);
        }
        self.clobber_flags();
        if instruction.is_loop() {
            emit!(self.code ; sub rcx, 1);
            Condition::NE
        } else {
            emit!(self.code ; test rcx, rcx);
            Condition::E
        }
    }

    /// Pushes on the guest's stack, and half a frame on the shadow stack.
    fn push_return_address(&mut self, instruction: &Instruction) {
        self.clobber_flags();
        if instruction.next_ip() == PAGE_SIZE {
            // A return that the shadow stack expects is not checked.
            self.address_in_page(PAGE_SIZE);
            self.test_canonical();
            self.bail_if(Condition::A);
        }
        emit!(self.code ; cmp rsp, [BYTE r15 + SHADOW_LIMIT]);
        self.bail_if(Condition::B);
        let room = self.grow_stack(1);
        emit!(self.code ; mov rax, [BYTE r15 + PAGE] ; add rax, instruction.next_ip() as i32);
        self.store(&room, 0, 8, RAX);
        emit!(self.code ; push rax);
    }

    /// What follows a host call: the guest has returned to `offset`, whose address is in R11.
    fn come_back(&mut self, offset: u64, goes_on: bool) {
        emit!(self.code ; sub r11, offset as i32 ; mov [BYTE r15 + PAGE], r11);
        if !goes_on {
            self.leave_to(offset, Transfer::Jump);
        }
    }

    /// Sets the flags to "above" unless R11 is canonical.
    pub fn test_canonical(&mut self) {
        emit!(self.code ; mov rax, r11 ; sar rax, 47 ; inc eax ; cmp eax, 1);
    }

    /// Does all of a return or an indirect jump or call but go, and leaves the target in R11.
    fn computed_target(&mut self, item: &Item, kind: BranchKind) {
        self.clobber_flags();
        if kind == BranchKind::Return {
            let top = self.peek_stack(1);
            self.load_r11(top, 8);
            emit!(self.code ; cmp r11, [rsp + 8]);
            self.detour(Condition::NE, |resume, start| Cold::Return { resume, start });
            return emit!(self.code ; add Rq(GUEST_RSP), 8 + item.op.imm as i32);
        }
        self.operand_to_r11(item, item.op.dst, 8);
        self.test_canonical();
        self.bail_if(Condition::A);
        if kind == BranchKind::IndirectCall {
            emit!(self.code ; mov [BYTE r15 + SCRATCH], r11);
            self.push_return_address(&item.instruction);
            emit!(self.code ; mov r11, [BYTE r15 + SCRATCH]);
        }
    }

    /// Goes on within the region.
    fn follow(&mut self, edge: Edge) {
        (self.flags, self.vectors, self.progress) = (edge.flags, edge.vectors, edge.progress);
        if self.variant.traces_branches() {
            self.record_branch(&edge);
        }
    }

    pub fn leave_by(&mut self, edge: Edge) {
        self.follow(edge);
        self.clobber_flags();
        let calls = matches!(edge.kind, BranchKind::Call | BranchKind::IndirectCall);
        let transfer = if calls { Transfer::Call } else { Transfer::Jump };
        match edge.to {
            Some(offset) => self.leave_to(offset, transfer),
            None if edge.kind == BranchKind::Return => {
                self.settle();
                self.code.jump_to(Condition::NE, self.routines.stop_at);
                emit!(self.code ; ret 8);
            }
            None => self.leave_to_r11(transfer),
        }
    }

    /// Keeps the flags, and a computed target in R11.
    fn record_branch(&mut self, edge: &Edge) {
        const TAIL: usize = offset_of!(Branch, kind);
        let mut tail = [0; 8];
        tail[0] = edge.kind as u8;
        tail[offset_of!(Branch, taken) - TAIL] = edge.taken.into();
        tail[offset_of!(Branch, length) - TAIL] = edge.length;
        tail[offset_of!(Branch, from_user) - TAIL] = self.variant.is_user().into();
        tail[offset_of!(Branch, to_user) - TAIL] = self.variant.is_user().into();
        let record = self.progress.branch_records * size_of::<Branch>() as i32;
        let field = |offset: usize| record + offset as i32;
        self.progress.branch_records += 1;

        if let Some(offset) = edge.to {
            self.address_in_page(offset);
        }
        emit!(self.code
            ; mov rax, [BYTE r15 + NEXT_BRANCH]
            ; mov [rax + field(offset_of!(Branch, to))], r11
        );
        match edge.to.and_then(|to| i32::try_from(edge.from.wrapping_sub(to) as i64).ok()) {
            Some(distance) => emit!(self.code ; lea r11, [r11 + distance]),
            None => self.address_in_page(edge.from),
        }
        emit!(self.code
            ; mov [rax + field(offset_of!(Branch, from))], r11
            ; mov r11, [BYTE r15 + TSC]
            ; lea r11, [BYTE r11 + self.progress.counts.cycles as i8]
            ; mov [rax + field(offset_of!(Branch, tsc))], r11
            ; mov r11, QWORD i64::from_le_bytes(tail)
            ; mov [rax + field(TAIL)], r11
        );
        if edge.to.is_none() {
            emit!(self.code ; mov r11, [rax + field(offset_of!(Branch, to))]);
        }
    }
}
