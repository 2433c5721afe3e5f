//! The files that `vmm stat` writes. Each is tried before the boot, and replaced in one step.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use super::Error;

pub struct Destination {
    option: &'static str,
    /// As the user has spelt it.
    pub name: PathBuf,
    target: Target,
}

enum Target {
    /// It has no link in it.
    File(PathBuf),
    /// A pipe, a device, or one of vmm's own streams.
    Stream(File),
}

impl Destination {
    pub fn open(option: &'static str, name: &Path) -> Result<Self, Error> {
        let target = Target::of(name);
        let target = target.map_err(|source| Error::Write { option, path: name.into(), source })?;
        Ok(Self { option, name: name.into(), target })
    }

    /// Where it is, unless it is a stream.
    pub fn path(&self) -> Option<&Path> {
        match &self.target {
            Target::File(path) => Some(path),
            Target::Stream(_) => None,
        }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.path()?.parent()
    }

    /// Makes other runs that write to this folder wait, where its file system has locks.
    pub fn lock(&self) -> Option<File> {
        File::open(self.folder()?).ok().filter(|folder| folder.lock().is_ok())
    }

    pub fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        let written = match &self.target {
            Target::File(path) => replace(path, bytes),
            Target::Stream(stream) => { stream }.write_all(bytes),
        };
        written.map_err(|source| Error::Write {
            option: self.option,
            path: self.name.clone(),
            source,
        })
    }
}

impl Target {
    fn of(name: &Path) -> io::Result<Self> {
        let Ok(metadata) = fs::metadata(name) else {
            if name.as_os_str().as_encoded_bytes().ends_with(b"/") {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            // A link may lead to a file that is yet to be made.
            let path = path::absolute(name)?;
            return Self::file(
                fs::read_link(name).map_or(path.clone(), |it| path.with_file_name(it)),
            );
        };
        let identity = (metadata.dev(), metadata.ino());
        for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
            if rustix::fs::fstat(stream).is_ok_and(|it| (it.st_dev, it.st_ino) == identity) {
                return Ok(Self::Stream(stream.try_clone_to_owned()?.into()));
            }
        }
        // This also refuses a folder, and a file that is not the user's to write.
        let file = File::options().append(true).open(name)?;
        let is_stream = metadata.file_type().is_fifo() || metadata.file_type().is_char_device();
        if is_stream { Ok(Self::Stream(file)) } else { Self::file(name.canonicalize()?) }
    }

    fn file(path: PathBuf) -> io::Result<Self> {
        let (folder, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        tempfile::tempfile_in(folder)?;
        Ok(Self::File(folder.canonicalize()?.join(name)))
    }
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("it has a folder");
    let mut builder = tempfile::Builder::new();
    let mut file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    if let Ok(old) = fs::metadata(path) {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(Into::into)
}
