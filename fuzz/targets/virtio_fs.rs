//! Requests to the file server. None may reach outside the share, change a read-only one, or leave
//! a device node or a set-ID file of the guest's making.

#![no_main]

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use arbitrary::Arbitrary;
use fuzz::{Number, Path, SECRET, Script, Site};
use libfuzzer_sys::fuzz_target;
use protocol::opcode::*;
use protocol::*;
use rustix::fs::{CWD, FileType, Mode};
use vmm::fuse::{Clock, Server, protocol};
use zerocopy::{FromBytes, IntoBytes};

const UNIQUE: u64 = 77;
const SET_ID_PROGRAM: &[u8] = b"the host's own";

#[derive(Arbitrary, Debug)]
struct Request {
    node: Id,
    op: Op,
    /// Values from 240 up take that many bytes, less 239, off the end.
    cut: u8,
}

/// Of a node or a handle. The server counts them up from 1.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Id(u8);

impl Id {
    fn get(self) -> u64 {
        if self.0 == u8::MAX { u64::MAX } else { (u64::from(self.0) + 1) % 12 }
    }
}

#[derive(Arbitrary, Debug)]
enum Op {
    Lookup(Path),
    Open(u32),
    OpenDir,
    Read {
        handle: Id,
        folder: bool,
        offset: Number,
        size: Number,
    },
    Write {
        handle: Id,
        offset: Number,
        size: u8,
    },
    /// A larger length would really take the host's disk.
    Allocate {
        handle: Id,
        offset: Number,
        length: i16,
        mode: u8,
    },
    SetAttributes {
        valid: u16,
        handle: Id,
        size: Number,
        time: [Number; 2],
        mode: u16,
    },
    Create {
        flags: u32,
        mode: u16,
        name: Path,
    },
    CreateNameless {
        flags: u32,
        mode: u16,
    },
    /// Sets, gets, lists or removes.
    Xattr {
        action: u8,
        is_users: bool,
        size: u8,
    },
    MakeNode {
        mode: u16,
        name: Path,
    },
    MakeFolder {
        mode: u16,
        name: Path,
    },
    Symlink {
        name: Path,
        target: Path,
    },
    Link {
        old: Id,
        name: Path,
    },
    Remove {
        folder: bool,
        name: Path,
    },
    Rename {
        from: Path,
        folder: Id,
        to: Path,
        flags: Option<u8>,
    },
    /// Any opcode, with two numbers for arguments.
    Other(u8, Id, Number),
}

impl Op {
    fn encode(&self, site: &Site) -> (u32, Vec<u8>) {
        let with = |fixed: &[u8], paths: &[Path]| {
            let texts = paths.iter().flat_map(|&path| site.spell(path).into_iter().chain([0]));
            fixed.iter().copied().chain(texts).collect()
        };
        let transfer = |handle: Id, offset: Number, size| TransferIn {
            fh: handle.get(),
            offset: offset.get(),
            size,
            ..Default::default()
        };
        match *self {
            Self::Lookup(name) => (LOOKUP, with(&[], &[name])),
            Self::Open(flags) => (OPEN, flags.as_bytes().into()),
            Self::OpenDir => (OPENDIR, Vec::new()),
            Self::Read { handle, folder, offset, size } => {
                let request = transfer(handle, offset, size.get() as u32);
                (if folder { READDIR } else { READ }, request.as_bytes().into())
            }
            Self::Write { handle, offset, size } => {
                (WRITE, [transfer(handle, offset, size.into()).as_bytes(), &[b'x'; 200]].concat())
            }
            Self::Allocate { handle, offset, length, mode } => {
                let fields = [handle.get(), offset.get(), length as u64, mode.into()];
                (FALLOCATE, fields.as_bytes().into())
            }
            Self::SetAttributes { valid, handle, size, time, mode } => {
                let (seconds, nanoseconds) = (time[0].get() as i64, time[1].get() as u32);
                let request = SetattrIn {
                    valid: valid.into(),
                    fh: handle.get(),
                    size: size.get(),
                    atime: seconds,
                    mtime: seconds,
                    atimensec: nanoseconds,
                    mtimensec: nanoseconds,
                    mode: mode.into(),
                    ..Default::default()
                };
                (SETATTR, request.as_bytes().into())
            }
            Self::Create { flags, mode, name } => {
                (CREATE, with([flags, mode.into(), 0, 0].as_bytes(), &[name]))
            }
            Self::CreateNameless { flags, mode } => {
                (TMPFILE, [flags, mode.into(), 0, 0].as_bytes().into())
            }
            Self::Xattr { action, is_users, size } => {
                let opcode = SETXATTR + u32::from(action % 4);
                let sizes =
                    if opcode == REMOVEXATTR { &[][..] } else { &[size, 0, 0, 0, 0, 0, 0, 0] };
                let name: &[u8] = if is_users { b"user.a\0" } else { b"trusted.a\0" };
                (opcode, [sizes, name, &[b'x'; 200]].concat())
            }
            Self::MakeNode { mode, name } => {
                (MKNOD, with([u32::from(mode), 0, 0, 0].as_bytes(), &[name]))
            }
            Self::MakeFolder { mode, name } => (MKDIR, with(u64::from(mode).as_bytes(), &[name])),
            Self::Symlink { name, target } => (SYMLINK, with(&[], &[name, target])),
            Self::Link { old, name } => (LINK, with(old.get().as_bytes(), &[name])),
            Self::Remove { folder, name } => {
                (if folder { RMDIR } else { UNLINK }, with(&[], &[name]))
            }
            Self::Rename { from, folder, to, flags: None } => {
                (RENAME, with(folder.get().as_bytes(), &[from, to]))
            }
            Self::Rename { from, folder, to, flags: Some(flags) } => {
                (RENAME2, with([folder.get(), flags.into()].as_bytes(), &[from, to]))
            }
            // Eight bytes of a number could spell a path.
            Self::Other(opcode, id, number) => {
                let bytes = number.get().to_le_bytes().map(|it| if it == b'/' { 0 } else { it });
                ((opcode % 64).into(), [id.get().as_bytes(), &bytes].concat())
            }
        }
    }
}

fn encode(opcode: u32, nodeid: u64, arguments: &[u8]) -> Vec<u8> {
    let header = InHeader { opcode, nodeid, unique: UNIQUE, ..Default::default() };
    [header.as_bytes(), arguments].concat()
}

/// The inode number of the file that a successful reply describes.
fn inode(opcode: u32, body: &[u8]) -> Option<u64> {
    match opcode {
        LOOKUP | CREATE | TMPFILE | MKNOD | MKDIR | SYMLINK | LINK => {
            Some(EntryOut::read_from_prefix(body).unwrap().0.attr.ino)
        }
        GETATTR | SETATTR => Some(AttrOut::read_from_bytes(body).unwrap().attr.ino),
        _ => None,
    }
}

fn run(writable: bool, requests: &[Request]) {
    let site = Site::create();
    let set_id = site.inside.join("set-id");
    fs::write(&set_id, SET_ID_PROGRAM).unwrap();
    fs::set_permissions(&set_id, Permissions::from_mode(0o6700)).unwrap();
    rustix::fs::mknodat(CWD, site.inside.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let (inside, outside) = (site.files_inside(), site.files_outside());

    let clock = Clock::new(SystemTime::now(), SystemTime::UNIX_EPOCH, 0, 1_000_000);
    let clock = Some(Arc::new(Mutex::new(clock)));
    let mut server = Server::new(&site.inside, writable).unwrap().on_clock(clock);
    let mut reply = Vec::new();
    // The guest starts with a node for each file, and a few handles.
    let names = ["folder\0", "file\0", "to-folder\0", "to-file\0", "set-id\0", "fifo\0"];
    let lookups = names.map(|name| (LOOKUP, ROOT_ID, name.as_bytes()));
    let mode = [u8::from(writable) * libc::O_RDWR as u8, 0, 0, 0];
    let opens = [(OPENDIR, ROOT_ID, &[][..]), (OPEN, 3, &mode), (OPEN, 6, &mode)];
    for (opcode, nodeid, arguments) in lookups.into_iter().chain(opens) {
        server.answer(0, &encode(opcode, nodeid, arguments), &mut reply);
        assert_eq!(OutHeader::read_from_prefix(&reply).unwrap().0.error, 0);
    }
    for (now, Request { node, op, cut }) in (0..).zip(requests) {
        let (opcode, arguments) = op.encode(&site);
        let mut request = encode(opcode, node.get(), &arguments);
        request.truncate(request.len().saturating_sub(cut.saturating_sub(239).into()));
        server.answer(now, &request, &mut reply);
        let Ok((header, body)) = OutHeader::read_from_prefix(&reply) else { continue };
        assert_eq!((header.len as usize, header.unique), (reply.len(), UNIQUE));
        assert!(!body.windows(SECRET.len()).take(256).any(|window| window == SECRET));
        if header.error == 0 {
            let inode = inode(opcode, body);
            assert!(outside.iter().all(|(_, file)| Some(file.ino()) != inode), "it got out");
        }
    }

    assert_eq!(Site::snapshot(&site.files_outside()), Site::snapshot(&outside));
    let files = site.files_inside();
    assert!(writable || Site::snapshot(&files) == Site::snapshot(&inside), "the share changed");
    for (path, file) in files {
        assert!(!file.file_type().is_char_device() && !file.file_type().is_block_device());
        if file.is_file() && file.mode() & 0o6000 != 0 {
            let length = SET_ID_PROGRAM.len() as u64;
            assert!(file.len() == length && fs::read(&path).unwrap() == SET_ID_PROGRAM, "{path:?}");
        }
    }
}

fuzz_target!(|input: (bool, Script<Request>)| run(!input.0, &input.1));
