//! Tells from its first bytes what kind of kernel a file is, or else what it is instead.

use object::elf::{ELFMAG, EM_386, EM_AARCH64, EM_ARM, EM_X86_64};

use super::error::Flaw;
use super::segments::Elf;
use super::unpack::Compression;
use super::{HEAD, multiboot, read_up_to};

/// Where Linux's own text is linked, and no program's.
const KERNEL_TEXT: u64 = 0xFFFF_FFFF_8000_0000;
const ARM: &str = "a kernel for Arm";

/// The offset and bytes that mark each file which people mistake for a kernel of ours.
const FOREIGN: [(usize, &[u8], &str); 9] = [
    (0x38, b"ARM\x64", ARM),
    (0x24, b"\x18\x28\x6F\x01", ARM),
    (0x38, b"RSC\x05", "a kernel for RISC-V"),
    (0, b"MZ\0\0zimg", "a compressed EFI kernel for Arm or another processor"),
    (0, b"MZ", "an EFI program or a unified kernel image"),
    (0, b"07070", "an initramfs, which belongs to --initrd"),
    (0, b"!<arch>\ndebian", "a Debian package, from which `dpkg-deb -x` unpacks the kernel"),
    (0, b"\xED\xAB\xEE\xDB", "an RPM package"),
    (0x1FE, b"\x55\xAA", "a disk image or a boot sector"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    BzImage,
    Vmlinux,
    /// With the offset of its Multiboot header.
    Multiboot(usize),
}

pub fn identify(head: &[u8]) -> Result<Format, Flaw> {
    let Some(compression) = Compression::of(head) else { return identify_plain(head) };
    let inside = compression.reader(head).map(|reader| read_up_to(reader, HEAD / 64));
    match inside.ok().and_then(Result::ok).as_deref().and_then(foreign) {
        Some(kind) => Err(Flaw::Foreign(kind)),
        None => Err(Flaw::Foreign("a compressed file, which must be unpacked first")),
    }
}

fn identify_plain(head: &[u8]) -> Result<Format, Flaw> {
    if has(head, 0x202, b"HdrS") {
        return Ok(Format::BzImage);
    }
    if let Some(offset) = multiboot::find_header(head) {
        return Ok(Format::Multiboot(offset));
    }
    if multiboot::has_version_2_header(head) {
        return Err(Flaw::Foreign("a Multiboot 2 kernel with no Multiboot 1 header"));
    }
    if head.starts_with(&ELFMAG) {
        return identify_elf(head);
    }
    if head.starts_with(b"MZ") && (head.len() as u64) < HEAD && foreign(head) != Some(ARM) {
        return Err(Flaw::Cut);
    }
    Err(Flaw::Foreign(match foreign(head) {
        Some(kind) => kind,
        None if head.is_empty() => "empty",
        None if is_text(head) => "a text file",
        None => "not a kernel",
    }))
}

fn identify_elf(head: &[u8]) -> Result<Format, Flaw> {
    const MACHINE: usize = 18;
    let machine = head.get(MACHINE..).and_then(<[u8]>::first_chunk).ok_or(Flaw::Cut)?;
    Err(Flaw::Foreign(match u16::from_le_bytes(*machine) {
        machine if machine == EM_X86_64.0 => match Elf::parse(head)?.segments.first() {
            Some(text) if text.linked_at >= KERNEL_TEXT => return Ok(Format::Vmlinux),
            _ => "an ELF program or module, with no Multiboot header",
        },
        machine if machine == EM_386.0 => "a 32-bit ELF file with no Multiboot header",
        machine if machine == EM_ARM.0 || machine == EM_AARCH64.0 => "an ELF file for Arm",
        _ => "an ELF file for another processor",
    }))
}

fn foreign(head: &[u8]) -> Option<&'static str> {
    FOREIGN.iter().find(|(offset, magic, _)| has(head, *offset, magic)).map(|(.., kind)| *kind)
}

fn has(head: &[u8], offset: usize, magic: &[u8]) -> bool {
    head.get(offset..).is_some_and(|rest| rest.starts_with(magic))
}

fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}
