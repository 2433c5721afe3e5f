//! A FUSE server for one host folder, which needs no privilege and trusts no request.
//!
//! The guest can reach only what lies below the folder: names are single components, the host
//! follows no symlink, and only regular files and folders are ever opened. The user's own files
//! appear as those of one user of the guest. Locks stay within the guest.

mod clock;
mod modes;
mod nodes;
pub mod protocol;
mod read;
#[cfg(test)]
mod tests;
mod write;
mod xattr;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use zerocopy::{Immutable, IntoBytes};

use crate::layout::PAGE_SIZE;
pub use clock::Clock;
pub use modes::SEALED;
use nodes::Nodes;
use protocol::{Arguments, InHeader, InitIn, InitOut, OutHeader, Rename2In, init, opcode};

/// The most data in one read or write.
const MAX_TRANSFER: u32 = 1 << 20;
/// A write's data and its headers.
pub const MAX_REQUEST: usize = MAX_TRANSFER as usize + PAGE_SIZE as usize;

/// A file or a folder that the guest has open.
struct Handle {
    fd: Arc<OwnedFd>,
    writes: bool,
}

pub struct Server {
    nodes: Nodes,
    writable: bool,
    handles: HashMap<u64, Handle>,
    last_handle: u64,
    /// The host's user and group, and those of the guest that they appear as.
    owner: (u32, u32),
    guest_owner: (u32, u32),
    /// Without one, times pass as they are.
    clock: Option<Arc<Mutex<Clock>>>,
    /// The request in hand may have changed the host's files.
    is_changing: bool,
    /// The guest keeps its page cache true across direct writes, and can map a file that makes them.
    has_direct_io: bool,
    lacked_descriptors: bool,
}

impl Server {
    pub fn new(folder: &Path, writable: bool) -> io::Result<Self> {
        // Each file that is open in the guest is open here. The old limit will do if need be.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        Ok(Self {
            nodes: Nodes::new(folder)?,
            writable,
            handles: HashMap::new(),
            last_handle: 0,
            owner: (geteuid().as_raw(), getegid().as_raw()),
            guest_owner: (0, 0),
            clock: None,
            is_changing: false,
            has_direct_io: false,
            lacked_descriptors: false,
        })
    }

    /// Shows the user's files as this user's and group's, in place of root's.
    pub fn owned_by(self, guest_owner: (u32, u32)) -> Self {
        Self { guest_owner, ..self }
    }

    /// Converts the times of files. All of a guest's shares need the same clock.
    pub fn on_clock(self, clock: Option<Arc<Mutex<Clock>>>) -> Self {
        Self { clock, ..self }
    }

    /// Replaces `reply` with the answer to `request`. `now` is the machine clock.
    pub fn answer(&mut self, now: u64, request: &[u8], reply: &mut Vec<u8>) {
        reply.clear();
        let mut arguments = Arguments(request);
        let Ok(header) = arguments.take::<InHeader>() else { return };
        reply.resize(size_of::<OutHeader>(), 0);
        if let Some(mut clock) = self.clock() {
            clock.advance(now);
        }
        let result = self.perform(&header, arguments, reply);
        if std::mem::take(&mut self.is_changing)
            && let Some(mut clock) = self.clock()
        {
            clock.end_change();
        }
        let error = result.err().map_or(0, |error| {
            self.report(error);
            reply.truncate(size_of::<OutHeader>());
            -error.raw_os_error()
        });
        let header = OutHeader { len: reply.len() as u32, error, unique: header.unique };
        reply[..size_of::<OutHeader>()].copy_from_slice(header.as_bytes());
    }

    fn perform(&mut self, header: &InHeader, mut args: Arguments, out: &mut Vec<u8>) -> Result<()> {
        let node = header.nodeid;
        match header.opcode {
            opcode::INIT => put(out, self.init(args.take()?, args.take().unwrap_or(0))?),
            opcode::DESTROY => self.reset(),
            opcode::LOOKUP => put(out, self.look_up(node, args.name()?)?),
            opcode::FORGET => self.nodes.forget(node, args.take()?),
            opcode::GETATTR => put(out, self.attributes(node, args.take().ok())?),
            opcode::READLINK => self.read_link(node, out)?,
            opcode::STATFS => put(out, self.file_system_status(node)?),
            opcode::OPEN => put(out, self.open(node, args.take()?)?),
            opcode::OPENDIR => put(out, self.open_folder(node)?),
            opcode::READ => self.read(args.take()?, out)?,
            opcode::READDIR => self.read_folder(args.take()?, out)?,
            opcode::LSEEK => put(out, self.seek(args.take()?)?),
            opcode::GETXATTR => self.get_xattr(node, args.take()?, args.text()?, out)?,
            opcode::LISTXATTR => self.list_xattrs(node, args.take()?, out)?,
            opcode::FSYNC | opcode::FSYNCDIR => rustix::fs::fsync(self.handle(args.take()?)?)?,
            opcode::RELEASE | opcode::RELEASEDIR => drop(self.handles.remove(&args.take()?)),

            opcode::SETATTR => put(out, self.writer()?.set_attributes(node, args.take()?)?),
            opcode::CREATE => {
                let (entry, handle) = self.writer()?.create(node, args.take()?, args.name()?)?;
                put(out, entry);
                put(out, handle);
            }
            opcode::TMPFILE => {
                let (entry, handle) = self.writer()?.create_nameless(node, args.take()?)?;
                put(out, entry);
                put(out, handle);
            }
            opcode::MKNOD => put(out, self.writer()?.make_node(node, args.take()?, args.name()?)?),
            opcode::MKDIR => {
                put(out, self.writer()?.make_folder(node, args.take()?, args.name()?)?);
            }
            opcode::SYMLINK => put(out, self.writer()?.symlink(node, args.name()?, args.text()?)?),
            opcode::LINK => put(out, self.writer()?.link(args.take()?, node, args.name()?)?),
            opcode::UNLINK => self.writer()?.remove_file(node, args.name()?)?,
            opcode::RMDIR => self.writer()?.remove_folder(node, args.name()?)?,
            opcode::RENAME => {
                let (to, flags) = (args.take()?, RenameFlags::empty());
                self.writer()?.rename((node, args.name()?), (to, args.name()?), flags)?;
            }
            opcode::RENAME2 => {
                let Rename2In { newdir, flags, .. } = args.take()?;
                let flags = RenameFlags::from_bits_retain(flags);
                self.writer()?.rename((node, args.name()?), (newdir, args.name()?), flags)?;
            }
            opcode::WRITE => put(out, self.writer()?.write(args.take()?, args.0)?),
            opcode::FALLOCATE => self.writer()?.allocate(args.take()?)?,
            opcode::SETXATTR => {
                self.writer()?.set_xattr(node, args.take()?, args.text()?, args.0)?;
            }
            opcode::REMOVEXATTR => self.writer()?.remove_xattr(node, args.text()?)?,
            // The guest remembers this, and does without or does it another way.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn init(&mut self, offer: InitIn, flags2: u32) -> Result<InitOut> {
        if offer.major != protocol::MAJOR {
            return Err(Errno::PROTO);
        }
        self.reset();
        let flags2 = flags2 & init::DIRECT_IO_ALLOW_MMAP;
        self.has_direct_io = offer.flags & init::INIT_EXT != 0 && flags2 != 0;
        let features = init::ASYNC_READ
            | init::ATOMIC_O_TRUNC
            | init::BIG_WRITES
            | init::AUTO_INVAL_DATA
            | init::MAX_PAGES
            // Without this, the guest asks for a file's capabilities before each write.
            | init::HANDLE_KILLPRIV_V2
            | init::INIT_EXT
            | if self.writable { 0 } else { init::CACHE_SYMLINKS };
        Ok(InitOut {
            major: protocol::MAJOR,
            minor: protocol::MINOR,
            max_readahead: offer.max_readahead,
            flags: offer.flags & features,
            flags2,
            max_write: MAX_TRANSFER,
            max_pages: (MAX_TRANSFER / PAGE_SIZE as u32) as u16,
            ..InitOut::default()
        })
    }

    fn reset(&mut self) {
        self.nodes.clear();
        self.handles.clear();
    }

    fn handle(&self, handle: u64) -> Result<&Arc<OwnedFd>> {
        self.handles.get(&handle).map(|handle| &handle.fd).ok_or(Errno::BADF)
    }

    /// The way to every operation that changes the host's files.
    fn writer(&mut self) -> Result<write::Writer<'_>> {
        if !self.writable {
            return Err(Errno::ROFS);
        }
        self.is_changing = true;
        if let Some(mut clock) = self.clock() {
            clock.begin_change();
        }
        Ok(write::Writer(self))
    }

    fn clock(&self) -> Option<MutexGuard<'_, Clock>> {
        self.clock.as_ref().map(|clock| clock.lock().unwrap())
    }

    /// The guest's program would blame its own limit.
    fn report(&mut self, error: Errno) {
        let limit = match error {
            Errno::MFILE => "vmm's hard limit, `ulimit -Hn`",
            Errno::NFILE => "the host's fs.file-max",
            _ => return,
        };
        if !std::mem::replace(&mut self.lacked_descriptors, true) {
            log::warn!(
                "the host has run out of file descriptors, with {} of a shared folder's files open \
                 in the guest; raise {limit}",
                self.handles.len()
            );
        }
    }
}

fn put(reply: &mut Vec<u8>, value: impl IntoBytes + Immutable) {
    reply.extend_from_slice(value.as_bytes());
}
