//! Physical memory, which a test gets until it ends, and four-level page tables.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cpu;

pub const PAGE_SIZE: u64 = 0x1000;
pub const STACK_SIZE: u64 = 0x8000;

pub const PRESENT: u64 = 1 << 0;
pub const WRITABLE: u64 = 1 << 1;
pub const USER: u64 = 1 << 2;
pub const ACCESSED: u64 = 1 << 5;
pub const DIRTY: u64 = 1 << 6;
pub const LARGE: u64 = 1 << 7;
pub const GLOBAL: u64 = 1 << 8;
pub const NO_EXECUTE: u64 = 1 << 63;
/// The flags that allow every access.
pub const OPEN: u64 = PRESENT | WRITABLE | USER;
const ADDRESS_BITS: u64 = 0x000F_FFFF_FFFF_F000;

const UPPER_MEMORY_START: u64 = 1 << 20;
/// The linear addresses under one PML4 entry.
const REGION_SIZE: u64 = 1 << 39;

static NEXT_FREE: AtomicU64 = AtomicU64::new(0);
static END: AtomicU64 = AtomicU64::new(0);
static NEXT_REGION: AtomicU64 = AtomicU64::new(REGION_SIZE);

unsafe extern "C" {
    static image_end: u8;
}

pub(crate) fn init(upper_memory_size: u64, command_line: u64) {
    // A loader may put the command line just above the image.
    let used = (&raw const image_end as u64).max(command_line + PAGE_SIZE);
    NEXT_FREE.store(used.next_multiple_of(PAGE_SIZE), Relaxed);
    END.store(UPPER_MEMORY_START + upper_memory_size, Relaxed);
}

/// Runs `test`, and takes back the pages and regions that it got.
pub(crate) fn scoped(test: fn()) {
    let (free, region) = (NEXT_FREE.load(Relaxed), NEXT_REGION.load(Relaxed));
    test();
    NEXT_FREE.store(free, Relaxed);
    let used_regions = region..NEXT_REGION.swap(region, Relaxed);
    used_regions
        .step_by(REGION_SIZE as usize)
        .for_each(|start| write(entry(start, Level::Pml4), 0u64));
    cpu::set_cr3(cpu::cr3());
}

/// The address, both physical and linear, of `pages` pages that hold anything.
pub fn reserve(pages: u64) -> u64 {
    let size = pages * PAGE_SIZE;
    let start = NEXT_FREE.fetch_add(size, Relaxed);
    assert!(start + size <= END.load(Relaxed), "out of memory: raise --memory");
    start
}

/// The address, both physical and linear, of `pages` zeroed pages.
pub fn allocate(pages: u64) -> u64 {
    let start = reserve(pages);
    // SAFETY: the pages are mapped RAM that nothing else uses.
    unsafe { (start as *mut u8).write_bytes(0, (pages * PAGE_SIZE) as usize) };
    start
}

/// The top of a new stack.
pub fn allocate_stack() -> u64 {
    reserve(STACK_SIZE / PAGE_SIZE) + STACK_SIZE
}

/// The start of 512 GiB of linear addresses that share no page table with any others.
pub fn unmapped_region() -> u64 {
    NEXT_REGION.fetch_add(REGION_SIZE, Relaxed)
}

/// Reads memory that a snippet, a device or the PMU may have written.
pub fn read<T: Copy>(address: u64) -> T {
    // SAFETY: tests name memory of their own, and read it as plain integers.
    unsafe { (address as *const Unaligned<T>).read_volatile().0 }
}

pub fn write<T: Copy>(address: u64, value: T) {
    // SAFETY: tests name memory of their own.
    unsafe { (address as *mut Unaligned<T>).write_volatile(Unaligned(value)) }
}

#[repr(C, packed)]
struct Unaligned<T>(T);

/// A level of the paging hierarchy, as the lowest bit of the linear address that indexes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Pml4 = 39,
    Pdpt = 30,
    Directory = 21,
    Table = 12,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::Pml4, Self::Pdpt, Self::Directory, Self::Table];

    fn entry_in(self, table: u64, linear: u64) -> u64 {
        (table & ADDRESS_BITS) + 8 * (linear >> self as u32 & 0x1FF)
    }
}

/// The address of the entry for `linear` at `level`. Missing tables above it are made, [`OPEN`].
pub fn entry(linear: u64, level: Level) -> u64 {
    let mut table = cpu::cr3();
    for upper in Level::ALL.into_iter().take_while(|&upper| upper != level) {
        let entry = upper.entry_in(table, linear);
        if read::<u64>(entry) == 0 {
            write(entry, allocate(1) | OPEN);
        }
        table = read(entry);
    }
    level.entry_in(table, linear)
}

/// Sets the entry for the 4 KiB page at `linear` to a physical address and flags.
pub fn map(linear: u64, page_table_entry: u64) {
    write(entry(linear, Level::Table), page_table_entry);
    cpu::invlpg(linear);
}
