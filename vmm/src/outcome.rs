//! The ways in which a run ends, and the exit status of each.

/// `vmm stat` found a count past its limit.
pub const PAST_LIMIT: u8 = 122;
/// The guest crashed, or under `--strict` its kernel reported a fault.
const CRASHED: u8 = 123;
/// `--timeout` ran out.
const TIMED_OUT: u8 = 124;
/// vmm could not do what was asked.
pub const FAILED: u8 = 125;
/// Added to a signal's number, as shells do.
const SIGNALLED: u8 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    PowerOff,
    Reboot,
    /// The guest chose this status: through the exit port, or as its command's own.
    Exit(u8),
    TripleFault {
        cpu: usize,
        /// KVM does not always know.
        rip: Option<u64>,
    },
    /// The guest cannot go on. This is the whole message.
    Crash(String),
    Timeout,
    /// vmm was sent this signal, or its reader went away (SIGPIPE).
    Signal(i32),
    /// The host let us down, for this reason.
    Failure(String),
}

impl Outcome {
    pub fn status(&self) -> u8 {
        match self {
            Self::PowerOff | Self::Reboot => 0,
            Self::Exit(status) => *status,
            Self::TripleFault { .. } | Self::Crash(_) => CRASHED,
            Self::Timeout => TIMED_OUT,
            Self::Signal(signal) => SIGNALLED | *signal as u8,
            Self::Failure(_) => FAILED,
        }
    }

    /// What the user must be told, if anything.
    pub fn message(&self) -> Option<String> {
        match self {
            Self::PowerOff | Self::Reboot | Self::Exit(_) | Self::Signal(_) => None,
            Self::TripleFault { cpu, rip } => {
                let place = rip.map(|rip| format!(" at {rip:#x}")).unwrap_or_default();
                Some(format!("the guest crashed: triple fault on CPU {cpu}{place}"))
            }
            Self::Timeout => Some("the guest was stopped because --timeout ran out".into()),
            Self::Crash(reason) | Self::Failure(reason) => Some(reason.clone()),
        }
    }
}
