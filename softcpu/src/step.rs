//! Running one instruction with every check: the place where it retires, traps or faults.

use crate::core::{Core, RIP};
use crate::debug::{dr6, dr7};
use crate::decode::{MAX_LENGTH, decoder};
use crate::exit::Exit;
use crate::fault::{Fault, GP, Result, require};
use crate::memory::{Intent, PAGE_OFFSET, PAGE_SIZE};
use crate::op::Op;
use crate::retired::{Branch, BranchKind};
use crate::state::{rflags, sreg};

/// How a step ended.
pub(crate) enum Step {
    /// The instruction retired and nothing else happened.
    Retired,
    /// Control may have gone elsewhere, and the run ends if there is an exit.
    Diverted(Option<Exit>),
}

impl Step {
    pub fn exit(self) -> Option<Exit> {
        match self {
            Self::Retired => None,
            Self::Diverted(exit) => exit,
        }
    }
}

impl Core {
    /// Whether each access must be checked for alignment or against watchpoints.
    pub fn checks_accesses(&self) -> bool {
        self.sys.dr7 & dr7::ENABLES != 0 || self.checks_alignment() || self.debugger.watches_reads
    }

    /// Whether something other than a limit or an access concerns the next instruction alone.
    pub fn must_step_once(&self) -> bool {
        self.rflags & (rflags::TF | rflags::RF) != 0
            || self.sys.interrupt_shadow
            || self.flight.watchpoints != 0
            || self.debugger.traps.step
    }

    /// Whether `length` bytes at RIP lie within CS.
    #[inline(always)]
    pub fn can_fetch(&self, length: usize) -> bool {
        self.bitness == 64 || self.sys.segments[sreg::CS].contains(self.regs[RIP], length)
    }

    /// Runs `op`, which is the instruction at RIP.
    pub fn step(&mut self, op: &Op) -> Step {
        let (rip, from, ring) = (self.regs[RIP], self.linear_ip(), self.ring);
        let resume = self.rflags & rflags::RF;
        let breakpoints = self.instruction_breakpoints();
        if breakpoints != 0 && resume == 0 && !self.flight.loaded_ss {
            return Step::Diverted(self.raise_debug(breakpoints.into()));
        }
        let fetched = require(self.can_fetch(op.length.max(1).into()), GP);
        // A wait needs no shadow, since nothing is delivered before the reply.
        self.sys.interrupt_shadow = false;
        let after_ss = std::mem::take(&mut self.flight.loaded_ss);
        self.rflags &= !rflags::RF;
        self.flight.single_step = self.rflags & rflags::TF != 0;
        self.flight.replies_used = 0;
        self.begin_accesses();
        self.taken = true;
        self.regs[RIP] = rip.wrapping_add(op.length.into());
        if self.bitness != 64 {
            self.regs[RIP] &= 0xFFFF_FFFF;
        }

        if let Err(fault) = fetched.and_then(|()| (op.handler)(self, op)) {
            self.regs[RIP] = rip;
            self.rflags |= resume;
            if fault == Fault::Wait {
                self.flight.loaded_ss = after_ss;
            }
            return Step::Diverted(self.abandon(op, fault));
        }
        self.flight.replies.clear();
        self.retired.rings[ring] += op.counts();
        self.retired.last_ip = from;
        if self.limits.trace_branches {
            self.trace_branch(op, from, ring);
        }
        let branched = op.branch.is_some() && self.taken;
        self.flight.single_step &= branched || !self.limits.branch_step;
        let paused = std::mem::take(&mut self.flight.paused) && self.limits.yield_on_pause;
        match self.take_debug_traps() {
            0 if paused => Step::Diverted(Some(Exit::Pause)),
            0 => Step::Retired,
            causes => Step::Diverted(self.raise_debug(causes)),
        }
    }

    /// The DR6 bits of the traps that are due now.
    fn take_debug_traps(&mut self) -> u64 {
        let single_step = std::mem::take(&mut self.flight.single_step);
        if self.flight.loaded_ss {
            return 0;
        }
        let watchpoints = std::mem::take(&mut self.flight.watchpoints);
        u64::from(watchpoints) | if single_step { dr6::BS } else { 0 }
    }

    /// Records the instruction that has just retired, if it is a branch.
    #[inline]
    pub fn trace_branch(&mut self, op: &Op, from: u64, ring: usize) {
        if let Some(kind) = op.branch {
            self.trace.branches.push(Branch {
                from,
                to: self.linear_ip(),
                tsc: self.tsc(),
                kind,
                taken: self.taken || !matches!(kind, BranchKind::Conditional | BranchKind::Far),
                length: op.length,
                from_user: ring != 0,
                to_user: self.ring != 0,
            });
        }
    }

    /// The accesses that are traced from now on are another instruction's.
    pub fn begin_accesses(&mut self) {
        self.flight.accessed = 0;
        self.flight.first_access = self.trace.accesses.len();
    }

    pub fn discard_accesses(&mut self) {
        self.trace.accesses.truncate(self.flight.first_access);
    }

    /// An iteration of a REP string instruction is over, and stays done whatever follows.
    pub fn commit_progress(&mut self) {
        self.flight.replies.clear();
        self.flight.replies_used = 0;
        self.flight.first_access = self.trace.accesses.len();
    }

    /// Deals with an instruction that did not retire. RIP points to it.
    fn abandon(&mut self, op: &Op, fault: Fault) -> Option<Exit> {
        self.discard_accesses();
        self.flight.single_step &= !self.limits.branch_step;
        let traps = self.take_debug_traps();
        if fault == Fault::Wait {
            self.flight.waiting = Some(*op);
            return self.flight.request.take().map(Exit::Request);
        }
        self.flight.replies.clear();
        match fault {
            Fault::Unfinished => {
                // RF keeps an instruction breakpoint from firing again for the same instruction.
                self.rflags |= rflags::RF;
                if traps == 0 { Some(Exit::Yield) } else { self.raise_debug(traps) }
            }
            Fault::MissingExtension => {
                self.note_missing_instruction();
                self.raise(fault)
            }
            Fault::GeneralDetect => self.raise_debug(dr6::BD),
            Fault::NonCanonical if usize::from(op.segment) == sreg::SS => {
                self.raise(Fault::Stack(0))
            }
            _ => self.raise(fault),
        }
    }

    /// Decodes the instruction at RIP by itself, touching a second page only if it reaches there.
    pub fn fetch(&mut self) -> Result<(iced_x86::Instruction, [u8; MAX_LENGTH])> {
        let linear = self.linear_ip();
        let mut bytes = [0; MAX_LENGTH];
        let in_page = MAX_LENGTH.min((PAGE_SIZE - (linear & PAGE_OFFSET)) as usize);
        let physical = self.translate(linear, Intent::Fetch, self.ring)?;
        self.ram.read(physical, &mut bytes[..in_page]);
        let mut first_try = decoder(self.bitness, &bytes[..in_page], 0);
        let instruction = first_try.decode();
        if first_try.last_error() != iced_x86::DecoderError::NoMoreBytes || in_page == MAX_LENGTH {
            return Ok((instruction, bytes));
        }
        let next = linear.wrapping_add(in_page as u64);
        let next = if self.bitness == 64 { next } else { next & 0xFFFF_FFFF };
        let physical = self.translate(next, Intent::Fetch, self.ring)?;
        self.ram.read(physical, &mut bytes[in_page..]);
        Ok((decoder(self.bitness, &bytes, 0).decode(), bytes))
    }

    pub fn unimplemented(&mut self) -> Exit {
        let bytes = self.fetch().map(|(instruction, bytes)| bytes[..instruction.len()].to_vec());
        Exit::Unimplemented { rip: self.linear_ip(), bytes: bytes.unwrap_or_default() }
    }
}
