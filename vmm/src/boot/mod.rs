//! What firmware and a boot loader would do: fill guest memory, and set up the boot processor.

mod acpi;
mod arguments;
mod bzimage;
mod entry;
mod error;
mod identify;
mod linux;
mod mp_table;
mod multiboot;
mod segments;
mod unpack;

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use arguments::{linux_arguments, warn_of_hangs};
pub use error::Error;
pub use linux::{Entropy, asked_to_reboot};
pub use unpack::decompress;

use x86::State;

use crate::devices::power::PULSE_RESET;
use crate::layout::{self, GIB, MIB, port};
use crate::memory::Ram;
use error::Flaw;
use identify::Format;

/// The most that a kernel may take, as a file or unpacked. A vmlinux's debug data does not count.
const MAX_KERNEL: u64 = GIB;
/// Linux wants its initrd in the first 2 GiB.
const MAX_INITRD: u64 = 2 * GIB - 128 * MIB;
/// How much of a file says what it is, and holds an ELF file's program headers.
const HEAD: u64 = 32 * 1024;

/// What the machine's tables describe, and what the kernel is handed.
#[derive(Clone, Copy, Debug)]
pub struct Parameters<'a> {
    pub cpus: usize,
    pub initrd: Option<&'a [u8]>,
    /// vmm's own arguments for Linux.
    pub linux_arguments: &'a str,
    /// The user's arguments.
    pub append: &'a str,
    pub entropy: Entropy,
}

/// A kernel whose format is known. It is read once from front to back, so it may be a pipe.
pub struct Kernel {
    path: PathBuf,
    format: Format,
    contents: Box<dyn Read>,
}

impl Kernel {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = open("kernel", path)?;
        let length = file.metadata().map_or(0, |metadata| metadata.len());
        let kernel = Self::from_reader(path, file)?;
        if length > MAX_KERNEL && kernel.format != Format::Vmlinux {
            return Err(Flaw::TooLarge.of(path));
        }
        Ok(kernel)
    }

    pub fn self_test() -> Self {
        Self::built_in("self-test", firmware::SELF_TEST)
    }

    pub fn trial() -> Self {
        Self::built_in("trial", firmware::TRIAL)
    }

    fn built_in(name: &str, image: &'static [u8]) -> Self {
        Self::from_reader(Path::new(name), image).expect("it is a Multiboot kernel")
    }

    fn from_reader(path: &Path, mut reader: impl Read + 'static) -> Result<Self, Error> {
        let head = read_up_to(&mut reader, HEAD).map_err(|flaw| flaw.of(path))?;
        let format = identify::identify(&head).map_err(|flaw| flaw.of(path))?;
        Ok(Self { path: path.into(), format, contents: Box::new(Cursor::new(head).chain(reader)) })
    }

    pub fn is_linux(&self) -> bool {
        !matches!(self.format, Format::Multiboot(_))
    }

    /// All of the file that loading it would read.
    pub fn read_ahead(&mut self) -> Result<Rc<[u8]>, Error> {
        let contents = &mut self.contents;
        let bytes: Rc<[u8]> = match self.format {
            Format::Vmlinux => linux::read_elf(contents),
            _ => read_whole(contents),
        }
        .map_err(|flaw| flaw.of(&self.path))?
        .into();
        self.contents = Box::new(Cursor::new(bytes.clone()));
        Ok(bytes)
    }

    /// Fills fresh RAM, and gives the state in which the boot processor starts.
    pub fn load(self, ram: &Ram, parameters: &Parameters) -> Result<State, Error> {
        write_firmware(ram, parameters);
        let Self { path, format, contents } = self;
        let initrd = parameters.initrd;
        match format {
            Format::BzImage => read_whole(contents)
                .and_then(|file| bzimage::load(ram, file, initrd))
                .and_then(|image| linux::start(ram, image, parameters)),
            Format::Vmlinux => linux::load_elf(ram, contents, initrd)
                .and_then(|image| linux::start(ram, image, parameters)),
            Format::Multiboot(header) => read_whole(contents)
                .and_then(|file| multiboot::load(ram, &file, header, parameters)),
        }
        .map_err(|flaw| flaw.of(&path))
    }
}

pub fn read_initrd(path: &Path) -> Result<Vec<u8>, Error> {
    let file = open("initrd", path)?;
    let unreadable = |source| Error::Unreadable { role: "initrd", path: path.into(), source };
    let too_large = || Error::InitrdTooLarge(path.into());
    let length = file.metadata().map_err(unreadable)?.len();
    if length > MAX_INITRD {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(length as usize);
    match file.take(MAX_INITRD + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 {
        0 => Err(Error::InitrdEmpty(path.into())),
        1..=MAX_INITRD => Ok(bytes),
        _ => Err(too_large()),
    }
}

fn open(role: &'static str, path: &Path) -> Result<File, Error> {
    if path.is_dir() {
        return Err(Error::Folder { role, path: path.into() });
    }
    File::open(path).map_err(|source| Error::Unreadable { role, path: path.into(), source })
}

fn read_up_to(reader: impl Read, limit: u64) -> Result<Vec<u8>, Flaw> {
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_whole(reader: impl Read) -> Result<Vec<u8>, Flaw> {
    let file = read_up_to(reader, MAX_KERNEL + 1)?;
    if file.len() as u64 > MAX_KERNEL { Err(Flaw::TooLarge) } else { Ok(file) }
}

fn write_firmware(ram: &Ram, parameters: &Parameters) {
    const MOV_AL: u8 = 0xB0;
    const OUT_AL: u8 = 0xE6;
    const HLT: u8 = 0xF4;
    // Linux reboots a hardware-reduced ACPI machine by jumping here in real mode.
    let reset = [MOV_AL, PULSE_RESET, OUT_AL, port::KEYBOARD_COMMAND as u8, HLT];
    ram.put(layout::RESET_VECTOR, &reset);
    ram.put(layout::ACPI_TABLES, &acpi::tables(parameters.cpus));
    ram.put(layout::MP_TABLE, &mp_table::tables(parameters.cpus));
}
