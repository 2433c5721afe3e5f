//! SVM and VMX: the CPU as a hypervisor's processor. In here a *guest* is that hypervisor's.
//!
//! Whatever leads to a VM entry or exit only ends the run. The embedder accounts for that run, and
//! then has [`Cpu::cross`] make the crossing. So no run has instructions of both sides, and the MSRs
//! that a crossing switches need no [`Request`](crate::Request).
//!
//! The TLB has no tags, and is emptied by every crossing.

mod cause;
mod events;
mod svm;
mod vmx;

use x86::nested::Controls;
use x86::{Dr6, Efer, Feature, Msr, Physical, Vector};

pub(crate) use self::cause::{Cause, Io, NestedFault, TaskSource, VmExit};
pub(crate) use self::events::Fate;
pub(crate) use self::svm::Vmcb;
pub(crate) use self::vmx::{Vmcs, capabilities};
use crate::core::Core;
use crate::cpu::Cpu;
use crate::exit::Exit;
use crate::interrupt::Event;

/// What a crossing needs from outside the CPU.
pub trait Platform {
    /// `None` where RDMSR would fault.
    fn read_msr(&mut self, msr: Msr) -> Option<u64>;
    /// Whether a register of the PMU could take this value.
    fn accepts(&self, msr: Msr, value: u64) -> bool;
    /// False where WRMSR would fault.
    fn write_msr(&mut self, msr: Msr, value: u64) -> bool;
    /// Puts the interrupt that waits in service.
    fn acknowledge(&mut self) -> Option<Vector>;
    fn note(&mut self, crossing: Crossing);
    /// A clock at the TSC's rate that no write to the TSC moves.
    fn now(&self) -> u64;
}

/// What has become of a VM entry or exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crossing {
    Entry {
        /// The VMCB or VMCS.
        block: Physical,
        rip: u64,
    },
    /// An entry has failed a check, or an exit has shut the processor down, for this reason.
    Failure(&'static str),
    Exit {
        /// As the vendor names and numbers it.
        reason: &'static str,
        code: u64,
        /// EXITINFO1 and EXITINFO2, or the exit qualification and the interruption information.
        information: [u64; 2],
        /// What an RDMSR or WRMSR was for.
        msr: Option<Msr>,
    },
}

/// The side of the boundary that a processor is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// SVM or VMX is not turned on.
    Neither,
    Host,
    Guest,
}

/// What the next crossing is.
#[derive(Clone, Copy)]
pub(crate) enum Pending {
    /// With the address of the VMCB.
    Vmrun(Physical),
    /// With the current VMCS.
    VmEntry(Physical),
    Exit(VmExit),
    /// SVM or VMX has been turned on or off.
    Switch,
}

/// The text of the check that has failed.
type Checked = Result<(), &'static str>;

fn ensure(condition: bool, otherwise: &'static str) -> Checked {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl Cpu {
    /// Whether [`Self::cross`] must come before the selected processor's next run.
    #[inline]
    pub fn must_cross(&self) -> bool {
        self.core.flight.crossing.is_some()
    }

    /// Makes the VM entry or exit that is due. The result is [`Exit::Yield`] or [`Exit::Shutdown`].
    pub fn cross(&mut self, platform: &mut dyn Platform) -> Exit {
        let core = &mut *self.core;
        let crossed = match core.flight.crossing.take() {
            None => Ok(()),
            Some(Pending::Vmrun(block)) => {
                core.enter_svm_guest(block, platform);
                Ok(())
            }
            Some(Pending::VmEntry(block)) => core.enter_vmx_guest(block, platform),
            Some(Pending::Exit(exit)) => core.finish_exit(exit, platform),
            Some(Pending::Switch) => {
                core.stop_processor_trace(platform);
                Ok(())
            }
        };
        crossed.map_or_else(
            |reason| {
                platform.note(Crossing::Failure(reason));
                Exit::Shutdown
            },
            |()| Exit::Yield,
        )
    }

    pub fn side(&self) -> Side {
        let sys = &self.core.arch.sys;
        match sys.nested.guest {
            Some(_) => Side::Guest,
            None if sys.nested.vmxon_region.is_some() || sys.efer.has(Efer::SVME) => Side::Host,
            None => Side::Neither,
        }
    }

    /// If nested paging has just refused [`Self::read_linear`] or [`Self::write_linear`], sees to it
    /// that an exit is due, and returns true.
    pub fn exit_for_last_access(&mut self) -> bool {
        let core = &mut *self.core;
        let Some((Cause::NestedFault(fault), _)) = &mut core.flight.exit else { return false };
        fault.is_asynchronous = true;
        if core.flight.crossing.is_none() {
            core.leave_guest();
        }
        true
    }
}

impl Core {
    #[inline(always)]
    pub fn is_hypervisor(&self) -> bool {
        self.features.has(Feature::SVM) || self.features.has(Feature::VMX)
    }

    /// What RDTSC adds to the host's TSC.
    #[inline(always)]
    pub fn tsc_offset(&self) -> u64 {
        self.arch.sys.nested.guest.as_ref().map_or(0, |guest| guest.tsc_offset)
    }

    /// Has the instruction end in a crossing, which sees to any single-step trap.
    pub fn cross_next(&mut self, pending: Pending) {
        (self.flight.crossing, self.flight.single_step) = (Some(pending), false);
    }

    fn finish_exit(&mut self, mut exit: VmExit, platform: &mut dyn Platform) -> Checked {
        let Some(guest) = self.arch.sys.nested.guest else { return Ok(()) };
        // A PEBS record can cause an exit before the event to inject has had its turn.
        exit.during = exit.during.or(guest.injection.map(Event::injected));
        match &guest.controls {
            Controls::Svm(controls) => self.leave_svm_guest(&guest, controls, &exit, platform),
            Controls::Vmx(controls) => self.leave_vmx_guest(&guest, controls, &exit, platform),
        }
    }

    /// Replaces one side's registers with the other's.
    fn switch_registers(&mut self, load: impl FnOnce(&mut Self)) {
        if self.run.limits.footprints {
            self.gather_footprints();
        }
        let sys = &mut self.arch.sys;
        (sys.shadow, sys.halted) = Default::default();
        (sys.pending_debug, sys.nested.owed_trap) = (Dr6::NONE, Dr6::NONE);
        load(self);
        self.arch.system_replaced();
        self.tlb.flush_all();
        self.records.delivered = true;
    }
}
