//! Baseline files. They are a stored format: every later release must read this version.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::measurement::Measurement;

const FORMAT: &str = "vmm-stat-baseline";
const VERSION: u64 = 1;
const MOST_MIB: u64 = 512;

#[derive(Serialize, Deserialize)]
pub struct Baseline {
    format: String,
    version: u64,
    pub benchmarks: BTreeMap<String, Measurement>,
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("does not exist; `vmm stat --save` makes a baseline")]
    Missing,
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is over {MOST_MIB} MiB, which is more than a baseline may be")]
    TooLarge,
    #[error("is empty, and so no baseline")]
    Empty,
    #[error("is cut short: its JSON ends early")]
    Cut,
    #[error("is not a baseline of `vmm stat`")]
    Foreign,
    #[error(
        "is a baseline of version {0}, which is later than this vmm's {VERSION}; use a newer vmm"
    )]
    Later(u64),
    #[error("is a damaged baseline: {0}")]
    Damaged(String),
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self, Flaw> {
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Flaw::Missing,
            _ => Flaw::Unreadable(error),
        };
        let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
        let most = MOST_MIB << 20;
        if file.metadata().map_err(unreadable)?.len() > most
            || file.take(most + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > most
        {
            return Err(Flaw::TooLarge);
        }
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
    }

    pub fn new() -> Self {
        Self { format: FORMAT.into(), version: VERSION, benchmarks: BTreeMap::new() }
    }

    fn parse(text: &str) -> Result<Self, Flaw> {
        #[derive(Deserialize)]
        struct Head {
            format: String,
            version: u64,
        }
        let damaged = |error: serde_json::Error| Flaw::Damaged(error.to_string());
        match serde_json::from_str(text) {
            _ if text.trim().is_empty() => return Err(Flaw::Empty),
            Ok(Head { format, .. }) if format != FORMAT => return Err(Flaw::Foreign),
            Ok(Head { version: VERSION, .. }) => {}
            Ok(Head { version: 0, .. }) => {
                return Err(Flaw::Damaged("there is no version 0".into()));
            }
            Ok(Head { version, .. }) => return Err(Flaw::Later(version)),
            Err(error) if error.is_eof() && text.trim_start().starts_with('{') => {
                return Err(Flaw::Cut);
            }
            Err(error) if text.contains(FORMAT) => return Err(damaged(error)),
            Err(_) => return Err(Flaw::Foreign),
        }
        let baseline: Self = serde_json::from_str(text).map_err(damaged)?;
        match baseline.benchmarks.iter().find(|(_, measurement)| !measurement.is_coherent()) {
            Some((name, _)) => Err(Flaw::Damaged(format!("the calls of {name:?} lead nowhere"))),
            None => Ok(baseline),
        }
    }
}
