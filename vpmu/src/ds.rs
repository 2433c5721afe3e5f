//! The debug store: a management area in guest memory that describes the BTS and PEBS buffers.
//!
//! The guest edits the area with plain stores, so nothing read from it is kept. Its fields are
//! 64 bits wide in every mode, as CPUID's DTES64 promises.

pub mod bts;
pub mod pebs;

use std::fmt;

use crate::cpu::{Guest, Unmapped};

const FIELD: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    Bts,
    Pebs,
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bts => "BTS",
            Self::Pebs => "PEBS",
        })
    }
}

/// Why a record was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Loss {
    #[error("IA32_DS_AREA is 0, or does not point to writable guest memory")]
    NoArea,
    #[error("the buffer is not mapped to writable guest memory")]
    Unmapped,
    #[error("the buffer is full")]
    Full,
    #[error("the buffer's index is outside the buffer")]
    OutOfBounds,
}

/// Reads consecutive fields of the management area.
fn read_fields<const N: usize>(
    guest: &mut impl Guest,
    area: u64,
    offset: u64,
) -> Result<[u64; N], Loss> {
    if area == 0 {
        return Err(Loss::NoArea);
    }
    let mut fields = [[0; FIELD as usize]; N];
    let address = area.wrapping_add(offset);
    guest.read(address, fields.as_flattened_mut()).map_err(|Unmapped| Loss::NoArea)?;
    Ok(fields.map(u64::from_le_bytes))
}

/// One buffer's four fields of the management area.
#[derive(Clone, Copy, Debug)]
struct Descriptor {
    /// Where the fields themselves are.
    address: u64,
    base: u64,
    index: u64,
    maximum: u64,
    threshold: u64,
}

impl Descriptor {
    fn read(guest: &mut impl Guest, area: u64, buffer: Buffer) -> Result<Self, Loss> {
        let offset = match buffer {
            Buffer::Bts => 0,
            Buffer::Pebs => 4 * FIELD,
        };
        let [base, index, maximum, threshold] = read_fields(guest, area, offset)?;
        if !(base..=maximum).contains(&index) {
            return Err(Loss::OutOfBounds);
        }
        Ok(Self { address: area.wrapping_add(offset), base, index, maximum, threshold })
    }

    /// How many more records of `size` bytes fit.
    fn room(&self, size: usize) -> u64 {
        (self.maximum - self.index) / size as u64
    }

    /// Writes records for which there is room. Returns whether they reached the threshold.
    fn append(&mut self, guest: &mut impl Guest, records: &[u8]) -> Result<bool, Loss> {
        guest.write(self.index, records).map_err(|Unmapped| Loss::Unmapped)?;
        self.set_index(guest, self.index + records.len() as u64)?;
        Ok(self.index >= self.threshold)
    }

    fn set_index(&mut self, guest: &mut impl Guest, index: u64) -> Result<(), Loss> {
        self.index = index;
        let field = self.address.wrapping_add(FIELD);
        guest.write(field, &index.to_le_bytes()).map_err(|Unmapped| Loss::NoArea)
    }
}
