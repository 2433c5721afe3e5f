//! The memory for host code: one file mapped twice, once to write and once to execute.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

/// The bound on translated code.
const SIZE: usize = 48 << 20;
/// More than the largest region needs.
const MARGIN: usize = 64 << 10;
/// The writable view gives its pages back in steps of this, so that they are resident only once.
const RELEASE_STEP: usize = 1 << 20;
/// Regions start on such a boundary, as the constants in them need.
pub(super) const ALIGNMENT: usize = 16;

pub(super) struct Arena {
    writable: MmapRegion,
    executable: MmapRegion,
    next: usize,
}

impl Arena {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"softcpu".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(SIZE as u64)?;
        let file = FileOffset::new(file, 0);
        let map = |right| {
            MmapRegion::build(Some(file.clone()), SIZE, libc::PROT_READ | right, libc::MAP_SHARED)
                .map_err(io::Error::other)
        };
        Ok(Self { writable: map(libc::PROT_WRITE)?, executable: map(libc::PROT_EXEC)?, next: 0 })
    }

    /// The offset at which the next code will lie.
    pub fn next(&self) -> usize {
        self.next
    }

    pub fn is_full(&self) -> bool {
        self.next + MARGIN > SIZE
    }

    pub fn truncate(&mut self, size: usize) {
        self.next = size;
    }

    pub fn address(&self, offset: usize) -> usize {
        self.executable.as_ptr().expose_provenance() + offset
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let view = self.writable.as_volatile_slice();
        view.write_slice(bytes, offset).expect("a region fits in the margin");
    }

    pub fn append(&mut self, code: &[u8]) {
        let start = self.next;
        self.write(start, code);
        self.next = (start + code.len()).next_multiple_of(ALIGNMENT);
        if start / RELEASE_STEP != self.next / RELEASE_STEP {
            // SAFETY: the range is our own shared mapping, so its contents stay in the file.
            unsafe { libc::madvise(self.writable.as_ptr().cast(), SIZE, libc::MADV_DONTNEED) };
        }
    }

    /// Makes the jump that ends at `site` go to `target`.
    pub fn patch_jump(&mut self, site: usize, target: usize) {
        let displacement = (target.wrapping_sub(site) as u32).to_le_bytes();
        let now = self.executable.as_volatile_slice().read_obj::<[u8; 4]>(site - 4);
        // Writing near running code stalls the host, even with the same bytes.
        if now.ok() != Some(displacement) {
            self.write(site - 4, &displacement);
        }
    }
}
