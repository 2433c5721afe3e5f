//! The MSRs that a crossing loads and stores (SDM 3C, "Loading MSRs" and "Saving MSRs").

use x86::vmx::Field;
use x86::{Msr, Physical};

use super::Vmcs;
use super::capabilities::MOST_ENTRIES;
use crate::core::Core;
use crate::fault::Fault;
use crate::nested::Platform;

const ENTRY_SIZE: u64 = 16;

/// The fields that describe a list.
#[derive(Clone, Copy)]
pub(super) struct List {
    address: Field,
    count: Field,
}

impl List {
    pub const EXIT_STORE: Self =
        Self { address: Field::EXIT_MSR_STORE_ADDRESS, count: Field::EXIT_MSR_STORE_COUNT };
    pub const EXIT_LOAD: Self =
        Self { address: Field::EXIT_MSR_LOAD_ADDRESS, count: Field::EXIT_MSR_LOAD_COUNT };
    pub const ENTRY_LOAD: Self =
        Self { address: Field::ENTRY_MSR_LOAD_ADDRESS, count: Field::ENTRY_MSR_LOAD_COUNT };

    pub fn fits(self, vmcs: &Vmcs) -> bool {
        let (start, size) = (Physical(vmcs.get(self.address)), vmcs.get(self.count) * ENTRY_SIZE);
        size == 0
            || start.0.is_multiple_of(ENTRY_SIZE)
                && start.is_addressable()
                && (start + (size - 1)).is_addressable()
    }
}

impl Core {
    /// The error is the number of the entry that failed, from 1 up.
    pub(super) fn load_msrs(
        &mut self,
        vmcs: &Vmcs,
        list: List,
        platform: &mut dyn Platform,
    ) -> Result<(), u64> {
        self.for_each_entry(vmcs, list, |core, msr, place| {
            let value = core.ram.read_u64(place);
            !matches!(msr, Msr::IA32_FS_BASE | Msr::IA32_GS_BASE)
                && match core.write_msr(msr, value) {
                    Err(Fault::Wait) => platform.write_msr(msr, value),
                    written => written.is_ok(),
                }
        })
    }

    /// Likewise.
    pub(super) fn store_msrs(
        &mut self,
        vmcs: &Vmcs,
        platform: &mut dyn Platform,
    ) -> Result<(), u64> {
        self.for_each_entry(vmcs, List::EXIT_STORE, |core, msr, place| {
            let value = match core.read_msr(msr) {
                Err(Fault::Wait) => platform.read_msr(msr),
                read => read.ok(),
            };
            value.inspect(|value| core.ram.write(place, &value.to_le_bytes())).is_some()
        })
    }

    /// `each` gets an MSR and the place of its value, and says whether all went well.
    fn for_each_entry(
        &mut self,
        vmcs: &Vmcs,
        list: List,
        mut each: impl FnMut(&mut Self, Msr, Physical) -> bool,
    ) -> Result<(), u64> {
        // The address was checked at the entry, but a guest that can write its VMCS may have moved it.
        let start = Physical(vmcs.get(list.address) & !(ENTRY_SIZE - 1));
        let failed = (0..vmcs.get(list.count)).find(|&number| {
            let entry = start + number * ENTRY_SIZE;
            let msr =
                u32::try_from(self.ram.read_u64(entry)).ok().filter(|_| number < MOST_ENTRIES);
            !msr.is_some_and(|msr| each(self, Msr(msr), entry + 8))
        });
        self.flight.request = None;
        failed.map_or(Ok(()), |number| Err(number + 1))
    }
}
