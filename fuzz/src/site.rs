//! A temporary folder for the guest, beside one that it must not reach.

use std::fs::{self, Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{self, PathBuf};

use arbitrary::Arbitrary;
use tempfile::TempDir;

pub const SECRET: &[u8] = b"not for the guest";

/// A name or a link's target. None spells a place beyond the site, in case vmm should go there.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Path {
    form: u8,
    parts: [u8; 3],
}

const PARTS: [&[u8]; 16] = [
    b"folder",
    b"file",
    b"to-folder",
    b"to-file",
    b"set-id",
    b"fifo",
    b"a",
    b"b",
    b"outside",
    b"secret",
    b"..",
    b".",
    b"\xFF\x1B\n",
    b"a\0b",
    &[b'n'; 255],
    &[b'n'; 256],
];

pub struct Site {
    top: TempDir,
    /// The guest's folder.
    pub inside: PathBuf,
    outside: PathBuf,
}

/// Enough of each file to show any change to it.
pub type Snapshot = Vec<(PathBuf, [i64; 7])>;

impl Site {
    pub fn create() -> Self {
        let top = TempDir::new().unwrap();
        // Deeper than a `Path` can climb.
        let parent = top.path().canonicalize().unwrap().join("1/2");
        let (inside, outside) = (parent.join("inside"), parent.join("outside"));
        fs::create_dir_all(inside.join("folder")).unwrap();
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("secret"), SECRET).unwrap();
        fs::write(inside.join("file"), "contents").unwrap();
        symlink(&outside, inside.join("to-folder")).unwrap();
        symlink("../outside/secret", inside.join("to-file")).unwrap();
        Self { top, inside, outside }
    }

    pub fn spell(&self, Path { form, parts }: Path) -> Vec<u8> {
        let parts = parts.map(|part| PARTS[usize::from(part) % PARTS.len()]);
        match form % 16 {
            ..12 => parts[0].into(),
            12 => parts[..2].join(&b'/'),
            13 => parts.join(&b'/'),
            14 => self.outside.as_os_str().as_bytes().into(),
            _ => self.outside.join("secret").as_os_str().as_bytes().into(),
        }
    }

    /// All that is in the guest's folder, and that folder.
    pub fn files_inside(&self) -> Vec<(PathBuf, Metadata)> {
        let mut files = Vec::new();
        walk(&self.inside, None, &mut files);
        files
    }

    pub fn files_outside(&self) -> Vec<(PathBuf, Metadata)> {
        let mut files = Vec::new();
        walk(self.top.path(), Some(&self.inside), &mut files);
        files
    }

    pub fn snapshot(files: &[(PathBuf, Metadata)]) -> Snapshot {
        let describe = |it: &Metadata| {
            let (mode, size, links) = (it.mode().into(), it.len() as i64, it.nlink() as i64);
            [mode, size, links, it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()]
        };
        files.iter().map(|(path, metadata)| (path.clone(), describe(metadata))).collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // This opens up the folders, so that they can be removed.
        self.files_inside();
    }
}

/// Follows no link, and leaves out what lies deeper than a path can name.
fn walk(path: &path::Path, except: Option<&path::Path>, files: &mut Vec<(PathBuf, Metadata)>) {
    const OWNER_ALL: u32 = 0o700;
    let Ok(metadata) = fs::symlink_metadata(path) else { return };
    if Some(path) == except {
        return;
    }
    if metadata.is_dir() {
        if metadata.mode() & OWNER_ALL != OWNER_ALL {
            fs::set_permissions(path, Permissions::from_mode(OWNER_ALL)).unwrap();
        }
        for entry in fs::read_dir(path).unwrap() {
            walk(&entry.unwrap().path(), except, files);
        }
    }
    files.push((path.into(), metadata));
}
