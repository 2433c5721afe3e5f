//! Guest RAM, and which parts of it the block cache has decoded.

use std::ops::Range;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use x86::{PAGE_OFFSET, PAGE_SIZE, Physical};

use super::LINE_SIZE;

struct Region {
    /// Whole pages only.
    physical: Range<Physical>,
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
    pub stale_pages: Vec<Physical>,
}

impl Ram {
    pub fn new(memory: GuestMemoryMmap) -> Self {
        let regions: Vec<_> = memory
            .iter()
            .map(|region| {
                let start = Physical(region.start_addr().0);
                assert_eq!(start.page_offset(), 0, "a RAM region starts on a page boundary");
                let physical = start..start + (region.len() & !PAGE_OFFSET);
                Region { physical, host: region.as_ptr().expose_provenance() }
            })
            .collect();
        let end = regions.iter().map(|region| region.physical.end.0).max().unwrap_or(0);
        let code_lines = vec![0; (end / PAGE_SIZE) as usize];
        Self { _memory: memory, regions, code_lines, stale_pages: Vec::new() }
    }

    /// Where RAM has `physical` in the host. The rest of its page follows.
    #[inline]
    pub fn host_address(&self, physical: Physical) -> Option<usize> {
        let region = self.regions.iter().find(|region| region.physical.contains(&physical))?;
        Some(region.host + (physical - region.physical.start) as usize)
    }

    #[inline(always)]
    fn pointer(&self, physical: Physical, length: usize) -> Option<*mut u8> {
        assert!(length <= physical.left_in_page());
        self.host_address(physical).map(std::ptr::with_exposed_provenance_mut)
    }

    /// Reads within one page. What is not RAM reads as all ones.
    #[inline(always)]
    pub fn read(&self, physical: Physical, bytes: &mut [u8]) {
        match self.pointer(physical, bytes.len()) {
            // SAFETY: the range lies in one page of a mapped region.
            Some(host) => unsafe { host.copy_to(bytes.as_mut_ptr(), bytes.len()) },
            None => bytes.fill(0xFF),
        }
    }

    /// Writes within one page, if it is RAM.
    #[inline(always)]
    pub fn write(&mut self, physical: Physical, bytes: &[u8]) {
        if let Some(host) = self.pointer(physical, bytes.len()) {
            if self.holds_code(physical, bytes.len()) {
                self.forget_code(physical.page());
            }
            // SAFETY: the range lies in one page of a mapped region.
            unsafe { host.copy_from(bytes.as_ptr(), bytes.len()) };
        }
    }

    fn lines(physical: Physical, length: usize) -> u64 {
        let offset = physical.page_offset();
        let last = (offset + length.max(1) as u64 - 1) / LINE_SIZE;
        u64::MAX << (offset / LINE_SIZE) & u64::MAX >> (63 - last)
    }

    /// Whether decoded code shares a line with this part of one page.
    #[inline]
    pub fn holds_code(&self, physical: Physical, length: usize) -> bool {
        let lines = self.code_lines.get((physical.0 / PAGE_SIZE) as usize);
        lines.is_some_and(|&lines| lines != 0 && lines & Self::lines(physical, length) != 0)
    }

    pub fn is_code_page(&self, physical: Physical) -> bool {
        self.holds_code(physical.page(), PAGE_SIZE as usize)
    }

    /// Notes that this part of one page of RAM has been decoded.
    pub fn mark_code(&mut self, physical: Physical, length: usize) {
        self.code_lines[(physical.0 / PAGE_SIZE) as usize] |= Self::lines(physical, length);
    }

    pub fn forget_code(&mut self, page: Physical) {
        if self.is_code_page(page) {
            self.code_lines[(page.0 / PAGE_SIZE) as usize] = 0;
            self.stale_pages.push(page);
        }
    }
}
