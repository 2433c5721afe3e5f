//! A copy of a VMCB, and the registers that go in and out of its state save area.

use x86::svm::vmcb::*;
use x86::{
    Attributes, Cr0, Cr4, DescriptorTable, Dr6, Dr7, Efer, Gpr, Linear, Physical, Rflags, Segment,
    Sreg, System,
};

use crate::arch::{Arch, RIP as RIP_REGISTER};
use crate::memory::Ram;

/// VMRUN and #VMEXIT switch these. VMLOAD and VMSAVE have the rest.
const SWITCHED: [Sreg; 4] = [Sreg::ES, Sreg::CS, Sreg::SS, Sreg::DS];

pub(crate) struct Vmcb {
    address: Physical,
    bytes: [u8; SIZE],
}

impl Vmcb {
    pub fn read(ram: &Ram, address: Physical) -> Self {
        let mut vmcb = Self { address: address.page(), bytes: [0; SIZE] };
        ram.read(vmcb.address, &mut vmcb.bytes);
        vmcb
    }

    pub fn write_back(&self, ram: &mut Ram) {
        ram.write(self.address, &self.bytes);
    }

    /// The eight bytes at `offset`.
    pub fn get(&self, offset: usize) -> u64 {
        u64::from_le_bytes(*self.bytes[offset..].first_chunk().expect("it is a field"))
    }

    pub fn set(&mut self, offset: usize, value: u64) {
        self.bytes[offset..][..8].copy_from_slice(&value.to_le_bytes());
    }

    pub(super) fn set_instruction(&mut self, bytes: &[u8]) {
        self.bytes[INSTRUCTION_BYTES] = bytes.len() as u8;
        self.bytes[INSTRUCTION_BYTES + 1..][..bytes.len()].copy_from_slice(bytes);
    }

    /// The base is made canonical, as it is in a register (APM 2, 15.5.1).
    fn segment_at(&self, offset: usize) -> Segment {
        let head = self.get(offset);
        let packed = (head >> 16) as u16;
        Segment {
            selector: head as u16,
            attributes: Attributes(packed & 0xFF | (packed & 0xF00) << 4),
            limit: (head >> 32) as u32,
            base: Linear(self.get(offset + 8)).canonical().0,
        }
    }

    fn set_segment_at(&mut self, offset: usize, segment: Segment) {
        let Segment { selector, base, limit, attributes: Attributes(wide) } = segment;
        let packed = u64::from(wide & 0xFF | wide >> 4 & 0xF00);
        self.set(offset, u64::from(limit) << 32 | packed << 16 | u64::from(selector));
        self.set(offset + 8, base);
    }

    pub fn segment(&self, register: Sreg) -> Segment {
        self.segment_at(place(register))
    }

    /// What VMRUN loads of a guest, and #VMEXIT of the host.
    pub fn load(&self, arch: &mut Arch) {
        let sys = &mut arch.sys;
        SWITCHED.into_iter().for_each(|register| sys.segments[register] = self.segment(register));
        [sys.gdtr, sys.idtr] = [GDTR, IDTR].map(|offset| {
            let Segment { base, limit, .. } = self.segment_at(offset);
            DescriptorTable { base, limit: limit as u16 }
        });
        sys.cr0 = Cr0(self.get(CR0)) & Cr0::WRITABLE | Cr0::ET;
        (sys.cr3, sys.cr4) = (self.get(CR3), Cr4(self.get(CR4)));
        let efer = Efer(self.get(EFER));
        sys.efer = efer & !Efer::LMA | Efer::LMA.when(efer.has(Efer::LME));
        let cpl = if sys.cr0.has(Cr0::PE) { self.bytes[CPL] & 3 } else { 0 };
        let stack = &mut sys.segments[Sreg::SS].attributes;
        *stack = *stack & !Attributes::DPL | Attributes::of_dpl(cpl);
        arch.set_rflags(Rflags(self.get(RFLAGS)) & !Rflags::RESERVED);
        arch.regs[RIP_REGISTER] = self.get(RIP);
        arch.regs[Gpr::RSP] = self.get(RSP);
        arch.regs[Gpr::RAX] = self.get(RAX);
    }

    /// The inverse of [`Self::load`].
    pub fn save(&mut self, arch: &Arch) {
        let sys = &arch.sys;
        for register in SWITCHED {
            self.set_segment_at(place(register), sys.segments[register]);
        }
        for (offset, DescriptorTable { base, limit }) in [(GDTR, sys.gdtr), (IDTR, sys.idtr)] {
            self.set_segment_at(
                offset,
                Segment { base, limit: limit.into(), ..Segment::default() },
            );
        }
        self.bytes[CPL] = arch.cpl();
        for (offset, value) in [
            (EFER, sys.efer.0),
            (CR0, sys.cr0.0),
            (CR3, sys.cr3),
            (CR4, sys.cr4.0),
            (RFLAGS, arch.full_rflags().0),
            (RIP, arch.regs[RIP_REGISTER]),
            (RSP, arch.regs[Gpr::RSP]),
            (RAX, arch.regs[Gpr::RAX]),
        ] {
            self.set(offset, value);
        }
    }

    /// The registers that a guest has here, and a host does not.
    pub fn load_guests_own(&self, sys: &mut System) {
        sys.cr2 = self.get(CR2);
        (sys.dr6, sys.dr7) = (Dr6::written(self.get(DR6)), Dr7::written(self.get(DR7)));
    }

    pub fn save_guests_own(&mut self, sys: &System) {
        self.set(CR2, sys.cr2);
        self.set(DR6, sys.dr6.0);
        self.set(DR7, sys.dr7.0);
    }

    pub fn vmload(&self, sys: &mut System) {
        let (segments, msrs) = of_vmload(sys);
        segments.into_iter().for_each(|(offset, segment)| *segment = self.segment_at(offset));
        msrs.for_each(|(offset, msr)| *msr = self.get(offset));
        sys.kernel_gs_base = Linear(sys.kernel_gs_base).canonical().0;
    }

    pub fn vmsave(&mut self, sys: &mut System) {
        let (segments, msrs) = of_vmload(sys);
        segments.into_iter().for_each(|(offset, segment)| self.set_segment_at(offset, *segment));
        msrs.for_each(|(offset, msr)| self.set(offset, *msr));
    }
}

fn place(register: Sreg) -> usize {
    SEGMENTS + 16 * register as usize
}

/// The registers of VMLOAD and VMSAVE, each after its offset.
fn of_vmload(
    sys: &mut System,
) -> ([(usize, &mut Segment); 4], impl Iterator<Item = (usize, &mut u64)>) {
    let [.., fs, gs] = &mut sys.segments;
    let msrs = [
        &mut sys.star,
        &mut sys.lstar,
        &mut sys.cstar,
        &mut sys.fmask,
        &mut sys.kernel_gs_base,
        &mut sys.sysenter_cs,
        &mut sys.sysenter_esp,
        &mut sys.sysenter_eip,
    ];
    (
        [(place(Sreg::FS), fs), (place(Sreg::GS), gs), (LDTR, &mut sys.ldtr), (TR, &mut sys.tr)],
        (SYSTEM_CALL_MSRS..).step_by(8).zip(msrs),
    )
}
