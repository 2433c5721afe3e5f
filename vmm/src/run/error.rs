//! Why a run cannot start.

use std::io;
use std::path::PathBuf;

use crate::cli::{Clash, NoKernel};
use crate::devices::MAX_PCI_DEVICES;
use crate::devices::virtio::DiskError;
use crate::{boot, command, engine, gdb, host, memory, outcome, trace};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--pmu: {0}")]
    Pmu(#[from] vpmu::ConfigError),
    #[error("--nested needs the software CPU, so it cannot take --engine kvm")]
    NestedOnKvm,
    #[error("--nested needs --cpu haswell or later, or one of AMD's, and not {0}")]
    NestedModel(vpmu::Model),
    #[error("cannot seed the guest from /dev/urandom: {0}")]
    Entropy(io::Error),
    #[error("cannot share {path} with the guest: {source}")]
    Share { path: PathBuf, source: io::Error },
    #[error("cannot use {path} as a disk: {source}")]
    Disk { path: PathBuf, source: DiskError },
    #[error(
        "a guest can have at most {MAX_PCI_DEVICES} folders and disks; share a folder that holds \
         several"
    )]
    TooManyDevices,
    #[error("cannot map a saved boot into memory: {0}; --boot-cache off boots afresh")]
    SavedBoot(io::Error),
    #[error(transparent)]
    NoKernel(#[from] NoKernel),
    #[error(transparent)]
    Boot(#[from] boot::Error),
    #[error(transparent)]
    Clash(#[from] Clash),
    #[error(transparent)]
    Command(#[from] command::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Gdb(#[from] gdb::Error),
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error(transparent)]
    Memory(#[from] memory::Error),
    #[error(transparent)]
    Trace(#[from] trace::Error),
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::Command(error) => error.status(),
            _ => outcome::FAILED,
        }
    }
}
