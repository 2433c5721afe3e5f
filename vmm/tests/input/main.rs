//! What vmm makes of the options and files that people give it.

mod images;
mod kernels;
mod options;

use std::ffi::OsStr;
use std::fs;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

/// A fresh folder in which to run vmm.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With these bytes in the file `k`.
    fn with_kernel(bytes: &[u8]) -> Self {
        Self::new().with("k", bytes)
    }

    fn with(self, name: impl AsRef<OsStr>, bytes: &[u8]) -> Self {
        fs::write(self.0.path().join(name.as_ref()), bytes).unwrap();
        self
    }

    /// With a file of this length that starts with `bytes` and takes no more room than they do.
    fn with_sparse(self, name: &str, bytes: &[u8], length: u64) -> Self {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
        self
    }

    fn vmm(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vmm"));
        command.current_dir(&self.0).stdin(Stdio::null()).args(arguments.split_whitespace());
        command
    }

    /// A later option overrides these.
    fn machine(&self, arguments: &str) -> Command {
        self.vmm(&format!("--engine soft --timeout 1m {arguments}"))
    }

    fn run(&self, arguments: &str) -> Output {
        self.machine(arguments).output().unwrap()
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, reason: &str) {
        assert_refused(&self.run(arguments), reason);
    }
}

#[track_caller]
fn assert_refused(output: &Output, reason: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(125), "{message}");
    assert!(message.starts_with("vmm: ") && message.contains(reason), "{message}");
    assert_eq!(output.stdout, b"");
}

/// The guest chose this status, and vmm had nothing to add.
#[track_caller]
fn assert_exits(output: &Output, status: u8) {
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(output.status.code(), Some(status.into()));
}
