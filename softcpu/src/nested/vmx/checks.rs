//! A VM entry's checks on the controls and the host's state (SDM 3C, "Checks on VMX Controls and
//! Host-State Area").

use x86::nested::Interruption;
use x86::vmx::{EntryControls, EptPointer, ExitControls, Field, PinControls, ProcessorControls};
use x86::{Cr0, Cr4, Efer, Linear, MAX_INSTRUCTION_LENGTH, Msr, Physical, Sreg, Vector, selector};

use super::lists::List;
use super::{Vmcs, capabilities};
use crate::core::Core;
use crate::msr::is_valid_pat;
use crate::nested::{Checked, Platform, ensure};

impl Vmcs {
    pub(super) fn are_canonical(&self, fields: &[Field]) -> bool {
        fields.iter().all(|&field| Linear(self.get(field)).is_canonical())
    }

    pub(super) fn check_controls(&self) -> Checked {
        use ProcessorControls as P;
        let (pin, processor) = (self.pin_controls(), self.processor_controls());
        let (exit, entry) = (self.exit_controls(), self.entry_controls());
        ensure(capabilities::PIN.takes(pin.0.into()), "a pin-based control is not allowed")?;
        ensure(
            capabilities::PROCESSOR.takes(processor.0),
            "a processor-based control is not allowed",
        )?;
        ensure(capabilities::EXIT.takes(exit.0.into()), "a VM-exit control is not allowed")?;
        ensure(capabilities::ENTRY.takes(entry.0.into()), "a VM-entry control is not allowed")?;
        ensure(self.get(Field::CR3_TARGET_COUNT) == 0, "the CR3-target count is not 0")?;

        let is_frame = |field| Physical(self.get(field)).is_frame();
        let needs = |control, condition, text| ensure(!processor.has(control) || condition, text);
        let io_bitmaps = is_frame(Field::IO_BITMAP_A) && is_frame(Field::IO_BITMAP_B);
        needs(P::IO_BITMAPS, io_bitmaps, "an I/O bitmap is not at the start of a page")?;
        let msr_bitmaps = is_frame(Field::MSR_BITMAPS);
        needs(P::MSR_BITMAPS, msr_bitmaps, "the MSR bitmaps are not at the start of a page")?;
        let virtual_nmis = pin.has(PinControls::VIRTUAL_NMIS);
        ensure(
            !virtual_nmis || pin.has(PinControls::NMI_EXITING),
            "virtual NMIs lack NMI exiting",
        )?;
        needs(P::NMI_WINDOW_EXITING, virtual_nmis, "NMI-window exiting lacks virtual NMIs")?;
        needs(P::VPID, self.get(Field::VPID) != 0, "the VPID is 0")?;
        let pointer = EptPointer(self.get(Field::EPT_POINTER));
        needs(P::EPT, capabilities::takes(pointer), "the EPT pointer is not valid")?;
        needs(P::UNRESTRICTED_GUEST, processor.has(P::EPT), "an unrestricted guest lacks EPT")?;
        ensure(
            !exit.has(ExitControls::SAVE_PREEMPTION_TIMER)
                || pin.has(PinControls::PREEMPTION_TIMER),
            "the VMX-preemption timer is saved but not activated",
        )?;
        let lists = [List::EXIT_STORE, List::EXIT_LOAD, List::ENTRY_LOAD];
        ensure(lists.iter().all(|list| list.fits(self)), "a list of MSRs is misplaced")?;
        self.injection().map_or(Ok(()), |event| self.check_injection(event))
    }

    fn check_injection(&self, event: Interruption) -> Checked {
        let vector = event.vector();
        let is_legal = match event.kind() {
            Interruption::INTERRUPT => true,
            Interruption::NMI => vector == Vector::NMI,
            Interruption::EXCEPTION => vector.0 < Vector::FIRST_INTERRUPT.0,
            Interruption::SOFTWARE_INTERRUPT..=Interruption::SOFTWARE_EXCEPTION => {
                let length = self.get(Field::ENTRY_INSTRUCTION_LENGTH) as usize;
                let is_possible = (1..=MAX_INSTRUCTION_LENGTH).contains(&length);
                ensure(is_possible, "the VM-entry instruction length is not from 1 to 15")?;
                true
            }
            _ => false,
        };
        ensure(is_legal, "the event to inject has a reserved type, or a vector of another")?;
        ensure(event.0 & Interruption::RESERVED == 0, "the event to inject has a reserved bit")?;
        let is_protected = !self.processor_controls().has(ProcessorControls::UNRESTRICTED_GUEST)
            || Cr0(self.get(Field::GUEST_CR0)).has(Cr0::PE);
        let has_code =
            event.kind() == Interruption::EXCEPTION && is_protected && vector.has_error_code();
        ensure(
            event.error_code().is_some() == has_code && event.error_code().unwrap_or(0) >> 16 == 0,
            "the error code to inject does not suit its event",
        )
    }
}

impl Core {
    /// Whether VMX operation allows these, apart from the `exempt` bits of CR0.
    pub(super) fn fits_vmx(&self, cr0: Cr0, cr4: Cr4, exempt: Cr0) -> bool {
        let cr0_fits = (cr0 | exempt).has(capabilities::FIXED_CR0) && cr0.0 >> 32 == 0;
        cr0_fits && cr4.has(Cr4::VMXE) && self.known_cr4().has(cr4)
    }

    pub(super) fn check_host_state(&self, vmcs: &Vmcs, platform: &dyn Platform) -> Checked {
        let exit = vmcs.exit_controls();
        let is_64_bit = exit.has(ExitControls::HOST_ADDRESS_SPACE_SIZE);
        let (cr0, cr4) = (Cr0(vmcs.get(Field::HOST_CR0)), Cr4(vmcs.get(Field::HOST_CR4)));
        ensure(self.fits_vmx(cr0, cr4, Cr0::NONE), "the host's CR0 or CR4 is not allowed")?;
        let cr3 = Physical(vmcs.get(Field::HOST_CR3));
        ensure(cr3.is_addressable(), "the host's CR3 has a reserved bit")?;
        let addresses = [
            Field::HOST_SYSENTER_ESP,
            Field::HOST_SYSENTER_EIP,
            Field::HOST_FS_BASE,
            Field::HOST_GS_BASE,
            Field::HOST_TR_BASE,
            Field::HOST_GDTR_BASE,
            Field::HOST_IDTR_BASE,
        ];
        ensure(
            vmcs.are_canonical(&addresses),
            "a base or SYSENTER MSR of the host's is not canonical",
        )?;

        let loads = |control, condition, text| ensure(!exit.has(control) || condition, text);
        loads(
            ExitControls::LOAD_PERF_GLOBAL_CTRL,
            platform.accepts(Msr::IA32_PERF_GLOBAL_CTRL, vmcs.get(Field::HOST_PERF_GLOBAL_CTRL)),
            "the host's IA32_PERF_GLOBAL_CTRL has a reserved bit",
        )?;
        let pat = is_valid_pat(vmcs.get(Field::HOST_PAT));
        loads(ExitControls::LOAD_PAT, pat, "the host's IA32_PAT has a reserved memory type")?;
        let (efer, long_mode) = (Efer(vmcs.get(Field::HOST_EFER)), Efer::LME | Efer::LMA);
        loads(
            ExitControls::LOAD_EFER,
            self.known_efer().has(efer) && efer & long_mode == long_mode.when(is_64_bit),
            "the host's IA32_EFER has a reserved bit, or is for another address-space size",
        )?;

        let selector = |number| vmcs.get(Field::HOST_ES_SELECTOR.nth(number)) as u16;
        let tr = Sreg::ALL.len();
        ensure(
            (0..=tr).all(|number| selector(number) & (selector::RPL | selector::TI) == 0),
            "a selector of the host's has an RPL or TI",
        )?;
        ensure(
            selector(Sreg::CS as usize) != 0
                && selector(tr) != 0
                && (is_64_bit || selector(Sreg::SS as usize) != 0),
            "the host's CS, SS or TR is null",
        )?;

        ensure(
            is_64_bit == self.arch.long_mode(),
            "the host address-space size is not the host's",
        )?;
        let rip = Linear(vmcs.get(Field::HOST_RIP));
        if is_64_bit {
            ensure(cr4.has(Cr4::PAE), "a 64-bit host lacks CR4.PAE")?;
            ensure(rip.is_canonical(), "the host's RIP is not canonical")
        } else {
            let has_long_guest = vmcs.entry_controls().has(EntryControls::IA32E_MODE_GUEST);
            ensure(!has_long_guest, "a 32-bit host has a guest in IA-32e mode")?;
            ensure(rip.0 >> 32 == 0, "a 32-bit host's RIP has a bit above 31")
        }
    }
}
