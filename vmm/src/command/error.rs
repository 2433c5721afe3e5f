//! Why a command cannot be set up.

use std::io;
use std::path::{Path, PathBuf};

use crate::outcome::FAILED;

/// As in a shell.
pub const NOT_EXECUTABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} needs a Linux kernel")]
    NotLinux(&'static str),
    #[error("{0} needs a command after `--`, since the initrd's own init would ignore it")]
    NoCommand(&'static str),
    #[error(
        "{0}: command not found. Give its path or put it on PATH; \
         --with and --root bring other programs into the guest"
    )]
    CommandNotFound(PathBuf),
    #[error("cannot run {0}: {1}")]
    NotExecutable(PathBuf, &'static str),
    #[error("--with {0}: no such file or folder, and no such program on PATH")]
    WithNotFound(PathBuf),
    #[error("cannot {action} {path}: {source}{}", advice(source))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{0} belongs to the guest's own kernel, so nothing from the host can go there")]
    KernelFolder(PathBuf),
    #[error("--share and --out need a folder below /. --root / shows the guest everything")]
    ShareOfEverything,
    #[error("{0} is not a file, a folder or a symbolic link, so it cannot be copied")]
    SpecialFile(PathBuf),
    #[error(
        "the files for the guest pass {} MiB at {path}. They may fill a third of --memory, \
         up to 1 GiB: raise it, or serve them with --root or --share",
        limit >> 20
    )]
    TooLarge { path: PathBuf, limit: u64 },
    #[error(
        "the files for the guest pass 1 GiB at {0}, and no guest can be given more as copies: \
         serve them with --root or --share"
    )]
    PastCap(PathBuf),
    #[error(
        "{0} is over 1 GiB, which is too large to copy whatever --memory is: \
         serve it with --root or --share"
    )]
    FilePastCap(PathBuf),
    #[error("--user {0}: there is no such user in {1}. A UID needs no entry there")]
    NoUser(String, PathBuf),
    #[error("--env {0:?}: expected NAME=VALUE, NAME or PREFIX*")]
    BadVariable(std::ffi::OsString),
    #[error("the guest sent its --out files in a form that makes no sense")]
    BadResults,
    #[error("--modules {0}: {1}")]
    Modules(PathBuf, String),
    #[error("cannot list the initrd's files, to add the command to them: {0}")]
    Initrd(String),
}

fn advice(error: &io::Error) -> &'static str {
    if error.raw_os_error() == Some(libc::EMFILE) { ". Raise `ulimit -n`" } else { "" }
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::CommandNotFound(_) => NOT_FOUND,
            Self::NotExecutable(..) => NOT_EXECUTABLE,
            _ => FAILED,
        }
    }
}

/// Names the operation and the path of a failed file operation.
pub trait Context<T> {
    fn to(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn to(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, path: path.into(), source: source.into() })
    }
}
