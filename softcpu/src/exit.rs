//! What the embedder tells a run, and why a run ends.

use x86::{Physical, Xcr0};

/// How far a run may go, and what it records on the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The run ends with the instruction that brings its cycles to this number or past it.
    /// Every instruction costs at least one, so a limit of 1 is a single step.
    pub cycles: u64,
    /// The same limit on the cycles of ring 0 alone, and on those of the outer rings alone.
    pub ring_cycles: [u64; 2],
    /// End the run as soon as a maskable interrupt can be taken.
    pub interrupt_window: bool,
    /// End the run after a PAUSE.
    pub yield_on_pause: bool,
    /// End the run once the processor is in the other ring.
    pub yield_on_ring_change: bool,
    /// End the run before a REP MOVS or REP STOS of more than a page.
    pub yield_before_long_string: bool,
    /// Note the lines that are touched, for [`Cpu::trail`](crate::Cpu::trail), and ask for the time.
    pub footprints: bool,
    /// Leave [`Trace::marks`](crate::Trace::marks).
    pub marks: bool,
    /// End the run after a far transfer, a delivery, and an instruction with an
    /// [`Effect`](crate::Effect).
    pub yield_on_context: bool,
    /// Record each branch in [`Trace::branches`](crate::Trace::branches).
    pub trace_branches: bool,
    /// But the near ones in [`Trace::legs`](crate::Trace::legs), unless there is an observer.
    pub as_legs: bool,
    /// Record each data access in [`Trace::accesses`](crate::Trace::accesses).
    pub trace_accesses: bool,
    /// Count floating-point instructions, for [`Cpu::arithmetic`](crate::Cpu::arithmetic).
    pub count_arithmetic: bool,
    /// DEBUGCTL.BTF: RFLAGS.TF traps after taken branches only.
    pub branch_step: bool,
}

impl Limits {
    #[inline(always)]
    pub(crate) fn records_branches(&self) -> bool {
        self.trace_branches || self.marks
    }

    /// A limit on cycles and nothing else.
    pub fn cycles(cycles: u64) -> Self {
        Self {
            cycles,
            ring_cycles: [u64::MAX; 2],
            interrupt_window: false,
            yield_on_pause: false,
            yield_on_ring_change: false,
            yield_before_long_string: false,
            footprints: false,
            marks: false,
            yield_on_context: false,
            trace_branches: false,
            as_legs: false,
            trace_accesses: false,
            count_arithmetic: false,
            branch_step: false,
        }
    }
}

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// A limit was reached, or the CPU took a break of its own: it does so at least every few
    /// milliseconds of host time, whatever the guest does. Run again.
    Yield,
    /// An instruction waits for [`Cpu::reply`](crate::Cpu::reply). It has not retired.
    Request(Request),
    /// The CPU is halted, until an NMI or [`Cpu::interrupt`](crate::Cpu::interrupt).
    Halted,
    /// A PAUSE retired under [`Limits::yield_on_pause`].
    Pause,
    /// The next instruction is what [`Limits::yield_before_long_string`] means.
    LongString,
    /// A #DB was delivered, which clears DEBUGCTL.LBR and DEBUGCTL.BTF on hardware.
    DebugException,
    /// The processor has met one of its [`Traps`](crate::Traps) within a run, which
    /// [`Cpu::resume`](crate::Cpu::resume) goes on with.
    Stopped,
    /// A triple fault.
    Shutdown,
    /// The guest needs something that this CPU should have and lacks.
    Unimplemented { rip: u64, bytes: Vec<u8> },
}

/// What an instruction needs from the world outside the CPU. Sizes are 1 to 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    PortRead {
        port: u16,
        size: u8,
    },
    PortWrite {
        port: u16,
        size: u8,
        value: u32,
    },
    /// A physical address outside RAM.
    MmioRead {
        address: Physical,
        size: u8,
    },
    MmioWrite {
        address: Physical,
        size: u8,
        value: u64,
    },
    /// An MSR that [`System`](x86::System) does not hold. The privilege check has passed.
    ReadMsr {
        msr: u32,
    },
    WriteMsr {
        msr: u32,
        value: u64,
    },
    /// The check of CR4.PCE has passed.
    Rdpmc {
        counter: u32,
    },
    /// RDTSC or RDTSCP, while a model keeps the time.
    Tsc,
    /// Leaf 1 shows CR4.OSXSAVE, and leaf 0xD has sizes that follow from XCR0.
    Cpuid {
        leaf: u32,
        subleaf: u32,
        osxsave: bool,
        xcr0: Xcr0,
    },
    /// 64 bits for RDRAND or RDSEED.
    Random,
    ReadCr8,
    WriteCr8 {
        value: u8,
    },
}

/// The answer to a [`Request`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A write was accepted.
    Done,
    Value(u64),
    /// EAX, EBX, ECX and EDX.
    Cpuid([u32; 4]),
    GeneralProtection,
}
