//! What confines vmm while a guest runs: Landlock for paths, and a seccomp filter for calls.
//!
//! A refused call fails with ENOSYS. The C library and Rust's take that for an older kernel and do
//! without, and vmm reports it as any other error. SIGSYS would kill without a word, and with the
//! terminal raw, wherever it is blocked, as it is while a thread starts or ends.

mod calls;
mod paths;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule, TargetArch};

use crate::outcome::Outcome;
pub use paths::Paths;
use paths::Rules;

/// What a run uses beyond memory, threads, time, signals, the terminal and its open descriptors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// Running vCPUs, and the host's counters.
    pub kvm: bool,
    /// Serving any folder.
    pub shares: bool,
    pub writable_shares: bool,
    /// Filling the folders of `--out`.
    pub out: bool,
    /// Serving the images of `--disk`, which are already open.
    pub disks: bool,
    /// Talking on the socket of `--gdb`, and removing it.
    pub gdb: bool,
    /// Putting an entry into the boot cache, and evicting others.
    pub boot_cache: bool,
    /// Reading symbols, and replacing the files of `vmm stat`.
    pub counting: bool,
    /// Entering a second sandbox later, which can only take more away.
    pub narrowing: bool,
}

/// Confinement that is not yet in force, or none.
pub struct Sandbox(Option<(BpfProgram, Option<Paths>)>);

impl Sandbox {
    pub const OFF: Self = Self(None);

    /// Call it before any other thread exists.
    pub fn prepare_threads() {
        paths::unblock();
    }

    pub fn new(needs: Needs, paths: Paths) -> Self {
        // The filter leaves any other run no call that takes a path.
        let takes_paths = !paths.is_empty() || needs.narrowing;
        Self(Some((compile(needs), takes_paths.then_some(paths))))
    }

    /// Confines every thread for good. Call it last before the first instruction.
    pub fn enter(&self) -> Result<(), Outcome> {
        let Some((filter, paths)) = &self.0 else { return Ok(()) };
        if let Some(paths) = paths {
            restrict(paths).map_err(|error| {
                Outcome::Failure(format!(
                    "cannot keep vmm to its folders with Landlock, which needs /proc ({error}); \
                     --no-sandbox runs without it"
                ))
            })?;
        }
        seccompiler::apply_filter_all_threads(filter).map_err(|error| {
            Outcome::Failure(format!(
                "this host refuses vmm's seccomp filter ({error}); --no-sandbox runs without it"
            ))
        })
    }
}

fn restrict(paths: &Paths) -> Result<(), Box<dyn std::error::Error>> {
    Ok(Rules::new(paths)?.map_or(Ok(()), |rules| rules.enforce())?)
}

fn compile(needs: Needs) -> BpfProgram {
    // To seccompiler, a call with no rules is allowed with any arguments.
    let (mut rules, mut unconditional) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (call, conditions) in calls::allowed(needs) {
        match SeccompRule::new(conditions) {
            Ok(rule) => rules.entry(call).or_default().push(rule),
            Err(_empty) => unconditional.push((call, Vec::new())),
        }
    }
    rules.extend(unconditional);
    let refuse = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)
        .and_then(BpfProgram::try_from)
        .expect("the filter is short, and its two actions differ")
}
