//! Why an engine cannot run a machine.

use super::kvm;
use super::stop::Stop;
use crate::outcome::Outcome;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; --engine soft needs no KVM")]
    Kvm(#[from] kvm::Error),
    #[error("{0} must be a count and a seed, such as 10000,1")]
    ForcedMoves(&'static str),
    #[error(
        "this host's processor lacks SSE4.2 or POPCNT, which both engines use. If the host is \
         itself a virtual machine, give it an x86-64-v2 processor, such as QEMU's `-cpu host`"
    )]
    OldProcessor,
}

impl From<kvm::Error> for Stop {
    fn from(error: kvm::Error) -> Self {
        Self::Ended(Outcome::Failure(Error::Kvm(error).to_string()))
    }
}
