//! The layout of SVM's control block, and its exit codes (APM 2, appendices B and C).

use crate::Vector;
use crate::bits::{bits, named};

/// Offsets in a VMCB.
pub mod vmcb {
    pub const INTERCEPTS: usize = 0x00;
    pub const IOPM_BASE_PA: usize = 0x40;
    pub const MSRPM_BASE_PA: usize = 0x48;
    pub const TSC_OFFSET: usize = 0x50;
    /// 32 bits.
    pub const GUEST_ASID: usize = 0x58;
    pub const V_INTR: usize = 0x60;
    pub const INTERRUPT_SHADOW: usize = 0x68;
    pub const EXITCODE: usize = 0x70;
    pub const EXITINFO1: usize = 0x78;
    pub const EXITINFO2: usize = 0x80;
    pub const EXITINTINFO: usize = 0x88;
    pub const NP_ENABLE: usize = 0x90;
    pub const EVENTINJ: usize = 0xA8;
    pub const N_CR3: usize = 0xB0;
    pub const NRIP: usize = 0xC8;
    /// A byte that says how many of the next 15 are valid.
    pub const INSTRUCTION_BYTES: usize = 0xD0;

    /// The six segment registers in the order of their numbers, 16 bytes each.
    pub const SEGMENTS: usize = 0x400;
    pub const GDTR: usize = 0x460;
    pub const LDTR: usize = 0x470;
    pub const IDTR: usize = 0x480;
    pub const TR: usize = 0x490;
    /// 8 bits.
    pub const CPL: usize = 0x4CB;
    pub const EFER: usize = 0x4D0;
    pub const CR4: usize = 0x548;
    pub const CR3: usize = 0x550;
    pub const CR0: usize = 0x558;
    pub const DR7: usize = 0x560;
    pub const DR6: usize = 0x568;
    pub const RFLAGS: usize = 0x570;
    pub const RIP: usize = 0x578;
    pub const RSP: usize = 0x5D8;
    pub const RAX: usize = 0x5F8;
    /// STAR, LSTAR, CSTAR, SFMASK, KernelGsBase, and SYSENTER's CS, ESP and EIP.
    pub const SYSTEM_CALL_MSRS: usize = 0x600;
    pub const CR2: usize = 0x640;
    pub const G_PAT: usize = 0x668;
    /// Of all those fields.
    pub const SIZE: usize = 0x670;
}

/// In bytes.
pub const IO_MAP_SIZE: u64 = 8193;
pub const MSR_MAP_SIZE: u64 = 8192;

bits! {
    /// The field at [`vmcb::V_INTR`].
    VirtualInterrupts(u64) {
        V_TPR = 0xF,
        V_IRQ = 1 << 8,
        V_IGN_TPR = 1 << 20,
        V_INTR_MASKING = 1 << 24,
    }
}

impl VirtualInterrupts {
    /// The virtual interrupt, if there is one that outranks V_TPR.
    pub fn deliverable(self) -> Option<Vector> {
        let outranks = self.has(Self::V_IGN_TPR) || self.0 >> 16 & 0xF > (self & Self::V_TPR).0;
        (self.has(Self::V_IRQ) && outranks).then_some(Vector((self.0 >> 32) as u8))
    }
}

named! {
    /// The cause of a #VMEXIT.
    ExitCode(u64) {
        CR0_READ = 0x00, CR2_READ = 0x02, CR3_READ = 0x03, CR4_READ = 0x04, CR8_READ = 0x08,
        CR0_WRITE = 0x10, CR2_WRITE = 0x12, CR3_WRITE = 0x13, CR4_WRITE = 0x14, CR8_WRITE = 0x18,
        DR_READ = 0x20 ..= 0x2F, DR_WRITE = 0x30 ..= 0x3F, EXCP = 0x40 ..= 0x5F,
        INTR = 0x60, NMI = 0x61, INIT = 0x63, VINTR = 0x64, CR0_SEL_WRITE = 0x65,
        IDTR_READ = 0x66, GDTR_READ = 0x67, LDTR_READ = 0x68, TR_READ = 0x69,
        IDTR_WRITE = 0x6A, GDTR_WRITE = 0x6B, LDTR_WRITE = 0x6C, TR_WRITE = 0x6D,
        RDTSC = 0x6E, RDPMC = 0x6F, PUSHF = 0x70, POPF = 0x71, CPUID = 0x72, RSM = 0x73,
        IRET = 0x74, SWINT = 0x75, INVD = 0x76, PAUSE = 0x77, HLT = 0x78, INVLPG = 0x79,
        INVLPGA = 0x7A, IOIO = 0x7B, MSR = 0x7C, TASK_SWITCH = 0x7D, SHUTDOWN = 0x7F,
        VMRUN = 0x80, VMMCALL = 0x81, VMLOAD = 0x82, VMSAVE = 0x83, STGI = 0x84, CLGI = 0x85,
        SKINIT = 0x86, RDTSCP = 0x87, ICEBP = 0x88, WBINVD = 0x89, XSETBV = 0x8D,
        NPF = 0x400, INVALID = 0xFFFF_FFFF_FFFF_FFFF,
    }
}

impl ExitCode {
    /// That of one register or vector, after the first of its kind.
    pub const fn nth(self, number: u8) -> Self {
        Self(self.0 + number as u64)
    }
}
