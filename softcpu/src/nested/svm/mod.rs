//! VMRUN and #VMEXIT (APM 2, 15.5 and 15.6). The host's state is kept at VM_HSAVE_PA, as in a VMCB.

mod checks;
mod intercepts;
mod vmcb;

use x86::Gpr::RCX;
use x86::nested::{Controls, Guest, Injection, Interruption, NestedPaging, SvmControls};
use x86::svm::vmcb::*;
use x86::svm::{ExitCode, VirtualInterrupts};
use x86::{Dr6, Dr7, MAX_INSTRUCTION_LENGTH, Msr, Physical, Rflags, Shadow, Vector};

pub(crate) use self::vmcb::Vmcb;
use super::{Cause, Checked, Crossing, Platform, VmExit};
use crate::arch::RIP as RIP_REGISTER;
use crate::core::Core;

impl Core {
    pub(super) fn enter_svm_guest(&mut self, block: Physical, platform: &mut dyn Platform) {
        let mut vmcb = Vmcb::read(&self.ram, block);
        let guest = self.svm_guest(&vmcb, block);
        if let Err(check) = self.check_vmrun(&vmcb, &guest) {
            platform.note(Crossing::Failure(check));
            vmcb.set(EXITCODE, ExitCode::INVALID.0);
            [EXITINFO1, EXITINFO2, EXITINTINFO].into_iter().for_each(|field| vmcb.set(field, 0));
            vmcb.write_back(&mut self.ram);
            return self.come_back_from_vmrun();
        }

        let mut host = Vmcb::read(&self.ram, self.arch.sys.nested.host_save_area);
        host.save(&self.arch);
        host.set(G_PAT, self.arch.sys.pat);
        host.write_back(&mut self.ram);
        self.switch_registers(|core| {
            vmcb.load(&mut core.arch);
            let sys = &mut core.arch.sys;
            vmcb.load_guests_own(sys);
            if guest.paging.is_some() {
                sys.pat = vmcb.get(G_PAT);
            }
            if vmcb.get(INTERRUPT_SHADOW) & 1 != 0 {
                sys.shadow = Shadow::Sti;
            }
            (sys.nested.guest, sys.nested.gif_clear) = (Some(guest), false);
        });
        platform.note(Crossing::Entry { block, rip: self.arch.regs[RIP_REGISTER] });
    }

    fn svm_guest(&self, vmcb: &Vmcb, block: Physical) -> Guest {
        let sys = &self.arch.sys;
        let controls = SvmControls {
            intercepts: std::array::from_fn(|word| vmcb.get(INTERCEPTS + 4 * word) as u32),
            io_map: Physical(vmcb.get(IOPM_BASE_PA)).page(),
            msr_map: Physical(vmcb.get(MSRPM_BASE_PA)).page(),
            interrupts: VirtualInterrupts(vmcb.get(V_INTR)),
            host_if: self.arch.rflags.has(Rflags::IF),
        };
        let npt = NestedPaging::Npt { cr3: vmcb.get(N_CR3), cr4: sys.cr4, efer: sys.efer };
        let event = Interruption(vmcb.get(EVENTINJ));
        // These two are injected as the traps of INT3 and INTO (APM 2, 15.20).
        let event = match (event.kind(), event.vector()) {
            (Interruption::EXCEPTION, vector @ (Vector::BP | Vector::OF)) if event.is_valid() => {
                Interruption::new(Interruption::SOFTWARE_EXCEPTION, vector, event.error_code())
            }
            _ => event,
        };
        let length = vmcb.get(NRIP).wrapping_sub(vmcb.get(RIP));
        Guest {
            block,
            controls: Controls::Svm(controls),
            paging: (vmcb.get(NP_ENABLE) & 1 != 0).then_some(npt),
            tsc_offset: vmcb.get(TSC_OFFSET),
            injection: event.is_valid().then_some(Injection { event, length }),
            init: false,
        }
    }

    /// The error is the reason for a shutdown.
    pub(super) fn leave_svm_guest(
        &mut self,
        guest: &Guest,
        controls: &SvmControls,
        exit: &VmExit,
        platform: &mut dyn Platform,
    ) -> Checked {
        if let Cause::Debug(causes) = exit.cause {
            self.note_debug_causes(causes);
        }
        let next_rip = self.arch.next_rip(exit.op.map_or(0, |op| op.length.into()));
        let information = intercepts::information(exit, next_rip, self.arch.rflags);
        let is_software = matches!(exit.cause, Cause::Exception(event)
            if event.is_instruction() || event.vector == Vector::BR);
        let during = exit.during.map_or(Interruption::default(), |event| {
            let described = event.describe();
            let kind = described.kind();
            let is_own = kind <= Interruption::SOFTWARE_INTERRUPT;
            let kind = if is_own { kind } else { Interruption::EXCEPTION };
            Interruption::new(kind, described.vector(), described.error_code())
        });

        let mut vmcb = Vmcb::read(&self.ram, guest.block);
        self.note_faulting_instruction(&mut vmcb, exit);
        self.arch.sys.nested.guest = None;
        let sys = &self.arch.sys;
        vmcb.save(&self.arch);
        vmcb.save_guests_own(sys);
        if guest.paging.is_some() {
            vmcb.set(G_PAT, sys.pat);
        }
        let changing = VirtualInterrupts::V_TPR | VirtualInterrupts::V_IRQ;
        for (offset, value) in [
            (V_INTR, vmcb.get(V_INTR) & !changing.0 | (controls.interrupts & changing).0),
            (INTERRUPT_SHADOW, (sys.shadow != Shadow::None).into()),
            (EXITCODE, exit.code),
            (EXITINFO1, information[0]),
            (EXITINFO2, information[1]),
            (EXITINTINFO, during.0),
            (EVENTINJ, 0),
            (NRIP, if exit.cause.is_instruction() || is_software { next_rip } else { 0 }),
        ] {
            vmcb.set(offset, value);
        }
        vmcb.write_back(&mut self.ram);
        let msr = exit.cause.is_msr_access().then_some(Msr(self.arch.regs[RCX] as u32));
        let (code, reason) = (exit.code, ExitCode(exit.code).name());
        platform.note(Crossing::Exit { reason, code, information, msr });

        let host = Vmcb::read(&self.ram, sys.nested.host_save_area);
        self.check_registers(&host).map_err(|_| "the host's state at VM_HSAVE_PA is damaged")?;
        self.switch_registers(|core| {
            host.load(&mut core.arch);
            core.arch.rflags &= !Rflags::VM;
            if guest.paging.is_some() {
                core.arch.sys.pat = host.get(G_PAT);
            }
        });
        self.come_back_from_vmrun();
        Ok(())
    }

    /// After a page fault of either kind in an instruction, its bytes as far as they are mapped.
    fn note_faulting_instruction(&mut self, vmcb: &mut Vmcb, exit: &VmExit) {
        let is_page_fault =
            matches!(exit.cause, Cause::NestedFault(_)) || exit.cause.vector() == Some(Vector::PF);
        let ip = self.arch.linear_ip();
        let wanted = if is_page_fault && exit.op.is_some() { MAX_INSTRUCTION_LENGTH } else { 0 };
        let (mut bytes, mut length) = ([0; MAX_INSTRUCTION_LENGTH], 0);
        while length < wanted
            && let at = ip + length as u64
            && let Some(place) = self.look_up(at)
        {
            let end = wanted.min(length + at.left_in_page());
            self.ram.read(place, &mut bytes[length..end]);
            length = end;
        }
        vmcb.set_instruction(&bytes[..length]);
    }

    /// To a single-stepping host, all that the guest has done is one instruction.
    fn come_back_from_vmrun(&mut self) {
        self.arch.sys.dr7 = Dr7::FIXED;
        let nested = &mut self.arch.sys.nested;
        (nested.gif_clear, nested.owed_trap) =
            (true, Dr6::BS.when(self.arch.rflags.has(Rflags::TF)));
    }

    /// What stands for CR8 in a guest with V_INTR_MASKING.
    pub fn virtual_cr8(&self) -> Option<u64> {
        let Controls::Svm(svm) = &self.arch.sys.nested.guest.as_ref()?.controls else {
            return None;
        };
        let is_masked = svm.interrupts.has(VirtualInterrupts::V_INTR_MASKING);
        is_masked.then_some((svm.interrupts & VirtualInterrupts::V_TPR).0)
    }

    /// Any guest's write to CR8 does this (APM 2, 15.21.2).
    pub fn set_virtual_tpr(&mut self, value: u64) {
        if let Some(Guest { controls: Controls::Svm(svm), .. }) = &mut self.arch.sys.nested.guest {
            svm.interrupts = svm.interrupts & !VirtualInterrupts::V_TPR | VirtualInterrupts(value);
        }
    }
}
