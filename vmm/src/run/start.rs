//! Where a machine starts from: a kernel's entry, or a boot that an earlier run has saved.

use std::io;

use x86::State;

use super::error::Error;
use crate::boot::{Kernel, Parameters};
use crate::cache::{Cache, Key, Reservation};
use crate::engine::stats::CacheUse;
use crate::machine::{Config, Machine, Snapshot};
use crate::memory::Ram;

/// All that shapes a boot, besides this build and the kernel.
#[derive(Clone, Copy)]
pub struct Boot<'a> {
    pub config: Config,
    pub parameters: Parameters<'a>,
    pub memory: u64,
    pub is_traced: bool,
}

pub enum Start {
    /// With the place to save it in, if there is a cache.
    Cold(Box<State>, Option<io::Result<Reservation>>),
    Warm(Box<Snapshot>),
}

impl Start {
    /// Fills fresh RAM.
    pub fn prepare(
        ram: &Ram,
        mut kernel: Kernel,
        boot: &Boot,
        cache: Option<&Cache>,
    ) -> Result<Self, Error> {
        let keyed = match cache {
            Some(cache) => Some((cache, key(boot, &kernel.read_ahead()?))),
            None => None,
        };
        if let Some((cache, Ok(key))) = &keyed
            && let Ok(entry) = cache.find(key)
        {
            entry.map_into(ram).map_err(Error::SavedBoot)?;
            return Ok(Self::Warm(entry.state));
        }
        let entry = kernel.load(ram, &boot.parameters)?;
        Ok(Self::Cold(entry.into(), keyed.map(|(cache, key)| cache.reserve(key?))))
    }

    /// Gives the place in which to save the boot, or else what has become of the cache.
    pub fn apply(self, machine: &mut Machine) -> Result<Reservation, CacheUse> {
        match self {
            Self::Cold(entry, reservation) => {
                machine.start_at(&entry);
                reservation.ok_or(CacheUse::Unused)?.map_err(not_saved)
            }
            Self::Warm(snapshot) => {
                machine.restore(*snapshot);
                Err(CacheUse::Hit)
            }
        }
    }
}

fn key(boot: &Boot, kernel: &[u8]) -> io::Result<Key> {
    let Boot { config, mut parameters, memory, is_traced } = *boot;
    let initrd = parameters.initrd.take().unwrap_or_default();
    Key::new((config, parameters, memory, is_traced), &[kernel, initrd])
}

pub fn save(machine: &Machine, reservation: Reservation) -> CacheUse {
    match machine.save() {
        Ok(snapshot) => {
            reservation.fill(machine.ram(), &snapshot).map_or_else(not_saved, |()| CacheUse::Saved)
        }
        Err(reason) => not_saved(reason),
    }
}

fn not_saved(reason: impl ToString) -> CacheUse {
    CacheUse::NotSaved(reason.to_string())
}
