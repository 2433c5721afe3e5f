//! What the CPU reports of the instructions that it has retired.

use x86::{Linear, Physical};

use crate::arithmetic::Totals;
use crate::decode::missing::MissingInstruction;
use crate::legs::Leg;
use crate::marks::Mark;
use crate::observe::Piece;

/// Totals over retired instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub cycles: u64,
    pub instructions: u64,
    pub branches: u64,
    pub conditional_branches: u64,
    /// Instructions that read memory, each once.
    pub loads: u64,
    /// Instructions that write memory, each once.
    pub stores: u64,
}

impl std::ops::AddAssign for Counts {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        // Wrapping lets the compiler use vector additions; no run comes near 2^64.
        self.cycles = self.cycles.wrapping_add(other.cycles);
        self.instructions = self.instructions.wrapping_add(other.instructions);
        self.branches = self.branches.wrapping_add(other.branches);
        self.conditional_branches =
            self.conditional_branches.wrapping_add(other.conditional_branches);
        self.loads = self.loads.wrapping_add(other.loads);
        self.stores = self.stores.wrapping_add(other.stores);
    }
}

/// What has retired since the last report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retired {
    /// For ring 0, then for the outer rings. An instruction counts in the ring where it began.
    pub rings: [Counts; 2],
    /// The linear address of the last instruction, if that one reached a limit or waited for
    /// a reply. Otherwise it means nothing.
    pub last_ip: u64,
}

/// The kinds of control transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum BranchKind {
    /// Jcc, LOOP and JRCXZ.
    Conditional,
    Jump,
    IndirectJump,
    Call,
    IndirectCall,
    Return,
    /// Far jumps, calls and returns, SYSCALL, SYSRET, SYSENTER, SYSEXIT, INT and IRET.
    Far,
    /// The delivery of an interrupt or exception, which is not an instruction.
    Interrupt,
}

impl BranchKind {
    /// Whether its target comes from a register or memory.
    #[inline(always)]
    pub(crate) fn is_computed(self) -> bool {
        !matches!(self, Self::Conditional | Self::Jump | Self::Call)
    }

    pub(crate) fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }
}

/// One control transfer. Addresses are linear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Branch {
    pub from: u64,
    /// The next instruction to run, also when the branch is not taken.
    pub to: u64,
    /// The time-stamp counter once the branch has retired.
    pub tsc: u64,
    pub kind: BranchKind,
    pub taken: bool,
    /// The instruction's length in bytes, or 0 for [`BranchKind::Interrupt`].
    pub length: u8,
    pub from_user: bool,
    pub to_user: bool,
}

/// What a trace must know of an instruction, besides any branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    SoftwareInterrupt,
    MoveToCr3,
    Ptwrite { payload: u64, size: usize },
}

/// Where a processor is, between two instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub ip: Linear,
    pub user: bool,
    pub bitness: u8,
    pub cr3: u64,
    /// The last in this run.
    pub effect: Option<Effect>,
}

/// The kinds of data access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AccessKind {
    Load,
    Store,
    /// CLFLUSH, CLFLUSHOPT or CLWB.
    Flush,
}

/// One access by an instruction to its memory operand or the stack. A read-modify-write gives a
/// load and a store. A REP string instruction gives one for each 64-byte line that it enters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Access {
    pub linear: Linear,
    pub physical: Physical,
    pub kind: AccessKind,
    pub user: bool,
    /// Whether this is its instruction's first access of this kind.
    pub first: bool,
    /// Whether it is its instruction's last. Only an observer is told.
    pub last: bool,
}

/// The records that [`Limits`](crate::Limits) asked for, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub branches: Vec<Branch>,
    pub legs: Vec<Leg>,
    pub accesses: Vec<Access>,
    pub marks: Vec<Mark>,
}

/// What one processor holds until the embedder takes it.
#[derive(Default)]
pub(crate) struct Records {
    pub retired: Retired,
    /// The time-stamp counter, less the cycles in `retired`.
    pub tsc_base: u64,
    pub trace: Trace,
    pub effect: Option<Effect>,
    pub arithmetic: Totals,
    pub missing: Option<MissingInstruction>,
    /// The blocks of a stay in translated code, for an observer.
    pub pieces: Vec<Piece>,
    /// An event has been delivered since the last instruction.
    pub delivered: bool,
    /// The kernel has written CR3 or run WRFSBASE since the last SYSCALL.
    pub switched: bool,
}

impl Records {
    pub fn set_tsc(&mut self, tsc: u64) {
        self.tsc_base = self.tsc_base.wrapping_add(tsc.wrapping_sub(self.tsc()));
    }

    /// Exact between blocks only.
    #[inline]
    pub fn tsc(&self) -> u64 {
        let [kernel, user] = &self.retired.rings;
        self.tsc_base.wrapping_add(kernel.cycles).wrapping_add(user.cycles)
    }
}
