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

    /// This also empties the TLBs and the code caches, which are not saved.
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
        self.select(current);
        (self.now, self.instructions, self.turn_end) = (now, instructions, turn_end);
        (self.turns, self.random) = (Rng::with_seed(turns), Rng::with_seed(random));
        (self.awake, self.fruitless_timers) = (awake, fruitless_timers);
    }
}
