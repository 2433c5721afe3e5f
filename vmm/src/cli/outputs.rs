//! Keeping the files that vmm writes apart from the others that the options name.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Options;

#[derive(Debug, thiserror::Error)]
#[error("{output} would overwrite {path}, which {other} names too; give it another file")]
pub struct Clash {
    output: &'static str,
    other: &'static str,
    path: PathBuf,
}

impl Options {
    pub fn check_outputs(&self) -> Result<(), Clash> {
        let mut named =
            vec![("--kernel", self.kernel.as_ref()), ("--initrd", self.initrd.as_ref())];
        named.extend(self.command.with.iter().map(|path| ("--with", Some(path))));
        for (output, path) in
            [("--console-log", &self.command.console_log), ("--pmu-trace", &self.pmu_trace)]
        {
            let Some(path) = path else { continue };
            if let Some(&(other, _)) =
                named.iter().find(|(_, other)| other.is_some_and(|other| same_file(path, other)))
            {
                return Err(Clash { output, other, path: path.clone() });
            }
            named.push((output, Some(path)));
        }
        Ok(())
    }
}

/// Devices and pipes lose nothing by being named twice.
fn same_file(a: &Path, b: &Path) -> bool {
    match (fs::metadata(a), fs::metadata(b)) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        _ => a == b,
    }
}
