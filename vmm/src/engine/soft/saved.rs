//! The software CPU's share of a saved machine.

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use x86::State;

use super::Soft;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    states: Vec<State>,
    now: u64,
    pub instructions: u64,
    current: usize,
    turn_end: u64,
    turns: u64,
    random: u64,
    awake: u64,
    fruitless_timers: u32,
}

impl Soft {
    /// Between two runs.
    pub fn save(&self, cpus: usize) -> Saved {
        let Self { now, instructions, current, turn_end, awake, fruitless_timers, .. } = *self;
        let states = (0..cpus).map(|cpu| self.state(cpu)).collect();
        let (turns, random) = (self.turns.get_seed(), self.random.get_seed());
        Saved {
            states,
            now,
            instructions,
            current,
            turn_end,
            turns,
            random,
            awake,
            fruitless_timers,
        }
    }

    /// This also empties the TLBs, the code caches and the timing model, which are not saved.
    pub fn restore(&mut self, saved: &Saved) {
        let Saved {
            ref states,
            now,
            instructions,
            current,
            turn_end,
            turns,
            random,
            awake,
            fruitless_timers,
        } = *saved;
        states.iter().enumerate().for_each(|(number, state)| self.set_state(number, state));
        self.forget_code();
        self.timing.forget();
        self.select(current);
        (self.now, self.instructions, self.turn_end) = (now, instructions, turn_end);
        (self.turns, self.random) = (Rng::with_seed(turns), Rng::with_seed(random));
        (self.awake, self.fruitless_timers) = (awake, fruitless_timers);
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{GuestAddress, GuestMemoryMmap};
    use vpmu::{Config, Model};
    use x86::Xcr0;

    use super::*;
    use crate::engine::cpuid::Identity;
    use crate::engine::isa::InstructionSet;
    use crate::engine::rate::Rate;
    use crate::host::Control;
    use crate::seed::Seed;

    fn soft() -> Soft {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
        let identity = Identity::new(Config::default(), InstructionSet::of(Model::Skylake), 2, 1);
        Soft::new(
            memory,
            &identity,
            Default::default(),
            Control::new(),
            Rate { hz: 1 },
            false,
            Seed(1),
        )
    }

    /// No boot leaves anything in the upper halves, so no guest can show this.
    #[test]
    fn the_extended_state_is_saved() {
        let (mut first, mut second, mut state) = (soft(), soft(), State::reset());
        state.fpu.ymm = std::array::from_fn(|n| [n as u128, !(n as u128)]);
        (state.system.xcr0, state.system.cpuid_faulting) = (Xcr0(7), true);
        first.set_state(1, &state);
        first.random.u64(..);
        let bytes = postcard::to_stdvec(&first.save(2)).unwrap();
        second.restore(&postcard::from_bytes(&bytes).unwrap());
        assert_eq!(second.state(1), state);
        assert_eq!(second.random.u64(..), first.random.u64(..));
    }
}
