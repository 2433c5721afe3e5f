//! The name of an entry: a hash of all that shaped the boot.

use std::fmt::{self, Debug};
use std::fs::File;
use std::io;

#[derive(Clone)]
pub struct Key(pub(super) blake3::Hash);

impl Key {
    /// Of this build, some settings, and the contents of some files.
    pub fn new(settings: impl Debug, files: &[&[u8]]) -> io::Result<Self> {
        let mut whole = blake3::Hasher::new();
        let build = blake3::Hasher::new().update_reader(File::open("/proc/self/exe")?)?.finalize();
        let settings = format!("{settings:?}");
        let parts = [settings.as_bytes()].into_iter().chain(files.iter().copied());
        for part in [build].into_iter().chain(parts.map(blake3::hash)) {
            whole.update(part.as_bytes());
        }
        Ok(Self(whole.finalize()))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
