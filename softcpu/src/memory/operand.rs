//! Memory operands and the stack: effective addresses and segmentation.

use vm_memory::ByteValued;
use x86::Gpr::RSP;
use x86::{Attributes, Linear, Sreg};

use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::Op;
use crate::word::{Word, mask};

impl Core {
    #[inline(always)]
    fn unmasked_offset(&self, op: &Op) -> u64 {
        let index = self.arch.regs[usize::from(op.index) % 32].wrapping_shl(op.scale.into());
        let base = self.arch.regs[usize::from(op.base) % 32];
        base.wrapping_add(index).wrapping_add_signed(op.displacement.into())
    }

    /// The effective address of the memory operand, within its segment.
    #[inline(always)]
    pub fn offset(&self, op: &Op) -> u64 {
        let offset = self.unmasked_offset(op);
        if op.is(Op::FLAT) { offset } else { offset & mask(op.address_size) }
    }

    /// The linear address of the memory operand, once its segment allows the access.
    #[inline(always)]
    pub fn address(&self, op: &Op, size: usize, write: bool) -> Result<Linear> {
        let offset = self.unmasked_offset(op);
        if op.is(Op::FLAT) {
            return Ok(Linear(offset));
        }
        self.segmented(op.segment, offset & mask(op.address_size), size, write)
    }

    /// The linear address of `size` bytes in a segment.
    #[inline]
    pub fn segmented(
        &self,
        segment: Sreg,
        offset: u64,
        size: usize,
        write: bool,
    ) -> Result<Linear> {
        if self.arch.bitness() != 64 {
            let hidden = &self.arch.sys.segments[segment];
            let fault = if segment == Sreg::SS { Fault::Stack(0) } else { GP };
            require(
                !self.arch.protected_mode() || hidden.has(Attributes::P) && hidden.permits(write),
                fault,
            )?;
            require(hidden.contains(offset, size), fault)?;
        }
        Ok(self.unchecked_address(segment, offset))
    }

    /// Whatever the segment's limit and type.
    #[inline(always)]
    pub fn unchecked_address(&self, segment: Sreg, offset: u64) -> Linear {
        let based = Linear(self.arch.sys.segments[segment].base) + offset;
        match self.arch.bitness() {
            64 if segment.keeps_base() => based,
            64 => Linear(offset),
            _ => based.wrapped_to_32_bits(),
        }
    }

    #[inline(always)]
    pub fn load<T: ByteValued>(&mut self, op: &Op) -> Result<T> {
        self.read(self.address(op, size_of::<T>(), false)?)
    }

    #[inline(always)]
    pub fn store<T: ByteValued>(&mut self, op: &Op, value: T) -> Result {
        self.write(self.address(op, size_of::<T>(), true)?, value)
    }

    /// [`Self::address`] for an operand that must lie on a 16-byte boundary.
    #[inline(always)]
    pub fn aligned_address(&self, op: &Op, size: usize, write: bool) -> Result<Linear> {
        let linear = self.address(op, size, write)?;
        require(linear.0.is_multiple_of(16), GP)?;
        Ok(linear)
    }

    pub fn load_bytes(&mut self, op: &Op, bytes: &mut [u8]) -> Result {
        self.read_bytes(self.address(op, bytes.len(), false)?, bytes)
    }

    pub fn store_bytes(&mut self, op: &Op, bytes: &[u8]) -> Result {
        self.write_bytes(self.address(op, bytes.len(), true)?, bytes)
    }

    /// The size of the stack pointer in bytes.
    #[inline(always)]
    pub fn stack_size(&self) -> u8 {
        match self.arch.bitness() {
            64 => 8,
            _ if self.arch.sys.segments[Sreg::SS].has(Attributes::DB) => 4,
            _ => 2,
        }
    }

    /// The linear address of a `T` at `pointer` on the stack.
    #[inline(always)]
    pub fn stack_address<T>(&self, pointer: u64, write: bool) -> Result<Linear> {
        if self.arch.bitness() == 64 {
            return Ok(Linear(pointer));
        }
        self.segmented(Sreg::SS, pointer & mask(self.stack_size()), size_of::<T>(), write)
    }

    /// Pushes through a copy of the stack pointer, for [`Self::set_stack_pointer`] to commit.
    #[inline(always)]
    pub fn push_at<T: Word>(&mut self, pointer: &mut u64, value: u64) -> Result {
        *pointer = pointer.wrapping_sub(T::BYTES as u64);
        self.write(self.stack_address::<T>(*pointer, true)?, T::truncate(value)).map_err(on_stack)
    }

    /// Pops through a copy of the stack pointer, for [`Self::set_stack_pointer`] to commit.
    #[inline(always)]
    pub fn pop_at<T: Word>(&mut self, pointer: &mut u64) -> Result<u64> {
        let value = self.read::<T>(self.stack_address::<T>(*pointer, false)?).map_err(on_stack)?;
        *pointer = pointer.wrapping_add(T::BYTES as u64);
        Ok(value.zero_extend())
    }

    #[inline(always)]
    pub fn set_stack_pointer(&mut self, pointer: u64) {
        self.arch.set_gpr_sized(RSP, self.stack_size(), pointer);
    }

    #[inline(always)]
    pub fn push<T: Word>(&mut self, value: u64) -> Result {
        let mut pointer = self.arch.regs[RSP];
        self.push_at::<T>(&mut pointer, value)?;
        self.set_stack_pointer(pointer);
        Ok(())
    }
}

/// The instruction's own segment may be that of another operand.
fn on_stack(fault: Fault) -> Fault {
    if fault == Fault::NonCanonical { Fault::Stack(0) } else { fault }
}
