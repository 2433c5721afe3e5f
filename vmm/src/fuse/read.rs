//! The operations that look at a share, and the opening of files.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, FileType, Mode, OFlags, RawDir, SeekFrom, Stat};
use rustix::io::{Errno, Result};

use super::nodes::Found;
use super::protocol::{
    Attr, AttrOut, Dirent, EntryOut, FOPEN_KEEP_CACHE, Name, OpenOut, StatfsOut, TransferIn,
};
use super::write::clear_set_id;
use super::{MAX_TRANSFER, Server, put};

/// How long, in its own seconds, the guest may trust a name or attributes without asking again.
const CACHE_SECONDS: u64 = 1;
/// Where the type bits of a mode lie above those of a folder entry.
const TYPE_SHIFT: u32 = 12;
/// The flags of the guest's open(2) that the host's gets. The guest works out where to append.
pub(super) const PASSED_ON: OFlags = OFlags::RWMODE.union(OFlags::TRUNC);

impl Server {
    pub(super) fn look_up(&mut self, parent: u64, name: Name) -> Result<EntryOut> {
        match self.nodes.find(parent, name) {
            Ok(found) => self.entry(parent, name, &found),
            // Node 0 is an absence that the guest may cache.
            Err(Errno::NOENT) => Ok(EntryOut { entry_valid: CACHE_SECONDS, ..EntryOut::default() }),
            Err(error) => Err(error),
        }
    }

    pub(super) fn entry(&mut self, parent: u64, name: Name, found: &Found) -> Result<EntryOut> {
        Ok(EntryOut {
            nodeid: self.nodes.remember(parent, name, found)?,
            entry_valid: CACHE_SECONDS,
            attr_valid: CACHE_SECONDS,
            attr: self.attr(&found.stat),
            ..EntryOut::default()
        })
    }

    pub(super) fn attributes(&self, node: u64) -> Result<AttrOut> {
        let attr = self.attr(&self.nodes.get(node)?.stat);
        Ok(AttrOut { attr_valid: CACHE_SECONDS, attr, ..AttrOut::default() })
    }

    pub(super) fn read_link(&self, node: u64, reply: &mut Vec<u8>) -> Result<()> {
        reply.extend(fs::readlinkat(self.nodes.get(node)?.fd, c"", Vec::new())?.as_bytes());
        Ok(())
    }

    pub(super) fn file_system_status(&self, node: u64) -> Result<StatfsOut> {
        let status = fs::fstatvfs(self.nodes.get(node)?.fd)?;
        Ok(StatfsOut {
            blocks: status.f_blocks,
            bfree: status.f_bfree,
            bavail: status.f_bavail,
            files: status.f_files,
            ffree: status.f_ffree,
            bsize: status.f_bsize as u32,
            namelen: status.f_namemax as u32,
            frsize: status.f_frsize as u32,
            ..StatfsOut::default()
        })
    }

    pub(super) fn open(&mut self, node: u64, flags: u32) -> Result<OpenOut> {
        let file = self.open_file(&self.nodes.get(node)?, OFlags::from_bits_retain(flags))?;
        self.nodes.opened(node, &file);
        Ok(self.add_handle(file, FOPEN_KEEP_CACHE))
    }

    /// Devices, FIFOs and sockets are the guest's own affair, and never opened on the host.
    pub(super) fn open_file(&self, found: &Found, flags: OFlags) -> Result<Arc<OwnedFd>> {
        let flags = flags & PASSED_ON;
        if found.kind() != FileType::RegularFile {
            return Err(Errno::ACCESS);
        }
        if flags != OFlags::RDONLY && !self.writable {
            return Err(Errno::ROFS);
        }
        if flags.contains(OFlags::TRUNC) {
            clear_set_id(found)?;
        }
        fs::open(found.alias(), flags | OFlags::CLOEXEC, Mode::empty()).map(Arc::new)
    }

    pub(super) fn open_folder(&mut self, node: u64) -> Result<OpenOut> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::openat(self.nodes.get(node)?.fd, c".", flags, Mode::empty())?;
        Ok(self.add_handle(folder.into(), 0))
    }

    pub(super) fn add_handle(&mut self, file: Arc<OwnedFd>, open_flags: u32) -> OpenOut {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, file);
        OpenOut { fh: self.last_handle, open_flags, padding: 0 }
    }

    pub(super) fn read(&self, request: TransferIn, reply: &mut Vec<u8>) -> Result<()> {
        let file = self.handle(request.fh)?;
        let (mut filled, mut offset) = (reply.len(), request.offset);
        reply.resize(filled + request.size.min(MAX_TRANSFER) as usize, 0);
        // The guest takes a short read for the end of the file.
        while filled < reply.len() {
            match rustix::io::pread(file, &mut reply[filled..], offset)? {
                0 => reply.truncate(filled),
                length => (filled, offset) = (filled + length, offset + length as u64),
            }
        }
        Ok(())
    }

    pub(super) fn read_folder(&self, request: TransferIn, reply: &mut Vec<u8>) -> Result<()> {
        let folder = self.handle(request.fh)?;
        let device = fs::fstat(folder)?.st_dev;
        fs::seek(folder, SeekFrom::Start(request.offset))?;
        let limit = reply.len() + request.size.min(MAX_TRANSFER) as usize;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let end = (reply.len() + size_of::<Dirent>() + name.len())
                .next_multiple_of(align_of::<Dirent>());
            if end > limit {
                break;
            }
            let dirent = Dirent {
                ino: self.nodes.inode_number(device, entry.ino()),
                off: entry.next_entry_cookie(),
                namelen: name.len() as u32,
                kind: match entry.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    kind => kind.as_raw_mode() >> TYPE_SHIFT,
                },
            };
            put(reply, dirent);
            reply.extend(name);
            reply.resize(end, 0);
        }
        Ok(())
    }

    fn attr(&self, stat: &Stat) -> Attr {
        let as_root = |id, ours| if id == ours { 0 } else { id };
        Attr {
            ino: self.nodes.inode_number(stat.st_dev, stat.st_ino),
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            atime: stat.st_atime,
            mtime: stat.st_mtime,
            ctime: stat.st_ctime,
            atimensec: stat.st_atime_nsec as u32,
            mtimensec: stat.st_mtime_nsec as u32,
            ctimensec: stat.st_ctime_nsec as u32,
            mode: stat.st_mode,
            nlink: stat.st_nlink as u32,
            uid: as_root(stat.st_uid, self.owner.0),
            gid: as_root(stat.st_gid, self.owner.1),
            rdev: stat.st_rdev as u32,
            // Zero leaves the block size to the guest, so that it is the same on every host.
            ..Attr::default()
        }
    }
}
