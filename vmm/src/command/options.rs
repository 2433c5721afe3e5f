//! The command-line options of command mode.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(Debug, Default, clap::Args)]
#[group(id = "command-mode")]
#[command(next_help_heading = "Running a command")]
pub struct Options {
    /// Copy a file, a folder or a program on PATH into the guest, with the libraries it needs
    #[arg(long, value_name = "PATH|PROGRAM")]
    pub with: Vec<PathBuf>,

    /// Copy what the guest leaves in DIR back to the host's DIR
    #[arg(long, value_name = "DIR")]
    pub out: Vec<PathBuf>,

    /// Set a variable, or pass on the host's: NAME=VALUE, NAME or PREFIX*
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,

    /// Use DIR as the guest's read-only root; / gives it all the host's programs
    #[arg(long, value_name = "DIR", conflicts_with = "initrd")]
    pub root: Option<PathBuf>,

    /// Let the guest read and write DIR, at the same path
    #[arg(long, value_name = "DIR")]
    pub share: Vec<PathBuf>,

    /// The kernel's modules: an installed tree or a build folder
    #[arg(long, value_name = "DIR")]
    pub modules: Option<PathBuf>,

    /// Run the command as this user, in place of root
    #[arg(long, value_name = "NAME|UID")]
    pub user: Option<String>,

    /// Exit with 123 if the kernel reports an oops, a WARN, a lockup or an RCU stall
    #[arg(long)]
    pub strict: bool,

    /// Write the kernel's messages to FILE
    #[arg(long, value_name = "FILE")]
    pub console_log: Option<PathBuf>,

    /// A host program to run inside the guest, with its arguments
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,

    /// How many disks the machine has. Each gets its driver and its node before the command starts.
    #[arg(skip)]
    pub disks: usize,

    /// The date when the TSC read zero, and its rate in Hz. Init sets the guest's clock by them.
    #[arg(skip)]
    pub date: Option<(SystemTime, u64)>,

    /// Modules that lie beside the kernel. They stand in for `--modules` when a driver is needed.
    #[arg(skip)]
    pub found_modules: Option<PathBuf>,

    /// Files that vmm itself will write over during the run, and so must copy before it.
    #[arg(skip)]
    pub overwritten: Vec<PathBuf>,

    /// Under `vmm stat`, the number of CPUs. The guest is then the same from any folder and shell.
    #[arg(skip)]
    pub counted_cpus: Option<usize>,

    /// The folder of the boot cache, with no link in its path.
    #[arg(skip)]
    pub cache_folder: Option<PathBuf>,
}

impl Options {
    /// The folder from which the guest gets drivers, if it needs any.
    pub fn modules(&self) -> Option<&PathBuf> {
        let is_needed = self.root.is_some() || !self.share.is_empty() || self.may_load_modules();
        self.modules.as_ref().or(self.found_modules.as_ref().filter(|_| is_needed))
    }

    /// Whether the command is likely to want more modules than those that vmm's devices need.
    pub(super) fn may_load_modules(&self) -> bool {
        let names_modprobe = |word: &OsString| word.to_string_lossy().contains("modprobe");
        self.modules.is_some() || self.disks > 0 || self.command.iter().any(names_modprobe)
    }

    /// Whether the guest runs vmm's init.
    pub fn has_init(&self, is_linux: bool, has_initrd: bool) -> bool {
        is_linux && !(self.command.is_empty() && has_initrd)
    }

    /// The first of the given options that only works through our init.
    pub fn first_needing_init(&self) -> Option<&'static str> {
        let options = [
            ("a command", !self.command.is_empty()),
            ("--with", !self.with.is_empty()),
            ("--out", !self.out.is_empty()),
            ("--env", !self.env.is_empty()),
            ("--root", self.root.is_some()),
            ("--share", !self.share.is_empty()),
            ("--modules", self.modules.is_some()),
            ("--user", self.user.is_some()),
        ];
        options.into_iter().find(|&(_, given)| given).map(|(name, _)| name)
    }
}
