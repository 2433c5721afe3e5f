//! What passes between the PMU and the CPU that it watches.
//!
//! Wherever there is a value for each ring, index 0 is ring 0 and index 1 is the outer rings.

/// What the PMU needs of the next run.
///
/// The run must end with the instruction that reaches one of the limits, or sooner. As every
/// instruction costs at least one cycle, an overflow or a buffer threshold can then only fall on
/// the run's last instruction. A limit is never 0, and is `u64::MAX` where there is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Whether anything is counted or traced. If not, the run need not be reported.
    pub counting: bool,
    /// The limit on the cycles of all rings together.
    pub cycles: u64,
    /// The limits on each ring's own cycles.
    pub ring_cycles: [u64; 2],
    /// Report every branch to [`Pmu::branches`](crate::Pmu::branches).
    pub branches: bool,
    /// Report every data access to [`Pmu::accesses`](crate::Pmu::accesses).
    pub accesses: bool,
    /// DEBUGCTL.BTF: RFLAGS.TF traps after taken branches only.
    pub branch_step: bool,
}

impl Demand {
    /// The demand of an idle PMU.
    pub const NONE: Self = Self {
        counting: false,
        cycles: u64::MAX,
        ring_cycles: [u64::MAX; 2],
        branches: false,
        accesses: false,
        branch_step: false,
    };
}

/// Totals over the instructions that retired in one ring. An instruction counts where it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// At least one for each instruction.
    pub cycles: u64,
    /// A whole REP string instruction is one.
    pub instructions: u64,
    /// Branch instructions, taken or not.
    pub branches: u64,
    /// Jcc, LOOP and JRCXZ, taken or not.
    pub conditional_branches: u64,
    /// Instructions that read memory, each once.
    pub loads: u64,
    /// Instructions that write memory, each once.
    pub stores: u64,
}

/// The kinds of control transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    /// Jcc, LOOP and JRCXZ.
    Conditional,
    /// A near relative jump.
    Jump,
    /// A near jump through a register or memory.
    IndirectJump,
    /// A near relative call.
    Call,
    /// A near call through a register or memory.
    IndirectCall,
    /// A near return.
    Return,
    /// Far jumps, calls and returns, SYSCALL, SYSRET, SYSENTER, SYSEXIT, INT and IRET.
    Far,
    /// The delivery of an interrupt or exception, which is recorded but not counted.
    Interrupt,
}

/// One control transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The linear address of the instruction.
    pub from: u64,
    /// The linear address of the next instruction to run, also when the branch is not taken.
    pub to: u64,
    /// The time-stamp counter once the branch has retired.
    pub tsc: u64,
    /// What kind of transfer it is.
    pub kind: BranchKind,
    /// False only for a conditional branch that falls through.
    pub taken: bool,
    /// The instruction's length in bytes, or 0 for [`BranchKind::Interrupt`].
    pub length: u8,
    /// Whether it began in an outer ring.
    pub from_user: bool,
    /// Whether it ended in an outer ring.
    pub to_user: bool,
}

/// The kinds of data access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    /// A read.
    Load,
    /// A write.
    Store,
    /// CLFLUSH.
    Flush,
}

/// One access by an instruction to its memory operand or the stack. A read-modify-write gives a
/// load and a store. A REP string instruction gives one for each 64-byte line that it enters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The address before paging.
    pub linear: u64,
    /// The address after paging.
    pub physical: u64,
    /// What the instruction does there.
    pub kind: AccessKind,
    /// Whether the instruction runs in an outer ring.
    pub user: bool,
    /// Whether this is its instruction's first access of this kind.
    pub first: bool,
}

/// The state that a PEBS record holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI and R8 to R15: the order of their encodings.
    pub gprs: [u64; 16],
    /// The address of the next instruction.
    pub rip: u64,
    /// RFLAGS.
    pub rflags: u64,
    /// XMM0 to XMM15.
    pub xmm: [u128; 16],
    /// Whether the CPU is running 64-bit code.
    pub code_64: bool,
    /// The time-stamp counter.
    pub tsc: u64,
}

/// What else the PMU may need to know of a processor, from [`Guest::context`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Context {
    /// The linear address of the next instruction.
    pub ip: u64,
    /// Whether that is in an outer ring.
    pub user: bool,
    /// The size of its code: 16, 32 or 64.
    pub code_bits: u8,
    /// CR3.
    pub cr3: u64,
    /// The time-stamp counter.
    pub tsc: u64,
    /// That of the last instruction, if it retired in this run.
    pub effect: Option<Effect>,
    /// Whether the last instruction gave an [`AccessKind::Load`]. It is used only if the run
    /// reached a limit of its [`Demand`].
    pub loaded: bool,
    /// Likewise, an [`AccessKind::Store`].
    pub stored: bool,
}

/// What an instruction has done that Processor Trace cannot tell from its branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// INT n, INT1, INT3, or an INTO that is taken.
    SoftwareInterrupt,
    /// MOV to CR3, of any value.
    MoveToCr3,
    /// PTWRITE, with its operand.
    Ptwrite32(u32),
    /// Likewise.
    Ptwrite64(u64),
}

/// Part of a range has no RAM behind it, or none that may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the linear address is not mapped to RAM")]
pub struct Unmapped;

/// The PMU's view of its processor, between two instructions.
///
/// Memory is addressed linearly, with supervisor rights in any ring. An access may cross pages,
/// and never faults in the guest.
pub trait Guest {
    /// Fills `bytes` from guest memory.
    fn read(&mut self, linear: u64, bytes: &mut [u8]) -> Result<(), Unmapped>;
    /// Writes all of `bytes`, or none.
    fn write(&mut self, linear: u64, bytes: &[u8]) -> Result<(), Unmapped>;
    /// The registers as the last retired instruction left them.
    fn registers(&mut self) -> Registers;

    /// Whether the last access has failed for nested paging alone, so that the CPU now exits to a
    /// hypervisor. A PEBS record then waits (SDM 3B, "EPT-Friendly PEBS").
    #[doc(hidden)]
    fn exits_for_access(&mut self) -> bool {
        false
    }

    /// For IBS and Processor Trace alone.
    fn context(&mut self) -> Context {
        Context::default()
    }

    /// The physical address behind a linear one, for IBS alone.
    fn translate(&mut self, _linear: u64) -> Result<u64, Unmapped> {
        Err(Unmapped)
    }

    /// [`Self::read`] at a physical address, for Processor Trace alone.
    fn read_physical(&mut self, _physical: u64, _bytes: &mut [u8]) -> Result<(), Unmapped> {
        Err(Unmapped)
    }

    /// Likewise, [`Self::write`].
    fn write_physical(&mut self, _physical: u64, _bytes: &[u8]) -> Result<(), Unmapped> {
        Err(Unmapped)
    }
}
