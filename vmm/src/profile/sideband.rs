//! The records in which the guest's kernel tells of the command's tasks and their code.
//!
//! They are perf's, as `perf_event_open(2)` describes them, in a ring that vmm reads in place.

use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use firmware::protocol::PAGE;
use firmware::protocol::profile::RING_PAGES;
use perf_event_open_sys::bindings as perf;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const SIZE: u64 = (RING_PAGES * PAGE) as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub process: u32,
    pub thread: u32,
}

#[derive(Debug, PartialEq)]
pub enum Record {
    /// It is now on this ring's CPU.
    Runs(Task),
    Executes(Task),
    Forks {
        parent: Task,
        child: Task,
    },
    Exits(Task),
    Maps {
        process: u32,
        addresses: Range<u64>,
        offset: u64,
        path: PathBuf,
    },
}

/// The kernel has overwritten records, or written nonsense.
#[derive(Debug)]
pub struct Lost;

pub struct Ring {
    /// The header's page, and then those of the data.
    frames: Vec<GuestAddress>,
    tail: u64,
}

impl Ring {
    pub fn new(frames: Vec<GuestAddress>) -> Self {
        Self { frames, tail: 0 }
    }

    /// The records since the last call.
    pub fn read(&mut self, memory: &GuestMemoryMmap) -> Result<Vec<Record>, Lost> {
        let head =
            self.frames[0].0 + std::mem::offset_of!(perf::perf_event_mmap_page, data_head) as u64;
        let head: u64 = memory.read_obj(GuestAddress(head)).or(Err(Lost))?;
        if head.wrapping_sub(self.tail) > SIZE {
            return Err(Lost);
        }
        let mut bytes = Vec::new();
        while self.tail != head {
            let (page, offset) = ((self.tail % SIZE) as usize / PAGE, self.tail % PAGE as u64);
            let (start, length) =
                (bytes.len(), head.wrapping_sub(self.tail).min(PAGE as u64 - offset));
            bytes.resize(start + length as usize, 0);
            let place = GuestAddress(self.frames[1 + page].0 + offset);
            memory.read_slice(&mut bytes[start..], place).or(Err(Lost))?;
            self.tail = self.tail.wrapping_add(length);
        }
        parse(&bytes).ok_or(Lost)
    }
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let size = u16::from_le_bytes(*bytes.get(6..)?.first_chunk()?);
        let (header, body) = bytes.split_off(..size.into())?.split_first_chunk::<8>()?;
        let half = |at: usize| Some(u32::from_le_bytes(*body.get(4 * at..)?.first_chunk()?));
        let word = |at: usize| Some(u64::from_le_bytes(*body.get(8 * at..)?.first_chunk()?));
        let task = |process, thread| Some(Task { process: half(process)?, thread: half(thread)? });
        let has = |flag| u32::from(u16::from_le_bytes([header[4], header[5]])) & flag != 0;
        records.push(match u32::from_le_bytes(*header.first_chunk()?) {
            perf::PERF_RECORD_SWITCH if !has(perf::PERF_RECORD_MISC_SWITCH_OUT) => {
                Record::Runs(task(0, 1)?)
            }
            perf::PERF_RECORD_COMM if has(perf::PERF_RECORD_MISC_COMM_EXEC) => {
                Record::Executes(task(0, 1)?)
            }
            perf::PERF_RECORD_FORK => Record::Forks { parent: task(1, 3)?, child: task(0, 2)? },
            perf::PERF_RECORD_EXIT => Record::Exits(task(0, 2)?),
            perf::PERF_RECORD_MMAP => {
                let name = CStr::from_bytes_until_nul(body.get(32..)?).ok()?;
                Record::Maps {
                    process: half(0)?,
                    addresses: word(1)?..word(1)?.checked_add(word(2)?)?,
                    offset: word(3)?,
                    path: OsStr::from_bytes(name.to_bytes()).into(),
                }
            }
            perf::PERF_RECORD_LOST => return None,
            _ => continue,
        });
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn no_record_can_panic_or_hang(kind in 0u8..16, size in 0u8..64, rest in any::<[u8; 32]>()) {
            let bytes = [&[kind, 0, 0, 0, 0, 0x20, size, 0][..], &rest, &rest].concat();
            let whole = (8..=bytes.len()).contains(&size.into());
            prop_assert!(super::parse(&bytes).is_none() || whole);
        }
    }
}
