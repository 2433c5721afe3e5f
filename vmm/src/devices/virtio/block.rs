//! The block device (virtio 1.2, section 5.2), on a raw image.
//!
//! The host's page cache is its write cache, which a flush empties. It has no discard.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Device;

const SECTOR: u64 = 512;
/// The most bytes in one of a request's buffers, and the most buffers.
const SIZE_MAX: u32 = 64 << 10;
const SEG_MAX: u32 = 128;
const MAX_TRANSFER: usize = (SIZE_MAX * SEG_MAX) as usize;

/// How the images begin that are not raw, and that a guest's writes would ruin.
const FORMATS: [(&[u8], &str); 3] =
    [(b"QFI\xFB", "qcow2"), (b"KDMV", "VMDK"), (b"vhdxfile", "VHDX")];

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("it is neither a file nor a block device")]
    NotImage,
    #[error("it is empty; `truncate -s 1G FILE` makes a blank disk")]
    Empty,
    #[error(
        "its {0} bytes are not whole sectors of {SECTOR}; `truncate -s %{SECTOR} FILE` pads it"
    )]
    PartialSector(u64),
    #[error("it is a {0} image; `qemu-img convert -O raw` makes a raw one")]
    NotRaw(&'static str),
    #[error("another --disk or another program has it, and only readers can share one; add ,ro")]
    InUse,
    #[error("it cannot be written ({0}); add ,ro")]
    ReadOnly(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The start of `virtio_blk_config`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Config {
    capacity: u64,
    size_max: u32,
    seg_max: u32,
}

/// The start of `virtio_blk_req`.
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

pub struct Disk {
    image: File,
    path: PathBuf,
    writable: bool,
    serial: String,
    config: Config,
    has_failed: bool,
}

impl Disk {
    /// The guest sees `number` in the disk's serial number.
    pub fn open(path: &Path, writable: bool, number: usize) -> Result<Self, DiskError> {
        // Opening a FIFO would wait for its other end.
        let kind = fs::metadata(path)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(DiskError::NotImage);
        }
        let mut image = File::open(path)?;
        if writable {
            image =
                File::options().read(true).write(true).open(path).map_err(DiskError::ReadOnly)?;
        }
        // On a file system with no locks the image is still good.
        let locked = if writable { image.try_lock() } else { image.try_lock_shared() };
        if matches!(locked, Err(TryLockError::WouldBlock)) {
            return Err(DiskError::InUse);
        }
        let mut head = [0; 8];
        image.read_at(&mut head, 0)?;
        if let Some((_, format)) = FORMATS.iter().find(|(magic, _)| head.starts_with(magic)) {
            return Err(DiskError::NotRaw(format));
        }
        let capacity = match image.seek(SeekFrom::End(0))? {
            0 => return Err(DiskError::Empty),
            size if size.is_multiple_of(SECTOR) => size / SECTOR,
            size => return Err(DiskError::PartialSector(size)),
        };
        let config = Config { capacity, size_max: SIZE_MAX, seg_max: SEG_MAX };
        let serial = format!("disk{number}");
        Ok(Self { image, path: path.into(), writable, serial, config, has_failed: false })
    }

    /// Gives the request's status.
    fn perform(&mut self, header: &Header, input: &[u8], output: &mut [u8]) -> u32 {
        let done = match header.kind {
            VIRTIO_BLK_T_IN => self
                .offset(header.sector, output.len())
                .map(|offset| self.image.read_exact_at(output, offset)),
            VIRTIO_BLK_T_OUT => self
                .offset(header.sector, input.len())
                .filter(|_| self.writable)
                .map(|offset| self.image.write_all_at(input, offset)),
            VIRTIO_BLK_T_FLUSH => Some(if self.writable { self.image.sync_data() } else { Ok(()) }),
            VIRTIO_BLK_T_GET_ID => output.get_mut(..VIRTIO_BLK_ID_BYTES as usize).map(|id| {
                id[..self.serial.len()].copy_from_slice(self.serial.as_bytes());
                Ok(())
            }),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        if let Some(Err(error)) = &done
            && !std::mem::replace(&mut self.has_failed, true)
        {
            log::warn!("the guest gets I/O errors from --disk {}: {error}", self.path.display());
        }
        if matches!(done, Some(Ok(()))) { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }
    }

    /// Where a transfer starts in the image, if it is of whole sectors that are all there.
    fn offset(&self, sector: u64, length: usize) -> Option<u64> {
        let end = sector.checked_add(length as u64 / SECTOR)?;
        ((length as u64).is_multiple_of(SECTOR) && end <= self.config.capacity)
            .then(|| sector * SECTOR)
    }
}

impl Device for Disk {
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUES: usize = 1;
    const MAX_REQUEST: usize = size_of::<Header>() + MAX_TRANSFER;

    fn features(&self) -> u64 {
        let always = [VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_FLUSH];
        let bits = always.into_iter().chain((!self.writable).then_some(VIRTIO_BLK_F_RO));
        bits.map(|bit| 1 << bit).sum()
    }

    fn config(&self) -> &[u8] {
        self.config.as_bytes()
    }

    fn answer(&mut self, _: u64, request: &[u8], room: usize, reply: &mut Vec<u8>) -> Option<()> {
        let (header, input) = Header::read_from_prefix(request).ok()?;
        // The last byte is for the status.
        let length = room.checked_sub(1).filter(|&length| length <= MAX_TRANSFER)?;
        reply.clear();
        reply.resize(room, 0);
        reply[length] = self.perform(&header, input, &mut reply[..length]) as u8;
        Some(())
    }
}
