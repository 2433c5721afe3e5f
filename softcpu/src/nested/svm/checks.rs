//! VMRUN's consistency checks (APM 2, 15.5.1, 15.20 and 15.25.4).

use x86::nested::{Controls, Guest, Interruption, NestedPaging};
use x86::svm::vmcb::*;
use x86::svm::{ExitCode, IO_MAP_SIZE, MSR_MAP_SIZE};
use x86::{Attributes, Cr0, Cr4, Efer, Physical, Sreg, Vector};

use super::Vmcb;
use super::intercepts::is_set;
use crate::core::Core;
use crate::memory::{are_valid_pdptes, is_pae_paging, pdpt_address};
use crate::msr::is_valid_pat;
use crate::nested::{Checked, ensure};

impl Core {
    pub(super) fn check_vmrun(&self, vmcb: &Vmcb, guest: &Guest) -> Checked {
        let Controls::Svm(controls) = &guest.controls else { unreachable!("VMRUN has made it") };
        ensure(Efer(vmcb.get(EFER)).has(Efer::SVME), "the guest's EFER.SVME is clear")?;
        self.check_registers(vmcb)?;
        ensure(vmcb.get(DR6) >> 32 == 0, "the guest's DR6 has a bit above 31")?;
        ensure(vmcb.get(DR7) >> 32 == 0, "the guest's DR7 has a bit above 31")?;

        ensure(is_set(controls, ExitCode::VMRUN), "VMRUN is not intercepted")?;
        ensure(vmcb.get(GUEST_ASID) as u32 != 0, "the guest's ASID is 0")?;
        let fits = |map: Physical, size| map.is_addressable() && (map + size).is_addressable();
        ensure(fits(controls.io_map, IO_MAP_SIZE), "the I/O permissions map is out of reach")?;
        ensure(fits(controls.msr_map, MSR_MAP_SIZE), "the MSR permissions map is out of reach")?;
        if let Some(NestedPaging::Npt { cr3, .. }) = guest.paging {
            ensure(self.arch.sys.cr0.has(Cr0::PG), "nested paging is on, and the host's is off")?;
            ensure(Physical(cr3).is_addressable(), "N_CR3 has a reserved bit")?;
            ensure(is_valid_pat(vmcb.get(G_PAT)), "G_PAT has a reserved memory type")?;
        } else if is_pae_paging(Cr0(vmcb.get(CR0)), Cr4(vmcb.get(CR4)), Efer(vmcb.get(EFER))) {
            let entries = self.read_pdptes(pdpt_address(vmcb.get(CR3)));
            ensure(are_valid_pdptes(entries), "a PDPTE of the guest's has a reserved bit")?;
        }
        let event = Interruption(vmcb.get(EVENTINJ));
        let is_legal = match event.kind() {
            Interruption::INTERRUPT | Interruption::NMI | Interruption::SOFTWARE_INTERRUPT => true,
            Interruption::EXCEPTION => match event.vector() {
                Vector::BR => !is_64_bit(vmcb),
                // APM 2, table 8-1.
                Vector(vector) => {
                    matches!(vector, 0 | 1 | 3..=8 | 10..=14 | 16..=19 | 21 | 28..=30)
                }
            },
            _ => false,
        };
        ensure(is_legal || !event.is_valid(), "EVENTINJ has no event that the guest could meet")
    }

    /// Those that a host's state must pass too.
    pub(super) fn check_registers(&self, vmcb: &Vmcb) -> Checked {
        let (cr0, cr4, efer) = (Cr0(vmcb.get(CR0)), Cr4(vmcb.get(CR4)), Efer(vmcb.get(EFER)));
        ensure(cr0.0 >> 32 == 0, "the guest's CR0 has a bit above 31")?;
        ensure(cr0.has(Cr0::CD) || !cr0.has(Cr0::NW), "the guest's CR0 has NW without CD")?;
        ensure(self.known_cr4().has(cr4), "the guest's CR4 has a reserved bit")?;
        ensure(self.known_efer().has(efer), "the guest's EFER has a reserved bit")?;
        ensure(Physical(vmcb.get(CR3)).is_addressable(), "the guest's CR3 has a reserved bit")?;
        if efer.has(Efer::LME) && cr0.has(Cr0::PG) {
            ensure(cr4.has(Cr4::PAE), "the guest is in long mode without CR4.PAE")?;
            ensure(cr0.has(Cr0::PE), "the guest is in long mode without CR0.PE")?;
            let is_both = vmcb.segment(Sreg::CS).has(Attributes::L | Attributes::DB);
            ensure(!is_both, "the guest's CS has both L and D")?;
        }
        Ok(())
    }
}

fn is_64_bit(vmcb: &Vmcb) -> bool {
    let is_long = Efer(vmcb.get(EFER)).has(Efer::LME) && Cr0(vmcb.get(CR0)).has(Cr0::PG);
    is_long && vmcb.segment(Sreg::CS).has(Attributes::L)
}
