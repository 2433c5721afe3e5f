//! The ways a run can end, and the exit status of each.

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    PowerOff,
    Reboot,
    /// The command's status, or the value written to the exit port.
    Exit(u8),
    /// A kernel panic or a triple fault, with what is known of it.
    Crash(String),
    Timeout,
    /// vmm itself got this signal.
    Signal(i32),
    /// vmm could not go on, for this reason.
    Failure(String),
}

impl Outcome {
    pub fn status(&self) -> u8 {
        match self {
            Self::PowerOff | Self::Reboot => 0,
            Self::Exit(status) => *status,
            Self::Crash(_) => 123,
            Self::Timeout => 124,
            Self::Failure(_) => 125,
            Self::Signal(signal) => 128 + *signal as u8,
        }
    }
}
