//! A DS area and a buffer that are as awkward as the manual allows: at linear addresses that are
//! not their physical ones, closed to ring 3, and with the first record across two scattered pages.

use bare::cpu::write_msr;
use bare::memory::{self, PAGE_SIZE, PRESENT, WRITABLE};

const IA32_DS_AREA: u32 = 0x600;

/// Where each buffer's base, index, maximum and threshold are in the area.
pub const BTS_FIELDS: u64 = 0x00;
pub const PEBS_FIELDS: u64 = 0x20;
const RESET_VALUES: u64 = 0x40;

/// The bytes of a buffer before its first page boundary.
const OVERHANG: u64 = 16;

#[derive(Clone, Copy)]
pub struct Buffer {
    area: u64,
    fields: u64,
    base: u64,
    record_size: u64,
}

impl Buffer {
    /// Installs a new area, with one buffer. Its `capacity` and `threshold` are in records.
    pub fn install(fields: u64, record_size: u64, capacity: u64, threshold: u64) -> Self {
        let area = memory::unmapped_region();
        let base = area + 2 * PAGE_SIZE - OVERHANG;
        let at = |records| base + records * record_size;
        for page in (0..(at(capacity) - area).div_ceil(PAGE_SIZE)).rev() {
            memory::map(area + page * PAGE_SIZE, memory::allocate(1) | PRESENT | WRITABLE);
        }
        memory::write(area + fields, [base, base, at(capacity), at(threshold)]);
        write_msr(IA32_DS_AREA, area);
        Self { area, fields, base, record_size }
    }

    /// `slot` is a general counter's number, or 8 plus a fixed counter's.
    pub fn set_reset_value(self, slot: u64, value: i64) {
        memory::write(self.area + RESET_VALUES + 8 * slot, value);
    }

    /// Takes away the page in which the first record ends.
    pub fn unmap(self) {
        memory::map(self.base + OVERHANG, 0);
    }

    /// How far the index is past the base.
    pub fn bytes(self) -> u64 {
        memory::read::<u64>(self.area + self.fields + 8) - self.base
    }

    pub fn records(self) -> u64 {
        self.bytes() / self.record_size
    }

    /// The field that is `offset` bytes into a record.
    pub fn field(self, record: u64, offset: u64) -> u64 {
        memory::read(self.base + record * self.record_size + offset)
    }
}
