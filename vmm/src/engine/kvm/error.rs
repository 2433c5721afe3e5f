//! The ways in which KVM lets us down.

use std::io::{self, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open /dev/kvm: {0}; {advice}", advice = advice(.0))]
    Open(io::Error),
    #[error("this KVM lacks {0}; vmm needs the KVM of Linux 5.18 or later")]
    Capability(&'static str),
    #[error("this processor lacks features that the guest is promised: {0:?}")]
    InstructionSet(x86::Features),
    #[error("{operation} failed: {source}")]
    Call { operation: &'static str, source: io::Error },
    #[error("KVM refused to move MSR {0:#x}")]
    Msr(u32),
    #[error("KVM failed vmm's test: {0}")]
    Probe(String),
    #[error("the host's TSC has restarted, as after a suspend, and this KVM cannot hide that")]
    TscRestarted,
    #[error("KVM stopped the guest with {0}")]
    Exit(String),
}

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::PermissionDenied => {
            "give this user read and write access to it, usually by joining the group kvm"
        }
        _ => {
            "turn on virtualization, load kvm_intel or kvm_amd, and pass the device into any container"
        }
    }
}

/// Names the operation that gave a result.
pub trait During<T> {
    fn during(self, operation: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, operation: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Call { operation, source: source.into() })
    }
}
