//! The ways out of a region, and the cold code and constants that follow its main path.

use super::arena::ALIGNMENT;
use super::builder::{Builder, Condition, Jumps, Point, Progress, Site};
use super::flow::Edge;
use super::lanes;
use super::layout::{MISS_SIZE, NEXT_ACCESS, NEXT_BRANCH, PAGE, TARGETS, TlbPlace};
use super::plan::End;
use super::routines::stop;
use super::targets::{MULTIPLIER, SLOT_BITS, Slot};
use crate::blocks::Key;
use crate::memory::{PAGE_OFFSET, PAGE_SIZE};
use crate::op::Op;
use crate::retired::{Access, Branch};

/// Code that a jump from the main path leads to.
pub(super) enum Cold {
    Bail(Point),
    /// Fills the TLB and goes back, or else bails out.
    Miss {
        size: u8,
        write: bool,
        retry: usize,
        start: Point,
    },
    /// Makes SSE ready and goes back, or else bails out.
    Vectors {
        resume: usize,
        start: Point,
    },
    Edge(Edge),
}

pub(super) enum Constant {
    Tally([u16; 8]),
    Op(Op),
}

impl Builder {
    /// The RIP-relative operand that ends the last instruction is this constant.
    pub fn refer_to(&mut self, constant: Constant) {
        self.constants.push((Site(self.code.here()), constant));
    }

    pub fn branch_to_cold(&mut self, condition: Condition, cold: Cold) {
        let site = self.code.jump(condition);
        self.cold.push((site, cold));
    }

    /// Leaves the current instruction to the interpreter. It must have changed nothing so far.
    pub fn bail_if(&mut self, condition: Condition) {
        self.branch_to_cold(condition, Cold::Bail(self.start));
    }

    fn bail(&mut self, Point { offset, progress }: Point) {
        self.keep_records(progress);
        let counts = lanes(progress.counts).iter().rfold(0, |packed, count| packed << 8 | count);
        emit!(self.code ; mov rax, QWORD (offset << stop::OFFSET_SHIFT | counts) as i64);
        self.jump_out(Condition::ALWAYS, self.routines.bail);
    }

    fn keep_records(&mut self, progress: Progress) {
        let branches = (NEXT_BRANCH, progress.branch_records * size_of::<Branch>() as i32);
        let accesses = (NEXT_ACCESS, progress.access_records * size_of::<Access>() as i32);
        for (pointer, bytes) in [branches, accesses] {
            if bytes != 0 {
                emit!(self.code ; add QWORD [BYTE r15 + pointer], bytes);
            }
        }
    }

    /// Ends a region whose last instruction is no branch.
    pub fn fall_out(&mut self, offset: u64, end: End) {
        self.clobber_flags();
        match end {
            End::Region => self.leave_to(offset),
            End::Interpreter => self.bail(Point { offset, progress: self.progress }),
        }
    }

    /// Adds the progress to the tally, and leaves ZF set if the slice has cycles left.
    fn charge(&mut self) {
        self.keep_records(self.progress);
        let [a, b, c, d, e, f] = lanes(self.progress.counts).map(|count| count as u16);
        emit!(self.code ; psubw xmm15, [rip + 0]);
        self.refer_to(Constant::Tally([a, b, c, d, e, f, 0, 0]));
        emit!(self.code ; pmovmskb eax, xmm15 ; test al, 2);
    }

    /// Goes on at an offset from the start of this page. The flags must be saved.
    pub fn leave_to(&mut self, offset: u64) {
        if offset >= PAGE_SIZE {
            self.address_in_page(offset);
            return self.leave_to_r11();
        }
        self.charge();
        let Site(link) = self.code.jump(Condition::E);
        let value = offset << stop::OFFSET_SHIFT | (self.origin + link) as u64;
        emit!(self.code ; mov rax, QWORD value as i64);
        self.jump_out(Condition::ALWAYS, self.routines.unlinked);
    }

    /// Goes on at the linear address in R11, by way of the code TLB and the table of targets.
    pub fn leave_to_r11(&mut self) {
        let user = self.variant.is_user();
        let tlb = TlbPlace::code(user);
        self.charge();
        self.jump_out(Condition::NE, self.routines.stop_at);
        self.look_up(tlb, false, PAGE_OFFSET as i32);
        self.jump_out(Condition::A, self.routines.code_miss[usize::from(user)]);
        const { assert!(Key::PHYSICAL_SHIFT == 3) };
        emit!(self.code
            ; add r11, [r15 + rax + tlb.physical()]
            ; mov rax, [r15 + rax + tlb.tag(false)]
            ; mov [BYTE r15 + PAGE], rax
            ; lea r11, [r11 * 8 + Key::new(0, self.variant).0 as i32]
            ; imul eax, r11d, MULTIPLIER as i32
            ; shr eax, (32 - SLOT_BITS) as i8
            ; shl eax, size_of::<Slot>().ilog2() as i8
            ; add rax, [BYTE r15 + TARGETS]
            ; cmp r11, [rax]
        );
        self.jump_out(Condition::NE, self.routines.target_miss);
        emit!(self.code ; jmp QWORD [rax + 8]);
    }

    /// Emits what follows the main path.
    pub fn finish(&mut self) {
        while let Some((site, cold)) = self.cold.pop() {
            self.code.land(site);
            match cold {
                Cold::Bail(start) => self.bail(start),
                Cold::Miss { size, write, retry, start } => {
                    emit!(self.code ; mov BYTE [BYTE r15 + MISS_SIZE], size as i8);
                    let user = usize::from(self.variant.is_user());
                    self.call(self.routines.data_miss[user][usize::from(write)]);
                    self.code.jump_to(Condition::E, retry);
                    self.bail(start);
                }
                Cold::Vectors { resume, start } => {
                    self.call(self.routines.ready_vectors);
                    self.code.jump_to(Condition::E, resume);
                    self.bail(start);
                }
                Cold::Edge(edge) => self.leave_by(edge),
            }
        }
        while let Some((site, constant)) = self.constants.pop() {
            let at = self.code.here().next_multiple_of(ALIGNMENT);
            self.code.ops.resize(at, 0);
            self.code.land(site);
            match constant {
                Constant::Tally(lanes) => {
                    self.code.ops.extend(lanes.map(u16::to_le_bytes).as_flattened())
                }
                Constant::Op(op) => {
                    const { assert!(size_of::<Op>() == 32) };
                    // SAFETY: the fields of an `Op` add up to 32 bytes, so none is padding.
                    self.code.ops.extend(unsafe { std::mem::transmute::<Op, [u8; 32]>(op) });
                }
            }
        }
    }
}
