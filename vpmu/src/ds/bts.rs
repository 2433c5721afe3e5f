//! The branch trace store. A run's records are gathered, and reach guest memory together when
//! the run is reported.
//!
//! Only the record that reaches the threshold interrupts. If later ones did too, the delivery of
//! the PMI, which is itself recorded, would raise another.

use super::{Buffer, Descriptor, Loss};
use crate::activity::Records;
use crate::cpu::{Branch, Guest};

/// Source, target and flags.
type Record = [[u8; 8]; 3];
const RECORD: usize = size_of::<Record>();
const PREDICTED: u64 = 1 << 4;
/// The cycles that a record takes, for a branch in each ring. At 3 GHz, half of perf's default
/// buffer then lasts for a 4 ms scheduler tick. Were ring 0 as slow, a traced kernel could spend all
/// its time on that tick.
const STALL: [u64; 2] = [128, 2500];

#[derive(Clone, Debug, Default)]
pub struct Bts {
    gathered: Vec<Record>,
    /// Cycles that the CPU has yet to be told of.
    pub stall: u64,
}

/// What came of writing a run's records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flushed {
    pub records: Records,
    pub loss: Option<Loss>,
}

impl Bts {
    /// Takes in a taken branch.
    #[inline]
    pub fn record(&mut self, branch: &Branch, mispredicted: bool) {
        let flags = if mispredicted { 0 } else { PREDICTED };
        self.gathered.push([branch.from, branch.to, flags].map(u64::to_le_bytes));
        self.stall += STALL[usize::from(branch.from_user)];
    }

    /// Writes the gathered records. A `circular` buffer starts again at its base when it is full.
    pub fn flush(&mut self, guest: &mut impl Guest, area: u64, circular: bool) -> Flushed {
        let mut flushed = Flushed::default();
        if !self.gathered.is_empty() {
            flushed.loss = self.write(guest, area, circular, &mut flushed.records).err();
            flushed.records.lost = self.gathered.len() as u64 - flushed.records.written;
            self.gathered.clear();
        }
        flushed
    }

    fn write(
        &self,
        guest: &mut impl Guest,
        area: u64,
        circular: bool,
        records: &mut Records,
    ) -> Result<(), Loss> {
        let mut buffer = Descriptor::read(guest, area, Buffer::Bts)?;
        let mut rest = self.gathered.as_slice();
        let mut most = rest.len();
        loop {
            if circular && buffer.room(RECORD) == 0 {
                buffer.set_index(guest, buffer.base)?;
            }
            if rest.is_empty() {
                return Ok(());
            }
            let count = buffer.room(RECORD).min(most.min(rest.len()) as u64) as usize;
            if count == 0 {
                return Err(Loss::Full);
            }
            let below_threshold = below_threshold(&buffer);
            match buffer.append(guest, rest[..count].as_flattened().as_flattened()) {
                Ok(reached) => {
                    records.written += count as u64;
                    records.reached_threshold |= reached && below_threshold;
                    rest = &rest[count..];
                }
                // The records that come before the hole still belong in the buffer.
                Err(Loss::Unmapped) if count > 1 => most = count / 2,
                Err(loss) => return Err(loss),
            }
        }
    }
}

/// An empty buffer is below any threshold, even one at its base.
fn below_threshold(buffer: &Descriptor) -> bool {
    buffer.index < buffer.threshold || buffer.index == buffer.base
}

/// A number of records of which only the last can raise the threshold interrupt. `None` if no
/// record can.
pub fn records_until_threshold(guest: &mut impl Guest, area: u64, circular: bool) -> Option<u64> {
    let mut buffer = Descriptor::read(guest, area, Buffer::Bts).ok()?;
    if circular && buffer.room(RECORD) == 0 {
        buffer.index = buffer.base;
    }
    let records = buffer.threshold.saturating_sub(buffer.index).div_ceil(RECORD as u64).max(1);
    let room = buffer.room(RECORD);
    if records <= room && below_threshold(&buffer) {
        Some(records)
    } else {
        // The next lap may reach it.
        (circular && room > 0 && buffer.threshold <= buffer.maximum).then_some(room)
    }
}
