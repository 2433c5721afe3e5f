//! One run of vmm.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crate::process::{TIME_LIMIT, run_with};
use crate::{Kernel, Output, Result, fail, files, skip, skip_for_hardware};

const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Soft,
    Kvm,
}

impl Engine {
    pub const BOTH: [Self; 2] = [Self::Soft, Self::Kvm];

    /// Skips the test if this host cannot run the engine.
    pub fn require(self) -> Result {
        if self == Self::Kvm
            && let Err(error) = File::options().read(true).write(true).open("/dev/kvm")
        {
            let reason = format!("cannot open /dev/kvm: {error}");
            let is_there = error.raw_os_error() == Some(libc::EACCES);
            return if is_there { skip(reason) } else { skip_for_hardware(reason) };
        }
        Ok(())
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Soft { "soft" } else { "kvm" })
    }
}

/// Whether `--engine kvm` counts instructions with this host's counters, which are not exact.
pub fn host_backs_instructions() -> Result<bool> {
    static PROBE: LazyLock<Result<Output>> = LazyLock::new(|| {
        Vmm { engine: Some(Engine::Kvm), ..Vmm::default() }.options("probe").run()?.success()
    });
    let report = PROBE.clone()?.stdout();
    let counters = report.lines().find_map(|line| line.strip_prefix("host counters"));
    Ok(counters.is_some_and(|counters| !counters.contains("none:")))
}

/// The figure that `--stats` printed beside `label`.
pub fn statistic(report: &str, label: &str) -> Result<f64> {
    let figure = |line: &str| line.trim_start().strip_prefix(label)?.trim().parse().ok();
    report.lines().find_map(figure).map_or_else(|| fail(format!("no `{label}` in: {report}")), Ok)
}

/// Runs vmm somewhere other than directly on this host.
pub trait Launcher: Send + Sync {
    fn launch(&self, vmm: &Vmm) -> Result<Output>;
}

/// A command line for vmm, and what goes with it.
#[derive(Clone, Debug, Default)]
pub struct Vmm {
    pub engine: Option<Engine>,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(String, OsString)>,
    /// The files that the arguments name, for a [`Launcher`] that has to bring them along.
    pub files: Vec<PathBuf>,
    pub input: Vec<u8>,
    pub time_limit: Option<Duration>,
}

impl Vmm {
    /// `vmm --engine ENGINE`. [`Vmm::default`] has no arguments at all.
    pub fn new(engine: Engine) -> Self {
        Self { engine: Some(engine), ..Self::default() }.options(&format!("--engine {engine}"))
    }

    /// `vmm --engine soft --kernel KERNEL`, with the boot cache that all tests share.
    pub fn linux(kernel: Kernel) -> Result<Self> {
        Self::linux_on(Engine::Soft, kernel)
    }

    pub fn linux_on(engine: Engine, kernel: Kernel) -> Result<Self> {
        let cache = files::once("boot cache", files::new_folder)?;
        Ok(Self::new(engine)
            .file("--kernel", kernel.path()?)
            .args([OsStr::new("--boot-cache"), cache.as_ref()]))
    }

    /// Adds arguments that are separated by spaces.
    pub fn options(self, options: &str) -> Self {
        self.args(options.split_whitespace())
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Adds an argument that names a file, after the option (or the `--`) that it belongs to.
    pub fn file(mut self, option: &str, path: impl AsRef<Path>) -> Self {
        self.files.push(path.as_ref().into());
        self.args([option.as_ref(), path.as_ref()])
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Sets the bytes on standard input.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: bytes.into(), ..self }
    }

    /// The command, for a test that has to start it in some special way.
    ///
    /// It runs in a new empty folder. Under root it runs as `nobody`, unless it needs /dev/kvm.
    pub fn command(&self) -> Result<Command> {
        self.engine.map_or(Ok(()), Engine::require)?;
        let folder = files::new_folder()?;
        let mut command = Command::new(files::vmm()?);
        command.args(&self.arguments).current_dir(&folder);
        command.env_clear().env("HOME", folder).env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command.envs(self.environment.iter().cloned());
        // SAFETY: geteuid takes no arguments and cannot fail.
        if unsafe { libc::geteuid() } == 0 && self.engine != Some(Engine::Kvm) {
            command.uid(NOBODY).gid(NOBODY);
        }
        Ok(command)
    }

    pub fn run(&self) -> Result<Output> {
        run_with(&mut self.command()?, &self.input, self.time_limit.unwrap_or(TIME_LIMIT))
    }
}
