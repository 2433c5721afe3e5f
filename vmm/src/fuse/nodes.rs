//! The files that the guest has looked up, and the only way from a node ID to a host file.
//!
//! A node is a path below the shared folder, not a descriptor, since a guest caches more inodes
//! than a process may have open. Each use walks the path one name at a time and follows no
//! symlink, so it stays below the folder whatever has been renamed or replaced since.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::protocol::{Name, ROOT_ID};

/// The most that one share's nodes may take, which is room for some two million.
const MAX_BYTES: usize = 512 << 20;
const BYTES_PER_NODE: usize = 200;

/// File systems whose files are controls of the host's kernel and processes.
const KERNEL_FILE_SYSTEMS: [fs::FsWord; 6] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::DEBUGFS_MAGIC,
    libc::TRACEFS_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
];

/// A descriptor that names a file without opening it, and the file's status.
pub struct Found {
    pub fd: Arc<OwnedFd>,
    pub stat: Stat,
}

impl Found {
    pub fn new(fd: Arc<OwnedFd>) -> Result<Self> {
        Ok(Self { stat: fs::fstat(&fd)?, fd })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// A path to this very file, even if it is a symlink, for calls that take no such descriptor.
    pub fn alias(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn identity(&self) -> Identity {
        (self.stat.st_dev, self.stat.st_ino, self.kind().as_raw_mode())
    }
}

/// Device, inode number and type.
type Identity = (u64, u64, u32);

struct Node {
    path: PathBuf,
    identity: Identity,
    lookups: u64,
    /// These keep the file within reach once its path is gone: while the guest has it open, and
    /// after the guest removed the name by which we knew it.
    open: Weak<OwnedFd>,
    unlinked: Option<Arc<OwnedFd>>,
}

pub struct Nodes {
    root: Arc<OwnedFd>,
    nodes: HashMap<u64, Node>,
    ids: HashMap<Identity, u64>,
    last_id: u64,
    bytes: usize,
    /// The host's file systems that have been admitted, in the order of their first use.
    devices: Vec<u64>,
}

impl Nodes {
    pub fn new(folder: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = Found::new(fs::open(folder, flags, Mode::empty())?.into())?;
        let (nodes, ids, devices) = Default::default();
        let mut nodes =
            Self { root: root.fd.clone(), nodes, ids, last_id: ROOT_ID, bytes: 0, devices };
        nodes.admit(&root)?;
        Ok(nodes)
    }

    pub fn clear(&mut self) {
        (self.nodes, self.ids, self.bytes) = Default::default();
    }

    /// ESTALE has the guest look the path up again.
    pub fn get(&self, id: u64) -> Result<Found> {
        if id == ROOT_ID {
            return Found::new(self.root.clone());
        }
        let node = self.nodes.get(&id).ok_or(Errno::STALE)?;
        if let Some(fd) = node.unlinked.clone().or_else(|| node.open.upgrade()) {
            return Found::new(fd);
        }
        let walk = node.path.iter().try_fold(self.root.clone(), step);
        match walk.and_then(Found::new) {
            Ok(found) if found.identity() == node.identity => Ok(found),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    /// The file that `name` is in the folder `parent`.
    pub fn find(&mut self, parent: u64, name: Name) -> Result<Found> {
        let found = Found::new(step(self.get(parent)?.fd, name.get())?)?;
        self.admit(&found)?;
        Ok(found)
    }

    /// Counts a lookup of what was found as `name` in `parent`, and gives its node ID.
    pub fn remember(&mut self, parent: u64, name: Name, found: &Found) -> Result<u64> {
        self.insert(self.path(parent, name)?, found)
    }

    /// The same for a file that has no name yet.
    pub fn remember_nameless(&mut self, found: Found) -> Result<u64> {
        let id = self.insert(PathBuf::new(), &found)?;
        self.unlinked(found);
        Ok(id)
    }

    fn insert(&mut self, path: PathBuf, found: &Found) -> Result<u64> {
        if self.bytes + cost(&path) > MAX_BYTES {
            return Err(Errno::NOMEM);
        }
        self.bytes += cost(&path);
        let identity = found.identity();
        let id = *self.ids.entry(identity).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        let (lookups, open) = match self.nodes.remove(&id) {
            Some(old) => {
                self.bytes -= cost(&old.path);
                (old.lookups + 1, old.open)
            }
            None => (1, Weak::new()),
        };
        self.nodes.insert(id, Node { path, identity, lookups, open, unlinked: None });
        Ok(id)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.bytes -= cost(&node.path);
            self.ids.remove(&node.identity);
            self.nodes.remove(&id);
        }
    }

    /// Notes that the guest has opened a regular file.
    pub fn opened(&mut self, id: u64, file: &Arc<OwnedFd>) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|node| node.open.strong_count() == 0) {
            node.open = Arc::downgrade(file);
        }
    }

    /// Notes that the guest has removed one of the file's names.
    pub fn unlinked(&mut self, found: Found) {
        if let Some(node) = self.ids.get(&found.identity()).and_then(|id| self.nodes.get_mut(id)) {
            node.unlinked = Some(found.fd);
        }
    }

    /// Notes that the guest has moved each file, and all below it, from one path to another.
    pub fn moved(&mut self, moves: &[(&Found, &Path, &Path)]) {
        let mut follow = |node: &mut Node| {
            let path = moves.iter().find_map(|(_, from, to)| {
                Some(to.iter().chain(node.path.strip_prefix(from).ok()?).collect::<PathBuf>())
            });
            if let Some(path) = path.filter(|path| self.bytes + cost(path) <= MAX_BYTES) {
                self.bytes = self.bytes + cost(&path) - cost(&node.path);
                node.path = path;
            }
        };
        if moves.iter().any(|(found, ..)| found.kind() == FileType::Directory) {
            return self.nodes.values_mut().for_each(follow);
        }
        for id in moves.iter().filter_map(|(found, ..)| self.ids.get(&found.identity())) {
            self.nodes.entry(*id).and_modify(&mut follow);
        }
    }

    pub fn path(&self, parent: u64, name: Name) -> Result<PathBuf> {
        match self.nodes.get(&parent) {
            Some(parent) => Ok(parent.path.join(name.get())),
            None if parent == ROOT_ID => Ok(name.get().into()),
            None => Err(Errno::STALE),
        }
    }

    /// The guest sees one file system, so the top byte tells the host's apart.
    pub fn inode_number(&self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|&known| known == device).unwrap_or(0);
        inode ^ (index as u64) << 56
    }

    fn admit(&mut self, found: &Found) -> Result<()> {
        if !self.devices.contains(&found.stat.st_dev) {
            if KERNEL_FILE_SYSTEMS.contains(&fs::fstatfs(&found.fd)?.f_type) {
                return Err(Errno::ACCESS);
            }
            self.devices.push(found.stat.st_dev);
        }
        Ok(())
    }
}

fn step(folder: impl AsFd, name: &OsStr) -> Result<Arc<OwnedFd>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(folder, name, flags, Mode::empty()).map(Arc::new)
}

fn cost(path: &Path) -> usize {
    BYTES_PER_NODE + path.as_os_str().len()
}
