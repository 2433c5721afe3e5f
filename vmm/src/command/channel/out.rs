//! Writes the files that the guest sends back into the `--out` folders.
//!
//! The guest is not trusted. It names one entry at a time, each is opened relative to its folder,
//! and no link is ever followed. A file appears under its name only once it is complete.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use firmware::protocol::Request;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::command::error::{Context, Error};

const MAX_DEPTH: usize = 256;
/// Never set-user-ID or the like.
const PERMISSIONS: u32 = 0o777;
const OWNER_ALL: u32 = 0o700;

pub struct Receiver {
    destinations: Vec<PathBuf>,
    inputs: BTreeSet<PathBuf>,
    /// The folders from a destination down to the current one.
    folders: Vec<Arc<OwnedFd>>,
    /// The current folder's path, for messages.
    path: PathBuf,
    /// The file that is arriving, unless the host has it already.
    file: Option<(File, Draft)>,
    warned_of_link: bool,
}

/// An entry under a temporary name, which is removed unless it is published.
struct Draft {
    folder: Arc<OwnedFd>,
    temporary: String,
    path: PathBuf,
}

impl Draft {
    fn new(folder: &Arc<OwnedFd>, path: PathBuf) -> Self {
        // Process ids repeat between containers that share a folder.
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), &path);
        Self { folder: folder.clone(), temporary: format!(".vmm-{random:016x}"), path }
    }

    fn publish(self) -> Result<(), Error> {
        let name = self.path.file_name().expect("the name was checked");
        fs::renameat(&self.folder, &self.temporary, &self.folder, name).to("write", &self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.folder, &self.temporary, AtFlags::empty());
    }
}

impl Receiver {
    /// `inputs` are the host's files that the guest was given inside `destinations`.
    pub fn new(destinations: Vec<PathBuf>, inputs: BTreeSet<PathBuf>) -> Self {
        let path = PathBuf::new();
        Self { destinations, inputs, folders: Vec::new(), path, file: None, warned_of_link: false }
    }

    pub fn accept(&mut self, request: Request, values: [u32; 2], data: &[u8]) -> Result<(), Error> {
        match request {
            Request::Collect => self.begin(values[0] as usize),
            Request::Enter => self.enter(data, values[0]),
            Request::Leave if self.folders.len() > 1 => {
                self.folders.pop();
                self.path.pop();
                Ok(())
            }
            Request::File => self.create(data, values[0], values[1] != 0),
            Request::Data => self.append(data),
            Request::Close => self.file.take().map_or(Ok(()), |(mut file, draft)| {
                file.stream_position()
                    .and_then(|end| file.set_len(end))
                    .to("write", &draft.path)?;
                draft.publish()
            }),
            Request::Symlink => self.link(data),
            _ => Err(Error::BadResults),
        }
    }

    fn begin(&mut self, index: usize) -> Result<(), Error> {
        self.path = self.destinations.get(index).ok_or(Error::BadResults)?.clone();
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        let folder = fs::openat(CWD, &self.path, flags, Mode::empty()).to("open", &self.path)?;
        self.folders = vec![folder.into()];
        Ok(())
    }

    /// The current folder and the path of `name` in it, if `name` is a plain name.
    fn locate<'a>(&self, name: &'a [u8]) -> Result<(&Arc<OwnedFd>, &'a OsStr, PathBuf), Error> {
        let is_plain = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
        let folder = self.folders.last().filter(|_| is_plain).ok_or(Error::BadResults)?;
        let name = OsStr::from_bytes(name);
        Ok((folder, name, self.path.join(name)))
    }

    fn enter(&mut self, name: &[u8], mode: u32) -> Result<(), Error> {
        let (parent, name, path) = self.locate(name)?;
        if self.folders.len() > MAX_DEPTH {
            return Err(io::Error::other("it is nested too deeply")).to("make", &path);
        }
        match fs::mkdirat(parent, name, Mode::from(mode & PERMISSIONS | OWNER_ALL)) {
            Err(Errno::EXIST) => {}
            result => result.to("make", &path)?,
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        self.folders.push(fs::openat(parent, name, flags, Mode::empty()).to("open", &path)?.into());
        self.path = path;
        Ok(())
    }

    fn create(&mut self, name: &[u8], mode: u32, untouched: bool) -> Result<(), Error> {
        self.file = None;
        let (folder, _, path) = self.locate(name)?;
        if untouched && self.inputs.contains(&path) {
            return Ok(());
        }
        let draft = Draft::new(folder, path);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = fs::openat(folder, &draft.temporary, flags, Mode::from(mode & PERMISSIONS));
        self.file = Some((file.to("write", &draft.path)?.into(), draft));
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let Some((file, draft)) = &mut self.file else { return Ok(()) };
        // A sparse file may be far larger than the guest's memory, so keep its holes.
        let is_hole = bytes.iter().all(|&byte| byte == 0);
        let result =
            if is_hole { file.seek_relative(bytes.len() as i64) } else { file.write_all(bytes) };
        result.to("write", &draft.path).inspect_err(|_| self.file = None)
    }

    fn link(&mut self, data: &[u8]) -> Result<(), Error> {
        let end = data.iter().position(|&byte| byte == 0).ok_or(Error::BadResults)?;
        let (folder, name, path) = self.locate(&data[..end])?;
        let target = &data[end + 1..];
        if fs::readlinkat(folder, name, []).is_ok_and(|old| old.as_bytes() == target) {
            return Ok(());
        }
        if !stays_inside(OsStr::from_bytes(target).as_ref(), self.folders.len() - 1) {
            if !std::mem::replace(&mut self.warned_of_link, true) {
                log::warn!("links that may lead out of --out are left behind, such as {path:?}");
            }
            return Ok(());
        }
        let draft = Draft::new(folder, path);
        fs::symlinkat(target, folder, &draft.temporary).to("write", &draft.path)?;
        draft.publish()
    }
}

/// Whether a link `depth` folders down cannot lead above the top. A `..` after a name is refused,
/// since the name may be another link.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let components = target.components().filter(|&part| part != Component::CurDir);
    let ups = components.clone().take_while(|&part| part == Component::ParentDir).count();
    ups <= depth && components.skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn receiver() -> (Receiver, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let mut receiver = Receiver::new(vec![folder.path().into()], BTreeSet::new());
        receiver.accept(Request::Collect, [0; 2], b"").unwrap();
        (receiver, folder)
    }

    #[test]
    fn a_file_replaces_the_old_one_only_when_complete() {
        let (mut receiver, folder) = receiver();
        let path = folder.path().join("f");
        fs::write(&path, "old").unwrap();
        receiver.accept(Request::File, [0o4755, 0], b"f").unwrap();
        receiver.accept(Request::Data, [0; 2], b"new").unwrap();
        receiver.accept(Request::Data, [0; 2], &[0; 2]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        receiver.accept(Request::Close, [0; 2], b"").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new\0\0");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o7000, 0);
    }

    #[test]
    fn an_unfinished_file_leaves_nothing() {
        let (mut receiver, folder) = receiver();
        receiver.accept(Request::File, [0o644, 0], b"f").unwrap();
        receiver.accept(Request::Data, [0; 2], b"half").unwrap();
        drop(receiver);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn nothing_is_written_outside_the_folder() {
        let (mut receiver, folder) = receiver();
        let elsewhere = tempfile::tempdir().unwrap();
        symlink(&elsewhere, folder.path().join("link")).unwrap();
        for name in ["", ".", "..", "../x", "link/x", "x\0"] {
            assert!(receiver.accept(Request::Enter, [0; 2], name.as_bytes()).is_err(), "{name}");
        }
        assert!(receiver.accept(Request::File, [0; 2], b"link/x").is_err());
        assert!(receiver.accept(Request::Enter, [0; 2], b"link").is_err());
        assert!(receiver.accept(Request::Leave, [0; 2], b"").is_err());
        assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);
    }

    #[test]
    fn only_links_that_stay_inside_are_kept() {
        for (target, depth, kept) in [
            ("a/b", 0, true),
            ("./../a", 1, true),
            ("../a", 0, false),
            ("/a", 3, false),
            ("a/../b", 3, false),
        ] {
            assert_eq!(stays_inside(target.as_ref(), depth), kept, "{target}");
        }
    }
}
