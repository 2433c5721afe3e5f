//! What an ELF file asks of the kernel and of the dynamic loader, read without running it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};

#[derive(Debug, Default)]
pub struct Elf {
    pub is_64_bit: bool,
    pub interpreter: Option<PathBuf>,
    pub needed: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
}

impl Elf {
    /// Gives `None` for anything but a readable x86 ELF file.
    pub fn read(path: &Path) -> Option<Self> {
        // Opening a FIFO would block.
        let data = ReadCache::new(path.is_file().then(|| File::open(path))?.ok()?);
        Self::parse::<FileHeader64<LE>>(&data).or_else(|| Self::parse::<FileHeader32<LE>>(&data))
    }

    /// Reads segments only, as the loader does, since sections may have been stripped.
    fn parse<Header: FileHeader<Endian = LE>>(data: &ReadCache<File>) -> Option<Self> {
        let header = Header::parse(data).ok()?;
        if ![elf::EM_X86_64, elf::EM_386].contains(&header.e_machine(LE)) {
            return None;
        }
        let segments = header.program_headers(LE, data).ok()?;
        let interpreter = segments.iter().find_map(|segment| segment.interpreter(LE, data).ok()?);
        let dynamic = segments.iter().find_map(|segment| segment.dynamic(LE, data).ok()?);
        let values = |tag| {
            let entries = dynamic.unwrap_or_default().iter();
            let entries = entries.take_while(|entry| entry.tag(LE) != elf::DT_NULL);
            entries.filter(move |entry| entry.tag(LE) == tag).map(|entry| entry.val(LE))
        };
        let string = |index: u64| {
            let address = values(elf::DT_STRTAB).next()?.checked_add(index)?;
            let mut loaded = segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
            let range = loaded.find_map(|segment| {
                let (start, size) = segment.file_range(LE);
                let offset = address.checked_sub(segment.p_vaddr(LE).into())?;
                (offset < size).then_some(start.checked_add(offset)?..start.checked_add(size)?)
            })?;
            Some(OsStr::from_bytes(data.read_bytes_at_until(range, 0).ok()?).to_owned())
        };
        Some(Self {
            is_64_bit: header.is_class_64(),
            interpreter: interpreter.map(|path| OsStr::from_bytes(path).into()),
            needed: values(elf::DT_NEEDED).filter_map(string).collect(),
            rpath: values(elf::DT_RPATH).find_map(string),
            runpath: values(elf::DT_RUNPATH).find_map(string),
        })
    }
}
