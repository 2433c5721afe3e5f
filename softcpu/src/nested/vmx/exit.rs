//! VM exits (SDM 3C, "VM Exits").

use x86::Gpr::{RCX, RSP};
use x86::nested::{Guest, Interruption, NestedPaging, VmxControls};
use x86::vmx::{
    ACTIVE, Blocking, EntryControls, ExitControls, ExitReason, Field, HALTED, PendingDebug,
    PinControls,
};
use x86::{Attributes, Cr4, DescriptorTable, Dr6, Dr7, Efer, Msr, Rflags, Segment, Shadow, Sreg};

use super::Vmcs;
use super::capabilities::{FIXED_CR0, TIMER_RATE};
use super::lists::List;
use crate::arch::RIP;
use crate::core::Core;
use crate::interrupt::{Event, Origin};
use crate::nested::events::timer_left;
use crate::nested::{Cause, Checked, Crossing, Platform, VmExit};

/// Values of the VMX-abort indicator.
const STORING_MSRS: u32 = 1;
const LOADING_MSRS: u32 = 4;

impl Core {
    /// The error is the reason for a VMX abort.
    pub(in crate::nested) fn leave_vmx_guest(
        &mut self,
        guest: &Guest,
        controls: &VmxControls,
        exit: &VmExit,
        platform: &mut dyn Platform,
    ) -> Checked {
        self.arch.sys.nested.guest = None;
        let mut vmcs = Vmcs::read(&self.ram, guest.block);
        let acknowledges = vmcs.exit_controls().has(ExitControls::ACKNOWLEDGE_INTERRUPT);
        let event = match exit.cause {
            Cause::Interrupt if acknowledges => platform.acknowledge().map(Event::interrupt),
            Cause::Nmi => Some(Event::NMI),
            Cause::Debug(_) => Some(Event::DEBUG),
            Cause::Exception(event) => Some(event),
            _ => None,
        };
        self.record_exit(&mut vmcs, exit, event);
        platform.note(Crossing::Exit {
            reason: ExitReason(exit.code as u16).name(),
            code: exit.code,
            information: [Field::EXIT_QUALIFICATION, Field::EXIT_INTERRUPTION]
                .map(|it| vmcs.get(it)),
            msr: exit.cause.is_msr_access().then_some(Msr(self.arch.regs[RCX] as u32)),
        });

        self.save_guest_registers(&mut vmcs, exit, platform);
        self.save_non_register_state(&mut vmcs, guest, exit);
        if vmcs.exit_controls().has(ExitControls::SAVE_PREEMPTION_TIMER) {
            let left = timer_left(controls, platform.now()).unwrap_or(0);
            vmcs.set(Field::PREEMPTION_TIMER, left.div_ceil(1 << TIMER_RATE));
        }
        let entry = vmcs.entry_controls() & !EntryControls::IA32E_MODE_GUEST
            | EntryControls::IA32E_MODE_GUEST.when(self.arch.long_mode());
        vmcs.set(Field::ENTRY_CONTROLS, entry.0.into());
        vmcs.set(
            Field::ENTRY_INTERRUPTION,
            vmcs.get(Field::ENTRY_INTERRUPTION) & !Interruption::VALID,
        );
        vmcs.write_back(&mut self.ram);
        if self.store_msrs(&vmcs, platform).is_err() {
            vmcs.note_abort(&mut self.ram, STORING_MSRS);
            return Err("an MSR in the VM-exit list cannot be stored");
        }

        let sys = &mut self.arch.sys;
        sys.nmi_blocked &= !controls.pin.has(PinControls::VIRTUAL_NMIS);
        if matches!(exit.cause, Cause::Nmi) {
            (sys.nmi_pending, sys.nmi_blocked) = (false, true);
        }
        self.load_host_state(&vmcs, platform)
    }

    fn save_guest_registers(&self, vmcs: &mut Vmcs, exit: &VmExit, platform: &mut dyn Platform) {
        let (controls, sys) = (vmcs.exit_controls(), &self.arch.sys);
        if controls.has(ExitControls::SAVE_DEBUG_CONTROLS) {
            vmcs.set(Field::GUEST_DR7, sys.dr7.0);
            vmcs.set(Field::GUEST_DEBUGCTL, platform.read_msr(Msr::IA32_DEBUGCTL).unwrap_or(0));
        }
        if controls.has(ExitControls::SAVE_PAT) {
            vmcs.set(Field::GUEST_PAT, sys.pat);
        }
        if controls.has(ExitControls::SAVE_EFER) {
            vmcs.set(Field::GUEST_EFER, sys.efer.0);
        }
        for (number, &segment) in sys.segments.iter().chain([&sys.ldtr, &sys.tr]).enumerate() {
            vmcs.set_segment(number, segment);
        }
        let is_fault = |event: Event| event.origin == Origin::Fault;
        let rflags = match exit.cause {
            cause if cause.is_instruction() => self.arch.full_rflags() & !Rflags::RF,
            Cause::Exception(event) => self.arch.full_rflags() | Rflags::RF.when(is_fault(event)),
            Cause::NestedFault(fault) if !fault.is_asynchronous => {
                self.arch.full_rflags() | Rflags::RF.when(exit.during.is_none_or(is_fault))
            }
            _ => self.arch.full_rflags(),
        };
        for (field, value) in [
            (Field::GUEST_CR0, sys.cr0.0),
            (Field::GUEST_CR3, sys.cr3),
            (Field::GUEST_CR4, sys.cr4.0),
            (Field::GUEST_SYSENTER_CS, sys.sysenter_cs),
            (Field::GUEST_SYSENTER_ESP, sys.sysenter_esp),
            (Field::GUEST_SYSENTER_EIP, sys.sysenter_eip),
            (Field::GUEST_GDTR_BASE, sys.gdtr.base),
            (Field::GUEST_GDTR_LIMIT, sys.gdtr.limit.into()),
            (Field::GUEST_IDTR_BASE, sys.idtr.base),
            (Field::GUEST_IDTR_LIMIT, sys.idtr.limit.into()),
            (Field::GUEST_RSP, self.arch.regs[RSP]),
            (Field::GUEST_RIP, self.arch.regs[RIP]),
            (Field::GUEST_RFLAGS, rflags.0),
        ] {
            vmcs.set(field, value);
        }
    }

    fn save_non_register_state(&self, vmcs: &mut Vmcs, guest: &Guest, exit: &VmExit) {
        let sys = &self.arch.sys;
        vmcs.set(Field::ACTIVITY_STATE, if sys.halted { HALTED } else { ACTIVE });
        let blocking = Blocking::STI.when(sys.shadow == Shadow::Sti)
            | Blocking::MOV_SS.when(sys.shadow == Shadow::MovSs)
            | Blocking::NMI.when(sys.nmi_blocked);
        vmcs.set(Field::INTERRUPTIBILITY, blocking.0);

        // The CPU does not hold the single step of a MOV SS, since the next instruction has its own.
        let steps = self.arch.rflags.has(Rflags::TF) && !self.run.limits.branch_step;
        let traps = sys.pending_debug
            | sys.nested.owed_trap
            | Dr6::BS.when(steps && sys.shadow == Shadow::MovSs);
        let pending = PendingDebug(traps.0)
            | PendingDebug::ENABLED_BREAKPOINT.when(traps.has_any(Dr6::BREAKPOINTS));
        vmcs.set(Field::PENDING_DEBUG, pending.when(!matches!(exit.cause, Cause::Debug(_))).0);

        if let Some(NestedPaging::Ept { pdptes, .. }) = guest.paging {
            (0..).zip(pdptes).for_each(|(n, entry)| vmcs.set(Field::GUEST_PDPTE0.nth(n), entry));
        }
    }

    /// The error is the reason for a VMX abort.
    pub(super) fn load_host_state(&mut self, vmcs: &Vmcs, platform: &mut dyn Platform) -> Checked {
        self.switch_registers(|core| {
            core.load_host_registers(vmcs);
            core.load_host_segments(vmcs);
        });
        platform.write_msr(Msr::IA32_DEBUGCTL, 0);
        if vmcs.exit_controls().has(ExitControls::LOAD_PERF_GLOBAL_CTRL) {
            platform.write_msr(Msr::IA32_PERF_GLOBAL_CTRL, vmcs.get(Field::HOST_PERF_GLOBAL_CTRL));
        }
        self.load_msrs(vmcs, List::EXIT_LOAD, platform).map_err(|_| {
            vmcs.note_abort(&mut self.ram, LOADING_MSRS);
            "an MSR in the VM-exit list cannot be loaded"
        })
    }

    fn load_host_registers(&mut self, vmcs: &Vmcs) {
        let (controls, known_cr4, sys) =
            (vmcs.exit_controls(), self.known_cr4(), &mut self.arch.sys);
        sys.cr0 = super::loaded_cr0(sys.cr0, vmcs.get(Field::HOST_CR0)) | FIXED_CR0;
        sys.cr3 = vmcs.get(Field::HOST_CR3);
        sys.cr4 = Cr4(vmcs.get(Field::HOST_CR4)) & known_cr4 | Cr4::VMXE;
        sys.dr7 = Dr7::FIXED;
        if controls.has(ExitControls::LOAD_PAT) {
            sys.pat = vmcs.get(Field::HOST_PAT);
        }
        if controls.has(ExitControls::LOAD_EFER) {
            sys.efer = Efer(vmcs.get(Field::HOST_EFER));
        }
        let long_mode = Efer::LME | Efer::LMA;
        let is_64_bit = controls.has(ExitControls::HOST_ADDRESS_SPACE_SIZE);
        sys.efer = sys.efer & !long_mode | long_mode.when(is_64_bit);
        sys.sysenter_cs = vmcs.get(Field::HOST_SYSENTER_CS);
        sys.sysenter_esp = vmcs.get(Field::HOST_SYSENTER_ESP);
        sys.sysenter_eip = vmcs.get(Field::HOST_SYSENTER_EIP);
        self.arch.regs[RSP] = vmcs.get(Field::HOST_RSP);
        self.arch.regs[RIP] = vmcs.get(Field::HOST_RIP);
        self.arch.set_rflags(Rflags::FIXED);
    }

    fn load_host_segments(&mut self, vmcs: &Vmcs) {
        /// A busy TSS of 104 bytes.
        const TSS: u64 = 0x8B00_0000_0067;
        let sys = &mut self.arch.sys;
        let selector = |number| vmcs.get(Field::HOST_ES_SELECTOR.nth(number)) as u16;
        let code =
            if sys.efer.has(Efer::LMA) { Segment::FLAT_CODE_64 } else { Segment::FLAT_CODE_32 };
        sys.segments = Sreg::ALL.map(|register| match (register, selector(register as usize)) {
            (Sreg::CS, selector) => Segment::from_descriptor(selector, code),
            (_, 0) => Segment { attributes: Attributes::DB, ..Segment::null(0, 0) },
            (_, selector) => Segment::from_descriptor(selector, Segment::FLAT_DATA),
        });
        sys.segments[Sreg::FS].base = vmcs.get(Field::HOST_FS_BASE);
        sys.segments[Sreg::GS].base = vmcs.get(Field::HOST_GS_BASE);
        let tss = Segment::from_descriptor(selector(Sreg::ALL.len()), TSS);
        sys.tr = Segment { base: vmcs.get(Field::HOST_TR_BASE), ..tss };
        sys.ldtr = Segment::null(0, 0);
        [sys.gdtr, sys.idtr] = [Field::HOST_GDTR_BASE, Field::HOST_IDTR_BASE]
            .map(|base| DescriptorTable { base: vmcs.get(base), limit: u16::MAX });
    }
}
