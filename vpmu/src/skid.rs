//! The instructions that retire between an overflow and its PMI.

use std::ops::RangeInclusive;

use fastrand::Rng;

#[derive(Clone, Debug)]
pub struct Skid {
    rng: Rng,
    /// What is still to retire before the PMI that is on its way. 0 if none is.
    left: u64,
}

impl Skid {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), left: 0 }
    }

    pub fn seed(&mut self, seed: u64) {
        self.rng.seed(seed);
    }

    pub fn left(&self) -> Option<u64> {
        (self.left != 0).then_some(self.left)
    }

    /// Takes an overflow, and says whether its PMI is due at once. One PMI serves all the
    /// overflows that come while it is on its way.
    pub fn start(&mut self, range: RangeInclusive<u32>) -> bool {
        if self.left == 0 {
            self.left = self.rng.u32(range).into();
        }
        self.left == 0
    }

    /// Says whether these instructions have made the PMI due.
    pub fn pass(&mut self, instructions: u64) -> bool {
        let due = (1..=instructions).contains(&self.left);
        self.left = self.left.saturating_sub(instructions);
        due
    }

    pub fn cancel(&mut self) {
        self.left = 0;
    }
}
