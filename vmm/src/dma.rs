//! The devices' handle to guest RAM. It notes each write, so that the software CPU can drop the code
//! that it decoded from there.

use std::fmt;
use std::mem;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};

use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

/// Past this many, written ranges are merged into one that covers them all.
const MAX_RANGES: usize = 1 << 16;

type Ranges = Arc<Mutex<Vec<Range<u64>>>>;

/// A part of [`Dma`]'s memory, whose writes are noted too.
pub type Slice<'a> = vm_memory::VolatileSlice<'a, RefSlice<'a, WriteLog>>;

#[derive(Clone)]
pub struct Dma {
    memory: GuestMemoryMmap<WriteLog>,
    written: Ranges,
}

impl Dma {
    pub fn new(ram: &GuestMemoryMmap) -> Self {
        let written = Ranges::default();
        let view = |region: &GuestRegionMmap| {
            let start = region.start_addr();
            let log = WriteLog { start: start.0, written: written.clone(), _owner: ram.clone() };
            let builder = MmapRegionBuilder::new_with_bitmap(region.size(), log);
            // SAFETY: the pointer and the size are those of a mapping that the log keeps alive.
            let mapping = unsafe { builder.with_raw_mmap_pointer(region.as_ptr()) }.build();
            GuestRegionMmap::new(mapping.expect("it is aligned"), start).expect("it fits")
        };
        let memory = GuestMemoryMmap::from_regions(ram.iter().map(view).collect());
        Self { memory: memory.expect("the regions are those of RAM"), written }
    }

    /// What any clone has written since the last call.
    pub fn take_written(&self) -> Vec<Range<u64>> {
        mem::take(&mut self.written.lock().unwrap())
    }
}

impl Deref for Dma {
    type Target = GuestMemoryMmap<WriteLog>;

    fn deref(&self) -> &Self::Target {
        &self.memory
    }
}

/// What vm-memory takes for one region's bitmap of dirty pages.
#[derive(Clone)]
pub struct WriteLog {
    start: u64,
    written: Ranges,
    _owner: GuestMemoryMmap,
}

impl<'a> WithBitmapSlice<'a> for WriteLog {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for WriteLog {
    fn mark_dirty(&self, offset: usize, length: usize) {
        let start = self.start + offset as u64;
        let mut range = start..start + length as u64;
        let mut written = self.written.lock().unwrap();
        if written.len() == MAX_RANGES {
            let cover = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
            range = written.drain(..).fold(range, cover);
        }
        written.push(range);
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let address = self.start + offset as u64;
        self.written.lock().unwrap().iter().any(|range| range.contains(&address))
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

impl fmt::Debug for WriteLog {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "writes from {:#x}", self.start)
    }
}
