//! The steps that init follows, each with what its failure would mean.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use firmware::protocol::{OPERANDS, Step};

/// What to do about a step that fails.
#[derive(Clone, Debug, Default)]
pub enum OnFailure {
    #[default]
    Ignore,
    Warn(&'static str),
    /// End the run with this text, and the error that the kernel gave.
    Stop(String),
    /// The same, for a step that makes a file in the guest's memory.
    StopAtFile(PathBuf),
}

#[derive(Default)]
pub struct Plan {
    pub bytes: Vec<u8>,
    /// One for each step.
    pub on_failure: Vec<OnFailure>,
}

impl Plan {
    /// Adds a step that cannot fail, or whose failure does not matter.
    pub fn step(&mut self, step: Step, operands: &[&dyn AsRef<OsStr>]) -> &mut OnFailure {
        self.bytes.push(step as u8);
        for index in 0..OPERANDS {
            self.bytes.extend(operands.get(index).map_or(&[][..], |text| text.as_ref().as_bytes()));
            self.bytes.push(0);
        }
        self.on_failure.push_mut(OnFailure::Ignore)
    }

    pub fn extend(&mut self, rest: Self) {
        self.bytes.extend(rest.bytes);
        self.on_failure.extend(rest.on_failure);
    }

    /// Adds a step without which the command must not run.
    pub fn require(&mut self, step: Step, operands: &[&dyn AsRef<OsStr>], failure: String) {
        *self.step(step, operands) = OnFailure::Stop(failure);
    }
}
