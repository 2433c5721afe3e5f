//! The command's environment variables.
//!
//! Few carry over by default: they would bring secrets along, and their length changes counts.

use std::collections::{BTreeMap, HashSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::view::View;
use crate::command::error::Error;

/// The variables by which programs and their libraries were found on the host.
const INHERITED: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn new() -> Self {
        let mut environment = Self(BTreeMap::new());
        environment.set("PATH", DEFAULT_PATH);
        INHERITED.into_iter().for_each(|name| environment.inherit(name));
        environment
    }

    /// What these `--env` options set, and no more.
    fn chosen(options: &[OsString]) -> Self {
        let mut chosen = Self(BTreeMap::new());
        options.iter().for_each(|option| _ = chosen.apply(option));
        chosen
    }

    pub fn get(&self, name: &str) -> OsString {
        self.0.get(OsStr::new(name)).cloned().unwrap_or_default()
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn inherit(&mut self, name: impl AsRef<OsStr>) {
        self.0.extend(env::var_os(&name).map(|value| (name.as_ref().into(), value)));
    }

    /// Appends the usual folders to PATH, for programs that the user's own does not reach.
    pub fn extend_path(&mut self) {
        self.set("PATH", [self.get("PATH"), DEFAULT_PATH.into()].join(OsStr::new(":")));
    }

    /// Gives the guest's names to the paths in each value, which may be a list.
    pub fn rename_paths(&mut self, view: &View) {
        for value in self.0.values_mut() {
            *value = list(env::split_paths(value).map(|item| view.in_guest(item)));
        }
    }

    /// Spells the folders of the search paths with no link, since hosts differ in that.
    pub fn resolve_search_paths(&mut self) {
        for (_, value) in
            self.0.iter_mut().filter(|(name, _)| INHERITED.iter().any(|it| name == it))
        {
            let folders = env::split_paths(value)
                .filter_map(|it| Path::new(".").join(it).canonicalize().ok());
            *value = list(folders);
        }
    }

    /// Leaves of the host's search paths only the unusual folders in which something was found.
    /// `options` are those of `--env`, whose values stay.
    pub fn trim_search_paths(&mut self, searched: &HashSet<PathBuf>, options: &[OsString]) {
        let usual = || env::split_paths(DEFAULT_PATH);
        let chosen = Self::chosen(options);
        for name in INHERITED.into_iter().filter(|name| !chosen.0.contains_key(OsStr::new(name))) {
            let value = self.0.remove(OsStr::new(name)).unwrap_or_default();
            let is_path = name == "PATH";
            let mut folders = Vec::new();
            for folder in env::split_paths(&value).filter(|folder| searched.contains(folder)) {
                if !(folders.contains(&folder) || is_path && usual().any(|it| it == folder)) {
                    folders.push(folder);
                }
            }
            folders.extend(usual().filter(|_| is_path));
            if !folders.is_empty() {
                self.set(name, list(folders.into_iter()));
            }
        }
    }

    /// Applies one `--env`.
    pub fn apply(&mut self, option: &OsStr) -> Result<(), Error> {
        let mut parts = option.as_bytes().splitn(2, |&byte| byte == b'=');
        match (parts.next().unwrap_or_default(), parts.next()) {
            ([], _) => return Err(Error::BadVariable(option.into())),
            (name, Some(value)) => self.set(OsStr::from_bytes(name), OsStr::from_bytes(value)),
            ([prefix @ .., b'*'], None) => {
                self.0
                    .extend(env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(prefix)));
            }
            (_, None) => self.inherit(option),
        }
        Ok(())
    }

    /// Each as `NAME=VALUE`.
    pub fn entries(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("=")))
    }
}

/// The names and values that the guest gets from these `--env` options.
pub fn chosen_variables(options: &[OsString], view: &View) -> BTreeMap<OsString, OsString> {
    let mut chosen = Environment::chosen(options);
    chosen.rename_paths(view);
    chosen.0
}

fn list(items: impl Iterator<Item: Into<OsString>>) -> OsString {
    Vec::from_iter(items.map(Into::into)).join(OsStr::new(":"))
}
