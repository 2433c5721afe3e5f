//! The guest's files as the command will see them, and those of them that init must make.
//!
//! A host path keeps its name in the guest. Its symbolic links are resolved in the guest's view:
//! whatever a `--root` or an `--initrd` has is used as it is, and the rest comes from the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use firmware::protocol::PAGE;
use libc::{S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG};

use super::view::View;
use crate::command::error::{Context, Error};

/// Linux's limit for one path.
const MAX_LINKS: usize = 40;
/// The most that is copied into a guest of any size.
const MAX_SIZE: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Folder,
    /// A folder in which anyone may create files.
    Scratch,
    /// The host's file that the [`View`] gives.
    HostFile {
        executable: bool,
        size: u64,
    },
    File {
        executable: bool,
        bytes: Vec<u8>,
    },
    Link(PathBuf),
    Device {
        major: u32,
        minor: u32,
    },
    Fifo,
    /// A FIFO, socket or device that is not ours.
    Special,
}

impl Node {
    /// Describes a host file, following no link.
    pub fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::symlink_metadata(path)?;
        Ok(match metadata.file_type() {
            kind if kind.is_dir() => Self::Folder,
            kind if kind.is_symlink() => Self::Link(fs::read_link(path)?),
            kind if kind.is_file() => Self::HostFile {
                executable: metadata.permissions().mode() & 0o111 != 0,
                size: metadata.len(),
            },
            _ => Self::Special,
        })
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder | Self::Scratch)
    }

    pub fn is_executable(&self) -> bool {
        matches!(
            self,
            Self::HostFile { executable: true, .. } | Self::File { executable: true, .. }
        )
    }

    /// Its type and permissions in the guest.
    pub fn mode(&self) -> u32 {
        match self {
            Self::Folder => S_IFDIR | 0o755,
            Self::Scratch => S_IFDIR | 0o1777,
            Self::HostFile { .. } | Self::File { .. } if self.is_executable() => S_IFREG | 0o755,
            Self::HostFile { .. } | Self::File { .. } => S_IFREG | 0o644,
            Self::Link(_) => S_IFLNK | 0o777,
            Self::Device { .. } => S_IFCHR | 0o666,
            Self::Fifo => S_IFIFO | 0o666,
            Self::Special => 0,
        }
    }

    /// The guest memory that it takes.
    fn cost(&self) -> u64 {
        let size = match self {
            Self::HostFile { size, .. } => *size,
            Self::File { bytes, .. } => bytes.len() as u64,
            _ => 0,
        };
        size.max(1).next_multiple_of(PAGE as u64)
    }
}

/// Where the files under a folder come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Area {
    /// The initramfs: writable, and lost when the guest ends.
    Private,
    /// The same path under `--root`.
    Root,
    /// A live host folder, by its virtio-fs tag.
    Share { tag: String, source: PathBuf, writable: bool },
    /// /proc, /sys and /dev.
    Kernel,
}

/// Where a path leads.
pub struct Walk {
    /// With no link left in it.
    pub path: PathBuf,
    pub node: Node,
    /// What the guest lacks along the way, the end included.
    missing: Vec<(PathBuf, Node)>,
}

impl Walk {
    pub fn is_in_guest(&self) -> bool {
        self.missing.is_empty()
    }
}

pub struct Tree {
    pub nodes: BTreeMap<PathBuf, Node>,
    pub areas: BTreeMap<PathBuf, Area>,
    /// The folders of `--root` that gain entries, and so cannot be mounted whole.
    pub opened: BTreeSet<PathBuf>,
    pub root: Option<PathBuf>,
    /// The entries of `--initrd`, without their contents.
    pub initrd: BTreeMap<PathBuf, Node>,
    pub view: View,
    size: u64,
    limit: u64,
}

impl Tree {
    pub fn new(root: Option<PathBuf>, initrd: BTreeMap<PathBuf, Node>, limit: u64) -> Self {
        let top = if root.is_some() { Area::Root } else { Area::Private };
        let areas = BTreeMap::from([("/".into(), top)]);
        let opened = BTreeSet::from(["/".into()]);
        Self {
            nodes: BTreeMap::new(),
            areas,
            opened,
            root,
            initrd,
            view: View::default(),
            size: 0,
            limit: limit.min(MAX_SIZE),
        }
    }

    /// The innermost area that holds `path`, and the folder where it starts.
    pub fn area<'a>(&self, path: &'a Path) -> (&'a Path, &Area) {
        let mut enclosing = path.ancestors().filter_map(|top| Some((top, self.areas.get(top)?)));
        enclosing.next().expect("paths are absolute, and / has an area")
    }

    /// Where on the host the guest reads `path` from, if it is served live.
    pub fn live_source(&self, path: &Path) -> Option<PathBuf> {
        let (top, source) = match self.area(path) {
            (_, Area::Root) => (Path::new("/"), self.root.as_ref()?),
            (top, Area::Share { source, .. }) => (top, source),
            _ => return None,
        };
        Some(source.iter().chain(path.strip_prefix(top).ok()?).collect())
    }

    /// The area in which the folder that holds `path` lies.
    pub fn outer_area(&self, path: &Path) -> Option<&Area> {
        Some(self.area(path.parent()?).1)
    }

    /// Whether the guest sees the host's own `path`, live.
    pub fn is_live(&self, path: &Path) -> bool {
        self.live_source(path).is_some_and(|source| source == self.view.on_host(path))
    }

    /// Whether the guest's `path` has the contents of the host's.
    pub fn is_from_host(&self, path: &Path) -> bool {
        matches!(self.nodes.get(path), Some(Node::HostFile { .. })) || self.is_live(path)
    }

    pub fn existing(&self, path: &Path) -> Option<Node> {
        if let Some(node) = self.nodes.get(path) {
            return Some(node.clone());
        }
        match self.live_source(path) {
            Some(source) => Node::of(&source).ok(),
            None => self.initrd.get(path).cloned(),
        }
    }

    /// Follows an absolute path through the guest's files, and the host's where those run out.
    pub fn walk(&self, path: &Path) -> io::Result<Walk> {
        self.walk_with(path, Node::of)
    }

    fn walk_with(&self, path: &Path, fill: fn(&Path) -> io::Result<Node>) -> io::Result<Walk> {
        let mut walk = Walk { path: "/".into(), node: Node::Folder, missing: Vec::new() };
        let mut rest = path.to_path_buf();
        let mut links = 0;
        loop {
            let mut components = rest.components();
            let Some(component) = components.next() else { return Ok(walk) };
            if !walk.node.is_folder() {
                return Err(io::Error::from_raw_os_error(libc::ENOTDIR));
            }
            let mut next = components.as_path().to_path_buf();
            match component {
                Component::RootDir => walk.path = "/".into(),
                Component::ParentDir => drop(walk.path.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    let here = walk.path.join(name);
                    let node = match self.existing(&here) {
                        Some(node) => node,
                        None => walk
                            .missing
                            .push_mut((here.clone(), fill(&self.view.on_host(&here))?))
                            .1
                            .clone(),
                    };
                    match node {
                        Node::Link(_) if links == MAX_LINKS => {
                            return Err(io::Error::from_raw_os_error(libc::ELOOP));
                        }
                        Node::Link(target) => (next, links) = (target.join(next), links + 1),
                        node => (walk.path, walk.node) = (here, node),
                    }
                }
            }
            rest = next;
        }
    }

    /// Gives the guest what it lacks of a walk, and returns where the walk ends.
    pub fn add(&mut self, walk: Walk) -> Result<PathBuf, Error> {
        if !walk.is_in_guest() && *self.area(&walk.path).1 == Area::Kernel {
            return Err(Error::KernelFolder(walk.path));
        }
        for (path, node) in walk.missing {
            self.insert(path, node)?;
        }
        Ok(walk.path)
    }

    /// Makes a folder and those above it, whether or not the host has them.
    pub fn add_folder(&mut self, path: &Path) -> Result<PathBuf, Error> {
        let host_link_or_folder = |path: &Path| match Node::of(path) {
            Ok(link @ Node::Link(_)) => Ok(link),
            _ => Ok(Node::Folder),
        };
        let walk = self.walk_with(path, host_link_or_folder).to("make the guest's", path)?;
        if !walk.node.is_folder() {
            return Err(io::Error::from_raw_os_error(libc::ENOTDIR)).to("make the guest's", path);
        }
        self.add(walk)
    }

    /// Makes a folder the start of an area, and returns its path with no link left in it.
    pub fn mark(&mut self, path: &Path, area: Area) -> Result<PathBuf, Error> {
        let path = self.add_folder(path)?;
        self.nodes.entry(path.clone()).or_insert(Node::Folder);
        self.areas.insert(path.clone(), area);
        Ok(path)
    }

    /// Puts `node` at `path`, whose folder must exist, in place of whatever is there.
    pub fn insert(&mut self, path: PathBuf, node: Node) -> Result<(), Error> {
        if node == Node::Special {
            return Err(Error::SpecialFile(path));
        }
        self.size += node.cost();
        self.size -= self.nodes.get(&path).map_or(0, Node::cost);
        if self.size > self.limit {
            return Err(match self.limit {
                MAX_SIZE => Error::PastCap(path),
                _ if node.cost() > MAX_SIZE => Error::FilePastCap(path),
                limit => Error::TooLarge { path, limit },
            });
        }
        if let Some(folder) = path.parent()
            && let (top, Area::Root) = self.area(folder)
        {
            let folders = folder.ancestors().take_while(|folder| folder.starts_with(top));
            self.opened.extend(folders.map(PathBuf::from));
        }
        self.nodes.insert(path, node);
        Ok(())
    }

    /// Writes a file of our own, making its folder, unless the guest has one of that name.
    pub fn provide(&mut self, path: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        let folder = self.add_folder(path.parent().expect("a file has a folder"))?;
        let path = folder.join(path.file_name().expect("a file has a name"));
        match self.existing(&path) {
            Some(_) => Ok(()),
            None => self.insert(path, Node::File { executable: false, bytes }),
        }
    }
}

/// The paths of a host folder's entries, in an order that is the same on every host.
pub fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(folder).to("list", folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>().to("list", folder)?;
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A host folder that holds `usr/lib/file`, and `lib` as a link to `usr/lib`.
    fn merged_usr() -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        fs::create_dir_all(top.join("usr/lib")).unwrap();
        fs::write(top.join("usr/lib/file"), "").unwrap();
        symlink("usr/lib", top.join("lib")).unwrap();
        (folder, top)
    }

    #[test]
    fn a_path_brings_the_links_along_it() {
        let (_folder, top) = merged_usr();
        let mut tree = Tree::new(None, BTreeMap::new(), u64::MAX);
        let walk = tree.walk(&top.join("lib/../lib/file")).unwrap();
        assert_eq!(tree.add(walk).unwrap(), top.join("usr/lib/file"));
        assert_eq!(tree.nodes[&top.join("lib")], Node::Link("usr/lib".into()));
    }

    #[test]
    fn a_folder_of_the_initrd_stands_where_the_host_has_a_link() {
        let (_folder, top) = merged_usr();
        let tree = Tree::new(None, BTreeMap::from([(top.join("lib"), Node::Folder)]), u64::MAX);
        assert_eq!(tree.walk(&top.join("lib/file")).unwrap().path, top.join("lib/file"));
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let (_folder, top) = merged_usr();
        symlink("loop", top.join("loop")).unwrap();
        let error = Tree::new(None, BTreeMap::new(), u64::MAX).walk(&top.join("loop")).err();
        assert_eq!(error.unwrap().raw_os_error(), Some(libc::ELOOP));
    }
}
