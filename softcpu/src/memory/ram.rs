//! Guest RAM, and which parts of it the block cache has decoded.

use std::ops::Range;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::{LINE_SIZE, PAGE_OFFSET, PAGE_SIZE};

struct Region {
    /// Whole pages only.
    physical: Range<u64>,
    host: usize,
}

#[derive(Default)]
pub(crate) struct Ram {
    /// Keeps the regions mapped.
    _memory: GuestMemoryMmap,
    regions: Vec<Region>,
    /// For each page, a bit for each line that holds decoded code.
    code_lines: Vec<u64>,
    /// The pages whose decoded code has been overwritten, for the block cache to drop.
    pub stale_pages: Vec<u64>,
}

impl Ram {
    pub fn new(memory: GuestMemoryMmap) -> Self {
        let regions: Vec<_> = memory
            .iter()
            .map(|region| {
                let start = region.start_addr().0;
                assert_eq!(start & PAGE_OFFSET, 0, "a RAM region starts on a page boundary");
                let physical = start..start + (region.len() & !PAGE_OFFSET);
                Region { physical, host: region.as_ptr().expose_provenance() }
            })
            .collect();
        let end = regions.iter().map(|region| region.physical.end).max().unwrap_or(0);
        let code_lines = vec![0; (end / PAGE_SIZE) as usize];
        Self { _memory: memory, regions, code_lines, stale_pages: Vec::new() }
    }

    /// Where RAM has `physical` in the host. The rest of its page follows.
    #[inline]
    pub fn host_address(&self, physical: u64) -> Option<usize> {
        let region = self.regions.iter().find(|region| region.physical.contains(&physical))?;
        Some(region.host + (physical - region.physical.start) as usize)
    }

    #[inline(always)]
    fn pointer(&self, physical: u64, length: usize) -> Option<*mut u8> {
        assert!((physical & PAGE_OFFSET) as usize + length <= PAGE_SIZE as usize);
        self.host_address(physical).map(std::ptr::with_exposed_provenance_mut)
    }

    /// Reads within one page. What is not RAM reads as all ones.
    #[inline(always)]
    pub fn read(&self, physical: u64, bytes: &mut [u8]) {
        match self.pointer(physical, bytes.len()) {
            // SAFETY: the range lies in one page of a mapped region.
            Some(host) => unsafe { host.copy_to(bytes.as_mut_ptr(), bytes.len()) },
            None => bytes.fill(0xFF),
        }
    }

    /// Writes within one page, if it is RAM.
    #[inline(always)]
    pub fn write(&mut self, physical: u64, bytes: &[u8]) {
        if let Some(host) = self.pointer(physical, bytes.len()) {
            if self.holds_code(physical, bytes.len()) {
                self.forget_code(physical & !PAGE_OFFSET);
            }
            // SAFETY: the range lies in one page of a mapped region.
            unsafe { host.copy_from(bytes.as_ptr(), bytes.len()) };
        }
    }

    fn lines(physical: u64, length: usize) -> u64 {
        let offset = physical & PAGE_OFFSET;
        let last = (offset + length.max(1) as u64 - 1) / LINE_SIZE;
        u64::MAX << (offset / LINE_SIZE) & u64::MAX >> (63 - last)
    }

    /// Whether decoded code shares a line with this part of one page.
    #[inline]
    pub fn holds_code(&self, physical: u64, length: usize) -> bool {
        let lines = self.code_lines.get((physical / PAGE_SIZE) as usize);
        lines.is_some_and(|&lines| lines != 0 && lines & Self::lines(physical, length) != 0)
    }

    pub fn is_code_page(&self, physical: u64) -> bool {
        self.holds_code(physical & !PAGE_OFFSET, PAGE_SIZE as usize)
    }

    /// Notes that this part of one page of RAM has been decoded.
    pub fn mark_code(&mut self, physical: u64, length: usize) {
        self.code_lines[(physical / PAGE_SIZE) as usize] |= Self::lines(physical, length);
    }

    pub fn forget_code(&mut self, page: u64) {
        if self.is_code_page(page) {
            self.code_lines[(page / PAGE_SIZE) as usize] = 0;
            self.stale_pages.push(page);
        }
    }
}
