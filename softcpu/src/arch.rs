//! The architectural state of one logical processor, in the form that instructions work on.

use x86::{
    Attributes, Cr0, Cr4, Dr6, Efer, Gpr, Linear, Rflags, Segment, Sreg, State, System, Xcr0, mxcsr,
};

use crate::exec::FloatUnit;
use crate::fault::{Fault, GP, Result, require};
use crate::op::HIGH_BYTE;
use crate::privilege::Privilege;
use crate::status::Status;
use crate::word::Word;

/// Indexes of [`Arch::regs`] past the general registers.
pub(crate) const RIP: usize = 16;
pub(crate) const ZERO: usize = 17;

#[derive(Clone)]
pub(crate) struct Arch {
    pub status: Status,
    /// RFLAGS without the status flags.
    pub rflags: Rflags,
    /// A power of two long, so that masking an index replaces checking it.
    pub regs: [u64; 32],
    /// These two follow from `sys`, by [`Self::mode_changed`].
    privilege: Privilege,
    bitness: u8,
    pub sys: System,
    pub fpu: FloatUnit,
}

impl Arch {
    /// A state may come from a damaged file, so this drops the bits that no processor could hold
    /// and that the rest of the CPU relies on being clear.
    pub fn new(state: &State) -> Self {
        let mut arch = Self {
            status: Status::default(),
            rflags: Rflags::NONE,
            regs: [0; 32],
            privilege: Privilege::Kernel,
            bitness: 0,
            sys: state.system.clone(),
            fpu: FloatUnit::default(),
        };
        arch.set_registers(state);
        arch.sys.pending_debug &= Dr6::BREAKPOINTS | Dr6::BS;
        arch.system_replaced();
        arch
    }

    /// Call after loading system registers that no instruction has checked.
    pub fn system_replaced(&mut self) {
        // With 64-bit addresses and no paging, a physical address would not fit a block's key.
        self.sys.efer &= !Efer::LMA.when(!self.sys.cr0.has(Cr0::PG));
        self.rflags &= !Rflags::VM.when(self.long_mode() || !self.sys.cr0.has(Cr0::PE));
        if self.is_virtual_8086() {
            let attributes = Segment::in_virtual_8086(0).attributes;
            self.sys.segments.iter_mut().for_each(|segment| segment.attributes = attributes);
        }
        self.mode_changed();
    }

    /// Takes all of `state` but [`State::system`].
    pub fn set_registers(&mut self, state: &State) {
        self.regs[..16].copy_from_slice(&state.gpr);
        self.regs[RIP] = state.rip;
        self.set_rflags(state.rflags & !Rflags::RESERVED);
        self.fpu.0 = state.fpu.clone();
        self.fpu.mxcsr &= mxcsr::WRITABLE;
        self.fpu.registers.iter_mut().for_each(|register| *register %= 1 << 80);
    }

    pub fn state(&self) -> State {
        State {
            gpr: std::array::from_fn(|i| self.regs[i]),
            rip: self.regs[RIP],
            rflags: self.full_rflags(),
            system: self.sys.clone(),
            fpu: self.fpu.0.clone(),
        }
    }

    #[inline(always)]
    pub fn privilege(&self) -> Privilege {
        self.privilege
    }

    /// The default address size in bits.
    #[inline(always)]
    pub fn bitness(&self) -> u8 {
        self.bitness
    }

    /// A general register by its number in an `Op`, zero-extended.
    #[inline(always)]
    pub fn gpr<T: Word>(&self, number: u8) -> u64 {
        let shift = if T::BYTES == 1 && number & HIGH_BYTE != 0 { 8 } else { 0 };
        self.regs[usize::from(number) % 32] >> shift & T::MASK
    }

    /// Writing 32 bits clears the upper half; writing 8 or 16 keeps the rest.
    #[inline(always)]
    pub fn set_gpr<T: Word>(&mut self, number: u8, value: u64) {
        let shift = if T::BYTES == 1 && number & HIGH_BYTE != 0 { 8 } else { 0 };
        let register = &mut self.regs[usize::from(number) % 32];
        let kept = if T::BYTES < 4 { *register & !(T::MASK << shift) } else { 0 };
        *register = kept | (value & T::MASK) << shift;
    }

    /// [`Self::set_gpr`] for a size in bytes that is known only at run time.
    #[inline(always)]
    pub fn set_gpr_sized(&mut self, number: Gpr, bytes: u8, value: u64) {
        match bytes {
            8 => self.set_gpr::<u64>(number as u8, value),
            4 => self.set_gpr::<u32>(number as u8, value),
            _ => self.set_gpr::<u16>(number as u8, value),
        }
    }

    pub fn full_rflags(&self) -> Rflags {
        self.rflags | self.status.to_rflags()
    }

    pub fn set_rflags(&mut self, value: Rflags) {
        self.status = Status::from_rflags(value);
        self.rflags = value & !Rflags::STATUS | Rflags::FIXED;
    }

    pub fn cpl(&self) -> u8 {
        self.sys.segments[Sreg::SS].dpl()
    }

    pub fn require_ring_0(&self) -> Result {
        require(!self.privilege.is_user(), GP)
    }

    /// What a VEX instruction needs to touch a vector register or MXCSR (SDM 2A, 2.5). Unlike SSE,
    /// it ignores CR0.EM and CR4.OSFXSR.
    #[inline(always)]
    pub fn require_avx(&self) -> Result {
        let enabled = self.sys.cr4.has(Cr4::OSXSAVE) && self.sys.xcr0.has(Xcr0::SSE | Xcr0::AVX);
        require(enabled && self.protected_mode(), Fault::InvalidOpcode)?;
        require(!self.sys.cr0.has(Cr0::TS), Fault::DeviceNotAvailable)
    }

    /// Neither real nor virtual-8086 mode.
    pub fn protected_mode(&self) -> bool {
        self.sys.cr0.has(Cr0::PE) && !self.is_virtual_8086()
    }

    /// 64-bit or compatibility mode.
    pub fn long_mode(&self) -> bool {
        self.sys.efer.has(Efer::LMA)
    }

    /// Call after changing CS, SS or EFER.LMA.
    pub fn mode_changed(&mut self) {
        let cs = &self.sys.segments[Sreg::CS];
        self.bitness = match (self.long_mode() && cs.has(Attributes::L), cs.has(Attributes::DB)) {
            (true, _) => 64,
            (false, true) => 32,
            (false, false) => 16,
        };
        self.privilege = Privilege::of_cpl(self.cpl());
    }

    /// Whether 32-bit code, its stack, DS and ES all reach the whole of the address space.
    pub fn is_flat(&self) -> bool {
        let segments = &self.sys.segments;
        let is_whole = |segment: &Segment| segment.base == 0 && segment.contains(0, 1 << 32);
        let is_open = |segment: &Segment| segment.has(Attributes::P) && segment.permits(true);
        let data = [Sreg::SS, Sreg::DS, Sreg::ES].map(|register| &segments[register]);
        self.bitness == 32
            && self.regs[RIP] >> 32 == 0
            && is_whole(&segments[Sreg::CS])
            && segments[Sreg::SS].has(Attributes::DB)
            && data.into_iter().all(|segment| is_whole(segment) && is_open(segment))
    }

    /// The bits of RIP that count.
    #[inline(always)]
    pub fn rip_mask(&self) -> u64 {
        if self.bitness == 64 { u64::MAX } else { u32::MAX.into() }
    }

    /// RIP after an instruction of this length.
    #[inline(always)]
    pub fn next_rip(&self, length: u64) -> u64 {
        self.regs[RIP].wrapping_add(length) & self.rip_mask()
    }

    /// The linear address of CS:RIP.
    #[inline(always)]
    pub fn linear_ip(&self) -> Linear {
        if self.bitness == 64 {
            Linear(self.regs[RIP])
        } else {
            (Linear(self.sys.segments[Sreg::CS].base) + self.regs[RIP]).wrapped_to_32_bits()
        }
    }
}
