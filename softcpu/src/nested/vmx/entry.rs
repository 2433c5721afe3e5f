//! VM entries (SDM 3C, "VM Entries").

use x86::Gpr::RSP;
use x86::nested::{Controls, Guest, Injection, NestedPaging, VmxControls};
use x86::vmx::{
    Blocking, ENTRY_FAILURE, EntryControls, EptPointer, ExitReason, Field, HALTED,
    InstructionError, PendingDebug, ProcessorControls,
};
use x86::{
    Attributes, Cr4, DescriptorTable, Dr6, Dr7, Efer, Msr, Physical, Rflags, Segment, Shadow, Sreg,
};

use super::Vmcs;
use super::capabilities::TIMER_RATE;
use super::lists::List;
use crate::arch::RIP;
use crate::core::Core;
use crate::nested::{Checked, Crossing, Platform};

impl Core {
    /// The error is the reason for a VMX abort.
    pub(in crate::nested) fn enter_vmx_guest(
        &mut self,
        block: Physical,
        platform: &mut dyn Platform,
    ) -> Checked {
        let vmcs = Vmcs::read(&self.ram, block);
        let checked = match vmcs.check_controls() {
            Err(check) => Err((InstructionError::InvalidControls, check)),
            Ok(()) => (self.check_host_state(&vmcs, platform))
                .map_err(|check| (InstructionError::InvalidHostState, check)),
        };
        if let Err((error, check)) = checked {
            platform.note(Crossing::Failure(check));
            self.fail_vmx_instruction(error);
            self.arch.sys.nested.owed_trap = Dr6::BS.when(self.arch.rflags.has(Rflags::TF));
            return Ok(());
        }
        if let Err((qualification, check)) = self.check_guest_state(&vmcs, platform) {
            platform.note(Crossing::Failure(check));
            return self.fail_entry(vmcs, ExitReason::INVALID_GUEST_STATE, qualification, platform);
        }

        self.switch_registers(|core| core.load_guest_registers(&vmcs, platform));
        if let Err(number) = self.load_msrs(&vmcs, List::ENTRY_LOAD, platform) {
            platform.note(Crossing::Failure("an MSR in the VM-entry list cannot be loaded"));
            return self.fail_entry(vmcs, ExitReason::MSR_LOADING, number, platform);
        }
        Vmcs::set_launched(&mut self.ram, block, true);
        self.begin_guest(&vmcs, platform.now());
        platform.note(Crossing::Entry { block, rip: self.arch.regs[RIP] });
        Ok(())
    }

    fn fail_entry(
        &mut self,
        mut vmcs: Vmcs,
        reason: ExitReason,
        qualification: u64,
        platform: &mut dyn Platform,
    ) -> Checked {
        vmcs.set(Field::EXIT_REASON, ENTRY_FAILURE | u64::from(reason.0));
        vmcs.set(Field::EXIT_QUALIFICATION, qualification);
        vmcs.write_back(&mut self.ram);
        self.load_host_state(&vmcs, platform)
    }

    fn load_guest_registers(&mut self, vmcs: &Vmcs, platform: &mut dyn Platform) {
        let (entry, sys) = (vmcs.entry_controls(), &mut self.arch.sys);
        sys.cr0 = super::loaded_cr0(sys.cr0, vmcs.get(Field::GUEST_CR0));
        (sys.cr3, sys.cr4) = (vmcs.get(Field::GUEST_CR3), Cr4(vmcs.get(Field::GUEST_CR4)));
        if entry.has(EntryControls::LOAD_DEBUG_CONTROLS) {
            sys.dr7 = Dr7::written(vmcs.get(Field::GUEST_DR7));
            platform.write_msr(Msr::IA32_DEBUGCTL, vmcs.get(Field::GUEST_DEBUGCTL));
        }
        if entry.has(EntryControls::LOAD_PERF_GLOBAL_CTRL) {
            platform.write_msr(Msr::IA32_PERF_GLOBAL_CTRL, vmcs.get(Field::GUEST_PERF_GLOBAL_CTRL));
        }
        if entry.has(EntryControls::LOAD_PAT) {
            sys.pat = vmcs.get(Field::GUEST_PAT);
        }
        sys.efer = if entry.has(EntryControls::LOAD_EFER) {
            Efer(vmcs.get(Field::GUEST_EFER))
        } else {
            let set = Efer::LMA | Efer::LME.when(sys.cr0.has(x86::Cr0::PG));
            sys.efer & !set | set.when(vmcs.is_long_mode())
        };
        sys.sysenter_cs = vmcs.get(Field::GUEST_SYSENTER_CS);
        sys.sysenter_esp = vmcs.get(Field::GUEST_SYSENTER_ESP);
        sys.sysenter_eip = vmcs.get(Field::GUEST_SYSENTER_EIP);

        let segment = |number| {
            let segment = vmcs.segment(number);
            let is_usable = vmcs.is_usable(number) || number == Sreg::CS as usize;
            Segment { attributes: segment.attributes & !Attributes::P.when(!is_usable), ..segment }
        };
        sys.segments = std::array::from_fn(segment);
        (sys.ldtr, sys.tr) = (segment(Field::LDTR), segment(Field::TR));
        let table =
            |base, limit| DescriptorTable { base: vmcs.get(base), limit: vmcs.get(limit) as u16 };
        sys.gdtr = table(Field::GUEST_GDTR_BASE, Field::GUEST_GDTR_LIMIT);
        sys.idtr = table(Field::GUEST_IDTR_BASE, Field::GUEST_IDTR_LIMIT);
        self.arch.regs[RSP] = vmcs.get(Field::GUEST_RSP);
        self.arch.regs[RIP] = vmcs.get(Field::GUEST_RIP);
        self.arch.set_rflags(Rflags(vmcs.get(Field::GUEST_RFLAGS)));
    }

    /// Takes the controls and the non-register state ("Special Features of VM Entry").
    fn begin_guest(&mut self, vmcs: &Vmcs, now: u64) {
        let (processor, sys) = (vmcs.processor_controls(), &mut self.arch.sys);
        // A real entry outlasts a tick, so the first comes with the guest's first cycle.
        let cycles = vmcs.get(Field::PREEMPTION_TIMER) << TIMER_RATE;
        let controls = VmxControls {
            pin: vmcs.pin_controls(),
            processor,
            timer_deadline: now.wrapping_add(cycles.saturating_sub((1 << TIMER_RATE) - 1)),
            timer_expired: false,
        };
        let pointer = EptPointer(vmcs.get(Field::EPT_POINTER));
        let ept = NestedPaging::Ept { pointer, pdptes: vmcs.pdptes() };
        let length = vmcs.get(Field::ENTRY_INSTRUCTION_LENGTH);
        let injection = vmcs.injection().map(|event| Injection { event, length });
        let has_offset = processor.has(ProcessorControls::TSC_OFFSETTING);
        sys.nested.guest = Some(Guest {
            block: vmcs.region,
            controls: Controls::Vmx(controls),
            paging: processor.has(ProcessorControls::EPT).then_some(ept),
            tsc_offset: if has_offset { vmcs.get(Field::TSC_OFFSET) } else { 0 },
            injection,
            init: false,
        });

        let blocking = Blocking(vmcs.get(Field::INTERRUPTIBILITY));
        sys.nmi_blocked = blocking.has(Blocking::NMI);
        sys.halted = vmcs.get(Field::ACTIVITY_STATE) == HALTED;
        let pending = PendingDebug(vmcs.get(Field::PENDING_DEBUG));
        let is_due = pending.has_any(PendingDebug::BS | PendingDebug::ENABLED_BREAKPOINT);
        let traps =
            Dr6(pending.0) & (Dr6::BREAKPOINTS | Dr6::BS).when(is_due && injection.is_none());
        if blocking.has(Blocking::MOV_SS) {
            (sys.shadow, sys.pending_debug) = (Shadow::MovSs, traps);
        } else {
            sys.shadow = if blocking.has(Blocking::STI) { Shadow::Sti } else { Shadow::None };
            sys.nested.owed_trap = traps;
        }
    }
}
