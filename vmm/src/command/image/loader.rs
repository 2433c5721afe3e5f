//! Finds a program's shared libraries as the dynamic loader would, by the rules in ld.so(8).
//!
//! It cannot know what a program will `dlopen`.

use std::collections::{HashSet, VecDeque};
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::elf::Elf;
use super::view::View;

/// What ldconfig has made of /etc/ld.so.conf. The loader reads this, and never that.
const CACHE: &str = "/etc/ld.so.cache";
const MUSL_PATH: &str = "/etc/ld-musl-x86_64.path";
const DEFAULT_FOLDERS: [&str; 5] = ["/lib64", "/usr/lib64", "/lib", "/usr/local/lib", "/usr/lib"];
/// glibc opens this by itself when a thread exits or is cancelled.
const UNWINDER: &str = "libgcc_s.so.1";

#[derive(Default)]
pub struct Needs {
    /// The libraries, and the loader's own settings.
    pub files: Vec<PathBuf>,
    /// The names that lead nowhere.
    pub missing: Vec<OsString>,
}

pub struct Loader {
    library_path: OsString,
    cache: Vec<u8>,
    view: View,
}

/// A file whose needs are still to be looked up.
struct Pending {
    elf: Elf,
    /// What `$ORIGIN` stands for.
    origin: PathBuf,
    /// The DT_RPATH folders of the files that led to it.
    inherited: Vec<PathBuf>,
}

impl Loader {
    pub fn new(library_path: OsString, view: View) -> Self {
        Self { library_path, view, cache: fs::read(CACHE).unwrap_or_default() }
    }

    /// `path` must have no link in it.
    pub fn needs(&self, path: &Path, elf: Elf) -> Needs {
        let mut needs = Needs::default();
        let is_64_bit = elf.is_64_bit;
        let library_path = folders(&self.library_path, &folder_of(path));
        let defaults = default_folders(&elf, &mut needs);
        let mut seen = HashSet::new();
        let mut queue =
            VecDeque::from([Pending { elf, origin: folder_of(path), inherited: vec![] }]);
        while let Some(Pending { mut elf, origin, mut inherited }) = queue.pop_front() {
            let search = match &elf.runpath {
                Some(runpath) => [library_path.clone(), folders(runpath, &origin)].concat(),
                None => {
                    inherited.splice(..0, folders(&elf.rpath.unwrap_or_default(), &origin));
                    [&inherited[..], &library_path].concat()
                }
            };
            if elf.needed.iter().any(|name| name == "libc.so.6") {
                elf.needed.push(UNWINDER.into());
            }
            for name in elf.needed.into_iter().filter(|name| seen.insert(name.clone())) {
                let fitting = |path: PathBuf| {
                    Elf::read(&self.view.on_host(&path))
                        .filter(|elf| elf.is_64_bit == is_64_bit)
                        .map(|elf| (path, elf))
                };
                let first_in = |folders: &[PathBuf]| {
                    Vec::from_iter(
                        folders.iter().map(|folder| folder.join(&name)).find_map(fitting),
                    )
                };
                let mut found = if name.as_bytes().contains(&b'/') {
                    Vec::from_iter(fitting(expand(&name, &origin)))
                } else {
                    first_in(&search)
                };
                if found.is_empty() {
                    // All its builds for different processors, since the guest's is not the host's.
                    found.extend(self.cached(&name).filter_map(fitting));
                    needs.files.extend(found.first().map(|_| CACHE.into()));
                }
                if found.is_empty() {
                    found = first_in(&defaults);
                }
                if found.is_empty() && name != UNWINDER {
                    needs.missing.push(name);
                }
                for (path, elf) in found {
                    let inherited = inherited.clone();
                    queue.push_back(Pending { elf, origin: folder_of(&path), inherited });
                    needs.files.push(path);
                }
            }
        }
        needs
    }

    /// The paths that the cache lists for `name`.
    fn cached<'a>(&'a self, name: &'a OsStr) -> impl Iterator<Item = PathBuf> + 'a {
        const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
        const HEADER: usize = 48;
        const ENTRY: usize = 24;
        // Before glibc 2.32 a table in an older format came first.
        let start = self.cache.windows(MAGIC.len()).position(|bytes| bytes == MAGIC);
        let table = start.map_or(&[][..], |start| &self.cache[start..]);
        let word = |at| Some(u32::from_le_bytes(*table.get(at..)?.first_chunk()?) as usize);
        let string = move |at| {
            let text = CStr::from_bytes_until_nul(table.get(word(at)?..)?).ok()?;
            Some(OsStr::from_bytes(text.to_bytes()))
        };
        (0..word(MAGIC.len()).unwrap_or(0))
            .map(|index| HEADER + index * ENTRY)
            .map_while(move |entry| Some((string(entry + 4)?, string(entry + 8)?)))
            .filter(move |&(key, _)| key == name)
            .map(|(_, path)| path.into())
    }
}

/// Where the program's loader looks last.
fn default_folders(elf: &Elf, needs: &mut Needs) -> Vec<PathBuf> {
    let loader = elf.interpreter.as_ref().and_then(|path| path.canonicalize().ok());
    let mut folders = Vec::from_iter(loader.as_deref().map(folder_of));
    if elf.interpreter.as_ref().is_some_and(|path| path.ends_with("ld-musl-x86_64.so.1"))
        && let Ok(list) = fs::read_to_string(MUSL_PATH)
    {
        folders.extend(list.lines().flat_map(env::split_paths));
        needs.files.push(MUSL_PATH.into());
    }
    folders.extend(DEFAULT_FOLDERS.map(PathBuf::from));
    folders
}

fn folder_of(path: &Path) -> PathBuf {
    path.parent().unwrap_or(path).into()
}

/// In a list that is not empty, an empty item is the working directory.
fn folders(list: &OsStr, origin: &Path) -> Vec<PathBuf> {
    let items = env::split_paths(list).filter(|_| !list.is_empty());
    items.map(|item| expand(item.as_os_str(), origin)).collect()
}

fn expand(item: &OsStr, origin: &Path) -> PathBuf {
    let item = Path::new(item);
    match item.strip_prefix("$ORIGIN").or_else(|_| item.strip_prefix("${ORIGIN}")) {
        Ok(rest) => origin.join(rest),
        Err(_) => item.into(),
    }
}
