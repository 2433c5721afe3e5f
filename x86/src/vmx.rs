//! VMX's controls, fields and exit reasons (SDM 3C, and appendices A to C of 3D).

use crate::bits::{bits, named};
use crate::{PageEntry, Physical, Sreg};

bits! {
    /// The pin-based VM-execution controls.
    PinControls(u32) {
        DEFAULT1 = 0x16,
        EXTERNAL_INTERRUPT_EXITING = 1 << 0,
        NMI_EXITING = 1 << 3,
        VIRTUAL_NMIS = 1 << 5,
        PREEMPTION_TIMER = 1 << 6,
    }

    /// The primary processor-based VM-execution controls, with the secondary ones above them.
    ProcessorControls(u64) {
        DEFAULT1 = 0x0401_E172,
        INTERRUPT_WINDOW_EXITING = 1 << 2,
        TSC_OFFSETTING = 1 << 3,
        HLT_EXITING = 1 << 7,
        INVLPG_EXITING = 1 << 9,
        MWAIT_EXITING = 1 << 10,
        RDPMC_EXITING = 1 << 11,
        RDTSC_EXITING = 1 << 12,
        CR3_LOAD_EXITING = 1 << 15,
        CR3_STORE_EXITING = 1 << 16,
        CR8_LOAD_EXITING = 1 << 19,
        CR8_STORE_EXITING = 1 << 20,
        NMI_WINDOW_EXITING = 1 << 22,
        MOV_DR_EXITING = 1 << 23,
        UNCONDITIONAL_IO_EXITING = 1 << 24,
        IO_BITMAPS = 1 << 25,
        MSR_BITMAPS = 1 << 28,
        MONITOR_EXITING = 1 << 29,
        PAUSE_EXITING = 1 << 30,
        SECONDARY_CONTROLS = 1 << 31,
        EPT = 1 << (32 + 1),
        RDTSCP = 1 << (32 + 3),
        VPID = 1 << (32 + 5),
        WBINVD_EXITING = 1 << (32 + 6),
        UNRESTRICTED_GUEST = 1 << (32 + 7),
    }

    /// The VM-exit controls.
    ExitControls(u32) {
        DEFAULT1 = 0x3_6DFF,
        SAVE_DEBUG_CONTROLS = 1 << 2,
        HOST_ADDRESS_SPACE_SIZE = 1 << 9,
        LOAD_PERF_GLOBAL_CTRL = 1 << 12,
        ACKNOWLEDGE_INTERRUPT = 1 << 15,
        SAVE_PAT = 1 << 18,
        LOAD_PAT = 1 << 19,
        SAVE_EFER = 1 << 20,
        LOAD_EFER = 1 << 21,
        SAVE_PREEMPTION_TIMER = 1 << 22,
    }

    /// The VM-entry controls.
    EntryControls(u32) {
        DEFAULT1 = 0x11FF,
        LOAD_DEBUG_CONTROLS = 1 << 2,
        IA32E_MODE_GUEST = 1 << 9,
        LOAD_PERF_GLOBAL_CTRL = 1 << 13,
        LOAD_PAT = 1 << 14,
        LOAD_EFER = 1 << 15,
    }

    /// The guest's interruptibility state.
    Blocking(u64) {
        STI = 1 << 0,
        MOV_SS = 1 << 1,
        NMI = 1 << 3,
    }

    /// The guest's pending debug exceptions.
    PendingDebug(u64) {
        BREAKPOINTS = 0xF,
        ENABLED_BREAKPOINT = 1 << 12,
        BS = 1 << 14,
    }

    /// The extended-page-table pointer.
    EptPointer(u64) {
        MEMORY_TYPE = 7,
        WRITE_BACK = 6,
        /// One less than the number of levels.
        WALK_LENGTH = 7 << 3,
        FOUR_LEVELS = 3 << 3,
        ACCESSED_AND_DIRTY = 1 << 6,
        ADDRESS = PageEntry::ADDRESS.0,
    }

    /// An entry of the extended page tables, at any level.
    EptEntry(u64) {
        READ = 1 << 0,
        WRITE = 1 << 1,
        EXECUTE = 1 << 2,
        RIGHTS = 7,
        MEMORY_TYPE = 7 << 3,
        IGNORE_PAT = 1 << 6,
        LARGE = 1 << 7,
        ACCESSED = 1 << 8,
        DIRTY = 1 << 9,
    }
}

impl EptEntry {
    /// Of the page or the next table.
    pub const fn address(self) -> Physical {
        PageEntry(self.0).address()
    }
}

/// In a segment's access rights, above its [`Attributes`](crate::Attributes).
pub const UNUSABLE: u64 = 1 << 16;

/// Values of [`Field::ACTIVITY_STATE`].
pub const ACTIVE: u64 = 0;
pub const HALTED: u64 = 1;

/// The encoding of a field of the VMCS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub struct Field(pub u16);

impl Field {
    pub const VPID: Self = Self(0x0000);
    pub const GUEST_ES_SELECTOR: Self = Self(0x0800);
    pub const GUEST_TR_SELECTOR: Self = Self(0x080E);
    pub const HOST_ES_SELECTOR: Self = Self(0x0C00);
    pub const HOST_TR_SELECTOR: Self = Self(0x0C0C);

    pub const IO_BITMAP_A: Self = Self(0x2000);
    pub const IO_BITMAP_B: Self = Self(0x2002);
    pub const MSR_BITMAPS: Self = Self(0x2004);
    pub const EXIT_MSR_STORE_ADDRESS: Self = Self(0x2006);
    pub const EXIT_MSR_LOAD_ADDRESS: Self = Self(0x2008);
    pub const ENTRY_MSR_LOAD_ADDRESS: Self = Self(0x200A);
    pub const EXECUTIVE_VMCS_POINTER: Self = Self(0x200C);
    pub const TSC_OFFSET: Self = Self(0x2010);
    pub const EPT_POINTER: Self = Self(0x201A);
    pub const GUEST_PHYSICAL_ADDRESS: Self = Self(0x2400);
    pub const LINK_POINTER: Self = Self(0x2800);
    pub const GUEST_DEBUGCTL: Self = Self(0x2802);
    pub const GUEST_PAT: Self = Self(0x2804);
    pub const GUEST_EFER: Self = Self(0x2806);
    pub const GUEST_PERF_GLOBAL_CTRL: Self = Self(0x2808);
    pub const GUEST_PDPTE0: Self = Self(0x280A);
    pub const GUEST_PDPTE3: Self = Self(0x2810);
    pub const HOST_PAT: Self = Self(0x2C00);
    pub const HOST_EFER: Self = Self(0x2C02);
    pub const HOST_PERF_GLOBAL_CTRL: Self = Self(0x2C04);

    pub const PIN_CONTROLS: Self = Self(0x4000);
    pub const PRIMARY_CONTROLS: Self = Self(0x4002);
    pub const EXCEPTION_BITMAP: Self = Self(0x4004);
    pub const PAGE_FAULT_MASK: Self = Self(0x4006);
    pub const PAGE_FAULT_MATCH: Self = Self(0x4008);
    pub const CR3_TARGET_COUNT: Self = Self(0x400A);
    pub const EXIT_CONTROLS: Self = Self(0x400C);
    pub const EXIT_MSR_STORE_COUNT: Self = Self(0x400E);
    pub const EXIT_MSR_LOAD_COUNT: Self = Self(0x4010);
    pub const ENTRY_CONTROLS: Self = Self(0x4012);
    pub const ENTRY_MSR_LOAD_COUNT: Self = Self(0x4014);
    /// Each such field is followed by that of its error code.
    pub const ENTRY_INTERRUPTION: Self = Self(0x4016);
    pub const ENTRY_INSTRUCTION_LENGTH: Self = Self(0x401A);
    pub const SECONDARY_CONTROLS: Self = Self(0x401E);
    pub const INSTRUCTION_ERROR: Self = Self(0x4400);
    pub const EXIT_REASON: Self = Self(0x4402);
    pub const EXIT_INTERRUPTION: Self = Self(0x4404);
    pub const IDT_VECTORING: Self = Self(0x4408);
    pub const EXIT_INSTRUCTION_LENGTH: Self = Self(0x440C);
    pub const EXIT_INSTRUCTION_INFORMATION: Self = Self(0x440E);
    pub const GUEST_ES_LIMIT: Self = Self(0x4800);
    pub const GUEST_GDTR_LIMIT: Self = Self(0x4810);
    pub const GUEST_IDTR_LIMIT: Self = Self(0x4812);
    pub const GUEST_ES_RIGHTS: Self = Self(0x4814);
    pub const INTERRUPTIBILITY: Self = Self(0x4824);
    pub const ACTIVITY_STATE: Self = Self(0x4826);
    pub const GUEST_SYSENTER_CS: Self = Self(0x482A);
    pub const PREEMPTION_TIMER: Self = Self(0x482E);
    pub const HOST_SYSENTER_CS: Self = Self(0x4C00);

    pub const CR0_MASK: Self = Self(0x6000);
    pub const CR4_MASK: Self = Self(0x6002);
    pub const CR0_READ_SHADOW: Self = Self(0x6004);
    pub const CR4_READ_SHADOW: Self = Self(0x6006);
    pub const EXIT_QUALIFICATION: Self = Self(0x6400);
    pub const GUEST_LINEAR_ADDRESS: Self = Self(0x640A);
    pub const GUEST_CR0: Self = Self(0x6800);
    pub const GUEST_CR3: Self = Self(0x6802);
    pub const GUEST_CR4: Self = Self(0x6804);
    pub const GUEST_ES_BASE: Self = Self(0x6806);
    pub const GUEST_GDTR_BASE: Self = Self(0x6816);
    pub const GUEST_IDTR_BASE: Self = Self(0x6818);
    pub const GUEST_DR7: Self = Self(0x681A);
    pub const GUEST_RSP: Self = Self(0x681C);
    pub const GUEST_RIP: Self = Self(0x681E);
    pub const GUEST_RFLAGS: Self = Self(0x6820);
    pub const PENDING_DEBUG: Self = Self(0x6822);
    pub const GUEST_SYSENTER_ESP: Self = Self(0x6824);
    pub const GUEST_SYSENTER_EIP: Self = Self(0x6826);
    pub const HOST_CR0: Self = Self(0x6C00);
    pub const HOST_CR3: Self = Self(0x6C02);
    pub const HOST_CR4: Self = Self(0x6C04);
    pub const HOST_FS_BASE: Self = Self(0x6C06);
    pub const HOST_GS_BASE: Self = Self(0x6C08);
    pub const HOST_TR_BASE: Self = Self(0x6C0A);
    pub const HOST_GDTR_BASE: Self = Self(0x6C0C);
    pub const HOST_IDTR_BASE: Self = Self(0x6C0E);
    pub const HOST_SYSENTER_ESP: Self = Self(0x6C10);
    pub const HOST_SYSENTER_EIP: Self = Self(0x6C12);
    pub const HOST_RSP: Self = Self(0x6C14);
    pub const HOST_RIP: Self = Self(0x6C16);

    /// The guest's segment fields come in the order of [`Sreg`], and then for these two.
    pub const LDTR: usize = Sreg::ALL.len();
    pub const TR: usize = Self::LDTR + 1;

    /// The field so many after this one.
    pub const fn nth(self, number: usize) -> Self {
        Self(self.0 + 2 * number as u16)
    }

    pub const fn index(self) -> usize {
        (self.0 >> 1 & 0x1FF) as usize
    }

    /// Control, exit information, guest state or host state.
    pub const fn kind(self) -> usize {
        (self.0 >> 10 & 3) as usize
    }

    pub const fn is_read_only(self) -> bool {
        self.kind() == 1
    }

    /// 16 bits, 64 bits, 32 bits or the natural width.
    pub const fn width(self) -> usize {
        (self.0 >> 13 & 3) as usize
    }

    pub const fn mask(self) -> u64 {
        [0xFFFF, u64::MAX, 0xFFFF_FFFF, u64::MAX][self.width()]
    }
}

named! {
    /// The basic reason of a VM exit.
    ExitReason(u16) {
        EXCEPTION_OR_NMI = 0, EXTERNAL_INTERRUPT = 1, TRIPLE_FAULT = 2, INIT = 3,
        INTERRUPT_WINDOW = 7, NMI_WINDOW = 8, TASK_SWITCH = 9, CPUID = 10, HLT = 12, INVD = 13,
        INVLPG = 14, RDPMC = 15, RDTSC = 16, VMCALL = 18, VMCLEAR = 19, VMLAUNCH = 20,
        VMPTRLD = 21, VMPTRST = 22, VMREAD = 23, VMRESUME = 24, VMWRITE = 25, VMXOFF = 26,
        VMXON = 27, CONTROL_REGISTER = 28, MOV_DR = 29, IO = 30, RDMSR = 31, WRMSR = 32,
        INVALID_GUEST_STATE = 33, MSR_LOADING = 34, PAUSE = 40, EPT_VIOLATION = 48,
        EPT_MISCONFIGURATION = 49, INVEPT = 50, RDTSCP = 51, PREEMPTION_TIMER = 52, INVVPID = 53,
        WBINVD = 54, XSETBV = 55,
    }
}

/// In [`Field::EXIT_REASON`], above the basic reason.
pub const ENTRY_FAILURE: u64 = 1 << 31;

/// The VM-instruction error numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionError {
    VmcallInRoot = 1,
    VmclearAddress = 2,
    VmclearOfVmxonRegion = 3,
    VmlaunchNotClear = 4,
    VmresumeNotLaunched = 5,
    InvalidControls = 7,
    InvalidHostState = 8,
    VmptrldAddress = 9,
    VmptrldOfVmxonRegion = 10,
    VmptrldRevision = 11,
    UnsupportedField = 12,
    ReadOnlyField = 13,
    VmxonInRoot = 15,
    EntryAfterMovSs = 26,
    InvalidOperand = 28,
}
