//! Where packets go: the regions that a table of physical addresses (ToPA) lists, or a single range.

use bitfield_struct::bitfield;

use super::registers::Control;
use crate::activity::Records;
use crate::cpu::{Guest, Unmapped};

const SMALLEST_REGION: u64 = 4096;
/// The low bits of IA32_RTIT_OUTPUT_MASK_PTRS, which are always set.
const LOWER_MASK_BITS: u32 = 7;
const LOWER_MASK: u32 = (1 << LOWER_MASK_BITS) - 1;

/// The most entries that are read to find how much room there is.
const LONGEST_RING: usize = 1 << 14;
/// Once over half of a ring is unread, a byte stalls the CPU for so many ticks divided by the room.
/// Each halving of the room then takes 14 ms at 3 GHz, which is a few of Linux's scheduler ticks.
const PATIENCE: u64 = 60_000_000;
/// But for no more than this, by whether ring 0 is traced. It must get through its tick in time.
const LONGEST_STALL: [u64; 2] = [1 << 14, 1 << 8];

/// Why tracing has stopped by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Failure {
    #[error("its buffer is full")]
    Stop,
    #[error("its table or its output registers are malformed")]
    Malformed,
    #[error("its table or its buffer is not in RAM")]
    NotRam,
}

#[bitfield(u64)]
struct Entry {
    end: bool,
    __: bool,
    interrupt: bool,
    __: bool,
    stop: bool,
    __: bool,
    #[bits(4)]
    size: u8,
    #[bits(2)]
    __: u8,
    #[bits(40)]
    page: u64,
    #[bits(12)]
    __: u16,
}

impl Entry {
    const BITS: u64 = 0xF_FFFF_FFFF_F3D5;
}

#[derive(Clone, Copy, Debug)]
struct Region {
    base: u64,
    size: u64,
    interrupt: bool,
    stop: bool,
}

/// A table and the number of an entry, or else a range and its mask less the low bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Place {
    base: u64,
    index: u32,
}

impl Place {
    /// The region here, after following any link to another table.
    fn entry(&mut self, guest: &mut impl Guest) -> Result<Region, Failure> {
        let mut bytes = [0; 8];
        let address = self.base + 8 * u64::from(self.index);
        guest.read_physical(address, &mut bytes).map_err(|Unmapped| Failure::NotRam)?;
        let entry = Entry::from_bits(u64::from_le_bytes(bytes));
        let (base, size) = (entry.page() * SMALLEST_REGION, SMALLEST_REGION << entry.size());
        let (interrupt, stop) = (entry.interrupt(), entry.stop());
        let is_legal =
            entry.into_bits() & !Entry::BITS == 0 && self.base.is_multiple_of(SMALLEST_REGION);
        match entry.end() {
            false if is_legal && base.is_multiple_of(size) => {
                Ok(Region { base, size, interrupt, stop })
            }
            true if is_legal && self.index != 0 && !interrupt && !stop => {
                *self = Self { base, index: 0 };
                self.entry(guest)
            }
            _ => Err(Failure::Malformed),
        }
    }

    fn next_entry(&mut self, guest: &mut impl Guest) -> Result<Region, Failure> {
        self.index = (self.index + 1) % (1 << (u32::BITS - LOWER_MASK_BITS));
        self.entry(guest)
    }

    fn mask(self) -> u32 {
        self.index << LOWER_MASK_BITS | LOWER_MASK
    }

    fn range(self) -> Result<Region, Failure> {
        let size = u64::from(self.mask()) + 1;
        let is_legal = size.is_power_of_two() && self.base.is_multiple_of(size);
        is_legal
            .then_some(Region { base: self.base, size, interrupt: false, stop: false })
            .ok_or(Failure::Malformed)
    }
}

/// A ring of regions that something reads while it is written, as Linux's is: the region ahead of
/// the unread data stops and interrupts.
#[derive(Clone, Copy, Debug)]
struct Ring {
    size: u64,
    /// The bytes up to that stop.
    room: u64,
}

#[derive(Clone, Debug)]
pub struct Output {
    place: Place,
    offset: u64,
    /// As it was when tracing began.
    control: Control,
    region: Result<Region, Failure>,
    ring: Option<Ring>,
    /// Ticks that the CPU has yet to be told of.
    pub stall: u64,
}

impl Default for Output {
    fn default() -> Self {
        let (place, control) = Default::default();
        Self { place, offset: 0, control, region: Err(Failure::Malformed), ring: None, stall: 0 }
    }
}

impl Output {
    pub fn base(&self) -> u64 {
        self.place.base
    }

    pub fn set_base(&mut self, value: u64) {
        self.place.base = value;
    }

    pub fn mask_and_offset(&self) -> u64 {
        self.offset << 32 | u64::from(self.place.mask())
    }

    pub fn set_mask_and_offset(&mut self, value: u64) {
        (self.place.index, self.offset) = (value as u32 >> LOWER_MASK_BITS, value >> 32);
    }

    /// Tracing begins.
    pub fn open(&mut self, control: Control, guest: &mut impl Guest) {
        self.control = control;
        self.region = if control.topa() { self.place.entry(guest) } else { self.place.range() };
        self.ring = if control.topa() { self.survey(guest) } else { None };
    }

    fn survey(&self, guest: &mut impl Guest) -> Option<Ring> {
        let (mut place, mut region) = (self.place, self.region.ok()?);
        let (mut size, mut room) = (0, None);
        for _ in 0..LONGEST_RING {
            size += region.size;
            if region.stop && room.is_none() {
                room = Some(size.checked_sub(self.offset).filter(|_| region.interrupt)?);
            }
            region = place.next_entry(guest).ok()?;
            if place == self.place {
                return room.map(|room| Ring { size, room });
            }
        }
        None
    }

    /// So many bytes are sure to fit before a region that interrupts or stops is full.
    pub fn room(&self) -> u64 {
        self.region.map_or(0, |region| {
            let beyond = if region.interrupt || region.stop { 0 } else { SMALLEST_REGION };
            region.size.saturating_sub(self.offset) + beyond
        })
    }

    /// Writes as much as it can, and adds what became of each byte to `tally`.
    pub fn write(
        &mut self,
        bytes: &[u8],
        guest: &mut impl Guest,
        tally: &mut Records,
    ) -> Result<(), Failure> {
        let mut rest = bytes;
        let result = self.write_regions(&mut rest, guest, &mut tally.reached_threshold);
        let written = (bytes.len() - rest.len()) as u64;
        tally.written += written;
        tally.lost += rest.len() as u64;
        if let Some(Ring { size, room }) = &mut self.ring {
            *room = room.saturating_sub(written);
            if *room < *size / 2 {
                let longest = LONGEST_STALL[usize::from(self.control.os())];
                self.stall += written * (PATIENCE / (*room).max(1)).min(longest);
            }
        }
        result
    }

    fn write_regions(
        &mut self,
        rest: &mut &[u8],
        guest: &mut impl Guest,
        interrupt: &mut bool,
    ) -> Result<(), Failure> {
        while !rest.is_empty() {
            let region = self.region?;
            let room = region.size.checked_sub(self.offset).filter(|&room| room != 0);
            let (part, after) =
                rest.split_at(room.ok_or(Failure::Malformed)?.min(rest.len() as u64) as usize);
            guest
                .write_physical(region.base + self.offset, part)
                .map_err(|Unmapped| Failure::NotRam)?;
            (self.offset, *rest) = (self.offset + part.len() as u64, after);
            if self.offset == region.size {
                *interrupt |= region.interrupt;
                if region.stop {
                    return Err(Failure::Stop);
                }
                self.offset = 0;
                if self.control.topa() {
                    self.region = self.place.next_entry(guest);
                }
            }
        }
        Ok(())
    }
}
