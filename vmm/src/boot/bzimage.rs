//! A bzImage: a setup header, a decompressor, and a vmlinux as the compressed payload.

use std::io::{self, Cursor, Read};
use std::mem::offset_of;

use linux_loader::bootparam::{XLF_KERNEL_64, boot_params, setup_header};
use linux_loader::loader::{BzImage, KernelLoader};
use vm_memory::{ByteValued, GuestAddress};

use super::MAX_KERNEL;
use super::error::Flaw;
use super::linux::{self, Image};
use super::segments::{self, Segment};
use super::unpack::Compression;
use crate::memory::Ram;

const SECTOR: usize = 512;
const PARAGRAPH: usize = 16;
/// What a `setup_sects` of zero stands for.
const DEFAULT_SETUP_SECTORS: u8 = 4;
/// Boot protocol 2.12, of Linux 3.8, is the first that says whether there is a 64-bit entry.
const OLDEST_PROTOCOL: u16 = 0x020C;
const ENTRY_64: u64 = 0x200;
/// bzip2, LZMA and LZO, which are left to the kernel's own decompressor.
const SELF_EXTRACTED: [&[u8]; 3] = [b"BZh", b"\x5D\0\0", b"\x89LZO"];

pub fn load(ram: &Ram, mut file: Vec<u8>, initrd: Option<&[u8]>) -> Result<Image, Flaw> {
    let header = (file.get(offset_of!(boot_params, hdr)..))
        .and_then(|rest| setup_header::from_slice(rest.get(..size_of::<setup_header>())?))
        .copied()
        .ok_or(Flaw::Cut)?;
    if header.version < OLDEST_PROTOCOL {
        return Err(Flaw::Foreign("a kernel older than Linux 3.8"));
    }
    if header.xloadflags & XLF_KERNEL_64 == 0 {
        return Err(Flaw::Foreign("a 32-bit Linux kernel"));
    }
    let sectors = if header.setup_sects == 0 { DEFAULT_SETUP_SECTORS } else { header.setup_sects };
    let body = (usize::from(sectors) + 1) * SECTOR;
    let payload_start = body + header.payload_offset as usize;
    let payload = payload_start..payload_start + header.payload_length as usize;
    let length = body + header.syssize as usize * PARAGRAPH;
    if file.len() < payload.end.max(length - PARAGRAPH) {
        return Err(Flaw::Cut);
    }

    let payload = &file[payload];
    match Compression::of(payload) {
        Some(compression) => {
            let image = unpack(ram, compression, payload, initrd)?;
            if compression == Compression::Lz4 && file.get_mut(..length).is_some_and(fails_crc) {
                log::warn!("the kernel file does not match its checksum, and may be damaged");
            }
            Ok(Image { header, ..image })
        }
        None if payload.is_empty() || SELF_EXTRACTED.iter().any(|m| payload.starts_with(m)) => {
            load_packed(ram, &file, header, initrd)
        }
        None => Err(Flaw::Damaged("its payload is in no compression that Linux uses".into())),
    }
}

fn unpack(
    ram: &Ram,
    compression: Compression,
    payload: &[u8],
    initrd: Option<&[u8]>,
) -> Result<Image, Flaw> {
    let stated = payload.last_chunk().map_or(0, |length| u32::from_le_bytes(*length).into());
    let unpacked = || {
        let mut reader = compression.reader(payload)?.take(MAX_KERNEL + 1);
        let image = linux::load_elf(ram, &mut reader, initrd)?;
        io::copy(&mut reader, &mut io::sink())?;
        match MAX_KERNEL + 1 - reader.limit() {
            length if length > MAX_KERNEL => Err(Flaw::TooLarge),
            // The length is all that there is to check an LZ4 stream by.
            length if compression == Compression::Lz4 && length != stated => Err(Flaw::Cut),
            _ => Ok(image),
        }
    };
    unpacked().map_err(|flaw| match flaw {
        Flaw::Unreadable(error) => Flaw::Damaged(format!("its payload does not unpack: {error}")),
        Flaw::Cut => Flaw::Damaged("its payload unpacks to the wrong length".into()),
        flaw => flaw,
    })
}

/// Loads the decompressor and payload as they are, at the address where they will unpack.
fn load_packed(
    ram: &Ram,
    file: &[u8],
    header: setup_header,
    initrd: Option<&[u8]>,
) -> Result<Image, Flaw> {
    let address = header.pref_address;
    let end = segments::end_of(&[Segment {
        offset: 0,
        file_size: file.len() as u64,
        address,
        memory_size: header.init_size.into(),
        linked_at: address,
    }])?;
    linux::require_memory(ram, end, initrd)?;
    BzImage::load(ram.memory(), Some(GuestAddress(address)), &mut Cursor::new(file), None)
        .map_err(|error| Flaw::Damaged(error.to_string()))?;
    Ok(Image { header, entry: address + ENTRY_64, end })
}

/// Whether the image ends in a CRC-32 that does not match. Newer kernels have zeros there.
fn fails_crc(image: &mut [u8]) -> bool {
    const PE_POINTER: usize = 0x3C;
    /// The PE checksum and certificate table, which signing fills in after the CRC is taken.
    const SIGNED_FIELDS: [(usize, usize); 2] = [(0x58, 4), (0xA8, 8)];
    if let [b'M', b'Z', ..] = image {
        let pe = usize::from(u16::from_le_bytes([image[PE_POINTER], image[PE_POINTER + 1]]));
        for (offset, length) in SIGNED_FIELDS {
            image.iter_mut().skip(pe + offset).take(length).for_each(|byte| *byte = 0);
        }
    }
    let mut crc = flate2::Crc::new();
    crc.update(image);
    !image.ends_with(&[0; 4]) && crc.sum() != u32::MAX
}
