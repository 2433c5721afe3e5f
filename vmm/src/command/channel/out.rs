//! Writes the files that the guest sends back into the `--out` folders.
//!
//! The guest is not trusted. It names one entry at a time, each is opened relative to its folder,
//! and no link is ever followed. A file appears under its name only once it is complete.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use firmware::protocol::{FILE_TIME, PAGE, Reply, Request, Values};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;

use super::dates::{self, Dates};
use crate::command::error::{Context, Error};

const MAX_DEPTH: usize = 256;
/// Bounds the memory that a guest can make us spend on remembering hard links.
const MAX_ORIGINALS: usize = 1 << 17;
/// Never set-user-ID or the like.
const PERMISSIONS: u32 = 0o777;
const OWNER_ALL: u32 = 0o700;
const OWNER_WRITES: u32 = 0o200;
/// A run of zeroes this long is left as a hole.
const HOLE: usize = 16 * PAGE;
const NANOSECONDS: i64 = 1_000_000_000;
/// The time of a file that the guest was given and has not changed.
const UNTOUCHED: i64 = FILE_TIME as i64 * NANOSECONDS;

pub struct Receiver {
    destinations: Vec<PathBuf>,
    inputs: BTreeSet<PathBuf>,
    /// The host's time when the command began.
    pub began: i64,
    dates: Dates,
    /// The index of the current destination.
    destination: usize,
    /// The folders from a destination down to the current one. `None` could not be made.
    folders: Vec<Option<Folder>>,
    /// The current folder's path.
    path: PathBuf,
    /// The file that is arriving, unless the host has it already or cannot have it.
    file: Option<Arrival>,
    /// The saved files that have more names, by their inode numbers in the guest.
    originals: HashMap<u64, Original>,
    warned_of_link: bool,
}

/// A folder that is being filled. It gets its own mode and time when it is dropped.
struct Folder {
    file: Arc<OwnedFd>,
    mode: Option<Mode>,
    time: Option<i64>,
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Neither is allowed in another user's folder, and no data is lost without them.
        self.mode.map(|mode| fs::fchmod(&self.file, mode));
        self.time.map(|time| fs::futimens(&self.file, &modified_at(time)));
    }
}

struct Arrival {
    file: File,
    draft: Draft,
    time: i64,
    /// Its inode number in the guest if it has more names, or 0.
    identity: u64,
}

/// Where the host has a file, and its inode number there.
struct Original {
    destination: usize,
    path: PathBuf,
    inode: u64,
}

fn modified_at(time: i64) -> Timestamps {
    let (tv_sec, tv_nsec) = (time.div_euclid(NANOSECONDS), time.rem_euclid(NANOSECONDS));
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec },
    }
}

fn open_destination(path: &Path) -> rustix::io::Result<OwnedFd> {
    fs::openat(CWD, path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

fn open_folder(parent: impl AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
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
        Self {
            destinations,
            inputs,
            began: dates::now(),
            dates: Dates { guest: 0..=0, host: 0..=0 },
            destination: 0,
            folders: Vec::new(),
            path: PathBuf::new(),
            file: None,
            originals: HashMap::new(),
            warned_of_link: false,
        }
    }

    /// Any error but `BadResults` means only that the entry which it names is lost.
    pub fn accept(
        &mut self,
        request: Request,
        values: Values,
        data: &[u8],
    ) -> (Reply, Result<(), Error>) {
        let (mode, time, identity) = (values[0] as u32, values[1] as i64, values[2]);
        let mut is_wanted = true;
        let result = match request {
            Request::Collect => self.begin(values[0] as usize, time, values[2] as i64),
            Request::Enter if self.folders.len() > MAX_DEPTH => {
                is_wanted = false;
                let error = io::Error::other("it is nested too deeply");
                self.locate(data).and_then(|path| Err(error).to("make", &path))
            }
            Request::Enter => self.enter(data, mode, time),
            Request::Leave if self.folders.len() > 1 => {
                self.folders.pop();
                self.path.pop();
                Ok(())
            }
            Request::File => self.create(data, mode, time, identity),
            Request::Data => self.append(data),
            Request::Close => self.close(),
            Request::Symlink => self.link(data, time),
            _ => Err(Error::BadResults),
        };
        is_wanted &= self.file.is_some() || !matches!(request, Request::File | Request::Data);
        (if is_wanted { Reply::Done } else { Reply::Closed }, result)
    }

    fn begin(&mut self, index: usize, began: i64, now: i64) -> Result<(), Error> {
        self.path = self.destinations.get(index).ok_or(Error::BadResults)?.clone();
        // The first stands, so that times compare across the folders.
        if self.folders.is_empty() {
            let end = dates::now();
            self.dates = Dates { guest: began..=now, host: self.began.min(end)..=end };
        }
        (self.destination, self.file, self.folders) = (index, None, vec![None]);
        let file = open_destination(&self.path).to("open", &self.path)?.into();
        self.folders = vec![Some(Folder { file, mode: None, time: None })];
        Ok(())
    }

    /// The path of `name` in the current folder, if it is a plain name.
    fn locate(&self, name: &[u8]) -> Result<PathBuf, Error> {
        let is_plain = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
        let is_valid = is_plain && !name.contains(&0) && !self.folders.is_empty();
        is_valid.then(|| self.path.join(OsStr::from_bytes(name))).ok_or(Error::BadResults)
    }

    /// The current folder, in which `path` is to be written.
    fn folder(&self, path: &Path) -> Result<&Arc<OwnedFd>, Error> {
        let folder = self.folders.last().and_then(Option::as_ref).map(|folder| &folder.file);
        folder.ok_or_else(|| io::Error::other("its folder is missing")).to("write", path)
    }

    fn enter(&mut self, name: &[u8], mode: u32, time: i64) -> Result<(), Error> {
        let path = self.locate(name)?;
        let time =
            (time != UNTOUCHED || !self.inputs.contains(&path)).then(|| self.dates.on_host(time));
        let make =
            |parent| make_folder(parent, OsStr::from_bytes(name), mode, time).to("make", &path);
        let folder = self.folder(&path).and_then(make);
        self.path = path;
        let slot = self.folders.push_mut(None);
        *slot = Some(folder?);
        Ok(())
    }

    fn create(&mut self, name: &[u8], mode: u32, time: i64, identity: u64) -> Result<(), Error> {
        self.file = None;
        let path = self.locate(name)?;
        if time == UNTOUCHED && self.inputs.contains(&path) {
            return Ok(());
        }
        let folder = self.folder(&path)?;
        // Where no link can be made, as between two file systems, it is copied again.
        if let Some(original) = self.originals.get(&identity)
            && let Ok(draft) = self.link_to(original, Draft::new(folder, path.clone()))
        {
            return draft.publish();
        }
        let draft = Draft::new(folder, path);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = fs::openat(folder, &draft.temporary, flags, Mode::from(mode & PERMISSIONS));
        let file = file.to("write", &draft.path)?.into();
        self.file = Some(Arrival { file, draft, time: self.dates.on_host(time), identity });
        Ok(())
    }

    /// Makes `draft` another name of `original`.
    fn link_to(&self, original: &Original, draft: Draft) -> io::Result<Draft> {
        let top = &self.destinations[original.destination];
        let mut names = original.path.strip_prefix(top).expect("it was saved there").iter();
        let name = names.next_back().expect("a file has a name");
        let folder = names.try_fold(open_destination(top)?, open_folder)?;
        fs::linkat(folder, name, &draft.folder, &draft.temporary, AtFlags::empty())?;
        // The guest may have put a symbolic link there since, which from here could lead out.
        let linked = fs::statat(&draft.folder, &draft.temporary, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_file = FileType::from_raw_mode(linked.st_mode) == FileType::RegularFile;
        if is_file && linked.st_ino == original.inode {
            Ok(draft)
        } else {
            Err(Errno::STALE.into())
        }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let Some(Arrival { file, draft, .. }) = &mut self.file else { return Ok(()) };
        // A sparse file may be far larger than the guest's memory, so keep its holes.
        let result = bytes.chunks(HOLE).try_for_each(|bytes| {
            let is_hole = bytes.iter().all(|&byte| byte == 0);
            if is_hole { file.seek_relative(bytes.len() as i64) } else { file.write_all(bytes) }
        });
        result.to("write", &draft.path).inspect_err(|_| self.file = None)
    }

    fn close(&mut self) -> Result<(), Error> {
        let Some(Arrival { mut file, draft, time, identity }) = self.file.take() else {
            return Ok(());
        };
        let path = draft.path.clone();
        file.stream_position().and_then(|end| file.set_len(end)).to("write", &path)?;
        // A file system that keeps no times still keeps the data.
        let _ = fs::futimens(&file, &modified_at(time));
        let inode = fs::fstat(&file).to("write", &path)?.st_ino;
        draft.publish()?;
        if identity != 0 && self.originals.len() < MAX_ORIGINALS {
            self.originals
                .insert(identity, Original { destination: self.destination, path, inode });
        }
        Ok(())
    }

    fn link(&mut self, data: &[u8], time: i64) -> Result<(), Error> {
        let end = data.iter().position(|&byte| byte == 0).ok_or(Error::BadResults)?;
        let (name, target) = (&data[..end], &data[end + 1..]);
        let path = self.locate(name)?;
        let folder = self.folder(&path)?;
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
        let time = modified_at(self.dates.on_host(time));
        let _ = fs::utimensat(folder, &draft.temporary, &time, AtFlags::SYMLINK_NOFOLLOW);
        draft.publish()
    }
}

/// Makes a folder, or opens the host's, which keeps its mode. Its owner can write in it meanwhile.
fn make_folder(
    parent: &Arc<OwnedFd>,
    name: &OsStr,
    mode: u32,
    time: Option<i64>,
) -> rustix::io::Result<Folder> {
    let is_new = match fs::mkdirat(parent, name, Mode::from(mode & PERMISSIONS | OWNER_ALL)) {
        Err(Errno::EXIST) => false,
        result => result.map(|()| true)?,
    };
    let file = open_folder(parent, name)?;
    let found = fs::fstat(&file)?.st_mode;
    let wanted = if is_new { mode } else { found };
    let is_read_only = wanted & OWNER_WRITES == 0;
    if is_read_only && !is_new {
        // In another user's folder it is the files that fail, each by its name.
        let _ = fs::fchmod(&file, Mode::from(found | OWNER_WRITES));
    }
    let mode = is_read_only.then(|| Mode::from(found & !OWNER_WRITES));
    Ok(Folder { file: file.into(), mode, time })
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
        receiver.accept(Request::Collect, [0; 3], b"").1.unwrap();
        (receiver, folder)
    }

    #[test]
    fn a_file_replaces_the_old_one_only_when_complete() {
        let (mut receiver, folder) = receiver();
        let path = folder.path().join("f");
        fs::write(&path, "old").unwrap();
        receiver.accept(Request::File, [0o4755, 0, 0], b"f").1.unwrap();
        receiver.accept(Request::Data, [0; 3], b"new").1.unwrap();
        receiver.accept(Request::Data, [0; 3], &[0; 2]).1.unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        receiver.accept(Request::Close, [0; 3], b"").1.unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new\0\0");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o7000, 0);
    }

    #[test]
    fn an_unfinished_file_leaves_nothing() {
        let (mut receiver, folder) = receiver();
        receiver.accept(Request::File, [0o644, 0, 0], b"f").1.unwrap();
        receiver.accept(Request::Data, [0; 3], b"half").1.unwrap();
        drop(receiver);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn nothing_is_written_outside_the_folder() {
        let (mut receiver, folder) = receiver();
        let elsewhere = tempfile::tempdir().unwrap();
        symlink(&elsewhere, folder.path().join("link")).unwrap();
        for name in ["", ".", "..", "../x", "link/x", "x\0"] {
            assert!(receiver.accept(Request::Enter, [0; 3], name.as_bytes()).1.is_err(), "{name}");
        }
        assert!(receiver.accept(Request::File, [0; 3], b"link/x").1.is_err());
        assert!(receiver.accept(Request::Enter, [0; 3], b"link").1.is_err());
        assert!(receiver.accept(Request::File, [0; 3], b"x").1.is_err());
        receiver.accept(Request::Leave, [0; 3], b"").1.unwrap();
        assert!(receiver.accept(Request::Leave, [0; 3], b"").1.is_err());
        assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);
    }

    #[test]
    fn a_hard_link_cannot_carry_a_symbolic_one_upwards() {
        let (mut receiver, folder) = receiver();
        for (request, data) in [
            (Request::Enter, &b"a"[..]),
            (Request::File, b"f"),
            (Request::Close, b""),
            (Request::Symlink, b"f\0../x"),
            (Request::Leave, b""),
            (Request::File, b"twin"),
            (Request::Close, b""),
        ] {
            receiver.accept(request, [0o755, 0, 7], data).1.unwrap();
        }
        assert!(folder.path().join("twin").symlink_metadata().unwrap().is_file());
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
