//! Moves at random moments, for testing that a guest does not notice them.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use super::error::Error;
use super::rate::Rate;

const VARIABLE: &str = "VMM_FORCE_MOVES";
const LONGEST_ON_KVM: Duration = Duration::from_micros(400);
const MOST_CYCLES_ON_SOFTWARE: u64 = 4000;

/// Once the machine has moved by itself, it is moved `COUNT` more times, in both directions.
#[derive(Default)]
pub struct ForcedMoves {
    count: u64,
    seed: u64,
    done: u64,
}

impl ForcedMoves {
    /// From `VMM_FORCE_MOVES=COUNT,SEED`. There are none if it is not set.
    pub fn from_environment() -> Result<Self, Error> {
        let value = env::var(VARIABLE).unwrap_or("0,0".into());
        let (count, seed) = value.split_once(',').ok_or(Error::ForcedMoves(VARIABLE))?;
        let number = |text: &str| text.parse().map_err(|_| Error::ForcedMoves(VARIABLE));
        Ok(Self { count: number(count)?, seed: number(seed)?, done: 0 })
    }

    /// The ticks to spend on KVM and then on the software CPU, unless all the moves are done.
    pub fn next_round(&self, rate: Rate) -> Option<(u64, u64)> {
        let random = |step| BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, step));
        (self.done < self.count).then(|| {
            let on_kvm = random(self.done) % rate.ticks(LONGEST_ON_KVM);
            (on_kvm, random(self.done + 1) % MOST_CYCLES_ON_SOFTWARE + 1)
        })
    }

    pub fn finish_round(&mut self) {
        self.done += 2;
        if self.done >= self.count {
            log::warn!("{} moves have been forced", self.done);
        }
    }
}
