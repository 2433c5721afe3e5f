//! The command's environment variables.
//!
//! Few carry over by default: they would bring secrets along, and their length changes counts.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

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
