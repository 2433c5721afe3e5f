//! The operations that change a writable share.
//!
//! They can give the host no device node and no set-ID file. A change of owner is accepted and
//! has no effect, since programs that find themselves root expect it to succeed.

use std::ffi::OsStr;
use std::io::IoSlice;

use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps,
    UTIME_NOW, UTIME_OMIT,
};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::Server;
use super::clock::{SECOND, Time};
use super::modes::{permissions, prepare_to_write, refuse_sealed, with_mode};
use super::nodes::Found;
use super::protocol::{
    AttrOut, CreateIn, EntryOut, FallocateIn, MkdirIn, MknodIn, Name, OpenOut, SetattrIn,
    TransferIn, WRITE_CACHE, WriteOut, fattr,
};
use super::read::PASSED_ON;

pub(super) struct Writer<'a>(pub &'a mut Server);

impl Writer<'_> {
    pub fn set_attributes(self, node: u64, new: SetattrIn) -> Result<AttrOut> {
        let found = self.0.nodes.get(node)?;
        refuse_sealed(&found)?;
        let has = |field| new.valid & field != 0;
        if has(fattr::MODE) {
            if found.kind() == FileType::Symlink {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmod(found.alias(), permissions(new.mode, found.kind()))?;
        }
        if has(fattr::SIZE) && has(fattr::FH) {
            fs::ftruncate(self.changed(new.fh)?, new.size)?;
        } else if has(fattr::SIZE) {
            let file = self.0.open_file(&found, OFlags::WRONLY)?;
            prepare_to_write(&Found::new(file.clone())?)?;
            fs::ftruncate(file, new.size)?;
        }
        if has(fattr::ATIME | fattr::MTIME) {
            let time = |given, now, seconds, nanoseconds| match (has(given), has(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => self.host_time(&found, seconds, nanoseconds),
            };
            let times = Timestamps {
                last_access: time(fattr::ATIME, fattr::ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(fattr::MTIME, fattr::MTIME_NOW, new.mtime, new.mtimensec),
            };
            fs::utimensat(CWD, found.alias(), &times, AtFlags::empty())?;
        }
        self.0.attributes(node, None)
    }

    fn host_time(&self, file: &Found, seconds: i64, nanoseconds: u32) -> Timespec {
        let guest = Time::from(seconds) * SECOND + Time::from(nanoseconds);
        let (device, inode, _) = file.identity();
        let time = self.0.clock().map_or(guest, |mut clock| clock.host_time(device, inode, guest));
        Timespec { tv_sec: time.div_euclid(SECOND) as i64, tv_nsec: time.rem_euclid(SECOND) as i64 }
    }

    pub fn create(self, parent: u64, new: CreateIn, name: Name) -> Result<(EntryOut, OpenOut)> {
        let folder = self.0.nodes.get(parent)?.fd;
        let flags = OFlags::from_bits_retain(new.flags);
        let mode = permissions(new.mode, FileType::RegularFile);
        // With O_EXCL this follows no symlink, and opens nothing that was there before.
        let exclusive = flags & PASSED_ON | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match fs::openat(folder, name.get(), exclusive, mode) {
            Ok(file) => with_mode(Found::new(file.into())?, mode)?.fd,
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {
                let found = self.0.nodes.find(parent, name)?;
                self.0.open_file(&found, flags)?
            }
            Err(error) => return Err(error),
        };
        let entry = self.0.entry(parent, name, &Found::new(file.clone())?)?;
        let handle = self.0.add_file(entry.nodeid, file, flags);
        Ok((entry, handle))
    }

    /// O_TMPFILE. The guest itself refuses to link one that was opened with O_EXCL.
    pub fn create_nameless(self, parent: u64, new: CreateIn) -> Result<(EntryOut, OpenOut)> {
        let folder = self.0.nodes.get(parent)?.fd;
        let flags = OFlags::from_bits_retain(new.flags);
        let mode = permissions(new.mode, FileType::RegularFile);
        let nameless = flags & OFlags::RWMODE | OFlags::TMPFILE | OFlags::CLOEXEC;
        let found = with_mode(Found::new(fs::openat(folder, c".", nameless, mode)?.into())?, mode)?;
        let (file, mut stat) = (found.fd.clone(), found.stat);
        // Linux's `d_tmpfile` takes one link off.
        stat.st_nlink = 1;
        let node = self.0.nodes.remember_nameless(found)?;
        Ok((self.0.entry_of(node, &stat), self.0.add_file(node, file, flags)))
    }

    pub fn make_node(self, parent: u64, new: MknodIn, name: Name) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(new.mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM);
        }
        let mode = permissions(new.mode, kind);
        fs::mknodat(self.0.nodes.get(parent)?.fd, name.get(), kind, mode, 0)?;
        self.made(parent, name, Some(mode))
    }

    pub fn make_folder(self, parent: u64, new: MkdirIn, name: Name) -> Result<EntryOut> {
        let mode = permissions(new.mode, FileType::Directory);
        fs::mkdirat(self.0.nodes.get(parent)?.fd, name.get(), mode)?;
        self.made(parent, name, Some(mode))
    }

    /// The target is only ever resolved by the guest, in its own file system.
    pub fn symlink(self, parent: u64, name: Name, target: &OsStr) -> Result<EntryOut> {
        fs::symlinkat(target, self.0.nodes.get(parent)?.fd, name.get())?;
        self.made(parent, name, None)
    }

    pub fn link(self, node: u64, parent: u64, name: Name) -> Result<EntryOut> {
        let (file, folder) = (self.0.nodes.get(node)?, self.0.nodes.get(parent)?.fd);
        // What is followed is the alias, which ends at the file itself.
        fs::linkat(CWD, file.alias(), folder, name.get(), AtFlags::SYMLINK_FOLLOW)?;
        self.made(parent, name, None)
    }

    pub fn remove_file(self, parent: u64, name: Name) -> Result<()> {
        self.remove(parent, name, AtFlags::empty())
    }

    pub fn remove_folder(self, parent: u64, name: Name) -> Result<()> {
        self.remove(parent, name, AtFlags::REMOVEDIR)
    }

    pub fn rename(self, from: (u64, Name), to: (u64, Name), flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let nodes = &mut self.0.nodes;
        let (source, target) = (nodes.find(from.0, from.1)?, nodes.find(to.0, to.1).ok());
        let (old, new) = (nodes.path(from.0, from.1)?, nodes.path(to.0, to.1)?);
        let (old_folder, new_folder) = (nodes.get(from.0)?.fd, nodes.get(to.0)?.fd);
        fs::renameat_with(old_folder, from.1.get(), new_folder, to.1.get(), flags)?;
        match target {
            // Between two names of one file, a rename does nothing.
            Some(target) if target.identity() == source.identity() => {}
            Some(target) if flags.contains(RenameFlags::EXCHANGE) => {
                nodes.moved(&[(&source, &old, &new), (&target, &new, &old)]);
            }
            replaced => {
                nodes.moved(&[(&source, &old, &new)]);
                replaced.into_iter().for_each(|found| nodes.unlinked(found));
            }
        }
        Ok(())
    }

    pub fn write(self, request: TransferIn, data: &[u8]) -> Result<WriteOut> {
        let data = data.get(..request.size as usize).ok_or(Errno::INVAL)?;
        let file = self.changed(request.fh)?;
        let appends = OFlags::from_bits_retain(request.flags).contains(OFlags::APPEND)
            && request.transfer_flags & WRITE_CACHE == 0;
        // The guest's offset is where the file ended when it last looked.
        let size = if appends {
            rustix::io::pwritev2(file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)?
        } else {
            rustix::io::pwrite(file, data, request.offset)?
        };
        Ok(WriteOut { size: size as u32, padding: 0 })
    }

    pub fn allocate(self, request: FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(request.mode);
        fs::fallocate(self.changed(request.fh)?, mode, request.offset, request.length)
    }

    /// A file whose contents are about to change.
    fn changed(&self, handle: u64) -> Result<impl std::os::fd::AsFd + use<>> {
        let file = Found::new(self.0.handle(handle)?.clone())?;
        prepare_to_write(&file)?;
        Ok(file.fd)
    }

    fn made(self, parent: u64, name: Name, mode: Option<Mode>) -> Result<EntryOut> {
        let mut found = self.0.nodes.find(parent, name)?;
        if let Some(mode) = mode {
            found = with_mode(found, mode)?;
        }
        self.0.entry(parent, name, &found)
    }

    fn remove(self, parent: u64, name: Name, flags: AtFlags) -> Result<()> {
        let found = self.0.nodes.find(parent, name)?;
        fs::unlinkat(self.0.nodes.get(parent)?.fd, name.get(), flags)?;
        self.0.nodes.unlinked(found);
        Ok(())
    }
}
