//! The ways out of a region, and the code that lies off its main path.

use x86::{PAGE_OFFSET, PAGE_SIZE};

use super::builder::{Builder, Loop, Point, Progress};
use super::layout::{
    MISS_IS_WIDE, MISS_SIZE, NEXT_ACCESS, NEXT_BRANCH, PAGE, SHADOW_BASE, TSC, TlbPlace,
};
use super::links::{self, NO_PAGE};
use super::plan::End;
use super::routines::stop;
use super::section::{Condition, Site};
use super::{Constant, pack};
use crate::retired::{Access, Branch};

/// Code that seldom runs, which a jump from the main path leads to.
#[derive(Clone, Copy)]
pub(super) enum Cold {
    Bail(Point),
    /// Calls a routine that makes an access of `size` bytes possible, and goes back or bails out.
    Miss {
        routine: usize,
        size: u8,
        resume: usize,
        start: Point,
    },
    /// Makes SSE and AVX ready, and goes back or bails out.
    Vectors {
        resume: usize,
        start: Point,
    },
    /// A return to R11 that the shadow stack did not expect.
    Return {
        resume: usize,
        start: Point,
    },
    /// Stops at an offset within the page, and asks for the jump that ends at `site` to be linked.
    Unlinked {
        offset: u64,
        site: usize,
    },
    /// Likewise for an offset within another page, whose linear address is in R11.
    UnlinkedAcross {
        offset: u64,
        site: usize,
    },
}

/// How control passes to another region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transfer {
    Jump,
    /// By a host call, so that the host predicts the guest's return.
    Call,
}

impl Builder {
    /// The RIP-relative operand that ends the last instruction is this constant.
    pub fn refer_to(&mut self, constant: Constant) {
        self.constants.push((self.code.site(), constant));
    }

    pub fn branch_to_cold(&mut self, condition: Condition, cold: Cold) {
        let site = self.code.jump(condition);
        self.cold.push(([site; 3], cold, self.vectors));
    }

    /// A branch to cold code that may come back to just after it, or bail out.
    pub fn detour(&mut self, condition: Condition, cold: impl FnOnce(usize, Point) -> Cold) {
        let site = self.code.jump(condition);
        self.cold.push(([site; 3], cold(site.0, self.start), self.vectors));
    }

    /// Leaves the current instruction to the interpreter. It must have changed nothing so far.
    pub fn bail_if(&mut self, condition: Condition) {
        self.branch_to_cold(condition, Cold::Bail(self.start));
    }

    fn bail(&mut self, Point { offset, progress, stride }: Point) {
        if let Some(stride) = stride {
            self.recover_flags(stride);
        }
        self.release_vectors();
        self.keep_records(progress);
        self.stop(self.routines.bail, offset, pack(progress.counts));
    }

    fn stop(&mut self, routine: usize, offset: u64, detail: u64) {
        emit!(self.code ; mov rax, QWORD (offset << stop::OFFSET_SHIFT | detail) as i64);
        self.code.jump_to(Condition::ALWAYS, routine);
    }

    pub fn keep_records(&mut self, progress: Progress) {
        let branches = (NEXT_BRANCH, progress.branch_records * size_of::<Branch>() as i32);
        let accesses = (NEXT_ACCESS, progress.access_records * size_of::<Access>() as i32);
        for (pointer, bytes) in [branches, accesses] {
            if bytes != 0 {
                emit!(self.code ; add QWORD [BYTE r15 + pointer], bytes);
            }
        }
    }

    /// Ends a region whose last instruction does not leave it.
    pub fn fall_out(&mut self, offset: u64, end: End) {
        self.clobber_flags();
        match end {
            End::Region => self.leave_to(offset, Transfer::Jump),
            End::Interpreter => self.bail(Point { offset, progress: self.progress, stride: None }),
        }
    }

    /// What every exit does. It leaves ZF set if the slice has cycles left.
    pub fn settle(&mut self) {
        self.release_vectors();
        self.charge();
    }

    /// Moves the progress to the tally, and leaves ZF set if the slice has cycles left.
    fn charge(&mut self) {
        let progress = std::mem::take(&mut self.progress);
        self.keep_records(progress);
        if self.variant.traces_branches() {
            emit!(self.code ; add QWORD [BYTE r15 + TSC], progress.counts.cycles as i32);
        }
        let counts = Constant::Tally(pack(progress.counts));
        if self.vectors.wide {
            emit!(self.code ; vpsubw xmm15, xmm15, [rip + 0]);
            self.refer_to(counts);
            emit!(self.code ; vmovd eax, xmm15 ; test eax, 1 << 15);
        } else {
            emit!(self.code ; psubw xmm15, [rip + 0]);
            self.refer_to(counts);
            emit!(self.code ; pmovmskb eax, xmm15 ; test al, 2);
        }
    }

    fn transfer(&mut self, transfer: Transfer) -> Site {
        match transfer {
            Transfer::Jump => self.code.jump(Condition::ALWAYS),
            Transfer::Call => self.code.call(),
        }
    }

    /// Goes on at an offset from the start of this page. The flags must be saved.
    pub fn leave_to(&mut self, offset: u64, transfer: Transfer) {
        if offset >= PAGE_SIZE {
            return self.leave_page(offset, transfer);
        }
        if let Some(own) = self.own_loop
            && (offset, transfer) == (own.offset, Transfer::Jump)
            && self.vectors.are_as_ready_as(&own.vectors)
        {
            return self.go_round(own);
        }
        let (link, spent) = if self.progress.counts.cycles == 0 {
            let link = self.transfer(transfer);
            (link, link)
        } else if transfer == Transfer::Jump {
            self.settle();
            (self.code.jump(Condition::E), self.code.jump(Condition::ALWAYS))
        } else {
            self.settle();
            let spent = self.code.jump(Condition::NE);
            (self.code.call(), spent)
        };
        self.cold.push((
            [link, spent, spent],
            Cold::Unlinked { offset, site: link.0 },
            self.vectors,
        ));
    }

    fn go_round(&mut self, own: Loop) {
        self.rearrange_vectors(&own.vectors);
        self.charge();
        self.code.jump_to(Condition::E, own.code);
        self.release_vectors();
        self.address_in_page(own.offset);
        self.code.jump_to(Condition::ALWAYS, self.routines.stop_at);
    }

    /// A link to another page holds while the code TLB has that page at the expected frame.
    fn leave_page(&mut self, offset: u64, transfer: Transfer) {
        let tlb = TlbPlace::code(self.variant.is_user());
        self.address_in_page(offset & !PAGE_OFFSET);
        self.settle();
        let spent = self.code.jump(Condition::NE);
        emit!(self.code
            ; mov eax, r11d
            ; shr eax, TlbPlace::SHIFT
            ; and eax, tlb.mask
            ; cmp r11, [r15 + rax + tlb.tag(false)]
        );
        let absent = self.code.jump(Condition::NE);
        emit!(self.code
            ; mov [BYTE r15 + PAGE], r11
            ; cmp DWORD [r15 + rax + tlb.physical() + links::FRAME_BYTE], NO_PAGE as i32
        );
        let frame = self.code.site();
        let other = self.code.jump(Condition::NE);
        let Site(site) = self.transfer(transfer);
        assert_eq!(site - frame.0, links::FRAME_TO_JUMP);
        let offset = offset & PAGE_OFFSET;
        self.cold.push((
            [spent, absent, other],
            Cold::UnlinkedAcross { offset, site },
            self.vectors,
        ));
    }

    /// Goes on at the linear address in R11.
    pub fn leave_to_r11(&mut self, transfer: Transfer) {
        self.settle();
        self.code.jump_to(Condition::NE, self.routines.stop_at);
        self.routines.find_target(&mut self.code, self.variant);
        match transfer {
            Transfer::Jump => emit!(self.code ; jmp QWORD [rax + 8]),
            Transfer::Call => emit!(self.code ; call QWORD [rax + 8]),
        }
    }

    /// Emits the side exits after the main path, and then the cold code.
    pub fn finish(&mut self) {
        while let Some((site, edge)) = self.side_exits.pop() {
            self.code.land(site);
            self.leave_by(edge);
        }
        std::mem::swap(&mut self.code, &mut self.other_code);
        while let Some((sites, cold, vectors)) = self.cold.pop() {
            self.vectors = vectors;
            sites.into_iter().for_each(|site| self.other_code.aim(site, self.code.here()));
            self.emit_cold(cold);
        }
        std::mem::swap(&mut self.code, &mut self.other_code);
    }

    fn emit_cold(&mut self, cold: Cold) {
        match cold {
            Cold::Bail(start) => self.bail(start),
            Cold::Miss { routine, size, resume, start } => {
                emit!(self.code ; mov BYTE [BYTE r15 + MISS_SIZE], size as i8);
                if self.vectors.wide {
                    emit!(self.code ; mov BYTE [BYTE r15 + MISS_IS_WIDE], 1);
                }
                self.code.call_to(routine);
                if self.vectors.wide {
                    emit!(self.code ; mov BYTE [BYTE r15 + MISS_IS_WIDE], 0);
                }
                self.resume_or_bail(resume, start);
            }
            Cold::Vectors { resume, start } => {
                self.code.call_to(self.routines.ready_vectors);
                self.resume_or_bail(resume, start);
            }
            Cold::Return { resume, start } => {
                self.test_canonical();
                let not_canonical = self.code.jump(Condition::A);
                // A frame of its own makes the return come back here.
                emit!(self.code ; mov rsp, [r15 + SHADOW_BASE] ; push r11);
                self.code.call_to(resume);
                self.code.jump_to(Condition::ALWAYS, self.routines.dispatch(self.variant));
                self.code.land(not_canonical);
                self.bail(start);
            }
            Cold::Unlinked { offset, site } => {
                self.stop(self.routines.unlinked, offset, site as u64);
            }
            Cold::UnlinkedAcross { offset, site } => {
                self.stop(self.routines.unlinked_across, offset, site as u64);
            }
        }
    }

    fn resume_or_bail(&mut self, resume: usize, start: Point) {
        self.code.jump_to(Condition::E, resume);
        self.bail(start);
    }
}
