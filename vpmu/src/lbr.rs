//! The last branch records: a ring of MSRs that holds the newest taken branches, and the last
//! exception record. Intel's model-specific and architectural ones (SDM 3B, "Last Branch Records")
//! and AMD's differ only in their registers. Nothing here is ever inside a transaction.

use crate::cpu::{Branch, BranchKind};
use crate::model::{LbrFormat, LbrSpec};
use crate::msr::LbrRegister;
use crate::registers::DebugCtl;

const MAX_DEPTH: usize = 32;
/// In FROM or in INFO, as the format has it.
const MISPREDICTED: u64 = 1 << 63;
const TSX_FLAGS: u64 = 0b11 << 61;
const MAX_CYCLES: u64 = 0xFFFF;

/// The values of IA32_LBR_DEPTH, and CPUID's leaf for the architectural LBR: those depths, linear
/// addresses, all three kinds of filter and all three fields of IA32_LBR_x_INFO.
pub const DEPTHS: [u64; 3] = [8, 16, 32];
pub const CPUID: [u32; 4] = [1 << 31 | 0b1011, 0b111, 0b111, 0];
const CYCLES_VALID: u64 = 1 << 60;
const TYPE_SHIFT: u32 = 56;
/// In the order of [`BranchKind`].
const TYPES: [u64; 8] = [0, 2, 1, 4, 3, 5, 8, 8];

// IA32_LBR_CTL.
const LBR_EN: u64 = 1 << 0;
const CALL_STACK: u64 = 1 << 3;
/// Its other bits each enable what one of MSR_LBR_SELECT suppresses.
const ENABLES: [(u32, u64); 9] = [
    (1, CPL_EQ_0),
    (2, CPL_NEQ_0),
    (16, JCC),
    (17, NEAR_REL_JMP),
    (18, NEAR_IND_JMP),
    (19, NEAR_REL_CALL),
    (20, NEAR_IND_CALL),
    (21, NEAR_RET),
    (22, FAR_BRANCH),
];

/// In AMD's DbgExtnCfg.
pub const LBR_V2_EN: u64 = 1 << 6;
/// In its targets, above a bit for speculative branches and a reserved one.
const VALID: u64 = 1 << 63;
const TARGET_FLAGS: u64 = 0b111 << 61;

// MSR_LBR_SELECT, and AMD's LastBranchStackSelect. Every bit but the last suppresses the branches that it names.
const CPL_EQ_0: u64 = 1 << 0;
const CPL_NEQ_0: u64 = 1 << 1;
const JCC: u64 = 1 << 2;
const NEAR_REL_CALL: u64 = 1 << 3;
const NEAR_IND_CALL: u64 = 1 << 4;
const NEAR_RET: u64 = 1 << 5;
const NEAR_IND_JMP: u64 = 1 << 6;
const NEAR_REL_JMP: u64 = 1 << 7;
const FAR_BRANCH: u64 = 1 << 8;
const EN_CALLSTACK: u64 = 1 << 9;

const BY_RING: [u64; 2] = [CPL_EQ_0, CPL_NEQ_0];
/// In the order of [`BranchKind`].
const BY_KIND: [u64; 8] = [
    JCC,
    NEAR_REL_JMP,
    NEAR_IND_JMP,
    NEAR_REL_CALL,
    NEAR_IND_CALL,
    NEAR_RET,
    FAR_BRANCH,
    FAR_BRANCH,
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub from: u64,
    pub to: u64,
    pub info: u64,
}

#[derive(Clone, Debug)]
pub struct Lbr {
    format: LbrFormat,
    /// The depth less one.
    index_mask: usize,
    select: u64,
    /// The same in the terms of MSR_LBR_SELECT.
    filter: u64,
    enable: u64,
    tos: usize,
    entries: [Entry; MAX_DEPTH],
    /// The time of the newest entry.
    tsc: u64,
    /// Whether there has been one since the filters were written.
    has_time: bool,
    /// The last branch, and the last one before an interrupt.
    last_branch: Entry,
    last_exception: Entry,
    /// The same two on AMD's processors, where DEBUGCTL.LBR serves them and not the ring.
    last: [u64; 4],
}

impl Lbr {
    /// With no `spec` nothing can reach the registers, and their shape does not matter.
    pub fn new(spec: Option<&LbrSpec>) -> Self {
        Self {
            format: spec.map_or(LbrFormat::NoFlags, |spec| spec.format),
            index_mask: spec.map_or(0, |spec| usize::from(spec.depth) - 1),
            select: 0,
            filter: 0,
            enable: 0,
            tos: 0,
            entries: [Entry::default(); MAX_DEPTH],
            tsc: 0,
            has_time: false,
            last_branch: Entry::default(),
            last_exception: Entry::default(),
            last: [0; 4],
        }
    }

    pub fn is_enabled(&self, debugctl: DebugCtl) -> bool {
        match self.format {
            LbrFormat::ExtV2 => self.enable & LBR_V2_EN != 0,
            LbrFormat::Architectural => self.select & LBR_EN != 0,
            _ => debugctl.lbr(),
        }
    }

    /// Whether DEBUGCTL.LBR reads as 0, whatever is written.
    pub fn replaces_debugctl(&self) -> bool {
        self.format == LbrFormat::Architectural
    }

    /// A #DB clears IA32_LBR_CTL.LBREn, as it does DEBUGCTL.LBR.
    pub fn debug_exception(&mut self) {
        if self.replaces_debugctl() {
            self.select &= !LBR_EN;
        }
    }

    /// Where the registers with this number are in the ring. With no TOS, they go by age.
    fn place(&self, number: usize) -> usize {
        match self.format {
            LbrFormat::ExtV2 | LbrFormat::Architectural => {
                self.tos.wrapping_sub(number) & self.index_mask
            }
            _ => number,
        }
    }

    pub fn read(&self, register: LbrRegister) -> u64 {
        match register {
            LbrRegister::Select => self.select,
            LbrRegister::Enable => self.enable,
            LbrRegister::Depth => self.index_mask as u64 + 1,
            LbrRegister::Tos => self.tos as u64,
            _ if self.is_beyond_depth(register) => 0,
            LbrRegister::From(index) => self.entries[self.place(index)].from,
            LbrRegister::To(index) => self.entries[self.place(index)].to,
            LbrRegister::Info(index) => self.entries[self.place(index)].info,
            LbrRegister::ExceptionFrom => self.last_exception.from,
            LbrRegister::ExceptionTo => self.last_exception.to,
            LbrRegister::ExceptionInfo => self.last_exception.info,
            LbrRegister::Last(number) => self.last[number],
        }
    }

    pub fn write(&mut self, register: LbrRegister, value: u64) {
        match register {
            LbrRegister::Select => self.set_filters(value),
            LbrRegister::Depth => {
                (self.index_mask, self.tos) = (value as usize - 1, 0);
                self.entries.fill(Entry::default());
            }
            _ if self.is_beyond_depth(register) => {}
            LbrRegister::Enable => self.enable = value,
            LbrRegister::Tos => self.tos = value as usize & self.index_mask,
            LbrRegister::From(index) => self.entries[self.place(index)].from = value,
            LbrRegister::To(index) => self.entries[self.place(index)].to = value,
            LbrRegister::Info(index) => self.entries[self.place(index)].info = value,
            LbrRegister::ExceptionFrom => self.last_exception.from = value,
            LbrRegister::ExceptionTo => self.last_exception.to = value,
            LbrRegister::ExceptionInfo => self.last_exception.info = value,
            LbrRegister::Last(_) => {}
        }
    }

    fn is_beyond_depth(&self, register: LbrRegister) -> bool {
        use LbrRegister::*;
        matches!(register, From(number) | To(number) | Info(number) if number > self.index_mask)
    }

    fn set_filters(&mut self, value: u64) {
        (self.select, self.filter, self.has_time) = (value, value, false);
        if self.format == LbrFormat::Architectural {
            let disabled = ENABLES.iter().filter(|(bit, _)| value & 1 << bit == 0);
            let mode = if value & CALL_STACK != 0 { EN_CALLSTACK } else { 0 };
            self.filter = disabled.fold(mode, |filter, (_, suppressor)| filter | suppressor);
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = Entry> {
        (0..=self.index_mask).map(|age| self.entries[self.tos.wrapping_sub(age) & self.index_mask])
    }

    /// Takes in a taken branch.
    #[inline]
    pub fn record(&mut self, branch: &Branch, mispredicted: bool) {
        if branch.kind == BranchKind::Interrupt {
            self.last_exception = self.last_branch;
        }
        let flag = if mispredicted { MISPREDICTED } else { 0 };
        let info = flag | TYPES[branch.kind as usize] << TYPE_SHIFT;
        self.last_branch = Entry { from: branch.from, to: branch.to, info };
        if !self.admits(branch) {
            return;
        }
        if self.filter & EN_CALLSTACK != 0 {
            let next = branch.from.wrapping_add(branch.length.into());
            match branch.kind {
                BranchKind::Return => return self.pop(),
                // Code that calls the next instruction wants its own address, and never returns.
                BranchKind::Call if branch.to == next => return,
                _ => {}
            }
        }
        self.push(branch, flag);
    }

    /// Takes a taken branch into AMD's registers (APM 2, 13.1.1.9).
    pub fn record_last(&mut self, branch: &Branch) {
        if branch.kind == BranchKind::Interrupt {
            self.last.copy_within(..2, 2);
        }
        (self.last[0], self.last[1]) = (branch.from, branch.to);
    }

    /// How many of `branches`, from the first, are followed by enough entries to fill the ring
    /// and to time the oldest. In call-stack mode some of them may yet stay.
    pub fn overwritten(
        &self,
        branches: impl DoubleEndedIterator<Item = Branch> + ExactSizeIterator,
    ) -> usize {
        let mut entries = branches.enumerate().rev().filter(|(_, branch)| self.admits(branch));
        entries.nth(self.index_mask + 1).map_or(0, |(position, _)| position)
    }

    /// Takes in [`overwritten`](Self::overwritten) branches, taken or not, with no prediction.
    pub fn pass_over(&mut self, branches: impl Iterator<Item = Branch>) {
        if self.filter & EN_CALLSTACK != 0 {
            branches.filter(|branch| branch.taken).for_each(|branch| self.record(&branch, false));
        } else {
            let entries: usize = branches.map(|branch| usize::from(self.admits(&branch))).sum();
            self.tos = (self.tos + entries) & self.index_mask;
        }
    }

    /// Whether `branch` is taken and passes the filters. That of the ring goes by where it ends.
    #[inline]
    fn admits(&self, branch: &Branch) -> bool {
        let suppressors = BY_KIND[branch.kind as usize] | BY_RING[usize::from(branch.to_user)];
        branch.taken & (self.filter & suppressors == 0)
    }

    #[inline]
    fn push(&mut self, branch: &Branch, flag: u64) {
        let cycles = branch.tsc.wrapping_sub(self.tsc).min(MAX_CYCLES);
        let Branch { from, to, .. } = *branch;
        let (from, to, info) = match self.format {
            LbrFormat::NoFlags => (from, to, 0),
            LbrFormat::MispredictInFrom => (from & !MISPREDICTED | flag, to, 0),
            LbrFormat::MispredictAndTsxInFrom => (from & !(MISPREDICTED | TSX_FLAGS) | flag, to, 0),
            LbrFormat::Info => (from, to, flag | cycles),
            LbrFormat::ExtV2 => (from & !MISPREDICTED | flag, to & !TARGET_FLAGS | VALID, 0),
            LbrFormat::Architectural => {
                // A ring that is not recorded gives away no address.
                let is_hidden = self.filter & BY_RING[usize::from(branch.from_user)] != 0;
                let time = if self.has_time { CYCLES_VALID | cycles } else { 0 };
                (if is_hidden { u64::MAX } else { from }, to, self.last_branch.info | time)
            }
        };
        (self.tsc, self.has_time) = (branch.tsc, true);
        self.tos = (self.tos + 1) & self.index_mask;
        self.entries[self.tos] = Entry { from, to, info };
    }

    fn pop(&mut self) {
        self.entries[self.tos] = Entry::default();
        self.tos = self.tos.wrapping_sub(1) & self.index_mask;
    }
}
