//! Guest RAM, and which parts of it the block cache has decoded.

use std::ops::Range;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use x86::{PAGE_OFFSET, PAGE_SIZE, Physical};

use super::LINE_SIZE;
use crate::blocks::AddressMap;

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
    /// Whether each page is copied before it is first written.
    pub keeps_originals: bool,
    /// Those pages, each with its place in `original_bytes`.
    originals: AddressMap<Physical, usize>,
    original_bytes: Vec<[u8; PAGE_SIZE as usize]>,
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
        Self { _memory: memory, regions, code_lines, ..Self::default() }
    }

    /// Where RAM has `physical` in the host. The rest of its page follows.
    #[inline]
    pub fn host_address(&self, physical: Physical) -> Option<usize> {
        let region = self.regions.iter().find(|region| region.physical.contains(&physical))?;
        Some(region.host + (physical - region.physical.start) as usize)
    }

    /// The inverse of [`Self::host_address`].
    #[inline]
    pub fn physical_address(&self, host: usize) -> Option<Physical> {
        self.regions.iter().find_map(|Region { physical, host: start }| {
            let offset = host.wrapping_sub(*start) as u64;
            (offset < physical.end - physical.start).then(|| physical.start + offset)
        })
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

    /// Likewise.
    #[inline(always)]
    pub fn read_u64(&self, physical: Physical) -> u64 {
        let mut bytes = [0; 8];
        self.read(physical, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    /// Writes within one page, if it is RAM.
    #[inline(always)]
    pub fn write(&mut self, physical: Physical, bytes: &[u8]) {
        if let Some(host) = self.pointer(physical, bytes.len()) {
            self.will_write(physical);
            if self.holds_code(physical, bytes.len()) {
                self.forget_code(physical.page());
            }
            // SAFETY: the range lies in one page of a mapped region.
            unsafe { host.copy_from(bytes.as_ptr(), bytes.len()) };
        }
    }

    /// Call before giving out a host address in this page for writing.
    #[inline(always)]
    pub fn will_write(&mut self, physical: Physical) {
        if self.keeps_originals {
            self.keep_original(physical.page());
        }
    }

    #[cold]
    fn keep_original(&mut self, page: Physical) {
        if !self.originals.contains_key(&page) {
            let mut bytes = [0; PAGE_SIZE as usize];
            self.read(page, &mut bytes);
            self.originals.insert(page, self.original_bytes.len());
            self.original_bytes.push(bytes);
        }
    }

    /// No host address that was given out for writing may be used after this.
    pub fn keep_originals(&mut self) {
        self.keeps_originals = true;
    }

    pub fn drop_originals(&mut self) {
        self.keeps_originals = false;
        self.originals.clear();
        self.original_bytes.clear();
    }

    /// Writes only the lines that differ, so that code beside them stays decoded.
    pub fn restore_originals(&mut self) {
        self.keeps_originals = false;
        let bytes = std::mem::take(&mut self.original_bytes);
        for (page, place) in std::mem::take(&mut self.originals) {
            let lines = bytes[place].as_chunks::<{ LINE_SIZE as usize }>().0;
            for (original, at) in lines.iter().zip((0..).map(|line| page + line * LINE_SIZE)) {
                let mut line = [0; LINE_SIZE as usize];
                self.read(at, &mut line);
                if line != *original {
                    self.write(at, original);
                }
            }
        }
        self.original_bytes = bytes;
        self.drop_originals();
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
