//! The bits of a mode that the guest may not give to the host's files.
//!
//! A regular file of mode 1400 is sealed: the guest can neither make one nor alter one. Linux has no
//! use for the sticky bit on a file, so vmm can trust the contents of its own that have that mode.

use rustix::fs::{self, FileType, Mode};
use rustix::io::{Errno, Result};

use super::nodes::Found;

const SET_ID: Mode = Mode::SUID.union(Mode::SGID);
pub const SEALED: Mode = Mode::SVTX.union(Mode::RUSR);

pub fn refuse_sealed(file: &Found) -> Result<()> {
    let is_sealed = Mode::from_raw_mode(file.stat.st_mode) == SEALED;
    if is_sealed && file.kind() == FileType::RegularFile { Err(Errno::PERM) } else { Ok(()) }
}

/// Comes before each change to a file's contents. The host's kernel would leave the set-ID bits if
/// vmm were root.
pub fn prepare_to_write(file: &Found) -> Result<()> {
    refuse_sealed(file)?;
    if has_any(file, SET_ID) {
        fs::chmod(file.alias(), Mode::from_raw_mode(file.stat.st_mode) - SET_ID)?;
    }
    Ok(())
}

/// On a folder the set-group-ID bit only chooses the group of new files.
pub fn permissions(mode: u32, kind: FileType) -> Mode {
    let denied = if kind == FileType::Directory { Mode::SUID } else { SET_ID | Mode::SVTX };
    Mode::from_raw_mode(mode & 0o7777) - denied
}

/// Gives a new file the bits that the host's umask took, since the guest has applied its own.
pub fn with_mode(found: Found, mode: Mode) -> Result<Found> {
    let given = Mode::from_raw_mode(found.stat.st_mode);
    // A file system without modes refuses, and the file is still good.
    if given.contains(mode) || fs::chmod(found.alias(), given | mode).is_err() {
        return Ok(found);
    }
    Found::new(found.fd)
}

fn has_any(file: &Found, bits: Mode) -> bool {
    file.kind() == FileType::RegularFile && Mode::from_raw_mode(file.stat.st_mode).intersects(bits)
}
