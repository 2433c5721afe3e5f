//! The guest's RAM, and the map that tells the guest where it is.

use std::fs::File;
use std::ops::Range;
use std::{fmt, io};

use rustix::mm::{MapFlags, ProtFlags, mmap};
use vm_memory::mmap::FromRangesError;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::dma::Dma;
use crate::layout::{DEVICE_HOLE, FIRMWARE, GIB, MIB, PCI_ECAM};

pub const MIN_SIZE: u64 = 2 * MIB;
/// Half of what the CPU's 40 address bits reach.
pub const MAX_SIZE: u64 = 512 * GIB;

#[derive(Debug, thiserror::Error)]
#[error("the host cannot provide {size} of memory ({source}); lower --memory")]
pub struct Error {
    size: Size,
    source: FromRangesError,
}

/// The types of an E820 or Multiboot memory map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Usable = 1,
    Reserved = 2,
}

/// Starts as zeros. The host pays only for what is touched.
pub struct Ram {
    memory: GuestMemoryMmap,
    dma: Dma,
    size: u64,
}

impl Ram {
    /// `size` is whole pages, and at least [`MIN_SIZE`].
    pub fn new(size: u64) -> Result<Self, Error> {
        let ranges: Vec<_> = banks(size)
            .map(|bank| (GuestAddress(bank.start), (bank.end - bank.start) as usize))
            .collect();
        let memory = GuestMemoryMmap::from_ranges(&ranges)
            .map_err(|source| Error { size: Size(size), source })?;
        for region in memory.iter() {
            // SAFETY: the range is a mapping of ours, and the advice changes none of its bytes.
            // A host without huge pages refuses it, and is only slower.
            unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE) };
        }
        Ok(Self { dma: Dma::new(&memory), memory, size })
    }

    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    pub fn dma(&self) -> &Dma {
        &self.dma
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where the RAM that starts at address zero ends.
    pub fn low_end(&self) -> u64 {
        self.size.min(DEVICE_HOLE.start)
    }

    /// Writes to an address that the caller knows to be RAM.
    pub fn put(&self, address: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.memory.write_slice(bytes, GuestAddress(address)).expect("the range is RAM");
        }
    }

    /// The addresses that are RAM.
    pub fn banks(&self) -> impl Iterator<Item = Range<u64>> {
        banks(self.size)
    }

    /// Makes whole pages of one bank a private copy of part of `file`, which is read as they are
    /// touched. After a failure the range may be unmapped, and the RAM must not be used.
    pub fn map_file(&self, range: Range<u64>, file: &File, offset: u64) -> io::Result<()> {
        let length = range.end.saturating_sub(range.start) as usize;
        let pages =
            self.memory.get_slice(GuestAddress(range.start), length).map_err(io::Error::other)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range lies in our own mapping, which is only ever accessed as volatile bytes.
        unsafe {
            mmap(pages.ptr_guard_mut().as_ptr().cast(), length, rights, flags, file, offset)
        }?;
        Ok(())
    }

    pub fn map(&self) -> impl Iterator<Item = (Range<u64>, Kind)> {
        let first_mib = [(0..FIRMWARE.start, Kind::Usable), (FIRMWARE, Kind::Reserved)];
        let rest = banks(self.size).map(|bank| bank.start.max(FIRMWARE.end)..bank.end);
        let usable = rest.map(|range| (range, Kind::Usable));
        first_mib.into_iter().chain(usable).chain([(PCI_ECAM, Kind::Reserved)])
    }
}

fn banks(size: u64) -> impl Iterator<Item = Range<u64>> {
    let low = size.min(DEVICE_HOLE.start);
    [0..low, DEVICE_HOLE.end..DEVICE_HOLE.end + (size - low)].into_iter().filter(|b| !b.is_empty())
}

/// A number of bytes, shown as `--memory` takes it and rounded up.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(GIB) {
            write!(f, "{} GiB", self.0 / GIB)
        } else {
            write!(f, "{} MiB", self.0.div_ceil(MIB))
        }
    }
}
