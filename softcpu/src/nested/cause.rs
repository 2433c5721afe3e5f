//! What a guest may exit for, in terms that both vendors share.

use iced_x86::Mnemonic;
use x86::nested::Controls;
use x86::{Dr6, Linear, Physical, Vector};

use super::Pending;
use crate::core::Core;
use crate::exit::Exit;
use crate::fault::{Fault, Result};
use crate::interrupt::Event;
use crate::op::Op;

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    /// One whose exit needs nothing but its `Op` and the registers.
    Instruction(Mnemonic),
    ReadCr {
        number: u8,
        gpr: u8,
    },
    WriteCr {
        number: u8,
        gpr: u8,
        value: u64,
    },
    Lmsw {
        word: u64,
        address: Option<Linear>,
    },
    MoveDr {
        number: u8,
        gpr: u8,
        write: bool,
    },
    Io(Io),
    Invlpg(Linear),
    /// Any but a hardware #DB. INT1, INT3 and INTO are among them.
    Exception(Event),
    Debug(Dr6),
    TaskSwitch {
        selector: u16,
        source: TaskSource,
    },
    NestedFault(NestedFault),
    Interrupt,
    Nmi,
    Init,
    /// To SVM, a virtual interrupt.
    InterruptWindow,
    NmiWindow,
    PreemptionTimer,
    Shutdown,
}

#[derive(Clone, Copy)]
pub(crate) struct Io {
    pub port: u16,
    /// In bytes.
    pub size: u8,
    pub is_in: bool,
    pub is_string: bool,
    pub repeats: bool,
}

/// Numbered as in VMX's exit qualification.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskSource {
    Call,
    Iret,
    Jump,
    Gate,
}

/// Nested paging has refused an address.
#[derive(Clone, Copy)]
pub(crate) struct NestedFault {
    pub address: Physical,
    /// SVM's error code or VMX's exit qualification. `None` is an EPT misconfiguration.
    pub code: Option<u64>,
    pub linear: Linear,
    /// The access was for a PEBS record, and not for the instruction at RIP.
    pub is_asynchronous: bool,
}

/// An exit that is due.
#[derive(Clone, Copy)]
pub(crate) struct VmExit {
    pub cause: Cause,
    /// SVM's exit code, or VMX's basic exit reason.
    pub code: u64,
    /// The instruction at RIP, if it had begun.
    pub op: Option<Op>,
    /// The event whose delivery has been cut short.
    pub during: Option<Event>,
    /// That of a page fault.
    pub fault_address: Linear,
    /// An IRET has unblocked NMIs, and not retired.
    pub unblocked_nmis: bool,
}

impl Cause {
    /// Whether an instruction has asked for it, as opposed to having met it.
    pub(super) fn is_instruction(&self) -> bool {
        use Cause::*;
        matches!(
            self,
            Instruction(_)
                | ReadCr { .. }
                | WriteCr { .. }
                | Lmsw { .. }
                | MoveDr { .. }
                | Io(_)
                | Invlpg(_)
        )
    }

    pub(super) fn is_msr_access(&self) -> bool {
        matches!(self, Self::Instruction(Mnemonic::Rdmsr | Mnemonic::Wrmsr))
    }

    pub(super) fn vector(&self) -> Option<Vector> {
        match self {
            Self::Exception(event) => Some(event.vector),
            Self::Debug(_) => Some(Vector::DB),
            _ => None,
        }
    }
}

impl Core {
    /// Fails with [`Fault::VmExit`] if this is a guest, and its hypervisor has asked for that.
    #[inline(always)]
    pub fn intercept(&mut self, cause: Cause) -> Result {
        if self.arch.sys.nested.guest.is_none() { Ok(()) } else { self.intercept_in_guest(cause) }
    }

    #[inline(always)]
    pub fn intercept_instruction(&mut self, mnemonic: Mnemonic) -> Result {
        self.intercept(Cause::Instruction(mnemonic))
    }

    #[cold]
    fn intercept_in_guest(&mut self, cause: Cause) -> Result {
        let Some(code) = self.exit_code(cause) else { return Ok(()) };
        self.flight.exit = Some((cause, code));
        Err(Fault::VmExit)
    }

    /// For what happens between instructions: ends the run if it is intercepted.
    #[inline(always)]
    pub fn exit_for(&mut self, cause: Cause) -> Option<Exit> {
        self.intercept(cause).is_err().then(|| self.leave_guest())
    }

    /// `None` if the guest would not exit.
    pub(super) fn exit_code(&self, cause: Cause) -> Option<u64> {
        let guest = self.arch.sys.nested.guest.as_ref()?;
        match &guest.controls {
            Controls::Svm(controls) => self.svm_exit_code(controls, cause).map(|code| code.0),
            Controls::Vmx(controls) => {
                self.vmx_exit_reason(guest.block, controls, cause).map(|reason| reason.0.into())
            }
        }
    }

    pub fn intercepts(&self, cause: Cause) -> bool {
        self.exit_code(cause).is_some()
    }

    /// Makes the exit of the last [`Fault::VmExit`] due.
    #[cold]
    pub fn leave_guest(&mut self) -> Exit {
        let flight = &mut self.flight;
        let (during, unblocked_nmis) =
            (flight.delivering.take(), std::mem::take(&mut flight.unblocked_nmis));
        let fault_address = flight.fault_address;
        flight.crossing = flight.exit.take().map(|(cause, code)| {
            Pending::Exit(VmExit { cause, code, op: None, during, fault_address, unblocked_nmis })
        });
        Exit::Yield
    }

    /// A bit of a bitmap in RAM. Elsewhere all are set.
    pub(super) fn bitmap_has(&self, bitmap: Physical, bit: u64) -> bool {
        let mut byte = [0];
        self.ram.read(bitmap + bit / 8, &mut byte);
        byte[0] >> (bit % 8) & 1 != 0
    }
}
