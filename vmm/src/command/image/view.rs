//! What the guest calls the host's files.
//!
//! A path is the same on both sides, but for the working directory under `vmm stat`: the length of
//! its name would move counts. That and the folders just above it then have a second name.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Each part says how many levels it is above the working directory.
const FOLDER: &str = "/vmm.3/vmm.2/vmm.1/vmm.0";

/// It holds the host's working directory, if that has a second name.
#[derive(Clone, Default)]
pub struct View(Option<PathBuf>);

impl View {
    pub fn hermetic(folder: PathBuf) -> Self {
        Self(Some(folder))
    }

    pub fn is_hermetic(&self) -> bool {
        self.0.is_some()
    }

    pub fn on_host<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let Some(folder) = &self.0 else { return path.into() };
        let on_host = folder.ancestors().chain(std::iter::repeat("/".as_ref()));
        let mut levels =
            Path::new(FOLDER).ancestors().filter(|it| it.parent().is_some()).zip(on_host);
        let found =
            levels.find_map(|(guest, host)| Some(joined(host, path.strip_prefix(guest).ok()?)));
        found.map_or(path.into(), Cow::Owned)
    }

    /// The guest's name for the working directory, given the host's.
    pub fn folder(&self, on_host: PathBuf) -> PathBuf {
        if self.is_hermetic() { FOLDER.into() } else { on_host }
    }

    /// Renames a word that is a path in the working directory, and leaves any other text alone.
    pub fn in_guest(&self, word: impl AsRef<OsStr>) -> OsString {
        let word = word.as_ref();
        let rest =
            self.0.as_ref().and_then(|it| word.as_bytes().strip_prefix(it.as_os_str().as_bytes()));
        match rest {
            Some(rest @ ([] | [b'/', ..])) => {
                [FOLDER.as_ref(), OsStr::from_bytes(rest)].into_iter().collect()
            }
            _ => word.into(),
        }
    }
}

/// `join` would add a slash for an empty path.
fn joined(folder: &Path, rest: &Path) -> PathBuf {
    folder.iter().chain(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_working_directory_and_its_parents_have_second_names() {
        let view = View::hermetic("/home/app".into());
        for (guest, host) in [
            ("/vmm.3/vmm.2/vmm.1/vmm.0/bench", "/home/app/bench"),
            ("/vmm.3/vmm.2/vmm.1/data", "/home/data"),
            ("/vmm.3/usr", "/usr"),
            ("/usr/bin/ls", "/usr/bin/ls"),
        ] {
            assert_eq!(view.on_host(guest.as_ref()), Path::new(host));
        }
        assert_eq!(view.in_guest("/home/app/a//b"), "/vmm.3/vmm.2/vmm.1/vmm.0/a//b");
        assert_eq!(view.in_guest("/home/apple"), "/home/apple");
    }
}
