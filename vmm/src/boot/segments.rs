//! The parts of a kernel file that go into memory.
//!
//! linux-loader's ELF loader needs a 64-bit file that it can seek in. Multiboot kernels are mostly
//! 32-bit, and a bzImage's kernel streams from the decompressor with no copy in between.

use std::io::{self, Read};

use object::LittleEndian as LE;
use object::elf::{FileHeader32, FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

use super::error::Flaw;
use super::{HEAD, MAX_KERNEL};
use crate::layout::{DEVICE_HOLE, FIRMWARE};
use crate::memory::{Ram, Size};

/// Small enough to stay in the host's cache between the decompressor and guest memory.
const CHUNK: u64 = 128 * 1024;

pub struct Segment {
    pub offset: u64,
    pub file_size: u64,
    pub address: u64,
    pub memory_size: u64,
    pub linked_at: u64,
}

impl Segment {
    /// Copies the segment from a reader that stands at its offset, into RAM that has room for it.
    pub fn copy(&self, ram: &Ram, mut reader: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK as usize];
        for done in (0..self.file_size).step_by(CHUNK as usize) {
            let chunk = &mut buffer[..CHUNK.min(self.file_size - done) as usize];
            reader.read_exact(chunk)?;
            ram.put(self.address + done, chunk);
        }
        Ok(())
    }
}

pub struct Elf {
    pub entry: u64,
    /// In the order of the file.
    pub segments: Vec<Segment>,
}

impl Elf {
    pub fn parse(head: &[u8]) -> Result<Self, Flaw> {
        let elf = Self::parse_as::<FileHeader64<LE>>(head)
            .or_else(|_| Self::parse_as::<FileHeader32<LE>>(head));
        elf.map_err(|_| {
            let whole = head.len() as u64 >= HEAD;
            if whole { Flaw::Damaged("its ELF headers are not valid".into()) } else { Flaw::Cut }
        })
    }

    fn parse_as<Header: FileHeader<Endian = LE>>(head: &[u8]) -> object::Result<Self> {
        let header = Header::parse(head)?;
        let mut segments: Vec<_> = (header.program_headers(LE, head)?.iter())
            .filter(|segment| segment.p_type(LE) == PT_LOAD && segment.p_memsz(LE).into() != 0)
            .map(|segment| Segment {
                offset: segment.p_offset(LE).into(),
                file_size: segment.p_filesz(LE).into(),
                address: segment.p_paddr(LE).into(),
                memory_size: segment.p_memsz(LE).into(),
                linked_at: segment.p_vaddr(LE).into(),
            })
            .collect();
        segments.sort_by_key(|segment| segment.offset);
        Ok(Self { entry: header.e_entry(LE).into(), segments })
    }
}

/// Where the segments end in memory, if they all lie between the firmware and the devices.
pub fn end_of(segments: &[Segment]) -> Result<u64, Flaw> {
    if segments.is_empty() {
        return Err(Flaw::Damaged("it has nothing to load".into()));
    }
    let (mut end, mut total) = (0, 0u64);
    for segment in segments {
        let size = segment.memory_size.max(segment.file_size);
        total = total.saturating_add(size);
        if total > MAX_KERNEL || segment.offset > MAX_KERNEL {
            return Err(Flaw::TooLarge);
        }
        if !(FIRMWARE.end..=DEVICE_HOLE.start - size).contains(&segment.address) {
            return Err(Flaw::Misplaced(segment.address));
        }
        end = end.max(segment.address + size);
    }
    Ok(end)
}

pub fn require_memory(ram: &Ram, needed: u64, initrd: Option<&[u8]>) -> Result<(), Flaw> {
    if needed <= ram.size() {
        return Ok(());
    }
    let with = if initrd.is_some() { " with its initrd" } else { "" };
    Err(Flaw::TooLittleMemory { needed: Size(needed), given: Size(ram.size()), with })
}
