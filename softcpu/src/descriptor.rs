//! Reading descriptors from the GDT and LDT, and the checks on loading a segment register.

use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::state::{Segment, sreg};

/// Values of [`Segment::kind`] for system descriptors.
pub(crate) mod kind {
    pub const TSS_16: u16 = 1;
    pub const LDT: u16 = 2;
    pub const BUSY_TSS_16: u16 = 3;
    pub const CALL_GATE_16: u16 = 4;
    pub const TASK_GATE: u16 = 5;
    pub const INTERRUPT_GATE_16: u16 = 6;
    pub const TRAP_GATE_16: u16 = 7;
    pub const TSS: u16 = 9;
    pub const BUSY_TSS: u16 = 11;
    pub const CALL_GATE: u16 = 12;
    pub const INTERRUPT_GATE: u16 = 14;
    pub const TRAP_GATE: u16 = 15;
}

/// The selector's bit that chooses the LDT.
pub(crate) const TABLE_INDICATOR: u16 = 4;
/// The offset in a descriptor of its type, S, DPL and P.
pub(crate) const ACCESS_BYTE: u64 = 5;

pub(crate) fn rpl(selector: u16) -> u8 {
    selector as u8 & 3
}

/// A selector as an error code has it.
pub(crate) fn without_rpl(selector: u16) -> u16 {
    selector & !3
}

pub(crate) fn is_null(selector: u16) -> bool {
    without_rpl(selector) == 0
}

pub(crate) fn bad_selector(selector: u16) -> Fault {
    Fault::GeneralProtection(without_rpl(selector))
}

impl Segment {
    /// Only a null SS has a use for `dpl`.
    pub(crate) fn null(selector: u16, dpl: u8) -> Self {
        Self { selector, attributes: u16::from(dpl) << 5, ..Self::default() }
    }

    pub(crate) fn is_code(&self) -> bool {
        self.has(Self::S | Self::CODE)
    }

    pub(crate) fn is_conforming(&self) -> bool {
        self.has(Self::S | Self::CODE | Self::DOWN_CONFORMING)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.has(Self::S) && (!self.has(Self::CODE) || self.has(Self::READ_WRITE))
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.has(Self::S | Self::READ_WRITE) && !self.has(Self::CODE)
    }

    /// Whether code at `cpl` may use this through its selector.
    pub(crate) fn is_visible(&self, cpl: u8) -> bool {
        self.is_conforming() || self.dpl() >= cpl.max(rpl(self.selector))
    }

    /// What a real-mode load of this register gives: the limit and attributes stay.
    pub(crate) fn in_real_mode(&self, selector: u16) -> Self {
        Self { selector, base: u64::from(selector) << 4, ..*self }
    }
}

impl Core {
    /// The linear address of a descriptor of `size` bytes, if its table reaches that far.
    pub fn descriptor_address(&self, selector: u16, size: u64) -> Result<u64> {
        let (base, limit) = if selector & TABLE_INDICATOR == 0 {
            (self.sys.gdtr.base, self.sys.gdtr.limit.into())
        } else {
            require(self.sys.ldtr.has(Segment::P), bad_selector(selector))?;
            (self.sys.ldtr.base, self.sys.ldtr.limit)
        };
        let offset = u64::from(selector & !7);
        require(!is_null(selector) && offset + size - 1 <= limit.into(), bad_selector(selector))?;
        Ok(self.table_address(base, offset))
    }

    /// An address within a descriptor table or TSS.
    pub fn table_address(&self, base: u64, offset: u64) -> u64 {
        base.wrapping_add(offset) & if self.long_mode() { u64::MAX } else { 0xFFFF_FFFF }
    }

    pub fn descriptor(&mut self, selector: u16) -> Result<Segment> {
        let raw = self.read_system(self.descriptor_address(selector, 8)?)?;
        Ok(Segment::from_descriptor(selector, raw))
    }

    /// The last steps of every load: the segment must be present, and becomes accessed.
    fn accept(&mut self, mut segment: Segment, absent: fn(u16) -> Fault) -> Result<Segment> {
        require(segment.has(Segment::P), absent(without_rpl(segment.selector)))?;
        if !segment.has(Segment::ACCESSED) {
            segment.attributes |= Segment::ACCESSED;
            let address = self.descriptor_address(segment.selector, 8)?.wrapping_add(ACCESS_BYTE);
            self.write_system(address, &[segment.attributes as u8], 0)?;
        }
        Ok(segment)
    }

    /// What MOV, POP or LxS would put in a segment register other than CS.
    pub fn data_segment(&mut self, register: usize, selector: u16) -> Result<Segment> {
        if !self.protected_mode() {
            return Ok(self.sys.segments[register].in_real_mode(selector));
        }
        if register == sreg::SS {
            return self.stack_segment(selector, self.cpl(), self.bitness == 64);
        }
        if is_null(selector) {
            return Ok(Segment::null(selector, 0));
        }
        let segment = self.descriptor(selector)?;
        require(segment.is_readable() && segment.is_visible(self.cpl()), bad_selector(selector))?;
        self.accept(segment, Fault::SegmentNotPresent)
    }

    /// A stack for code at `cpl`.
    pub fn stack_segment(&mut self, selector: u16, cpl: u8, is_64_bit: bool) -> Result<Segment> {
        require(rpl(selector) == cpl, bad_selector(selector))?;
        if is_null(selector) && is_64_bit && cpl < 3 {
            return Ok(Segment::null(selector, cpl));
        }
        let segment = self.descriptor(selector)?;
        require(segment.is_writable() && segment.dpl() == cpl, bad_selector(selector))?;
        self.accept(segment, Fault::Stack)
    }

    /// Checks that `segment` is code that can run at `cpl`, and returns it as CS would hold it.
    pub fn code_segment(&mut self, segment: Segment, cpl: u8) -> Result<Segment> {
        let privilege_fits =
            if segment.is_conforming() { segment.dpl() <= cpl } else { segment.dpl() == cpl };
        let reserved = self.long_mode() && segment.has(Segment::L | Segment::DB);
        require(segment.is_code() && privilege_fits && !reserved, bad_selector(segment.selector))?;
        let selector = without_rpl(segment.selector) | u16::from(cpl);
        Ok(Segment { selector, ..self.accept(segment, Fault::SegmentNotPresent)? })
    }

    pub fn is_64_bit_code(&self, code: &Segment) -> bool {
        self.long_mode() && code.has(Segment::L)
    }

    /// `offset` as the instruction pointer of `code`, if it lies within it.
    pub fn entry_point(&self, code: &Segment, offset: u64) -> Result<u64> {
        let (offset, valid) = if self.is_64_bit_code(code) {
            (offset, crate::memory::is_canonical(offset))
        } else {
            (offset & 0xFFFF_FFFF, offset as u32 <= code.limit)
        };
        require(valid, crate::fault::GP).map(|()| offset)
    }

    /// Commits a far transfer. If the privilege level changes, SS must be loaded first.
    pub fn enter_code(&mut self, code: Segment, offset: u64) {
        self.sys.segments[sreg::CS] = code;
        self.regs[crate::core::RIP] = offset;
        self.mode_changed();
    }
}
