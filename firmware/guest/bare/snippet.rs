//! Running a few lines of assembly, in any ring and mode, up to their end or their first fault.

use core::fmt;
use core::ops::{Deref, DerefMut};

use crate::interrupts::{self, Frame};
use crate::{Hex, cpu, segments};

/// Makes a [`Snippet`] from lines of assembly. Operands for `asm!` may follow a semicolon.
///
/// The labels 98 and 99 are taken. A UD2 at 99 ends the snippet: it faults, so it counts as no
/// instruction, and it works in every mode.
#[macro_export]
macro_rules! snippet {
    ($($line:expr),+ $(,)? $(; $($operand:tt)*)?) => {{
        let (start, end): (u64, u64);
        // SAFETY: only the two LEAs run here. The other lines go to a section of their own.
        unsafe {
            core::arch::asm!(
                "lea {snippet_start}, [rip + 98f]",
                "lea {snippet_end}, [rip + 99f]",
                ".pushsection .text.snippets, \"ax\"",
                "98:",
                $($line,)+
                "99: ud2",
                ".code64",
                ".popsection",
                snippet_start = out(reg) start,
                snippet_end = out(reg) end,
                $($($operand)*)?
            )
        };
        $crate::Snippet::new(start, end)
    }};
}

/// The ring and code size that a snippet starts in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Kernel,
    User,
    /// Compatibility mode, for snippets that begin with `.code32`.
    Kernel32,
    User32,
}

impl Mode {
    pub fn ring(self) -> u8 {
        if matches!(self, Self::Kernel | Self::Kernel32) { 0 } else { 3 }
    }
}

/// Code together with its registers, which it derefs to.
#[derive(Clone, Copy)]
pub struct Snippet {
    frame: Frame,
    /// The address of the first instruction.
    pub start: u64,
    /// The address of the closing UD2.
    pub end: u64,
}

impl Snippet {
    /// Code about to start in ring 0, with interrupts off, an empty stack and zero in its registers.
    pub fn new(start: u64, end: u64) -> Self {
        let rsp = segments::snippet_stack();
        let frame = Frame { rip: start, rflags: cpu::RFLAGS_FIXED, rsp, ..Frame::default() };
        Self { frame, start, end }.mode(Mode::Kernel)
    }

    pub fn mode(mut self, mode: Mode) -> Self {
        let (cs, ss) = match mode {
            Mode::Kernel => (segments::KERNEL_CODE, segments::KERNEL_DATA),
            Mode::User => (segments::USER_CODE, segments::USER_DATA),
            Mode::Kernel32 => (segments::KERNEL_CODE_32, segments::KERNEL_DATA),
            Mode::User32 => (segments::USER_CODE_32, segments::USER_DATA),
        };
        (self.cs, self.ss) = (cs.into(), ss.into());
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut Frame)) -> Self {
        change(&mut self.frame);
        self
    }

    /// Runs to the end, or to an event that has no handler. Running the result resumes from there.
    pub fn run(mut self) -> Self {
        interrupts::run_frame(&mut self.frame);
        self
    }

    /// Why the last run stopped.
    pub fn ending(&self) -> Ending {
        match self.event() {
            Ending::INVALID_OPCODE if self.rip == self.end => Ending::Finished,
            event => event,
        }
    }

    /// Runs a snippet that has no reason to stop early.
    #[track_caller]
    pub fn finish(self) -> Self {
        let after = self.run();
        let ending = after.ending();
        assert!(ending == Ending::Finished, "unexpected {ending}: {:x?}", after.frame);
        after
    }

    /// The result of a snippet that ends in RDMSR, RDPMC or the like.
    pub fn edx_eax(&self) -> Result<Hex, Ending> {
        match self.ending() {
            Ending::Finished => Ok(Hex(self.rdx << 32 | self.rax)),
            fault => Err(fault),
        }
    }
}

impl Deref for Snippet {
    type Target = Frame;

    fn deref(&self) -> &Frame {
        &self.frame
    }
}

impl DerefMut for Snippet {
    fn deref_mut(&mut self) -> &mut Frame {
        &mut self.frame
    }
}

/// How a run of a snippet ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// An exception or interrupt.
    Event {
        vector: u8,
        error_code: u32,
    },
}

impl Ending {
    pub const INVALID_OPCODE: Self = Self::vector(interrupts::INVALID_OPCODE);
    pub const GENERAL_PROTECTION: Self = Self::vector(interrupts::GENERAL_PROTECTION);
    pub const NMI: Self = Self::vector(interrupts::NMI);

    /// An event with no error code, or a code of zero.
    pub const fn vector(vector: u8) -> Self {
        Self::with_code(vector, 0)
    }

    pub const fn with_code(vector: u8, error_code: u32) -> Self {
        Self::Event { vector, error_code }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MNEMONICS: [&str; 20] = [
            "#DE", "#DB", "NMI", "#BP", "#OF", "#BR", "#UD", "#NM", "#DF", "", "#TS", "#NP", "#SS",
            "#GP", "#PF", "", "#MF", "#AC", "#MC", "#XM",
        ];
        let &Self::Event { vector, error_code } = self else { return f.write_str("no fault") };
        match MNEMONICS.get(usize::from(vector)) {
            None | Some(&"") => write!(f, "vector {vector:#x}"),
            Some(mnemonic) if error_code == 0 => f.write_str(mnemonic),
            Some(mnemonic) => write!(f, "{mnemonic}({error_code:#x})"),
        }
    }
}

/// RDMSR, where it may fault.
pub fn try_read_msr(msr: u32) -> Result<Hex, Ending> {
    snippet!("rdmsr").with(|r| r.rcx = msr.into()).run().edx_eax()
}

/// WRMSR, where it may fault.
pub fn try_write_msr(msr: u32, value: u64) -> Ending {
    snippet!("wrmsr").with(|r| r.set_wrmsr_operands(msr, value)).run().ending()
}
