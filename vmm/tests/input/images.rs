//! Kernels of a few instructions, in each format that vmm boots.

use std::io::Write;

use lzma_rust2::{CheckType, FilterType, XzOptions, XzWriter};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use zerocopy::IntoBytes;

pub const STATUS: u8 = 42;
/// `mov al, STATUS; out 0xF4, al`, in any mode.
pub const EXIT: &[u8] = &[0xB0, STATUS, 0xE6, 0xF4];

const LINUX_ADDRESS: u64 = 0x100_0000;
const KERNEL_TEXT: u64 = 0xFFFF_FFFF_8000_0000;
const MULTIBOOT_MAGIC: u32 = 0x1BAD_B002;
const MULTIBOOT_ADDRESS: u32 = 0x10_0000;

pub fn patched(mut image: Vec<u8>, offset: usize, bytes: &[u8]) -> Vec<u8> {
    image[offset..][..bytes.len()].copy_from_slice(bytes);
    image
}

/// An ELF64 file with one segment, followed by padding that stands for a symbol table.
pub fn vmlinux(code: &[u8]) -> Vec<u8> {
    let (executable, x86_64, load, size) = (2u16, 62, 1, code.len() as u64);
    let (header, program_header) = (64, 56);
    let offset = u64::from(header + program_header);
    [
        b"\x7FELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [executable, x86_64, 1, 0].as_bytes(),
        [LINUX_ADDRESS, header.into(), 0].as_bytes(),
        [0u16, 0, header, program_header, 1, 0, 0, 0].as_bytes(),
        [load, offset, KERNEL_TEXT + LINUX_ADDRESS, LINUX_ADDRESS, size, size, 1].as_bytes(),
        code,
        (0..20_000u32).collect::<Vec<_>>().as_bytes(),
    ]
    .concat()
}

/// A bzImage whose own decompressor is `stub`.
pub fn bzimage(stub: &[u8], payload: &[u8]) -> Vec<u8> {
    const SETUP: usize = 1024;
    const PAYLOAD_OFFSET: u32 = 0x400;
    let mut image = vec![0; SETUP + PAYLOAD_OFFSET as usize];
    image.extend(payload);
    image.resize(image.len().next_multiple_of(16) + 16, 0);
    let paragraphs = (image.len() - SETUP) as u32 / 16;
    let fields: [(usize, &[u8]); _] = [
        (0x1F1, &[1]),                                  // setup_sects
        (0x1F4, &paragraphs.to_le_bytes()),             // syssize
        (0x1FE, b"\x55\xAA\0\0HdrS\x0F\x02"),           // boot_flag, header and version
        (0x211, &[1]),                                  // loadflags
        (0x22C, &0x7FFF_FFFFu32.to_le_bytes()),         // initrd_addr_max
        (0x236, &[1, 0, 0xFF, 0x07]),                   // xloadflags and cmdline_size
        (0x248, &PAYLOAD_OFFSET.to_le_bytes()),         // payload_offset
        (0x24C, &(payload.len() as u32).to_le_bytes()), // payload_length
        (0x258, &LINUX_ADDRESS.to_le_bytes()),          // pref_address
        (SETUP + 0x200, stub),
    ];
    fields.into_iter().fold(image, |image, (offset, bytes)| patched(image, offset, bytes))
}

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// `data` in gzip, xz, LZ4 and zstd, each as Linux's build leaves it: with the length last.
pub fn payloads(data: &[u8]) -> [Vec<u8>; 4] {
    let mut options = XzOptions::with_preset(0);
    options.set_check_sum_type(CheckType::Crc32);
    options.prepend_pre_filter(FilterType::BcjX86, 0);
    let mut xz = XzWriter::new(Vec::new(), options).unwrap();
    xz.write_all(data).unwrap();

    let mut lz4 = b"\x02\x21\x4C\x18".to_vec();
    for block in data.chunks(50_000).map(lz4_flex::block::compress) {
        lz4.extend((block.len() as u32).to_le_bytes());
        lz4.extend(block);
    }

    let zstd = compress_to_vec(data, CompressionLevel::Fastest);
    let sized = |packed: Vec<u8>| [&packed, (data.len() as u32).as_bytes()].concat();
    [gzip(data), sized(xz.finish().unwrap()), sized(lz4), sized(zstd)]
}

fn multiboot_header(flags: u32) -> [u32; 3] {
    [MULTIBOOT_MAGIC, flags, (MULTIBOOT_MAGIC + flags).wrapping_neg()]
}

/// A flat image with address fields.
pub fn multiboot(code: &[u8]) -> Vec<u8> {
    let addresses = [MULTIBOOT_ADDRESS, MULTIBOOT_ADDRESS, 0, 0, MULTIBOOT_ADDRESS + 32];
    [multiboot_header(1 << 16).as_bytes(), addresses.as_bytes(), code].concat()
}

/// An ELF32 file that is linked 3 GiB above where it loads.
pub fn multiboot_elf(code: &[u8]) -> Vec<u8> {
    let (executable, i386, load, size) = (2u16, 3, 1, code.len() as u32);
    let (header, program_header) = (52u16, 32);
    let (offset, linked) =
        (u32::from(header + program_header) + 12, 0xC000_0000 + MULTIBOOT_ADDRESS);
    [
        b"\x7FELF\x01\x01\x01\0\0\0\0\0\0\0\0\0",
        [executable, i386].as_bytes(),
        [1, linked, header.into(), 0, 0].as_bytes(),
        [header, program_header, 1, 0, 0, 0].as_bytes(),
        [load, offset, linked, MULTIBOOT_ADDRESS, size, size, 0, 1].as_bytes(),
        multiboot_header(0).as_bytes(),
        code,
    ]
    .concat()
}
