//! A VM entry's checks on the guest's state (SDM 3C, "Checks on the Guest State Area").

use x86::nested::Interruption;
use x86::selector::{self, rpl};
use x86::vmx::{
    ACTIVE, Blocking, EntryControls, Field, HALTED, PendingDebug, PinControls, ProcessorControls,
    UNUSABLE,
};
use x86::{Attributes, Cr0, Cr4, Efer, Kind, Linear, Msr, Physical, Rflags, Segment, Sreg, Vector};

use super::{Vmcs, capabilities};
use crate::core::Core;
use crate::memory::{are_valid_pdptes, is_pae_paging, pdpt_address};
use crate::msr::is_valid_pat;
use crate::nested::{Checked, Platform, ensure};

const CS: usize = Sreg::CS as usize;
const SS: usize = Sreg::SS as usize;
const DEBUGCTL_BTF: u64 = 1 << 1;

impl Core {
    /// The error has the exit qualification too.
    pub(super) fn check_guest_state(
        &self,
        vmcs: &Vmcs,
        platform: &dyn Platform,
    ) -> Result<(), (u64, &'static str)> {
        const BAD_PDPTE: u64 = 2;
        const BAD_LINK_POINTER: u64 = 4;
        self.check_guest_registers(vmcs, platform)
            .and_then(|()| vmcs.check_segments())
            .and_then(|()| vmcs.check_rip_and_rflags())
            .and_then(|()| vmcs.check_non_register_state())
            .map_err(|check| (0, check))?;

        let link = Physical(vmcs.get(Field::LINK_POINTER));
        let is_vmcs = || link.is_frame() && Vmcs::has_revision(&self.ram, link);
        ensure(
            link.0 == u64::MAX || is_vmcs() && link != vmcs.region,
            "the VMCS link pointer is not valid",
        )
        .map_err(|check| (BAD_LINK_POINTER, check))?;

        let (cr0, cr4) = (Cr0(vmcs.get(Field::GUEST_CR0)), Cr4(vmcs.get(Field::GUEST_CR4)));
        let is_pae = is_pae_paging(cr0, cr4, Efer::LME.when(vmcs.is_long_mode()));
        let pdptes = || match vmcs.processor_controls().has(ProcessorControls::EPT) {
            true => vmcs.pdptes(),
            false => self.read_pdptes(pdpt_address(vmcs.get(Field::GUEST_CR3))),
        };
        ensure(!is_pae || are_valid_pdptes(pdptes()), "a PDPTE of the guest's has a reserved bit")
            .map_err(|check| (BAD_PDPTE, check))
    }

    fn check_guest_registers(&self, vmcs: &Vmcs, platform: &dyn Platform) -> Checked {
        let (entry, is_long) = (vmcs.entry_controls(), vmcs.is_long_mode());
        let (cr0, cr4) = (Cr0(vmcs.get(Field::GUEST_CR0)), Cr4(vmcs.get(Field::GUEST_CR4)));
        let exempt = capabilities::UNRESTRICTED_CR0.when(vmcs.is_unrestricted());
        ensure(self.fits_vmx(cr0, cr4, exempt), "the guest's CR0 or CR4 is not allowed")?;
        ensure(cr0.has(Cr0::PE) || !cr0.has(Cr0::PG), "the guest's CR0 has PG without PE")?;
        ensure(
            !is_long || cr0.has(Cr0::PG) && cr4.has(Cr4::PAE),
            "a guest in IA-32e mode lacks CR0.PG or CR4.PAE",
        )?;
        let cr3 = Physical(vmcs.get(Field::GUEST_CR3));
        ensure(cr3.is_addressable(), "the guest's CR3 has a reserved bit")?;
        ensure(
            vmcs.are_canonical(&[Field::GUEST_SYSENTER_ESP, Field::GUEST_SYSENTER_EIP]),
            "a SYSENTER MSR of the guest's is not canonical",
        )?;

        let loads = |control, condition, text| ensure(!entry.has(control) || condition, text);
        let debug = EntryControls::LOAD_DEBUG_CONTROLS;
        let debugctl = platform.accepts(Msr::IA32_DEBUGCTL, vmcs.get(Field::GUEST_DEBUGCTL));
        loads(debug, debugctl, "the guest's IA32_DEBUGCTL has a reserved bit")?;
        loads(debug, vmcs.get(Field::GUEST_DR7) >> 32 == 0, "the guest's DR7 has a bit above 31")?;
        loads(
            EntryControls::LOAD_PERF_GLOBAL_CTRL,
            platform.accepts(Msr::IA32_PERF_GLOBAL_CTRL, vmcs.get(Field::GUEST_PERF_GLOBAL_CTRL)),
            "the guest's IA32_PERF_GLOBAL_CTRL has a reserved bit",
        )?;
        let pat = is_valid_pat(vmcs.get(Field::GUEST_PAT));
        loads(EntryControls::LOAD_PAT, pat, "the guest's IA32_PAT has a reserved memory type")?;
        let efer = Efer(vmcs.get(Field::GUEST_EFER));
        let suits_mode =
            efer.has(Efer::LMA) == is_long && (!cr0.has(Cr0::PG) || efer.has(Efer::LME) == is_long);
        loads(
            EntryControls::LOAD_EFER,
            self.known_efer().has(efer) && suits_mode,
            "the guest's IA32_EFER has a reserved bit, or is for another mode",
        )
    }
}

impl Vmcs {
    pub(super) fn is_long_mode(&self) -> bool {
        self.entry_controls().has(EntryControls::IA32E_MODE_GUEST)
    }

    fn is_unrestricted(&self) -> bool {
        self.processor_controls().has(ProcessorControls::UNRESTRICTED_GUEST)
    }

    fn rflags(&self) -> Rflags {
        Rflags(self.get(Field::GUEST_RFLAGS))
    }

    pub(super) fn pdptes(&self) -> [u64; 4] {
        std::array::from_fn(|number| self.get(Field::GUEST_PDPTE0.nth(number)))
    }

    fn check_segments(&self) -> Checked {
        for number in 0..Field::LDTR {
            self.check_base(number)?;
            if self.rflags().has(Rflags::VM) {
                let segment = self.segment(number);
                let proper = Segment::in_virtual_8086(segment.selector);
                ensure(
                    segment == proper && self.rights(number) == u64::from(proper.attributes.0),
                    "a segment of the guest's does not suit virtual-8086 mode",
                )?;
            } else if number == CS || self.is_usable(number) {
                self.check_form(number)?;
                self.check_type(number)?;
            }
        }
        if !self.rflags().has(Rflags::VM) {
            self.check_privilege()?;
        }

        let (tr, ldtr) = (self.segment(Field::TR), self.segment(Field::LDTR));
        let is_busy =
            tr.kind() == Kind::BUSY_TSS || tr.kind() == Kind::BUSY_TSS_16 && !self.is_long_mode();
        ensure(self.is_usable(Field::TR) && is_busy, "the guest's TR is not a busy TSS")?;
        let has_ldt = self.is_usable(Field::LDTR);
        ensure(!has_ldt || ldtr.kind() == Kind::LDT, "the guest's LDTR is not an LDT")?;
        for number in [Field::TR].into_iter().chain(has_ldt.then_some(Field::LDTR)) {
            let segment = self.segment(number);
            ensure(
                segment.selector & selector::TI == 0 && Linear(segment.base).is_canonical(),
                "the guest's TR or LDTR has TI set, or a base that is not canonical",
            )?;
            self.check_form(number)?;
        }
        ensure(
            self.are_canonical(&[Field::GUEST_GDTR_BASE, Field::GUEST_IDTR_BASE])
                && (self.get(Field::GUEST_GDTR_LIMIT) | self.get(Field::GUEST_IDTR_LIMIT)) >> 16
                    == 0,
            "the guest's GDTR or IDTR has a base that is not canonical, or a limit over 16 bits",
        )
    }

    fn check_base(&self, number: usize) -> Checked {
        let base = self.segment(number).base;
        if Sreg::ALL[number].keeps_base() {
            ensure(Linear(base).is_canonical(), "the base of the guest's FS or GS is not canonical")
        } else {
            let is_checked = number == CS || self.is_usable(number);
            ensure(!is_checked || base >> 32 == 0, "a segment base of the guest's is over 32 bits")
        }
    }

    /// What holds for every kind of segment.
    fn check_form(&self, number: usize) -> Checked {
        let segment = self.segment(number);
        ensure(segment.has(Attributes::P), "a usable segment of the guest's is not present")?;
        let defined = u64::from(Attributes::DEFINED.0) | UNUSABLE;
        ensure(self.rights(number) & !defined == 0, "a segment of the guest's has a reserved bit")?;
        let can_be_limit = match segment.has(Attributes::G) {
            true => segment.limit & 0xFFF == 0xFFF,
            false => segment.limit >> 20 == 0,
        };
        ensure(can_be_limit, "a segment limit of the guest's does not suit its granularity")
    }

    fn check_type(&self, number: usize) -> Checked {
        let segment = self.segment(number);
        let is_accessed = segment.has(Attributes::S | Attributes::ACCESSED);
        match number {
            CS => {
                let is_real = segment.is_writable()
                    && !segment.has(Attributes::DOWN_CONFORMING)
                    && self.is_unrestricted();
                ensure(
                    is_accessed && (segment.is_code() || is_real),
                    "the guest's CS has a wrong type",
                )?;
                let is_both = self.is_long_mode() && segment.has(Attributes::L | Attributes::DB);
                ensure(!is_both, "the guest's CS has both L and D")
            }
            SS => ensure(is_accessed && segment.is_writable(), "the guest's SS has a wrong type"),
            _ => {
                let is_data = is_accessed && segment.is_readable();
                ensure(is_data, "a data segment of the guest's has a wrong type")?;
                let is_free = self.is_unrestricted() || segment.is_conforming();
                ensure(
                    is_free || segment.dpl() >= rpl(segment.selector),
                    "a data segment of the guest's has a DPL below its RPL",
                )
            }
        }
    }

    fn check_privilege(&self) -> Checked {
        let (code, stack) = (self.segment(CS), self.segment(SS));
        let code_fits = match (code.is_code(), code.is_conforming()) {
            (false, _) => code.dpl() == 0,
            (true, false) => code.dpl() == stack.dpl(),
            (true, true) => code.dpl() <= stack.dpl(),
        };
        ensure(code_fits, "the DPL of the guest's CS does not suit that of its SS")?;
        ensure(
            self.is_unrestricted()
                || [code, stack].iter().all(|it| rpl(it.selector) == stack.dpl()),
            "the RPL of the guest's CS or SS is not the DPL of its SS",
        )?;
        let is_protected = code.is_code() && Cr0(self.get(Field::GUEST_CR0)).has(Cr0::PE);
        ensure(is_protected || stack.dpl() == 0, "a guest in real mode is not in ring 0")
    }

    fn check_rip_and_rflags(&self) -> Checked {
        let (rip, rflags) = (self.get(Field::GUEST_RIP), self.rflags());
        let is_64_bit = self.is_long_mode() && self.segment(CS).has(Attributes::L);
        // Bit 47 may differ from those above it, and the first fetch then faults.
        let fits = if is_64_bit { matches!(rip as i64 >> 48, 0 | -1) } else { rip >> 32 == 0 };
        ensure(fits, "the guest's RIP is too wide for its mode")?;
        ensure(
            rflags & (Rflags::RESERVED | Rflags::FIXED) == Rflags::FIXED,
            "the guest's RFLAGS has a reserved bit wrong",
        )?;
        let is_legacy = !self.is_long_mode() && Cr0(self.get(Field::GUEST_CR0)).has(Cr0::PE);
        ensure(is_legacy || !rflags.has(Rflags::VM), "the guest's RFLAGS.VM does not suit its mode")
    }

    fn check_non_register_state(&self) -> Checked {
        let (rflags, blocking) = (self.rflags(), Blocking(self.get(Field::INTERRUPTIBILITY)));
        let shadow = blocking & (Blocking::STI | Blocking::MOV_SS);
        let is_halted = self.get(Field::ACTIVITY_STATE) == HALTED;
        ensure(
            self.get(Field::ACTIVITY_STATE) == ACTIVE
                || is_halted && self.segment(SS).dpl() == 0 && shadow == Blocking::NONE,
            "the guest's activity state is not offered, or does not suit its ring or blocking",
        )?;
        ensure(
            blocking & !Blocking::NMI == shadow && shadow != Blocking::STI | Blocking::MOV_SS,
            "the guest's interruptibility state is not possible",
        )?;
        let is_open = rflags.has(Rflags::IF);
        ensure(is_open || !shadow.has(Blocking::STI), "the guest has blocking by STI without IF")?;

        let can_take = |event: Interruption| match event.kind() {
            Interruption::INTERRUPT => is_open && shadow == Blocking::NONE,
            Interruption::NMI => {
                let is_virtual = self.pin_controls().has(PinControls::VIRTUAL_NMIS);
                !blocking.has_any(Blocking::MOV_SS | Blocking::NMI.when(is_virtual))
            }
            Interruption::EXCEPTION => {
                !is_halted || matches!(event.vector(), Vector::DB | Vector::MC)
            }
            _ => !is_halted,
        };
        ensure(
            self.injection().is_none_or(can_take),
            "the guest is blocked from the event to inject",
        )?;

        let pending = PendingDebug(self.get(Field::PENDING_DEBUG));
        let defined =
            PendingDebug::BREAKPOINTS | PendingDebug::ENABLED_BREAKPOINT | PendingDebug::BS;
        ensure(defined.has(pending), "the guest's pending debug exceptions have a reserved bit")?;
        let steps = rflags.has(Rflags::TF) && self.get(Field::GUEST_DEBUGCTL) & DEBUGCTL_BTF == 0;
        ensure(
            shadow == Blocking::NONE && !is_halted || pending.has(PendingDebug::BS) == steps,
            "the guest's pending single step does not agree with RFLAGS.TF",
        )
    }
}
