//! The operations that look at a share, and the opening of files.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, FileType, Mode, OFlags, RawDir, SeekFrom, Stat};
use rustix::io::{Errno, Result};

use super::clock::{SECOND, Time};
use super::modes::{prepare_to_write, refuse_sealed};
use super::nodes::Found;
use super::protocol::{
    Attr, AttrOut, Dirent, EntryOut, FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, GETATTR_FH, GetattrIn,
    LseekIn, Name, OpenOut, StatfsOut, TransferIn,
};
use super::{Handle, MAX_TRANSFER, Server, put};

/// How long, in its own seconds, the guest may trust a name or attributes without asking again.
const CACHE_SECONDS: u64 = 1;
/// The guest rounds this up to a tick of its timer.
const ONE_TICK: Duration = Duration::from_nanos(1);
/// Where the type bits of a mode lie above those of a folder entry.
const TYPE_SHIFT: u32 = 12;
/// The flags of the guest's open(2) that the host's gets. Each write says whether it appends.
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
        let nodeid = self.nodes.remember(parent, name, found)?;
        Ok(self.entry_of(nodeid, &found.stat))
    }

    pub(super) fn entry_of(&self, nodeid: u64, stat: &Stat) -> EntryOut {
        let (seconds, attr) = (self.trust(stat).as_secs(), self.attr(stat));
        EntryOut { nodeid, entry_valid: seconds, attr_valid: seconds, attr, ..EntryOut::default() }
    }

    pub(super) fn attributes(&self, node: u64, request: Option<GetattrIn>) -> Result<AttrOut> {
        let stat = self.nodes.get(node)?.stat;
        let mut trust = self.trust(&stat);
        // Otherwise each read(2) of a cached page would ask again.
        let handle = request.filter(|it| it.flags & GETATTR_FH != 0).map(|it| it.fh);
        if handle.and_then(|fh| self.handles.get(&fh)).is_some_and(|handle| !handle.writes) {
            trust = trust.max(ONE_TICK);
        }
        let (attr_valid, attr_valid_nsec) = (trust.as_secs(), trust.subsec_nanos());
        Ok(AttrOut { attr_valid, attr_valid_nsec, padding: 0, attr: self.attr(&stat) })
    }

    /// A write that went by a stale name, size or page would lose what another has written.
    fn trust(&self, stat: &Stat) -> Duration {
        let is_file = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
        Duration::from_secs(if self.writable && is_file { 0 } else { CACHE_SECONDS })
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
        let flags = OFlags::from_bits_retain(flags);
        if flags.contains(OFlags::TRUNC) {
            self.writer()?;
        }
        let file = self.open_file(&self.nodes.get(node)?, flags)?;
        Ok(self.add_file(node, file, flags))
    }

    pub(super) fn add_file(&mut self, node: u64, fd: Arc<OwnedFd>, flags: OFlags) -> OpenOut {
        self.nodes.opened(node, &fd);
        let writes = flags.intersects(OFlags::RWMODE);
        // The guest cuts a cached write where its first page ends, and another's could come between.
        let is_direct = writes && flags.contains(OFlags::APPEND) && self.has_direct_io;
        let open_flags = FOPEN_KEEP_CACHE | if is_direct { FOPEN_DIRECT_IO } else { 0 };
        self.add_handle(Handle { fd, writes }, open_flags)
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
            prepare_to_write(found)?;
        } else if flags != OFlags::RDONLY {
            refuse_sealed(found)?;
        }
        fs::open(found.alias(), flags | OFlags::CLOEXEC, Mode::empty()).map(Arc::new)
    }

    pub(super) fn open_folder(&mut self, node: u64) -> Result<OpenOut> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::openat(self.nodes.get(node)?.fd, c".", flags, Mode::empty())?;
        Ok(self.add_handle(Handle { fd: folder.into(), writes: false }, 0))
    }

    fn add_handle(&mut self, handle: Handle, open_flags: u32) -> OpenOut {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, handle);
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

    /// The guest keeps its own position, and asks only where holes and data lie.
    pub(super) fn seek(&self, request: LseekIn) -> Result<u64> {
        let from = match request.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(request.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.handle(request.fh)?, from)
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
        let shown = |id, ours, in_guest| if id == ours { in_guest } else { id };
        let time = |seconds: i64, nanoseconds: u64| {
            let host = Time::from(seconds) * SECOND + Time::from(nanoseconds);
            let stamp = (stat.st_dev, stat.st_ino, host);
            let time = self.clock().map_or(host, |mut clock| clock.guest_time(stamp));
            (time.div_euclid(SECOND) as i64, time.rem_euclid(SECOND) as u32)
        };
        let (atime, atimensec) = time(stat.st_atime, stat.st_atime_nsec);
        let (mtime, mtimensec) = time(stat.st_mtime, stat.st_mtime_nsec);
        let (ctime, ctimensec) = time(stat.st_ctime, stat.st_ctime_nsec);
        Attr {
            ino: self.nodes.inode_number(stat.st_dev, stat.st_ino),
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            atime,
            mtime,
            ctime,
            atimensec,
            mtimensec,
            ctimensec,
            mode: stat.st_mode,
            nlink: stat.st_nlink as u32,
            uid: shown(stat.st_uid, self.owner.0, self.guest_owner.0),
            gid: shown(stat.st_gid, self.owner.1, self.guest_owner.1),
            rdev: stat.st_rdev as u32,
            // Zero leaves the block size to the guest, so that it is the same on every host.
            ..Attr::default()
        }
    }
}
