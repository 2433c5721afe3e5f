//! The Unix socket that gdb connects to, and the thread that listens on it.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Mode;
use rustix::process::umask;

/// What `sockaddr_un` holds, less the NUL.
const LONGEST_PATH: usize = 107;

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("gdb would take a name with a colon for a TCP address; name a file, such as gdb.sock")]
    Colon,
    #[error("a socket's path can have {LONGEST_PATH} bytes at most; try a relative one")]
    TooLong,
    #[error("its folder does not exist")]
    NoFolder,
    #[error("it exists, and is not a socket")]
    NotSocket,
    #[error("another program is listening on it")]
    InUse,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub enum Event {
    Connected(Arc<UnixStream>),
    Received(Vec<u8>),
    Closed,
}

/// The socket's file, which is removed when this is dropped.
pub struct Socket {
    path: PathBuf,
    /// The absolute path, if gdb can use that.
    pub name: PathBuf,
    identity: (u64, u64),
}

impl Socket {
    /// Serves one connection after another, and passes on what happens from a thread of its own.
    pub fn listen(path: &Path, tell: impl Fn(Event) + Send + 'static) -> Result<Self, Flaw> {
        check_name(path)?;
        remove_if_stale(path)?;
        // Whoever connects can read and write the guest, and so its shared folders.
        let mask = umask(Mode::from_raw_mode(0o177));
        let bound = UnixListener::bind(path);
        umask(mask);
        let listener = bound.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Flaw::NoFolder,
            _ => error.into(),
        })?;
        let absolute = std::path::absolute(path).ok().filter(|path| check_name(path).is_ok());
        let name = absolute.unwrap_or_else(|| path.into());
        let socket = Self { path: path.into(), name, identity: identity(path)? };
        std::thread::Builder::new().name("gdb".into()).spawn(move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) => relay(stream.into(), &tell),
                    Err(error) => break log::warn!("gdb can no longer connect: {error}"),
                }
            }
        })?;
        Ok(socket)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Something else may have taken the name since.
        if identity(&self.path).is_ok_and(|identity| identity == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

fn check_name(path: &Path) -> Result<(), Flaw> {
    match path.as_os_str().as_encoded_bytes() {
        name if name.contains(&b':') => Err(Flaw::Colon),
        name if name.len() > LONGEST_PATH => Err(Flaw::TooLong),
        _ => Ok(()),
    }
}

/// Removes a socket that a killed program has left behind.
fn remove_if_stale(path: &Path) -> Result<(), Flaw> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err(Flaw::NotSocket);
    }
    // A live stream socket turns a datagram socket away with EPROTOTYPE, and never hears of it.
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => Err(error.into()),
        _ => Err(Flaw::InUse),
    }
}

/// A connection that says nothing, such as a script's check that the socket is up, is not gdb.
fn relay(stream: Arc<UnixStream>, tell: impl Fn(Event)) {
    let (mut buffer, mut heard) = ([0; 4096], false);
    loop {
        match (&*stream).read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(count) => {
                if !std::mem::replace(&mut heard, true) {
                    tell(Event::Connected(stream.clone()));
                }
                tell(Event::Received(buffer[..count].into()));
            }
        }
    }
    if heard {
        tell(Event::Closed);
    }
}
