//! The harness of the tests that run in guests of vmm. `docs/testing.md` shows how to add one.
//!
//! A test returns a [`Result`] and may also panic, so `assert_eq!` works as usual. Whatever a test
//! needs and this host lacks comes back as [`Stop::Skipped`], which `?` passes on.

mod bare;
pub mod files;
mod hypervisor;
mod linux;
pub mod oracle;
mod process;
mod suite;
mod vmm;

pub use files::{Kernel, Program};
pub use hypervisor::Hypervisor;
pub use linux::{Check, Guest, Setup};
pub use process::{Output, run, run_for};
pub use suite::Suite;
pub use vmm::{Engine, Launcher, Vmm, host_backs_instructions, statistic};

/// The values of `--cpu`.
pub const MODELS: [&str; 8] =
    ["core2", "nehalem", "haswell", "skylake", "icelake", "sapphirerapids", "zen2", "zen4"];

pub type Result<T = (), E = Stop> = std::result::Result<T, E>;

/// Why a test did not pass.
#[derive(Clone, Debug)]
pub enum Stop {
    /// It cannot run on this host.
    Skipped(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Failed(format!("{}: {error}", std::panic::Location::caller()))
    }
}

/// Set by CI, which has installed all that the tests need.
const NO_SKIPS: &str = "VMM_TEST_NO_SKIPS";

/// For a program, a file or a permission that this host lacks. In CI it is a failure.
pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    if std::env::var_os(NO_SKIPS).is_some() {
        return fail(format!("{}, and {NO_SKIPS} forbids a skip for that", reason.into()));
    }
    Err(Stop::Skipped(reason.into()))
}

/// For what no installation could give this host, which is the one skip that CI allows.
pub fn skip_for_hardware<T>(reason: impl Into<String>) -> Result<T> {
    Err(Stop::Skipped(reason.into()))
}

pub fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(Stop::Failed(message.into()))
}
