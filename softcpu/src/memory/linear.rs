//! Reads and writes at linear addresses. An access that crosses pages happens whole or not at all.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use vm_memory::ByteValued;
use x86::{Dr6, Linear, Physical};

use super::Intent;
use crate::core::Core;
use crate::exit::Request;
use crate::fault::{Fault, Result, require};
use crate::privilege::Privilege;
use crate::retired::{Access, AccessKind};

/// The part of an access that lies in one page.
struct Piece {
    physical: Physical,
    bytes: Range<usize>,
}

impl Piece {
    /// The piece in parts that a device can take.
    fn device_accesses(&self) -> impl Iterator<Item = (Physical, Range<usize>)> {
        let Range { start, end } = self.bytes;
        let physical = self.physical;
        (start..end).step_by(8).map(move |at| (physical + (at - start) as u64, at..end.min(at + 8)))
    }
}

impl Core {
    #[inline(always)]
    fn fast_pointer<T>(&self, linear: Linear, write: bool, privilege: Privilege) -> Option<*mut T> {
        let host = self.tlb.host_address(linear, size_of::<T>(), write, privilege)?;
        (!self.run.checks_accesses).then(|| with_exposed_provenance_mut(host))
    }

    #[inline(always)]
    fn read_as<T: ByteValued>(&mut self, linear: Linear, will_write: bool) -> Result<T> {
        if let Some(host) = self.fast_pointer::<T>(linear, will_write, self.arch.privilege()) {
            // SAFETY: the TLB holds only pages of mapped RAM, and the access lies in one of them.
            return Ok(unsafe { host.read_unaligned() });
        }
        let mut value = T::zeroed();
        self.read_slowly(linear, value.as_mut_slice(), will_write)?;
        Ok(value)
    }

    /// An instruction's own read.
    #[inline(always)]
    pub fn read<T: ByteValued>(&mut self, linear: Linear) -> Result<T> {
        self.read_as(linear, false)
    }

    /// The read of a read-modify-write, which faults as a write.
    #[inline(always)]
    pub fn read_for_write<T: ByteValued>(&mut self, linear: Linear) -> Result<T> {
        self.read_as(linear, true)
    }

    /// An instruction's own write.
    #[inline(always)]
    pub fn write<T: ByteValued>(&mut self, linear: Linear, value: T) -> Result {
        if let Some(host) = self.fast_pointer::<T>(linear, true, self.arch.privilege()) {
            // SAFETY: the TLB holds only pages of mapped RAM, and the access lies in one of them.
            unsafe { host.write_unaligned(value) };
            return Ok(());
        }
        self.write_bytes(linear, value.as_slice())
    }

    /// Translates an access of at most a page. The second piece is often empty.
    fn pieces(
        &mut self,
        linear: Linear,
        size: usize,
        write: bool,
        privilege: Privilege,
    ) -> Result<[Piece; 2]> {
        let split = size.min(linear.left_in_page());
        let first = self.data_address(linear, write, privilege)?;
        let second = if split < size {
            let next = linear + split as u64;
            let next = if self.arch.long_mode() { next } else { next.wrapped_to_32_bits() };
            self.data_address(next, write, privilege)?
        } else {
            first
        };
        Ok([
            Piece { physical: first, bytes: 0..split },
            Piece { physical: second, bytes: split..size },
        ])
    }

    /// Faults if a write would.
    pub fn probe_write(&mut self, linear: Linear, size: usize) -> Result {
        self.pieces(linear, size, true, self.arch.privilege()).map(drop)
    }

    /// Does all that a write would, but for changing memory.
    pub fn suppressed_write(&mut self, linear: Linear, size: usize) -> Result {
        let [first, _] = self.pieces(linear, size, true, self.arch.privilege())?;
        self.observe(linear, first.physical, size, AccessKind::Store)
    }

    pub fn read_bytes(&mut self, linear: Linear, bytes: &mut [u8]) -> Result {
        self.read_slowly(linear, bytes, false)
    }

    #[inline(never)]
    fn read_slowly(&mut self, linear: Linear, bytes: &mut [u8], will_write: bool) -> Result {
        let pieces = self.pieces(linear, bytes.len(), will_write, self.arch.privilege())?;
        self.observe(linear, pieces[0].physical, bytes.len(), AccessKind::Load)?;
        for piece in pieces.into_iter().filter(|piece| !piece.bytes.is_empty()) {
            if self.ram.host_address(piece.physical).is_some() {
                self.ram.read(piece.physical, &mut bytes[piece.bytes]);
                continue;
            }
            for (address, part) in piece.device_accesses() {
                let size = part.len();
                let value = self.ask_value(Request::MmioRead { address, size: size as u8 })?;
                bytes[part].copy_from_slice(&value.to_le_bytes()[..size]);
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub fn write_bytes(&mut self, linear: Linear, bytes: &[u8]) -> Result {
        let pieces = self.pieces(linear, bytes.len(), true, self.arch.privilege())?;
        self.observe(linear, pieces[0].physical, bytes.len(), AccessKind::Store)?;
        let pieces = || pieces.iter().filter(|piece| !piece.bytes.is_empty());
        for piece in pieces() {
            if self.ram.host_address(piece.physical).is_some() {
                let code = self.ram.holds_code(piece.physical, piece.bytes.len());
                require(self.run.stepping || !code, Fault::Retry)?;
                continue;
            }
            for (address, part) in piece.device_accesses() {
                let mut value = [0; 8];
                value[..part.len()].copy_from_slice(&bytes[part.clone()]);
                let (size, value) = (part.len() as u8, u64::from_le_bytes(value));
                self.ask(Request::MmioWrite { address, size, value })?;
            }
        }
        for piece in pieces() {
            self.ram.write(piece.physical, &bytes[piece.bytes.clone()]);
        }
        Ok(())
    }

    /// Applies alignment checking, data breakpoints and tracing to an instruction's access.
    #[inline(always)]
    fn observe(
        &mut self,
        linear: Linear,
        physical: Physical,
        size: usize,
        kind: AccessKind,
    ) -> Result {
        if self.run.checks_accesses {
            // Operands of 16 bytes and more have alignment rules of their own.
            let alignment = match size {
                2 | 4 | 8 => size as u64,
                10 => 8,
                _ => 1,
            };
            let misaligned = !linear.0.is_multiple_of(alignment);
            require(!(misaligned && self.checks_alignment()), Fault::AlignmentCheck)?;
            self.trace_access(linear, physical, kind);
        }
        let hits = self.data_breakpoints(linear, size as u64, kind == AccessKind::Store);
        require(hits == Dr6::NONE || self.run.stepping, Fault::Retry)?;
        // APM 2, 15.17.
        self.arch.sys.pending_debug |= hits.when(!self.arch.sys.nested.gif_clear);
        self.watch(linear, size, kind == AccessKind::Store)
    }

    pub fn trace_access(&mut self, linear: Linear, physical: Physical, kind: AccessKind) {
        if self.run.limits.trace_accesses {
            let first = self.flight.accessed & 1 << kind as u8 == 0;
            self.flight.accessed |= 1 << kind as u8;
            let user = self.arch.privilege().is_user();
            self.records.trace.accesses.push(Access {
                linear,
                physical,
                kind,
                user,
                first,
                last: false,
            });
        }
    }

    /// The processor's own read, of a descriptor table for instance. It has supervisor rights, is
    /// not observed and reaches no device.
    #[inline]
    pub fn read_system<T: ByteValued>(&mut self, linear: Linear) -> Result<T> {
        if let Some(host) = self.fast_pointer::<T>(linear, false, Privilege::Kernel) {
            // SAFETY: the TLB holds only pages of mapped RAM, and the access lies in one of them.
            return Ok(unsafe { host.read_unaligned() });
        }
        let mut value = T::zeroed();
        for piece in self.pieces(linear, size_of::<T>(), false, Privilege::Kernel)? {
            self.ram.read(piece.physical, &mut value.as_mut_slice()[piece.bytes]);
        }
        Ok(value)
    }

    /// The processor's own write, with the rights of `privilege`.
    pub fn write_system(&mut self, linear: Linear, bytes: &[u8], privilege: Privilege) -> Result {
        for piece in self.pieces(linear, bytes.len(), true, privilege)? {
            self.ram.write(piece.physical, &bytes[piece.bytes]);
        }
        self.run.debugger.note_access(linear, bytes.len(), true);
        Ok(())
    }

    /// Calls `each` with the physical address and the part of `size` bytes in each page, as long
    /// as that is RAM which ring 0 may reach.
    pub fn for_each_ram_page(
        &mut self,
        linear: Linear,
        size: usize,
        intent: Intent,
        mut each: impl FnMut(&mut Self, Physical, Range<usize>),
    ) -> Option<()> {
        self.flight.exit = None;
        let mut done = 0;
        while done < size {
            let at = Linear(linear.0.checked_add(done as u64)?);
            let physical = self.physical_address(at, intent, Privilege::Kernel).ok()?;
            self.ram.host_address(physical)?;
            let end = size.min(done + at.left_in_page());
            each(self, physical, done..end);
            done = end;
        }
        Some(())
    }
}
