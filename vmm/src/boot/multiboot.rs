//! Multiboot 0.6.96, for ELF files of either class and for images with address fields.
//!
//! The initrd is the one module. There is no video mode, and no symbol table is passed.

use object::elf::ELFMAG;
use x86::{Gpr, State};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::Flaw;
use super::segments::{self, Elf, Segment};
use super::{Parameters, entry};
use crate::layout::{BOOT_INFO, BOOT_LISTS, COMMAND_LINE, FIRMWARE, PAGE_SIZE};
use crate::memory::{Ram, Size};

const HEADER_MAGIC: u32 = 0x1BAD_B002;
const HEADER_MAGIC_2: u32 = 0xE852_50D6;
const LOADER_MAGIC: u64 = 0x2BAD_B002;
const SEARCHED: usize = 8192;
const HAS_ADDRESSES: u32 = 1 << 16;

const INFO_MEMORY: u32 = 1 << 0;
const INFO_COMMAND_LINE: u32 = 1 << 2;
const INFO_MODULES: u32 = 1 << 3;
const INFO_MEMORY_MAP: u32 = 1 << 6;

/// Kernels skip the first word of the command line, where loaders put the file's name.
const FIRST_WORD: &str = "kernel";

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: u32,
    flags: u32,
    checksum: u32,
}

/// What follows the header when its flags say so.
#[derive(FromBytes)]
#[repr(C)]
struct Addresses {
    header_addr: u32,
    load_addr: u32,
    load_end_addr: u32,
    bss_end_addr: u32,
    entry_addr: u32,
}

#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Info {
    flags: u32,
    mem_lower: u32,
    mem_upper: u32,
    boot_device: u32,
    cmdline: u32,
    mods_count: u32,
    mods_addr: u32,
    syms: [u32; 4],
    mmap_length: u32,
    mmap_addr: u32,
}

#[derive(Immutable, IntoBytes)]
#[repr(C, packed)]
struct MapEntry {
    /// Of the fields after this one.
    size: u32,
    base_addr: u64,
    length: u64,
    kind: u32,
}

pub fn find_header(head: &[u8]) -> Option<usize> {
    (0..head.len().min(SEARCHED)).step_by(4).find(|&offset| {
        Header::read_from_prefix(&head[offset..]).is_ok_and(|(header, _)| {
            header.magic == HEADER_MAGIC
                && header.magic.wrapping_add(header.flags).wrapping_add(header.checksum) == 0
        })
    })
}

pub fn has_version_2_header(head: &[u8]) -> bool {
    head.chunks(8).any(|chunk| chunk == u64::from(HEADER_MAGIC_2).to_le_bytes())
}

pub fn load(ram: &Ram, file: &[u8], header: usize, parameters: &Parameters) -> Result<State, Flaw> {
    let Elf { entry, segments } = layout(file, header)?;
    let module = segments::end_of(&segments)?.next_multiple_of(PAGE_SIZE);
    let module_size = parameters.initrd.map_or(0, |initrd| initrd.len() as u64);
    segments::require_memory(ram, module + module_size, parameters.initrd)?;
    if module + module_size > ram.low_end() {
        return Err(Flaw::InitrdOutOfReach(Size(module_size)));
    }
    for segment in &segments {
        segment.copy(ram, file.get(segment.offset as usize..).unwrap_or_default())?;
    }
    entry::put_command_line(ram, FIRST_WORD, parameters.append, usize::MAX)?;

    let map: Vec<_> = (ram.map().map(|(range, kind)| MapEntry {
        size: (size_of::<MapEntry>() - size_of::<u32>()) as u32,
        base_addr: range.start,
        length: range.end - range.start,
        kind: kind as u32,
    }))
    .collect();
    ram.put(BOOT_LISTS, map.as_bytes());
    let mut info = Info {
        flags: INFO_MEMORY | INFO_COMMAND_LINE | INFO_MODULES | INFO_MEMORY_MAP,
        mem_lower: (FIRMWARE.start / 1024) as u32,
        mem_upper: ((ram.low_end() - FIRMWARE.end) / 1024) as u32,
        cmdline: COMMAND_LINE.start as u32,
        mmap_length: map.as_bytes().len() as u32,
        mmap_addr: BOOT_LISTS as u32,
        ..Info::default()
    };
    if let Some(initrd) = parameters.initrd {
        ram.put(module, initrd);
        (info.mods_count, info.mods_addr) = (1, info.mmap_addr + info.mmap_length);
        let (no_string, reserved) = (0, 0);
        let list = [module as u32, (module + module_size) as u32, no_string, reserved];
        ram.put(info.mods_addr.into(), list.as_bytes());
    }
    ram.put(BOOT_INFO, info.as_bytes());

    let mut state = entry::protected_mode(ram, entry);
    (state.gpr[Gpr::RAX], state.gpr[Gpr::RBX]) = (LOADER_MAGIC, BOOT_INFO);
    Ok(state)
}

/// What goes where, with a physical entry address.
fn layout(file: &[u8], header_offset: usize) -> Result<Elf, Flaw> {
    let (header, rest) = Header::read_from_prefix(&file[header_offset..]).map_err(|_| Flaw::Cut)?;
    if header.flags & HAS_ADDRESSES != 0 {
        let (addresses, _) = Addresses::read_from_prefix(rest).map_err(|_| Flaw::Cut)?;
        let segment = addresses.segment(header_offset as u64, file.len() as u64);
        let segment =
            segment.ok_or_else(|| Flaw::Damaged("its Multiboot addresses disagree".into()))?;
        return Ok(Elf { entry: addresses.entry_addr.into(), segments: vec![segment] });
    }
    if !file.starts_with(&ELFMAG) {
        return Err(Flaw::Damaged("it has neither ELF headers nor Multiboot addresses".into()));
    }
    let mut elf = Elf::parse(file)?;
    let physical = elf.segments.iter().find_map(|segment| {
        let offset = elf.entry.checked_sub(segment.linked_at)?;
        (offset < segment.memory_size).then(|| segment.address.wrapping_add(offset))
    });
    elf.entry = physical.unwrap_or(elf.entry) & u64::from(u32::MAX);
    Ok(elf)
}

impl Addresses {
    fn segment(&self, header_offset: u64, file_length: u64) -> Option<Segment> {
        let from_start = |address: u32| address.checked_sub(self.load_addr).map(u64::from);
        let offset = header_offset.checked_sub(from_start(self.header_addr)?)?;
        let file_size = match self.load_end_addr {
            0 => file_length - offset,
            end => from_start(end)?,
        };
        let memory_size = from_start(self.bss_end_addr).unwrap_or(file_size);
        let address = self.load_addr.into();
        Some(Segment { offset, file_size, address, memory_size, linked_at: address })
    }
}
