//! `--seed`: the one source of all that is random in a repeatable run.

use fastrand::Rng;

use crate::devices::MAX_CPUS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seed(pub u64);

/// Each use has a stream of its own, so that drawing more from one changes no other.
#[derive(Clone, Copy)]
pub enum Stream {
    /// What seeds the kernel's random number generator.
    Entropy,
    /// The lengths of the processors' turns.
    Turns,
    /// The skids of one processor's PMU.
    Skid(usize),
    /// RDRAND and RDSEED.
    Instructions,
    /// All that a command under `vmm stat` takes for random.
    Command,
}

impl Seed {
    pub fn stream(self, stream: Stream) -> Rng {
        let number = match stream {
            Stream::Entropy => 0,
            Stream::Turns => 1,
            Stream::Skid(cpu) => 2 + cpu,
            Stream::Instructions => 2 + MAX_CPUS,
            Stream::Command => 3 + MAX_CPUS,
        };
        let mut root = Rng::with_seed(self.0);
        std::iter::repeat_with(|| root.fork()).nth(number).expect("it has no end")
    }
}
