//! The files that tests use: vmm, kernels, tools and guest programs.
//!
//! All of them are copied to, or built in, a scratch folder that any user can read, because vmm
//! runs as `nobody` when the tests run as root.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{env, fmt};

use crate::{Result, run, skip};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// The warnings that every guest program must be free of.
const C_FLAGS: &str = "-O2 -Wall -Wextra -Werror";

static SCRATCH: LazyLock<PathBuf> =
    LazyLock::new(|| new_folder_in(&env::temp_dir(), 0o755).expect("cannot make a scratch folder"));

fn new_folder_in(parent: &Path, mode: u32) -> Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("vmm-test-").tempdir_in(parent)?.keep();
    fs::set_permissions(&folder, Permissions::from_mode(mode))?;
    Ok(folder)
}

/// A new folder that vmm can write to. It lasts until [`remove_scratch`].
pub fn new_folder() -> Result<PathBuf> {
    new_folder_in(&SCRATCH, 0o777)
}

/// A new file that vmm can read.
pub fn new_file(name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = new_folder()?.join(name);
    fs::write(&path, contents)?;
    fs::set_permissions(&path, Permissions::from_mode(0o644))?;
    Ok(path)
}

pub fn remove_scratch() {
    if let Err(error) = fs::remove_dir_all(&*SCRATCH) {
        eprintln!("cannot remove {}: {error}", SCRATCH.display());
    }
}

/// The path of a file in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(PACKAGE).join("..").join(path)
}

/// Makes the file called `key` once, however many tests ask for it at a time.
pub fn once(key: &str, make: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    static MADE: Mutex<BTreeMap<String, Arc<OnceLock<Result<PathBuf>>>>> =
        Mutex::new(BTreeMap::new());
    let slot = Arc::clone(MADE.lock()?.entry(key.into()).or_default());
    slot.get_or_init(make).clone()
}

/// Copies a file or folder to where any user can read it.
pub fn stage(path: &Path) -> Result<PathBuf> {
    // Another process writes the copy. A descriptor of ours could leak into a child that another
    // test is starting, and then the copy could not be executed.
    let folder = new_folder()?;
    run(Command::new("cp").arg("-R").arg(path).arg(&folder))?.success()?;
    open_to_all(&folder)?;
    Ok(folder.join(path.file_name().unwrap_or_default()))
}

fn open_to_all(folder: &Path) -> Result {
    run(Command::new("chmod").args(["-R", "a+rX"]).arg(folder))?.success().map(drop)
}

/// Makes `path` the program under test. Call it before [`vmm`].
pub fn use_vmm(path: &Path) -> Result {
    once("vmm", || stage(&fs::canonicalize(path)?)).map(drop)
}

/// The program under test: `$VMM`, or else a fresh build in this program's own profile.
pub fn vmm() -> Result<PathBuf> {
    once("vmm", || {
        if let Some(path) = env::var_os("VMM") {
            return stage(&fs::canonicalize(path)?);
        }
        let this_program = env::current_exe()?;
        let built = this_program.ancestors().nth(2).expect("cargo puts tests in PROFILE/deps");
        let profile = built.file_name().filter(|&name| name != "debug");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(PACKAGE).args(["build", "--package=vmm", "--profile"]);
        cargo.arg(profile.unwrap_or(OsStr::new("dev")));
        cargo.arg("--target-dir").arg(built.join(".."));
        // What cargo told this package would make it rebuild others.
        for (name, _) in env::vars_os() {
            if ["CARGO_PKG_", "CARGO_MANIFEST_"]
                .iter()
                .any(|p| name.to_string_lossy().starts_with(p))
            {
                cargo.env_remove(name);
            }
        }
        if !cargo.status()?.success() {
            return crate::fail("cannot build vmm");
        }
        stage(&built.join("vmm"))
    })
}

/// Asks `scripts/fetch` for something, which it downloads the first time.
pub fn fetch(arguments: &[&str]) -> Result<PathBuf> {
    let output = run(Command::new(in_repository("scripts/fetch")).args(arguments))?;
    if output.status != 0 {
        return skip(output.stderr().lines().last().unwrap_or("scripts/fetch failed"));
    }
    Ok(output.stdout().trim_end().into())
}

/// One of Debian's kernels, by the name that `scripts/fetch` knows it by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel(pub &'static str);

impl Kernel {
    pub const V6_1: Self = Self("6.1");
    pub const V6_12: Self = Self("6.12");
    pub const LATEST: Self = Self("latest");
    pub const BOTH: [Self; 2] = [Self::V6_1, Self::V6_12];
    /// Those above are cloud kernels. These are built for any PC, and for real time.
    pub const OTHER_FLAVOURS: [Self; 2] = [Self::GENERIC, Self("6.1-rt")];
    pub const GENERIC: Self = Self("6.12-generic");

    /// The bzImage.
    pub fn path(self) -> Result<PathBuf> {
        once(&format!("kernel {self}"), || stage(&fetch(&["kernel", self.0])?))
    }

    /// The folder of its modules, the one named after the kernel's release.
    pub fn modules(self) -> Result<PathBuf> {
        once(&format!("modules {self}"), || stage(&fetch(&["modules", self.0])?))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "linux-{}", self.0)
    }
}

/// The Multiboot kernel built from `guest-tests/bare/NAME`.
pub fn bare_kernel(name: &str) -> Result<PathBuf> {
    once(&format!("bare {name}"), || stage(&Path::new(env!("OUT_DIR")).join(name)))
}

fn tool_folder(name: &str) -> Result<PathBuf> {
    once(name, || stage(&fetch(&[name])?))
}

/// The value of `LD_LIBRARY_PATH` that [`Program::perf`] needs.
pub fn tool_libraries() -> Result<PathBuf> {
    Ok(tool_folder("perf")?.join("lib"))
}

/// An executable, at the same path on the host and in a guest. It is shown as a shell word.
#[derive(Clone, Debug)]
pub struct Program(pub PathBuf);

impl Program {
    /// Compiles `guest-tests/programs/SOURCE`, with `flags` separated by spaces.
    ///
    /// The result is static unless the flags name a library, and a `.S` file gets no C library.
    pub fn build(source: &str, flags: &str) -> Result<Self> {
        let compile = || {
            let folder = new_folder()?;
            let program = folder.join(Path::new(source).file_stem().unwrap_or_default());
            let mut cc = Self::installed("cc")?.command();
            cc.current_dir(Path::new(PACKAGE).join("programs"));
            cc.args(C_FLAGS.split(' ')).arg("-o").arg(&program).arg(source);
            cc.args(flags.split_whitespace());
            cc.args(source.ends_with(".S").then_some("-nostdlib"));
            let names_library = flags.split_whitespace().any(|flag| flag.starts_with("-l"));
            cc.args((!names_library).then_some("-static"));
            run(&mut cc)?.success()?;
            open_to_all(&folder)?;
            Ok(program)
        };
        once(&format!("program {source} {flags}"), compile).map(Self)
    }

    /// A program on the host's PATH. Without it, the test is skipped.
    pub fn installed(name: &str) -> Result<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        match env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file()) {
            Some(file) => Ok(Self(file)),
            None => skip(format!("{name} is not installed")),
        }
    }

    pub fn perf() -> Result<Self> {
        Self::tool("perf")
    }

    /// A static busybox.
    pub fn busybox() -> Result<Self> {
        Self::tool("busybox")
    }

    fn tool(name: &str) -> Result<Self> {
        Ok(Self(fs::canonicalize(tool_folder(name)?.join("bin").join(name))?))
    }

    /// A command that runs the program on the host.
    pub fn command(&self) -> Command {
        Command::new(&self.0)
    }

    /// The address of a symbol.
    pub fn symbol(&self, name: &str) -> Result<u64> {
        let table = run(Self::installed("nm")?.command().arg(&self.0))?.success()?.stdout();
        let mut rows = table.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        match rows.find(|row| row.get(2) == Some(&name)) {
            Some(row) => Ok(u64::from_str_radix(row[0], 16)?),
            None => crate::fail(format!("{self} has no symbol {name}")),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&shell_word(&self.0))
    }
}

/// A command that runs perf on the host, to read what a guest recorded.
pub fn host_perf() -> Result<Command> {
    let mut perf = Program::perf()?.command();
    perf.env("LD_LIBRARY_PATH", tool_libraries()?);
    Ok(perf)
}

/// An initramfs that any virtual machine can boot. It holds /bin/busybox, and an init that runs the
/// shell `script` with /proc and /dev mounted and then reboots.
pub fn initramfs(script: &str) -> Result<PathBuf> {
    initramfs_with(script, &[])
}

/// The same, with more static programs in /bin.
pub fn initramfs_with(script: &str, programs: &[&Program]) -> Result<PathBuf> {
    let init = format!(
        "#!/bin/busybox sh
         /bin/busybox mount -t proc proc /proc
         /bin/busybox mount -t devtmpfs dev /dev
         {script}
         /bin/busybox reboot -f"
    );
    let entry = |name: &str, kind: u32, contents: Vec<u8>| {
        (cpio::NewcBuilder::new(name).mode(kind | 0o755), Cursor::new(contents))
    };
    let folders = ["bin", "dev", "proc"].map(|name| entry(name, libc::S_IFDIR, Vec::new()));
    let mut files = vec![entry("init", libc::S_IFREG, init.into())];
    for Program(path) in programs.iter().copied().chain([&Program::busybox()?]) {
        let name = format!("bin/{}", path.file_name().unwrap_or_default().display());
        files.push(entry(&name, libc::S_IFREG, fs::read(path)?));
    }
    new_file("initramfs", cpio::write_cpio(folders.into_iter().chain(files), Vec::new())?)
}

/// Quotes `text` for a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
