//! The compressions that vmm undoes on the host, far faster than an emulated guest can.

use std::io::{self, Read};

use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use super::{MAX_INITRD, MAX_KERNEL};

const LZ4_LEGACY_MAGIC: &[u8] = b"\x02\x21\x4C\x18";
const LZ4_LEGACY_BLOCK: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Xz,
    /// The legacy frame of `lz4 -l`, which has no checksum.
    Lz4,
    Zstd,
}

impl Compression {
    pub fn of(data: &[u8]) -> Option<Self> {
        let magics: [(&[u8], Self); _] = [
            (b"\x1F\x8B", Self::Gzip),
            (b"\xFD7zXZ\0", Self::Xz),
            (LZ4_LEGACY_MAGIC, Self::Lz4),
            (b"\x28\xB5\x2F\xFD", Self::Zstd),
        ];
        magics.into_iter().find_map(|(magic, kind)| data.starts_with(magic).then_some(kind))
    }

    /// Unpacks one stream, and ignores the length that Linux puts after it. The checksum is
    /// verified when the reader reaches the end.
    pub fn reader(self, data: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(data)),
            Self::Xz => {
                let limit_kib = (MAX_KERNEL / 1024) as u32;
                Box::new(lzma_rust2::XzReader::new_mem_limit(data, false, limit_kib))
            }
            Self::Lz4 => Box::new(Lz4 {
                packed: &data[LZ4_LEGACY_MAGIC.len()..],
                block: vec![0; LZ4_LEGACY_BLOCK],
                unread: 0..0,
            }),
            Self::Zstd => Box::new(Zstd(StreamingDecoder::new(data).map_err(io::Error::other)?)),
        })
    }
}

/// Unpacks a whole module or initrd.
pub fn decompress(data: &[u8]) -> io::Result<Vec<u8>> {
    let unknown = || io::Error::other("it is not compressed with gzip, xz, lz4 or zstd");
    let mut bytes = Vec::new();
    let mut reader = Compression::of(data).ok_or_else(unknown)?.reader(data)?.take(MAX_INITRD);
    reader.read_to_end(&mut bytes)?;
    if reader.limit() == 0 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

struct Lz4<'a> {
    packed: &'a [u8],
    block: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Read for Lz4<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty()
            && let Some((length, rest @ [_, ..])) = self.packed.split_first_chunk()
        {
            let (packed, rest) = rest
                .split_at_checked(u32::from_le_bytes(*length) as usize)
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            let length = lz4_flex::block::decompress_into(packed, &mut self.block);
            (self.packed, self.unread) = (rest, 0..length.map_err(io::Error::other)?);
        }
        let length = (&self.block[self.unread.clone()]).read(buffer)?;
        self.unread.start += length;
        Ok(length)
    }
}

/// ruzstd computes the checksum, and leaves comparing it to its caller.
struct Zstd<'a>(StreamingDecoder<&'a [u8], FrameDecoder>);

impl Read for Zstd<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let frame = &self.0.decoder;
        let stored = frame.get_checksum_from_data();
        if length == 0 && stored.is_some() && stored != frame.get_calculated_checksum() {
            return Err(io::Error::other("wrong checksum"));
        }
        Ok(length)
    }
}
