//! Virtual-8086 mode and the virtual interrupt flag (SDM 3B, "8086 Emulation"). KVM runs real-mode
//! guests this way when it has no unrestricted guests.

use x86::Gpr::RSP;
use x86::{Cr4, Linear, Rflags, Segment, Sreg, Vector, tss};

use crate::arch::Arch;
use crate::core::Core;
use crate::fault::{GP, Result, require};

/// As they lie above SS in an interrupt's frame.
pub(crate) const DATA_SEGMENTS: [Sreg; 4] = [Sreg::ES, Sreg::DS, Sreg::FS, Sreg::GS];

impl Arch {
    #[inline]
    pub fn is_virtual_8086(&self) -> bool {
        self.rflags.has(Rflags::VM)
    }

    /// Whether PUSHF, POPF, INT n and IRET cannot reach IF.
    #[inline]
    pub fn is_iopl_sensitive(&self) -> bool {
        self.is_virtual_8086() && self.rflags.iopl() < 3
    }

    fn has_virtual_interrupts(&self) -> bool {
        self.cpl() == 3
            && self.sys.cr4.has(if self.is_virtual_8086() { Cr4::VME } else { Cr4::PVI })
    }

    /// The flag that CLI and STI change.
    #[inline]
    pub fn interrupt_flag(&self) -> Result<Rflags> {
        if self.cpl() <= self.rflags.iopl() {
            return Ok(Rflags::IF);
        }
        require(self.has_virtual_interrupts(), GP).map(|()| Rflags::VIF)
    }

    /// If so, the next instruction raises #GP.
    #[inline]
    pub fn has_open_virtual_interrupt(&self) -> bool {
        self.rflags.has(Rflags::VIF | Rflags::VIP) && self.has_virtual_interrupts()
    }

    /// The first check of PUSHF, POPF and IRET, for operands of so many bytes.
    #[inline]
    pub fn require_flags(&self, bytes: usize) -> Result {
        require(!self.is_iopl_sensitive() || bytes == 2 && self.sys.cr4.has(Cr4::VME), GP)
    }

    /// The last check of POPF and IRET.
    #[inline]
    pub fn check_popped_flags(&self, value: Rflags) -> Result {
        let refused = Rflags::TF | Rflags::IF.when(self.rflags.has(Rflags::VIP));
        require(!self.is_iopl_sensitive() || !value.has_any(refused), GP)
    }

    /// RFLAGS as PUSHF, or an interrupt to an 8086 handler, stores it.
    #[inline]
    pub fn pushed_flags(&self) -> Rflags {
        let flags = self.full_rflags() & !(Rflags::RF | Rflags::VM);
        if !self.is_iopl_sensitive() {
            return flags;
        }
        flags & !Rflags::IF | Rflags::IF.when(flags.has(Rflags::VIF)) | Rflags::IOPL
    }
}

impl Core {
    /// Whether INT n goes to the 8086 program's own handler, by the TSS's redirection bit map.
    pub fn redirects(&mut self, Vector(vector): Vector) -> Result<bool> {
        const MAP_SIZE: u64 = 32;
        if !self.arch.is_virtual_8086() || !self.arch.sys.cr4.has(Cr4::VME) {
            return Ok(false);
        }
        let Segment { base, limit, .. } = self.arch.sys.tr;
        require(tss::IO_MAP_BASE < limit.into(), GP)?;
        let end = self.read_system::<u16>(Linear(base) + tss::IO_MAP_BASE)?;
        let offset = (u64::from(end) + u64::from(vector / 8)).wrapping_sub(MAP_SIZE);
        require(offset <= limit.into(), GP)?;
        Ok(self.read_system::<u8>(Linear(base) + offset)? >> (vector % 8) & 1 == 0)
    }

    /// The rest of an IRETD in ring 0 that has popped these, up to `pointer`.
    pub fn return_to_virtual_8086(
        &mut self,
        (code, offset): (u16, u64),
        flags: Rflags,
        mut pointer: u64,
    ) -> Result {
        let stack_pointer = self.pop_at::<u32>(&mut pointer)?;
        let mut segments = [Segment::in_virtual_8086(code); 6];
        for register in [Sreg::SS].into_iter().chain(DATA_SEGMENTS) {
            segments[register] = Segment::in_virtual_8086(self.pop_at::<u32>(&mut pointer)? as u16);
        }
        self.arch.set_rflags(flags & !Rflags::RESERVED);
        (self.arch.sys.segments, self.arch.regs[RSP]) = (segments, stack_pointer);
        self.enter_code(segments[Sreg::CS], offset & 0xFFFF);
        Ok(())
    }
}
