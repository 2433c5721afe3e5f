//! Copying a processor's state between KVM and the software CPU's form.

use kvm_bindings::{
    KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SHADOW, KVM_X86_SHADOW_INT_MOV_SS,
    KVM_X86_SHADOW_INT_STI, Msrs, kvm_debugregs, kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment,
    kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use x86::msr::{ApicBase, MiscFeatures};
use x86::{
    Attributes, Cr0, Cr4, DescriptorTable, Dr6, Dr7, Efer, Feature, Fpu, Msr, Rflags, Segment,
    Shadow, State, System, Xcr0,
};
use zerocopy::IntoBytes;

use super::error::{During, Error};
use super::fd::Fd;
use crate::engine::isa::InstructionSet;

/// The first number and the length of each run of MSRs that every [`System`] holds.
pub const MSRS_IN_KVM: [(Msr, u32); 4] =
    [(Msr::IA32_SYSENTER_CS, 3), (Msr::IA32_PAT, 1), (Msr::IA32_EFER, 5), (Msr::IA32_FS_BASE, 4)];

/// KVM's own copy of IA32_APIC_BASE, which decides only the APIC bit of CPUID.
const APIC_ENABLED: u64 = crate::layout::LOCAL_APIC | ApicBase::EN.0;

/// A processor that KVM has stopped between two instructions.
pub struct Saved {
    pub state: State,
    /// An interrupt that the APIC has put in service, and KVM has not yet delivered.
    pub interrupt: Option<u8>,
}

/// The last exit's instruction must have finished.
///
/// An exception that KVM has yet to deliver is dropped. The caller has ruled out a #DB, and any
/// other is a fault, which comes again when its instruction runs again.
pub fn save(fd: &mut Fd, events: &kvm_vcpu_events, halted: bool) -> Result<Saved, Error> {
    let (mut regs, mut sregs) = (fd.registers().regs, fd.registers().sregs);
    let debug = fd.kvm.get_debug_regs().during("KVM_GET_DEBUGREGS")?;
    let table = |table: kvm_dtable| DescriptorTable { base: table.base, limit: table.limit };
    let mut system = System {
        segments: segments(&mut sregs).map(|segment| segment_from_kvm(segment)),
        ldtr: segment_from_kvm(&sregs.ldt),
        tr: segment_from_kvm(&sregs.tr),
        gdtr: table(sregs.gdt),
        idtr: table(sregs.idt),
        cr0: Cr0(sregs.cr0),
        cr2: sregs.cr2,
        cr3: sregs.cr3,
        cr4: Cr4(sregs.cr4),
        efer: Efer(sregs.efer),
        dr: debug.db,
        dr6: Dr6(debug.dr6),
        dr7: Dr7(debug.dr7),
        // An NMI whose delivery was cut short starts over.
        nmi_pending: events.nmi.pending != 0 || events.nmi.injected != 0,
        nmi_blocked: events.nmi.masked != 0 && events.nmi.injected == 0,
        // SVM does not tell the two apart, and sets both bits.
        shadow: match events.interrupt.shadow.into() {
            0 => Shadow::None,
            KVM_X86_SHADOW_INT_MOV_SS => Shadow::MovSs,
            _ => Shadow::Sti,
        },
        halted,
        xcr0: xcr0(fd)?,
        ..System::default()
    };

    let mut msrs = msr_list(&mut system, fd.isa);
    all_msrs(fd.kvm.get_msrs(&mut msrs).during("KVM_GET_MSRS")?, &msrs)?;
    for ((_, field), entry) in msr_fields(&mut system).into_iter().zip(msrs.as_slice()) {
        *field = entry.data;
    }
    system.cpuid_faulting = msrs
        .as_slice()
        .iter()
        .any(|entry| Msr(entry.index) == Msr::MSR_MISC_FEATURES_ENABLES && entry.data != 0);

    // It fills in the components that are initial too (Linux's `__copy_xstate_to_uabi_buf`).
    let xsave = fd.kvm.get_xsave().during("KVM_GET_XSAVE")?;
    let fpu = Fpu::from_xsave(xsave.region.as_bytes().first_chunk().expect("it is a page long"));
    let gpr = gprs(&mut regs).map(|register| *register);
    Ok(Saved {
        state: State { gpr, rip: regs.rip, rflags: Rflags(regs.rflags), system, fpu },
        interrupt: (events.interrupt.injected != 0).then_some(events.interrupt.nr),
    })
}

/// Replaces all of the vCPU's state but `halted`, and flushes its TLB.
pub fn load(fd: &mut Fd, state: &State) -> Result<(), Error> {
    let system = &state.system;
    let table = |&DescriptorTable { base, limit }| kvm_dtable { base, limit, ..Default::default() };
    let mut sregs = kvm_sregs {
        tr: segment_to_kvm(&system.tr),
        ldt: segment_to_kvm(&system.ldtr),
        gdt: table(&system.gdtr),
        idt: table(&system.idtr),
        cr0: system.cr0.0,
        cr2: system.cr2,
        cr3: system.cr3,
        cr4: system.cr4.0,
        efer: system.efer.0,
        apic_base: APIC_ENABLED,
        ..Default::default()
    };
    sregs.tr.type_ |= Attributes::BUSY.0 as u8;
    for (to, from) in segments(&mut sregs).into_iter().zip(&system.segments) {
        *to = segment_to_kvm(from);
    }
    // The hardware's TLB has not seen what the software CPU did to the page tables, and KVM flushes
    // it only when a control register changes.
    fd.kvm.set_sregs(&kvm_sregs { cr0: sregs.cr0 ^ Cr0::WP.0, ..sregs }).during("KVM_SET_SREGS")?;
    fd.kvm.set_sregs(&sregs).during("KVM_SET_SREGS")?;

    let mut regs = kvm_regs { rip: state.rip, rflags: state.rflags.0, ..Default::default() };
    gprs(&mut regs).into_iter().zip(state.gpr).for_each(|(to, from)| *to = from);
    fd.kvm.set_regs(&regs).during("KVM_SET_REGS")?;
    (fd.registers().regs, fd.registers().sregs) = (regs, sregs);
    fd.page().kvm_dirty_regs = 0;

    let msrs = msr_list(&mut system.clone(), fd.isa);
    all_msrs(fd.kvm.set_msrs(&msrs).during("KVM_SET_MSRS")?, &msrs)?;

    let debug =
        kvm_debugregs { db: system.dr, dr6: system.dr6.0, dr7: system.dr7.0, ..Default::default() };
    fd.kvm.set_debug_regs(&debug).during("KVM_SET_DEBUGREGS")?;

    if fd.isa.features.has(Feature::XSAVE) {
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value =
            if fd.loses_xsetbv { fd.isa.features.components() } else { system.xcr0 }.0;
        fd.kvm.set_xcrs(&xcrs).during("KVM_SET_XCRS")?;
    }

    // Upper halves that count as in use slow legacy SSE down, even if they are zero.
    let area = state.fpu.to_xsave(Xcr0::X87 | Xcr0::SSE | state.fpu.in_use(state.fpu.ymm.len()));
    let mut xsave = kvm_xsave::default();
    xsave.region.as_mut_bytes()[..area.len()].copy_from_slice(&area);
    // SAFETY: KVM reads more than one `kvm_xsave` only from a process that has asked for AMX.
    unsafe { fd.kvm.set_xsave(&xsave) }.during("KVM_SET_XSAVE")?;

    let flags = KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SHADOW;
    let mut events = kvm_vcpu_events { flags, ..Default::default() };
    events.nmi.pending = system.nmi_pending.into();
    events.nmi.masked = system.nmi_blocked.into();
    // VMX refuses the shadow of an STI with interrupts off.
    events.interrupt.shadow = match (system.shadow, state.rflags.has(Rflags::IF)) {
        (Shadow::None, _) => 0,
        (Shadow::Sti, true) => KVM_X86_SHADOW_INT_STI as u8,
        _ => KVM_X86_SHADOW_INT_MOV_SS as u8,
    };
    fd.kvm.set_vcpu_events(&events).during("KVM_SET_VCPU_EVENTS")
}

pub fn xcr0(fd: &Fd) -> Result<Xcr0, Error> {
    if !fd.isa.features.has(Feature::XSAVE) {
        return Ok(Xcr0::X87);
    }
    Ok(Xcr0(fd.kvm.get_xcrs().during("KVM_GET_XCRS")?.xcrs[0].value))
}

/// Whether an instruction could end in a debug trap.
pub fn may_trap(rflags: Rflags, dr7: Dr7) -> bool {
    rflags.has(Rflags::TF) || dr7.has_any(Dr7::ENABLES)
}

/// In the order of their encodings.
fn gprs(regs: &mut kvm_regs) -> [&mut u64; 16] {
    let kvm_regs { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, .. } = regs;
    let kvm_regs { r8, r9, r10, r11, r12, r13, r14, r15, .. } = regs;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

fn segments(kvm_sregs { es, cs, ss, ds, fs, gs, .. }: &mut kvm_sregs) -> [&mut kvm_segment; 6] {
    [es, cs, ss, ds, fs, gs]
}

/// The MSRs that `kvm_sregs` does not carry.
fn msr_fields(system: &mut System) -> [(Msr, &mut u64); 10] {
    [
        (Msr::IA32_SYSENTER_CS, &mut system.sysenter_cs),
        (Msr::IA32_SYSENTER_ESP, &mut system.sysenter_esp),
        (Msr::IA32_SYSENTER_EIP, &mut system.sysenter_eip),
        (Msr::IA32_PAT, &mut system.pat),
        (Msr::IA32_STAR, &mut system.star),
        (Msr::IA32_LSTAR, &mut system.lstar),
        (Msr::IA32_CSTAR, &mut system.cstar),
        (Msr::IA32_FMASK, &mut system.fmask),
        (Msr::IA32_KERNEL_GS_BASE, &mut system.kernel_gs_base),
        (Msr::IA32_TSC_AUX, &mut system.tsc_aux),
    ]
}

/// Those of [`msr_fields`] come first.
fn msr_list(system: &mut System, isa: InstructionSet) -> Msrs {
    let faulting = MiscFeatures::CPUID_FAULTING.when(system.cpuid_faulting).0;
    let last = isa.cpuid_faulting.then_some((Msr::MSR_MISC_FEATURES_ENABLES, faulting));
    let all = msr_fields(system).into_iter().map(|(msr, &mut value)| (msr, value)).chain(last);
    let entry = |(Msr(index), data)| kvm_msr_entry { index, data, ..Default::default() };
    Msrs::from_entries(&all.map(entry).collect::<Vec<_>>()).expect("there are few MSRs")
}

/// KVM stops at the first MSR that it refuses, and says how many it did.
fn all_msrs(done: usize, msrs: &Msrs) -> Result<(), Error> {
    msrs.as_slice().get(done).map_or(Ok(()), |entry| Err(Error::Msr(entry.index)))
}

pub fn segment_to_kvm(segment: &Segment) -> kvm_segment {
    let field =
        |field: Attributes| ((segment.attributes & field).0 >> field.0.trailing_zeros()) as u8;
    let (s, present) = (field(Attributes::S), field(Attributes::P));
    kvm_segment {
        base: segment.base,
        limit: segment.limit,
        selector: segment.selector,
        // VMX wants the accessed bit in code and data segments.
        type_: field(Attributes::TYPE) | s,
        s,
        dpl: field(Attributes::DPL),
        present,
        avl: field(Attributes::AVL),
        l: field(Attributes::L),
        db: field(Attributes::DB),
        g: field(Attributes::G),
        unusable: present ^ 1,
        padding: 0,
    }
}

fn segment_from_kvm(segment: &kvm_segment) -> Segment {
    let &kvm_segment {
        base, limit, selector, type_, s, dpl, present, avl, l, db, g, unusable, ..
    } = segment;
    let fields = [
        (type_, Attributes::TYPE),
        (s, Attributes::S),
        (dpl, Attributes::DPL),
        (present & !unusable, Attributes::P),
        (avl, Attributes::AVL),
        (l, Attributes::L),
        (db, Attributes::DB),
        (g, Attributes::G),
    ];
    let placed = fields.map(|(value, field)| u16::from(value) << field.0.trailing_zeros());
    let attributes = Attributes(placed.iter().sum());
    Segment { selector, base, limit, attributes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_64_bit_user_code_segment_keeps_every_field() {
        let segment = Segment::from_descriptor(0x33, 0x00AF_FB00_0000_FFFF);
        let kvm = segment_to_kvm(&segment);
        assert_eq!((kvm.type_, kvm.s, kvm.dpl, kvm.present), (0xB, 1, 3, 1));
        assert_eq!((kvm.l, kvm.db, kvm.g, kvm.unusable, kvm.limit), (1, 0, 1, 0, u32::MAX));
        assert_eq!(segment_from_kvm(&kvm), segment);
    }

    #[test]
    fn a_null_segment_is_unusable_and_keeps_its_base() {
        let kvm = segment_to_kvm(&Segment { base: 0x7000_0000_0000, ..Segment::default() });
        assert_eq!((kvm.unusable, kvm.base), (1, 0x7000_0000_0000));
        assert_eq!(
            segment_from_kvm(&kvm_segment { present: 1, ..kvm }).attributes,
            Attributes::NONE
        );
    }
}
