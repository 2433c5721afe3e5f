//! What the guest calls the host's files.
//!
//! A path is the same on both sides, but for the working directory under `vmm stat`: the length of
//! its name would move counts. That and the folders just above it then have a second name.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};

/// Each part says how many levels it is above the working directory.
const FOLDER: &str = "/vmm.3/vmm.2/vmm.1/vmm.0";

/// What marks a folder as the top of a checkout.
const MARKERS: [&str; 2] = [".git", "Cargo.lock"];

#[derive(Clone, Default)]
pub struct View {
    /// The host's working directory, if that has a second name.
    folder: Option<PathBuf>,
    /// The host's folders that are renamed in a user's words, innermost first.
    renamed: Vec<(PathBuf, &'static Path)>,
}

fn levels() -> impl Iterator<Item = &'static Path> {
    Path::new(FOLDER).ancestors().filter(|level| level.parent().is_some())
}

impl View {
    /// `spelt` is `$PWD`, which may lead there through links.
    pub fn hermetic(folder: PathBuf, spelt: Option<PathBuf>) -> Self {
        let mut renamed = Vec::new();
        // What lies outside the checkout is at the same path for every checkout.
        for (number, (host, guest)) in folder.ancestors().zip(levels()).enumerate() {
            if number == 0 || MARKERS.iter().any(|marker| host.join(marker).exists()) {
                let spelt = spelt.as_ref().and_then(|spelt| spelt.ancestors().nth(number));
                let spelt = spelt
                    .filter(|it| it.is_absolute() && it.canonicalize().is_ok_and(|it| it == host));
                renamed
                    .extend([Some(host), spelt].into_iter().flatten().map(|it| (it.into(), guest)));
            }
        }
        Self { folder: Some(folder), renamed }
    }

    pub fn of_this_process() -> io::Result<Self> {
        Ok(Self::hermetic(env::current_dir()?, env::var_os("PWD").map(PathBuf::from)))
    }

    pub fn is_hermetic(&self) -> bool {
        self.folder.is_some()
    }

    pub fn on_host<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let Some(folder) = &self.folder else { return path.into() };
        let on_host = folder.ancestors().chain(std::iter::repeat("/".as_ref()));
        let mut levels = levels().zip(on_host);
        let found =
            levels.find_map(|(guest, host)| Some(joined(host, path.strip_prefix(guest).ok()?)));
        found.map_or(path.into(), Cow::Owned)
    }

    /// The guest's name for the working directory, given the host's.
    pub fn folder(&self, on_host: PathBuf) -> PathBuf {
        if self.is_hermetic() { FOLDER.into() } else { on_host }
    }

    /// Renames a word that is a path in the checkout, or an option with one after `=`. Any other text
    /// stays.
    pub fn in_guest(&self, word: impl AsRef<OsStr>) -> OsString {
        let word = word.as_ref().as_bytes();
        let value = word.iter().position(|&byte| byte == b'=').filter(|_| word.starts_with(b"-"));
        let (option, path) = word.split_at(value.map_or(0, |at| at + 1));
        let renamed = self.renamed.iter().find_map(|(host, guest)| {
            let rest = path.strip_prefix(host.as_os_str().as_bytes())?;
            matches!(rest, [] | [b'/', ..])
                .then(|| [option, guest.as_os_str().as_bytes(), rest].concat())
        });
        OsString::from_vec(renamed.unwrap_or_else(|| word.into()))
    }

    /// The same, but with the working directory as `.`.
    pub fn in_short(&self, word: impl AsRef<OsStr>) -> String {
        self.in_guest(word).to_string_lossy().replace(FOLDER, ".")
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
        let view = View::hermetic("/home/app".into(), None);
        for (guest, host) in [
            ("/vmm.3/vmm.2/vmm.1/vmm.0/bench", "/home/app/bench"),
            ("/vmm.3/vmm.2/vmm.1/data", "/home/data"),
            ("/vmm.3/usr", "/usr"),
            ("/usr/bin/ls", "/usr/bin/ls"),
        ] {
            assert_eq!(view.on_host(guest.as_ref()), Path::new(host));
        }
        assert_eq!(view.in_guest("/home/app/a//b"), "/vmm.3/vmm.2/vmm.1/vmm.0/a//b");
        assert_eq!(view.in_short("--in=/home/app/a"), "--in=./a");
        assert_eq!(view.in_guest("/home/apple"), "/home/apple");
    }
}
