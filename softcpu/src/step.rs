//! Running one instruction with every check: the place where it retires, traps or faults.

use x86::{Dr6, Linear, MAX_INSTRUCTION_LENGTH, Rflags, Shadow, Sreg};

use crate::arch::RIP;
use crate::core::Core;
use crate::decode::decoder;
use crate::exit::Exit;
use crate::fault::{Fault, GP, Result, require};
use crate::legs::Leg;
use crate::marks::Mark;
use crate::memory::Intent;
use crate::nested::Pending;
use crate::op::Op;
use crate::privilege::Privilege;
use crate::retired::{Branch, BranchKind};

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
    /// Whether something other than a limit or an access concerns the next instruction alone.
    pub fn must_step_once(&self) -> bool {
        self.arch.rflags.has_any(Rflags::TF | Rflags::RF)
            || self.arch.has_open_virtual_interrupt()
            || self.arch.sys.shadow != Shadow::None
            || self.arch.sys.pending_debug != Dr6::NONE
            || self.run.debugger.traps.step
    }

    /// Whether `length` bytes at RIP lie within CS.
    #[inline(always)]
    pub fn can_fetch(&self, length: usize) -> bool {
        self.arch.bitness() == 64
            || self.arch.sys.segments[Sreg::CS].contains(self.arch.regs[RIP], length)
    }

    /// Runs `op`, which is the instruction at RIP.
    pub fn step(&mut self, op: &Op) -> Step {
        let (rip, from, privilege) =
            (self.arch.regs[RIP], self.arch.linear_ip(), self.arch.privilege());
        let resume = self.arch.rflags & Rflags::RF;
        let after_ss =
            self.arch.sys.shadow == Shadow::MovSs || std::mem::take(&mut self.flight.after_ss);
        let breakpoints = self.instruction_breakpoints();
        if breakpoints != Dr6::NONE && resume == Rflags::NONE && !after_ss {
            return Step::Diverted(self.raise_debug(breakpoints));
        }
        let fits = self.can_fetch(op.length.max(1).into());
        let fetched = require(fits && !self.arch.has_open_virtual_interrupt(), GP);
        // A wait needs no shadow, since nothing is delivered before the reply.
        let shadow = std::mem::take(&mut self.arch.sys.shadow);
        self.flight.follows_ss = after_ss;
        self.arch.rflags &= !Rflags::RF;
        self.flight.single_step = self.arch.rflags.has(Rflags::TF);
        self.flight.replies_used = 0;
        self.begin_accesses();
        self.flight.taken = true;
        self.arch.regs[RIP] = self.arch.next_rip(op.length.into());

        if self.run.limits.footprints {
            self.leave_footprints(op, from);
        }
        if let Err(fault) = fetched.and_then(|()| (op.handler)(self, op)) {
            self.arch.regs[RIP] = rip;
            self.arch.rflags |= resume;
            self.flight.after_ss = after_ss && fault == Fault::Wait;
            // A VM exit saves the shadow, unless a delivery has begun.
            let goes_on = matches!(fault, Fault::Wait | Fault::Unfinished | Fault::LongString);
            if !goes_on && self.flight.delivering.is_none() {
                self.arch.sys.shadow = shadow;
            }
            let exit = self.abandon(op, fault);
            if let Some(Pending::Exit(exit)) = &mut self.flight.crossing {
                exit.op = Some(*op);
            }
            return Step::Diverted(exit);
        }
        self.flight.replies.clear();
        self.records.retired.rings[privilege] += op.counts();
        self.count_arithmetic(std::slice::from_ref(op), privilege);
        self.records.retired.last_ip = from.0;
        if self.run.limits.records_branches() {
            self.trace_branch(op, from, privilege);
        }
        let branched = op.branch.is_some() && self.flight.taken;
        self.flight.single_step &= branched || !self.run.limits.branch_step;
        let paused = std::mem::take(&mut self.flight.paused) && self.run.limits.yield_on_pause;
        match self.take_debug_traps() {
            Dr6::NONE if paused => Step::Diverted(Some(Exit::Pause)),
            Dr6::NONE if self.run.limits.yield_on_context && self.has_changed_context(op) => {
                Step::Diverted(Some(Exit::Yield))
            }
            Dr6::NONE => Step::Retired,
            causes => Step::Diverted(self.raise_debug(causes)),
        }
    }

    fn has_changed_context(&self, op: &Op) -> bool {
        op.branch == Some(BranchKind::Far) || self.records.effect.is_some()
    }

    /// The traps that are due now.
    fn take_debug_traps(&mut self) -> Dr6 {
        let single_step = std::mem::take(&mut self.flight.single_step);
        if self.arch.sys.shadow == Shadow::MovSs || self.flight.after_ss {
            return Dr6::NONE;
        }
        std::mem::take(&mut self.arch.sys.pending_debug) | Dr6::BS.when(single_step)
    }

    /// Records the instruction that has just retired, if it is a branch.
    #[inline]
    pub fn trace_branch(&mut self, op: &Op, from: Linear, privilege: Privilege) {
        let Some(kind) = op.branch else { return };
        let taken = self.flight.taken || !matches!(kind, BranchKind::Conditional | BranchKind::Far);
        if taken && Mark::is_left_by(kind, op.length) {
            self.leave_mark(privilege);
        }
        if self.run.limits.trace_branches {
            let branch = Branch {
                from: from.0,
                to: self.arch.linear_ip().0,
                tsc: self.records.tsc(),
                kind,
                taken,
                length: op.length,
                from_user: privilege.is_user(),
                to_user: self.arch.privilege().is_user(),
            };
            if kind != BranchKind::Far && self.run.makes_legs() {
                let next = (from + op.length.into()).0 & self.arch.rip_mask();
                let cycles = branch.tsc.wrapping_sub(self.records.tsc_base);
                self.records.trace.legs.extend(Leg::of(branch, next, cycles));
            } else {
                self.records.trace.branches.push(branch);
            }
        }
    }

    /// The accesses that are traced from now on are another instruction's.
    pub fn begin_accesses(&mut self) {
        self.flight.accessed = 0;
        self.flight.first_access = self.records.trace.accesses.len();
    }

    pub fn discard_accesses(&mut self) {
        self.records.trace.accesses.truncate(self.flight.first_access);
    }

    /// An iteration of a REP string instruction is over, and stays done whatever follows.
    pub fn commit_progress(&mut self) {
        self.flight.replies.clear();
        self.flight.replies_used = 0;
        self.flight.first_access = self.records.trace.accesses.len();
    }

    /// Deals with an instruction that did not retire. RIP points to it.
    fn abandon(&mut self, op: &Op, fault: Fault) -> Option<Exit> {
        self.discard_accesses();
        self.flight.single_step &= !self.run.limits.branch_step;
        let traps = self.take_debug_traps();
        if fault == Fault::Wait {
            self.flight.waiting = Some(*op);
            return self.flight.request.take().map(Exit::Request);
        }
        self.flight.replies.clear();
        match fault {
            Fault::Unfinished => {
                // RF keeps an instruction breakpoint from firing again for the same instruction.
                self.arch.rflags |= Rflags::RF;
                if traps == Dr6::NONE { Some(Exit::Yield) } else { self.raise_debug(traps) }
            }
            Fault::LongString if traps == Dr6::NONE => Some(Exit::LongString),
            Fault::LongString => self.raise_debug(traps),
            Fault::MissingExtension => {
                self.note_missing_instruction();
                self.raise(fault)
            }
            Fault::GeneralDetect => self.raise_debug(Dr6::BD),
            Fault::NonCanonical if op.segment == Sreg::SS => self.raise(Fault::Stack(0)),
            _ => self.raise(fault),
        }
    }

    /// Decodes the instruction at RIP by itself, touching a second page only if it reaches there.
    pub fn fetch(&mut self) -> Result<(iced_x86::Instruction, [u8; MAX_INSTRUCTION_LENGTH])> {
        let linear = self.arch.linear_ip();
        let mut bytes = [0; MAX_INSTRUCTION_LENGTH];
        let in_page = MAX_INSTRUCTION_LENGTH.min(linear.left_in_page());
        let physical = self.physical_address(linear, Intent::Fetch, self.arch.privilege())?;
        self.ram.read(physical, &mut bytes[..in_page]);
        let mut first_try = decoder(self.features, self.arch.bitness(), &bytes[..in_page], 0);
        let instruction = first_try.decode();
        if first_try.last_error() != iced_x86::DecoderError::NoMoreBytes
            || in_page == MAX_INSTRUCTION_LENGTH
        {
            return Ok((instruction, bytes));
        }
        let next = linear + in_page as u64;
        let next = if self.arch.bitness() == 64 { next } else { next.wrapped_to_32_bits() };
        let physical = self.physical_address(next, Intent::Fetch, self.arch.privilege())?;
        self.ram.read(physical, &mut bytes[in_page..]);
        Ok((decoder(self.features, self.arch.bitness(), &bytes, 0).decode(), bytes))
    }

    pub fn unimplemented(&mut self) -> Exit {
        let bytes = self.fetch().map(|(instruction, bytes)| bytes[..instruction.len()].to_vec());
        Exit::Unimplemented { rip: self.arch.linear_ip().0, bytes: bytes.unwrap_or_default() }
    }
}
