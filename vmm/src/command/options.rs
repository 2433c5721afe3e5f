//! The command-line options of command mode.

use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Debug, Default, clap::Args)]
#[group(id = "command-mode")]
#[command(next_help_heading = "Running a command")]
pub struct Options {
    /// Copy a file, a folder or a program on PATH into the guest, with the libraries it needs
    #[arg(long, value_name = "PATH|PROGRAM", requires = "kernel")]
    pub with: Vec<PathBuf>,

    /// Copy what the guest leaves in DIR back to the host's DIR
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub out: Vec<PathBuf>,

    /// Set a variable, or pass on the host's: NAME=VALUE, NAME or PREFIX*
    #[arg(long, value_name = "NAME[=VALUE]", requires = "kernel")]
    pub env: Vec<OsString>,

    /// Use DIR as the guest's read-only root; / gives it all the host's programs
    #[arg(long, value_name = "DIR", requires = "kernel", conflicts_with = "initrd")]
    pub root: Option<PathBuf>,

    /// Let the guest read and write DIR, at the same path
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub share: Vec<PathBuf>,

    /// The kernel's modules: an installed tree or a build folder
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub modules: Option<PathBuf>,

    /// Write the kernel's messages to FILE
    #[arg(long, value_name = "FILE")]
    pub console_log: Option<PathBuf>,

    /// A host program to run inside the guest, with its arguments
    #[arg(last = true, value_name = "COMMAND", requires = "kernel")]
    pub command: Vec<OsString>,
}

impl Options {
    /// The first of the given options that only works through our init.
    pub(super) fn first_needing_init(&self) -> Option<&'static str> {
        let options = [
            ("a command", !self.command.is_empty()),
            ("--with", !self.with.is_empty()),
            ("--out", !self.out.is_empty()),
            ("--env", !self.env.is_empty()),
            ("--root", self.root.is_some()),
            ("--share", !self.share.is_empty()),
            ("--modules", self.modules.is_some()),
        ];
        options.into_iter().find(|&(_, given)| given).map(|(name, _)| name)
    }
}
