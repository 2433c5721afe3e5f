//! Copying a processor's state between KVM and the software CPU's form.

use kvm_bindings::{
    KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SHADOW, KVM_X86_SHADOW_INT_MOV_SS,
    KVM_X86_SHADOW_INT_STI, Msrs, kvm_debugregs, kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment,
    kvm_sregs, kvm_vcpu_events, kvm_xsave,
};
use softcpu::{DescriptorTable, Fpu, Segment, State, System, cr0, rflags};
use zerocopy::IntoBytes;

use super::error::{During, Error};
use super::fd::Fd;

const IA32_SYSENTER_CS: u32 = 0x174;
const IA32_SYSENTER_ESP: u32 = 0x175;
const IA32_SYSENTER_EIP: u32 = 0x176;
const IA32_PAT: u32 = 0x277;
const IA32_EFER: u32 = 0xC000_0080;
const IA32_STAR: u32 = 0xC000_0081;
const IA32_LSTAR: u32 = 0xC000_0082;
const IA32_CSTAR: u32 = 0xC000_0083;
const IA32_FMASK: u32 = 0xC000_0084;
const IA32_FS_BASE: u32 = 0xC000_0100;
const IA32_KERNEL_GS_BASE: u32 = 0xC000_0102;
const IA32_TSC_AUX: u32 = 0xC000_0103;

/// The first number and the length of each run of MSRs that [`System`] holds.
pub const MSRS_IN_KVM: [(u32, u32); 4] =
    [(IA32_SYSENTER_CS, 3), (IA32_PAT, 1), (IA32_EFER, 5), (IA32_FS_BASE, 4)];

/// KVM's own copy of IA32_APIC_BASE, which decides only the APIC bit of CPUID.
const APIC_ENABLED: u64 = crate::layout::LOCAL_APIC | 1 << 11;
/// XSTATE_BV, in the 32-bit words of an XSAVE image, and its bits for x87 and SSE.
const XSTATE_BV: usize = 128;
const X87_AND_SSE: u32 = 0b11;
/// The bit of a TSS's type that says it is busy.
const BUSY: u8 = 1 << 1;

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
        cr0: sregs.cr0,
        cr2: sregs.cr2,
        cr3: sregs.cr3,
        cr4: sregs.cr4,
        efer: sregs.efer,
        dr: debug.db,
        dr6: debug.dr6,
        dr7: debug.dr7,
        // An NMI whose delivery was cut short starts over.
        nmi_pending: events.nmi.pending != 0 || events.nmi.injected != 0,
        nmi_blocked: events.nmi.masked != 0 && events.nmi.injected == 0,
        interrupt_shadow: events.interrupt.shadow != 0,
        halted,
        ..System::default()
    };

    let mut msrs = msr_list(&mut system);
    all_msrs(fd.kvm.get_msrs(&mut msrs).during("KVM_GET_MSRS")?, &msrs)?;
    for ((_, field), entry) in msr_fields(&mut system).into_iter().zip(msrs.as_slice()) {
        *field = entry.data;
    }

    // KVM_GET_FPU leaves MXCSR out.
    let xsave = fd.kvm.get_xsave().during("KVM_GET_XSAVE")?;
    let fpu = Fpu::from_fxsave(xsave.region.as_bytes().first_chunk().expect("it is a page long"));
    let gpr = gprs(&mut regs).map(|register| *register);
    Ok(Saved {
        state: State { gpr, rip: regs.rip, rflags: regs.rflags, system, fpu },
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
        cr0: system.cr0,
        cr2: system.cr2,
        cr3: system.cr3,
        cr4: system.cr4,
        efer: system.efer,
        apic_base: APIC_ENABLED,
        ..Default::default()
    };
    sregs.tr.type_ |= BUSY;
    for (to, from) in segments(&mut sregs).into_iter().zip(&system.segments) {
        *to = segment_to_kvm(from);
    }
    // The hardware's TLB has not seen what the software CPU did to the page tables, and KVM flushes
    // it only when a control register changes.
    fd.kvm.set_sregs(&kvm_sregs { cr0: sregs.cr0 ^ cr0::WP, ..sregs }).during("KVM_SET_SREGS")?;
    fd.kvm.set_sregs(&sregs).during("KVM_SET_SREGS")?;

    let mut regs = kvm_regs { rip: state.rip, rflags: state.rflags, ..Default::default() };
    gprs(&mut regs).into_iter().zip(state.gpr).for_each(|(to, from)| *to = from);
    fd.kvm.set_regs(&regs).during("KVM_SET_REGS")?;
    (fd.registers().regs, fd.registers().sregs) = (regs, sregs);
    fd.page().kvm_dirty_regs = 0;

    let msrs = msr_list(&mut system.clone());
    all_msrs(fd.kvm.set_msrs(&msrs).during("KVM_SET_MSRS")?, &msrs)?;

    let debug =
        kvm_debugregs { db: system.dr, dr6: system.dr6, dr7: system.dr7, ..Default::default() };
    fd.kvm.set_debug_regs(&debug).during("KVM_SET_DEBUGREGS")?;

    let mut xsave = kvm_xsave::default();
    xsave.region[..XSTATE_BV].as_mut_bytes().copy_from_slice(&state.fpu.to_fxsave());
    xsave.region[XSTATE_BV] = X87_AND_SSE;
    // SAFETY: KVM reads more than one `kvm_xsave` only from a process that has asked for AMX.
    unsafe { fd.kvm.set_xsave(&xsave) }.during("KVM_SET_XSAVE")?;

    let flags = KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SHADOW;
    let mut events = kvm_vcpu_events { flags, ..Default::default() };
    events.nmi.pending = system.nmi_pending.into();
    events.nmi.masked = system.nmi_blocked.into();
    // VMX refuses the shadow of an STI with interrupts off.
    events.interrupt.shadow = match (system.interrupt_shadow, state.rflags & rflags::IF != 0) {
        (false, _) => 0,
        (true, true) => KVM_X86_SHADOW_INT_STI as u8,
        (true, false) => KVM_X86_SHADOW_INT_MOV_SS as u8,
    };
    fd.kvm.set_vcpu_events(&events).during("KVM_SET_VCPU_EVENTS")
}

/// Whether an instruction could end in a debug trap.
pub fn may_trap(rflags: u64, dr7: u64) -> bool {
    const BREAKPOINT_ENABLES: u64 = 0xFF;
    rflags & rflags::TF != 0 || dr7 & BREAKPOINT_ENABLES != 0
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
fn msr_fields(system: &mut System) -> [(u32, &mut u64); 10] {
    [
        (IA32_SYSENTER_CS, &mut system.sysenter_cs),
        (IA32_SYSENTER_ESP, &mut system.sysenter_esp),
        (IA32_SYSENTER_EIP, &mut system.sysenter_eip),
        (IA32_PAT, &mut system.pat),
        (IA32_STAR, &mut system.star),
        (IA32_LSTAR, &mut system.lstar),
        (IA32_CSTAR, &mut system.cstar),
        (IA32_FMASK, &mut system.fmask),
        (IA32_KERNEL_GS_BASE, &mut system.kernel_gs_base),
        (IA32_TSC_AUX, &mut system.tsc_aux),
    ]
}

fn msr_list(system: &mut System) -> Msrs {
    let entry = |(index, &mut data)| kvm_msr_entry { index, data, ..Default::default() };
    Msrs::from_entries(&msr_fields(system).map(entry)).expect("there are few MSRs")
}

/// KVM stops at the first MSR that it refuses, and says how many it did.
fn all_msrs(done: usize, msrs: &Msrs) -> Result<(), Error> {
    msrs.as_slice().get(done).map_or(Ok(()), |entry| Err(Error::Msr(entry.index)))
}

pub fn segment_to_kvm(segment: &Segment) -> kvm_segment {
    let field = |at: u16, bits: u16| (segment.attributes >> at & ((1 << bits) - 1)) as u8;
    let (s, present) = (field(4, 1), field(7, 1));
    kvm_segment {
        base: segment.base,
        limit: segment.limit,
        selector: segment.selector,
        // VMX wants the accessed bit in code and data segments.
        type_: field(0, 4) | s,
        s,
        dpl: field(5, 2),
        present,
        avl: field(12, 1),
        l: field(13, 1),
        db: field(14, 1),
        g: field(15, 1),
        unusable: present ^ 1,
        padding: 0,
    }
}

fn segment_from_kvm(segment: &kvm_segment) -> Segment {
    let &kvm_segment {
        base, limit, selector, type_, s, dpl, present, avl, l, db, g, unusable, ..
    } = segment;
    let fields = [
        (type_, 0),
        (s, 4),
        (dpl, 5),
        (present & !unusable, 7),
        (avl, 12),
        (l, 13),
        (db, 14),
        (g, 15),
    ];
    let attributes = fields.into_iter().map(|(value, at)| u16::from(value) << at).sum();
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
        assert_eq!(segment_from_kvm(&kvm_segment { present: 1, ..kvm }).attributes, 0);
    }
}
