//! Keeping the files that vmm writes apart from the others that the options name.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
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
    /// `more` are those of `vmm stat`, each with its option. They may not name its baseline either,
    /// but for `--save`.
    pub fn check_outputs(
        &self,
        more: &[(&'static str, &Option<PathBuf>)],
        baseline: Option<&PathBuf>,
    ) -> Result<(), Clash> {
        let mut named =
            vec![("--kernel", self.kernel.as_ref()), ("--initrd", self.initrd.as_ref())];
        named.extend(self.command.with.iter().map(|path| ("--with", Some(path))));
        // A disk's lock keeps it apart from the other disks.
        let mut written = self.disk.iter().filter(|disk| disk.writable);
        written.try_for_each(|disk| check("--disk", &disk.path, &named))?;
        named.extend(self.disk.iter().map(|disk| ("--disk", Some(&disk.path))));
        let program = self.command.command.first().map(PathBuf::from).filter(|_| !more.is_empty());
        named.push(("the command", program.as_ref()));
        let own = [("--console-log", &self.command.console_log), ("--pmu-trace", &self.pmu_trace)];
        for &(output, path) in own.iter().chain(more) {
            let Some(path) = path else { continue };
            check(output, path, &named)?;
            check(output, path, &[("--baseline", baseline.filter(|_| output != "--save"))])?;
            named.push((output, Some(path)));
        }
        Ok(())
    }
}

fn check(
    output: &'static str,
    path: &Path,
    named: &[(&'static str, Option<&PathBuf>)],
) -> Result<(), Clash> {
    match named.iter().find(|(_, other)| other.is_some_and(|other| same_file(path, other))) {
        Some(&(other, _)) => Err(Clash { output, other, path: path.into() }),
        None => Ok(()),
    }
}

/// Character devices and pipes lose nothing by being named twice.
pub fn same_file(a: &Path, b: &Path) -> bool {
    match (fs::metadata(a), fs::metadata(b)) {
        (Ok(a), Ok(b)) => {
            (a.is_file() || a.file_type().is_block_device())
                && (a.dev(), a.ino()) == (b.dev(), b.ino())
        }
        _ => a == b,
    }
}
