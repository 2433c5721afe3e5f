//! Compiles `no_std` guest programs from a build script.
//!
//! Cargo cannot build one package for two environments, and a bare-metal target would be one more
//! thing to install, so this calls rustc for the host's own target and links no C library.
//! Under `cargo clippy` the guest sources go through clippy, with the same options.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--target=x86_64-unknown-linux-gnu",
    "-Copt-level=s",
    "-Coverflow-checks=yes",
    "-Cpanic=abort",
    "-Crelocation-model=static",
    "-Cno-redzone=yes",
    "-Ccodegen-units=1",
    "-Dunsafe_op_in_unsafe_fn",
    "-Dclippy::undocumented_unsafe_blocks",
];

const LINK_FLAGS: &[&str] =
    &["-Clto", "-Cstrip=debuginfo", "-Clink-arg=-nostdlib", "-Clink-arg=-static"];

/// Writes each image to `OUT_DIR`, under the name of the folder that holds its `main.rs`.
pub struct Compiler {
    firmware_sources: PathBuf,
    out_dir: PathBuf,
}

impl Compiler {
    /// `firmware_sources` is the path of `firmware/guest` from the package being built.
    pub fn new(firmware_sources: &str) -> Self {
        println!("cargo::rerun-if-changed={firmware_sources}");
        println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
        let out_dir = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into();
        Self { firmware_sources: firmware_sources.into(), out_dir }
    }

    /// Builds the crate `bare`, which `bare_metal_program` links with.
    pub fn bare_metal_runtime(&self) {
        run(self
            .rustc(&self.firmware_sources.join("bare/lib.rs"), "bare")
            .arg("--crate-type=rlib"));
    }

    /// Builds a Multiboot kernel.
    pub fn bare_metal_program(&self, folder: &str) {
        let script = self.firmware_sources.join("bare/link.ld");
        run(self
            .program(folder)
            .args(["--extern=bare", "-L"])
            .arg(&self.out_dir)
            .arg(format!("-Clink-arg=-T{}", script.display())));
    }

    /// The command that builds a static executable, which starts at its own `_start`.
    pub fn program(&self, folder: &str) -> Command {
        println!("cargo::rerun-if-changed={folder}");
        let name = folder.rsplit_once('/').map_or(folder, |(_, name)| name);
        let mut rustc = self.rustc(&Path::new(folder).join("main.rs"), name);
        rustc.args(LINK_FLAGS);
        rustc
    }

    fn rustc(&self, root: &Path, crate_name: &str) -> Command {
        let rustc = env::var_os("RUSTC").expect("cargo sets RUSTC");
        let mut command = match env::var_os("RUSTC_WORKSPACE_WRAPPER") {
            Some(clippy) if !clippy.is_empty() => {
                let mut command = Command::new(clippy);
                command.arg(rustc);
                command
            }
            _ => Command::new(rustc),
        };
        command.arg(root).args(["--crate-name", crate_name]).args(FLAGS);
        command.arg("--out-dir").arg(&self.out_dir);
        command
    }
}

/// Runs the compiler, and passes its warnings on to cargo.
pub fn run(rustc: &mut Command) {
    let output = rustc.output().unwrap_or_else(|error| panic!("cannot run {rustc:?}: {error}"));
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{rustc:?} failed:\n{messages}");
    for line in messages.lines() {
        println!("cargo::warning={line}");
    }
}
