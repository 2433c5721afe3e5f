//! Why a kernel cannot be booted.

use std::io;
use std::path::{Path, PathBuf};

use super::{MAX_INITRD, MAX_KERNEL};
use crate::memory::Size;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the {role} {path}: {source}")]
    Unreadable { role: &'static str, path: PathBuf, source: io::Error },
    #[error("{path} is a folder; --{role} takes a file")]
    Folder { role: &'static str, path: PathBuf },
    #[error("the initrd {0} is empty")]
    InitrdEmpty(PathBuf),
    #[error("the initrd {0} is larger than the limit of {limit}", limit = Size(MAX_INITRD))]
    InitrdTooLarge(PathBuf),
    #[error("{path} {flaw}")]
    Kernel { path: PathBuf, flaw: Flaw },
}

/// The rest of a sentence that starts with the kernel's name.
#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is {0}; --kernel takes an x86-64 bzImage or vmlinux, or a Multiboot kernel")]
    Foreign(&'static str),
    #[error("is cut short (truncated); copy or download it again")]
    Cut,
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("is larger, as a file or unpacked, than the limit of {}", Size(MAX_KERNEL))]
    TooLarge,
    #[error("asks to be loaded at {0:#x}, where the machine has no free RAM")]
    Misplaced(u64),
    #[error("needs at least {needed} of memory{with}, and has {given}; raise --memory")]
    TooLittleMemory { needed: Size, given: Size, with: &'static str },
    #[error("cannot reach an initrd of {0}; give the guest fewer files, or use --root or --share")]
    InitrdOutOfReach(Size),
    #[error("takes a command line of {limit} bytes, which leaves {room} for --append, not {given}")]
    CommandLineTooLong { limit: usize, room: usize, given: usize },
}

impl Flaw {
    pub(super) fn of(self, path: &Path) -> Error {
        Error::Kernel { path: path.into(), flaw: self }
    }
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Cut,
            _ => Self::Unreadable(error),
        }
    }
}
