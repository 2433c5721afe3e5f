//! The boot cache: machines that were saved when init was ready, each in a file named by its key.
//!
//! Nothing here is a stored format, since the key covers this very build. An entry that cannot be
//! read is a miss, and one that cannot be written costs only the time.

mod entry;
mod key;
#[cfg(test)]
mod tests;

use std::ffi::{CString, OsStr};
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, openat, renameat, statat, unlinkat};
use rustix::process::geteuid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fuse::SEALED;
use crate::host;
use crate::layout::GIB;
use crate::memory::Ram;
pub use entry::Entry;
pub use key::Key;

/// The entries that were used longest ago go when all together take more than this.
const SIZE_LIMIT: u64 = GIB;
/// Saving looks at all of RAM, and Linux's tables for more would fill a quarter of the cache.
pub const MOST_RAM: u64 = 16 * GIB;
/// A partial entry that is this old was left by a run that was killed.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

const WHOLE: &str = "boot";
const PARTIAL: &str = "partial";
/// What a run may still have to open after its reservation.
const SPARE_DESCRIPTORS: usize = 16;

pub struct Cache {
    folder: PathBuf,
    size_limit: u64,
}

impl Cache {
    /// Makes the folder now, so that a guest that is shown it finds it on the first run too. What
    /// keeps it from being made will come up again when there is something to save.
    pub fn new(folder: PathBuf) -> Self {
        _ = make(&folder);
        Self { folder: folder.canonicalize().unwrap_or(folder), size_limit: SIZE_LIMIT }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn find<T: DeserializeOwned>(&self, key: &Key) -> io::Result<Entry<T>> {
        let path = self.folder.join(format!("{key}.{WHOLE}"));
        // Whatever has the name may be a FIFO.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        let is_sealed = Mode::from_raw_mode(metadata.mode()) == SEALED;
        if !(metadata.is_file() && is_sealed && metadata.uid() == geteuid().as_raw()) {
            return Err(io::Error::other("this user's vmm did not write it"));
        }
        // Its time orders it for eviction. The folder may be read-only.
        _ = file.set_modified(SystemTime::now());
        explain_bus_errors();
        Entry::read(file, key)
    }

    /// Opens all that saving will need, which the sandbox would not allow later.
    pub fn reserve(&self, key: Key) -> io::Result<Reservation> {
        make(&self.folder)?;
        let _spare =
            (0..SPARE_DESCRIPTORS / 2).map(|_| io::pipe()).collect::<io::Result<Vec<_>>>()?;
        let folder = Dir::new(File::open(&self.folder)?)?;
        let name = CString::new(format!("{key}.{:016x}.{PARTIAL}", fastrand::u64(..)))?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = openat(folder.fd()?, &name, flags, SEALED)?.into();
        Ok(Reservation { folder, name, file, key, size_limit: self.size_limit })
    }
}

/// An entry that other runs cannot see yet. Dropping it leaves nothing behind.
pub struct Reservation {
    folder: Dir,
    name: CString,
    file: File,
    key: Key,
    size_limit: u64,
}

impl Reservation {
    /// Makes the entry appear in one step. A run that has the old one mapped keeps that.
    pub fn fill(mut self, ram: &Ram, state: &impl Serialize) -> io::Result<()> {
        entry::write(&self.file, &self.key, ram, state)?;
        let folder = self.folder.fd()?;
        renameat(folder, &self.name, folder, format!("{}.{WHOLE}", self.key))?;
        self.evict()
    }

    fn evict(&mut self) -> io::Result<()> {
        let names = self.folder.by_ref().flatten().map(|entry| entry.file_name().to_owned());
        let names: Vec<_> = names.filter(|name| kind_of(name.to_bytes()).is_some()).collect();
        let folder = self.folder.fd()?;
        let describe = |name: CString| {
            let status = statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
            let used = Duration::new(status.st_mtime.max(0) as u64, status.st_mtime_nsec as u32);
            Some((used, status.st_size as u64, name))
        };
        let mut files: Vec<_> = names.into_iter().filter_map(describe).collect();
        files.sort();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut kept = 0;
        for (used, size, name) in files.into_iter().rev() {
            let is_abandoned =
                kind_of(name.to_bytes()) == Some(PARTIAL) && now.saturating_sub(used) > ABANDONED;
            if is_abandoned || size > self.size_limit - kept {
                // Another run may have been first.
                _ = unlinkat(folder, &name, AtFlags::empty());
            } else {
                kept += size;
            }
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        _ = self.folder.fd().and_then(|folder| unlinkat(folder, &self.name, AtFlags::empty()));
    }
}

fn make(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Guest RAM is a mapping of the entry, and its pages go if someone cuts the file short.
fn explain_bus_errors() {
    extern "C" fn on_bus_error(_: libc::c_int) {
        host::end_at_once(
            b"vmm: the saved boot that this run started from has been overwritten, or cannot be read; \
              --boot-cache off does without one\n",
        )
    }
    // SAFETY: the handler only makes system calls, and does not return.
    unsafe { libc::signal(libc::SIGBUS, on_bus_error as *const () as usize) };
}

/// Whether a file of this name is the cache's own. The user may name any folder.
pub fn owns(name: &OsStr) -> bool {
    kind_of(name.as_bytes()).is_some()
}

fn kind_of(name: &[u8]) -> Option<&'static str> {
    let (key, rest) = str::from_utf8(name).ok()?.split_once('.')?;
    blake3::Hash::from_hex(key).ok()?;
    [WHOLE, PARTIAL].into_iter().find(|kind| rest.ends_with(kind))
}
