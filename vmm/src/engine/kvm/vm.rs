//! A KVM virtual machine with nothing of KVM's own in it: no interrupt controller, no PMU, and
//! no MSRs but those that the software CPU holds too.

use std::fs;

use kvm_bindings::{
    CpuId, KVM_CAP_EXIT_ON_EMULATION_FAILURE, KVM_CAP_IMMEDIATE_EXIT, KVM_CAP_PMU_CAPABILITY,
    KVM_CAP_SYNC_REGS, KVM_CAP_VCPU_ATTRIBUTES, KVM_CAP_X86_MSR_FILTER, KVM_CAP_X86_USER_SPACE_MSR,
    KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, KVM_MSR_EXIT_REASON_VALID_MASK,
    KVM_PMU_CAP_DISABLE, kvm_cpuid_entry2, kvm_enable_cap, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use x86::{Features, Msr};

use super::error::{During, Error};
use super::fd::Fd;
use super::state::MSRS_IN_KVM;
use crate::engine::cpuid::{Cpuid, Entry};
use crate::engine::isa::{self, InstructionSet};
use crate::layout::{self, PAGE_SIZE};

const CAPABILITIES: [(u32, &str); 6] = [
    (KVM_CAP_SYNC_REGS, "KVM_CAP_SYNC_REGS"),
    (KVM_CAP_IMMEDIATE_EXIT, "KVM_CAP_IMMEDIATE_EXIT"),
    (KVM_CAP_X86_USER_SPACE_MSR, "KVM_CAP_X86_USER_SPACE_MSR"),
    (KVM_CAP_X86_MSR_FILTER, "KVM_CAP_X86_MSR_FILTER"),
    (KVM_CAP_EXIT_ON_EMULATION_FAILURE, "KVM_CAP_EXIT_ON_EMULATION_FAILURE"),
    (KVM_CAP_VCPU_ATTRIBUTES, "KVM_CAP_VCPU_ATTRIBUTES"),
];

/// KVM's modules for VMX and SVM, each with its switch for two-dimensional paging.
const HARDWARE_MODULES: [(&str, &str); 2] = [("kvm_intel", "ept"), (SVM_MODULE, "npt")];
const SVM_MODULE: &str = "kvm_amd";

/// How KVM runs its guests.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    /// The module for VMX or SVM, if one is loaded.
    pub module: Option<&'static str>,
    pub shadow_mmu: bool,
}

impl Support {
    pub fn of_host() -> Self {
        let loaded = HARDWARE_MODULES.into_iter().find_map(|(module, switch)| {
            let value =
                fs::read_to_string(format!("/sys/module/{module}/parameters/{switch}")).ok()?;
            Some(Self { module: Some(module), shadow_mmu: !value.starts_with(['Y', '1']) })
        });
        loaded.unwrap_or(Self { module: None, shadow_mmu: true })
    }

    pub fn is_svm(self) -> bool {
        self.module == Some(SVM_MODULE)
    }
}

/// Opens KVM, if it has all that we need.
pub fn open() -> Result<Kvm, Error> {
    let kvm = Kvm::new().map_err(|error| Error::Open(error.into()))?;
    let lacks = |&(capability, _): &(u32, _)| kvm.check_extension_raw(capability.into()) <= 0;
    if let Some((_, name)) = CAPABILITIES.into_iter().find(lacks) {
        return Err(Error::Capability(name));
    }
    // The processor is asked, since PVM leaves features that work out of KVM_GET_SUPPORTED_CPUID.
    let lacking = Features::V2.without(isa::of_host());
    if lacking != Features::default() {
        return Err(Error::InstructionSet(lacking));
    }
    Ok(kvm)
}

/// The instructions that a guest can be promised, on KVM and after any move.
pub fn features(kvm: &Kvm, support: Support) -> Result<Features, Error> {
    let ours = isa::of_software_cpu();
    let within = |theirs| ours.without(ours.without(Features::V2).without(theirs));
    // As in `open`, PVM's own list is too short.
    if support.module.is_none() {
        return Ok(within(isa::of_host()));
    }
    let leaves =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("KVM_GET_SUPPORTED_CPUID")?;
    let supported = Features::from_cpuid(|leaf, subleaf| {
        let mut entries = leaves.as_slice().iter();
        let entry = entries.find(|entry| (entry.function, entry.index) == (leaf.0, subleaf));
        entry.map_or([0; 4], |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx])
    });
    Ok(within(supported))
}

pub struct Vm {
    fd: VmFd,
    memory: GuestMemoryMmap,
}

impl Vm {
    pub fn new(kvm: &Kvm, memory: GuestMemoryMmap, isa: InstructionSet) -> Result<Self, Error> {
        let vm = Self { fd: kvm.create_vm().during("KVM_CREATE_VM")?, memory };
        // KVM's PMU would answer RDPMC itself. Without one, the instruction raises a #GP to catch.
        if kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
            vm.enable(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)?;
        }
        vm.enable(KVM_CAP_EXIT_ON_EMULATION_FAILURE, 1)?;
        vm.enable(KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_VALID_MASK)?;
        vm.filter_msrs(isa)?;
        vm.fd.set_tss_address(layout::KVM_TSS as usize).during("KVM_SET_TSS_ADDR")?;
        for (slot, region) in vm.memory.iter().enumerate() {
            vm.set_slot(slot, region.start_addr().0, region.len(), region.as_ptr())?;
        }
        Ok(vm)
    }

    /// The vCPU must not outlive the machine's memory.
    pub fn create_vcpu(&self, number: usize, cpuid: &Cpuid) -> Result<Fd, Error> {
        let entry = |&Entry { leaf, subleaf, registers: [eax, ebx, ecx, edx] }| kvm_cpuid_entry2 {
            function: leaf.0,
            index: subleaf.unwrap_or(0),
            flags: subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        };
        let entries: Vec<_> = cpuid.leaves().iter().map(entry).collect();
        let fd = self.fd.create_vcpu(number as u64).during("KVM_CREATE_VCPU")?;
        fd.set_cpuid2(&CpuId::from_entries(&entries).expect("there are few leaves"))
            .during("KVM_SET_CPUID2")?;
        Ok(Fd::new(fd, cpuid.isa))
    }

    /// Makes a shadow MMU forget the guest's page tables, which it does when a slot is deleted.
    /// Nothing else tells it of changes made outside KVM. No vCPU may be running.
    pub fn flush_shadow_mmu(&self) -> Result<(), Error> {
        let (slot, ram) =
            (self.memory.num_regions(), self.memory.iter().next().expect("there is RAM"));
        self.set_slot(slot, layout::KVM_SPARE_PAGE, PAGE_SIZE, ram.as_ptr())?;
        self.set_slot(slot, layout::KVM_SPARE_PAGE, 0, ram.as_ptr())
    }

    fn enable(&self, cap: u32, argument: u32) -> Result<(), Error> {
        let args = [argument.into(), 0, 0, 0];
        self.fd
            .enable_cap(&kvm_enable_cap { cap, args, ..Default::default() })
            .during("KVM_ENABLE_CAP")
    }

    fn filter_msrs(&self, isa: InstructionSet) -> Result<(), Error> {
        // KVM reads a bitmap in whole longs.
        let bitmap = &u64::MAX.to_le_bytes();
        let flags = MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE;
        let faulting = isa.cpuid_faulting.then_some((Msr::MSR_MISC_FEATURES_ENABLES, 1));
        let range = |(Msr(base), msr_count)| MsrFilterRange { flags, base, msr_count, bitmap };
        let allowed: Vec<_> = MSRS_IN_KVM.into_iter().chain(faulting).map(range).collect();
        self.fd
            .set_msr_filter(MsrFilterDefaultAction::DENY, &allowed)
            .during("KVM_X86_SET_MSR_FILTER")
    }

    fn set_slot(&self, slot: usize, address: u64, size: u64, host: *mut u8) -> Result<(), Error> {
        let region = kvm_userspace_memory_region {
            slot: slot as u32,
            flags: 0,
            guest_phys_addr: address,
            memory_size: size,
            userspace_addr: host as u64,
        };
        // SAFETY: each caller passes part of `self.memory`, which stays mapped while vCPUs run.
        unsafe { self.fd.set_user_memory_region(region) }.during("KVM_SET_USER_MEMORY_REGION")
    }
}
