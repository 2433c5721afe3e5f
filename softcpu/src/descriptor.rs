//! Reading descriptors from the GDT and LDT, and the checks on loading a segment register.

use x86::selector::{self, is_null, rpl, without_rpl};
use x86::{Attributes, Linear, Segment, Sreg};

use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::privilege::Privilege;

pub(crate) fn bad_selector(selector: u16) -> Fault {
    Fault::GeneralProtection(without_rpl(selector))
}

impl Core {
    /// The linear address of a descriptor of `size` bytes, if its table reaches that far.
    pub fn descriptor_address(&self, selector: u16, size: u64) -> Result<Linear> {
        let (base, limit) = if selector & selector::TI == 0 {
            (self.arch.sys.gdtr.base, self.arch.sys.gdtr.limit.into())
        } else {
            require(self.arch.sys.ldtr.has(Attributes::P), bad_selector(selector))?;
            (self.arch.sys.ldtr.base, self.arch.sys.ldtr.limit)
        };
        let offset = selector::offset(selector);
        require(!is_null(selector) && offset + size - 1 <= limit.into(), bad_selector(selector))?;
        Ok(self.table_address(base, offset))
    }

    /// An address within a descriptor table or TSS.
    pub fn table_address(&self, base: u64, offset: u64) -> Linear {
        let address = Linear(base) + offset;
        if self.arch.long_mode() { address } else { address.wrapped_to_32_bits() }
    }

    pub fn descriptor(&mut self, selector: u16) -> Result<Segment> {
        let raw = self.read_system(self.descriptor_address(selector, 8)?)?;
        Ok(Segment::from_descriptor(selector, raw))
    }

    /// The last steps of every load: the segment must be present, and becomes accessed.
    fn accept(&mut self, mut segment: Segment, absent: fn(u16) -> Fault) -> Result<Segment> {
        require(segment.has(Attributes::P), absent(without_rpl(segment.selector)))?;
        if !segment.has(Attributes::ACCESSED) {
            segment.attributes |= Attributes::ACCESSED;
            let address = self.descriptor_address(segment.selector, 8)? + Attributes::ACCESS_BYTE;
            self.write_system(address, &[segment.attributes.0 as u8], Privilege::Kernel)?;
        }
        Ok(segment)
    }

    /// What MOV, POP or LxS would put in a segment register other than CS.
    pub fn data_segment(&mut self, register: Sreg, selector: u16) -> Result<Segment> {
        if !self.arch.protected_mode() {
            return Ok(self.arch.sys.segments[register].in_real_mode(selector));
        }
        if register == Sreg::SS {
            return self.stack_segment(selector, self.arch.cpl(), self.arch.bitness() == 64);
        }
        if is_null(selector) {
            return Ok(Segment::null(selector, 0));
        }
        let segment = self.descriptor(selector)?;
        require(
            segment.is_readable() && segment.is_visible(self.arch.cpl()),
            bad_selector(selector),
        )?;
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
        let reserved = self.arch.long_mode() && segment.has(Attributes::L | Attributes::DB);
        require(segment.is_code() && privilege_fits && !reserved, bad_selector(segment.selector))?;
        let selector = without_rpl(segment.selector) | u16::from(cpl);
        Ok(Segment { selector, ..self.accept(segment, Fault::SegmentNotPresent)? })
    }

    pub fn is_64_bit_code(&self, code: &Segment) -> bool {
        self.arch.long_mode() && code.has(Attributes::L)
    }

    /// `offset` as the instruction pointer of `code`, if it lies within it.
    pub fn entry_point(&self, code: &Segment, offset: u64) -> Result<u64> {
        let (offset, valid) = if self.is_64_bit_code(code) {
            (offset, Linear(offset).is_canonical())
        } else {
            (offset & 0xFFFF_FFFF, offset as u32 <= code.limit)
        };
        require(valid, crate::fault::GP).map(|()| offset)
    }

    /// Commits a far transfer. If the privilege level changes, SS must be loaded first.
    pub fn enter_code(&mut self, code: Segment, offset: u64) {
        self.arch.sys.segments[Sreg::CS] = code;
        self.arch.regs[crate::arch::RIP] = offset;
        self.arch.mode_changed();
    }
}
