//! The memory for host code: one file mapped twice, once to write and once to execute.

use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

/// Code that seldom runs, and data, are kept out of the cache lines and pages of the rest.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Hot,
    Cold,
    Constants,
}

/// Where each part starts and the last ends, which is the bound on translated code.
const BOUNDS: [usize; 4] = [0, 96 << 20, 192 << 20, 198 << 20];
const SIZE: usize = BOUNDS[3];
/// More than the largest region needs in any part.
const MARGIN: usize = 512 << 10;
/// The writable view gives its pages back in steps of this, so that they are resident only once.
const RELEASE_STEP: usize = 1 << 20;
const ALIGNMENT: usize = 16;

pub(super) struct Arena {
    writable: MmapRegion,
    executable: MmapRegion,
    next: [usize; 3],
}

impl Arena {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("softcpu", MemfdFlags::CLOEXEC)?);
        file.set_len(SIZE as u64)?;
        let file = FileOffset::new(file, 0);
        let map = |right| {
            MmapRegion::build(Some(file.clone()), SIZE, libc::PROT_READ | right, libc::MAP_SHARED)
                .map_err(io::Error::other)
        };
        let (writable, executable) = (map(libc::PROT_WRITE)?, map(libc::PROT_EXEC)?);
        Ok(Self { writable, executable, next: std::array::from_fn(|part| BOUNDS[part]) })
    }

    /// The offset at which the next bytes will lie.
    pub fn next(&self, part: Part) -> usize {
        self.next[part as usize]
    }

    /// Whether so many of the largest regions would fit.
    pub fn has_room_for(&self, regions: usize) -> bool {
        self.next.iter().zip(&BOUNDS[1..]).all(|(next, &end)| next + regions * MARGIN <= end)
    }

    pub fn clear(&mut self) {
        self.next = std::array::from_fn(|part| BOUNDS[part]);
    }

    pub fn address(&self, offset: usize) -> usize {
        self.executable.as_ptr().expose_provenance() + offset
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let view = self.writable.as_volatile_slice();
        view.write_slice(bytes, offset).expect("the offset is within the arena");
    }

    /// Returns the offset of the bytes, which is a multiple of 16.
    pub fn append(&mut self, part: Part, bytes: &[u8]) -> usize {
        let start = self.next(part);
        let end = (start + bytes.len()).next_multiple_of(ALIGNMENT);
        assert!(end <= BOUNDS[part as usize + 1], "a region fits in the margin");
        self.write(start, bytes);
        self.next[part as usize] = end;
        if start / RELEASE_STEP != end / RELEASE_STEP {
            // SAFETY: the range is our own shared mapping, so its contents stay in the file.
            unsafe { libc::madvise(self.writable.as_ptr().cast(), SIZE, libc::MADV_DONTNEED) };
        }
        start
    }

    #[inline(always)]
    pub fn read<const N: usize>(&self, offset: usize) -> [u8; N] {
        assert!(offset <= SIZE - N);
        // SAFETY: the bytes are within the mapping, and only this thread writes to its file.
        unsafe { self.executable.as_ptr().add(offset).cast::<[u8; N]>().read() }
    }

    /// Makes the jump or call that ends at `site` go to `target`.
    pub fn patch_jump(&mut self, site: usize, target: usize) {
        self.write(site - 4, &(target.wrapping_sub(site) as u32).to_le_bytes());
    }
}
