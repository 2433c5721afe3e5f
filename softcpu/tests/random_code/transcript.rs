//! What an embedder can see of a guest, which must not depend on the translator or a debugger.

use softcpu::{Cpu, Exit, Limits, Retired, State, Trace, Translation};

use crate::debugger::Debugger;

#[derive(Debug, PartialEq)]
pub struct Step {
    pub exit: Exit,
    pub state: State,
    pub retired: Retired,
    trace: Trace,
}

impl Step {
    pub fn after(exit: Exit, limits: &Limits, cpu: &mut Cpu) -> Self {
        let mut retired = cpu.take_retired();
        let [inner, outer] = retired.rings.map(|ring| ring.cycles);
        let [inner_limit, outer_limit] = limits.ring_cycles;
        if inner + outer < limits.cycles && inner < inner_limit && outer < outer_limit {
            retired.last_ip = 0;
        }
        Self { exit, state: cpu.state(), retired, trace: std::mem::take(cpu.trace()) }
    }

    pub fn instructions(&self) -> u64 {
        self.retired.rings.iter().map(|ring| ring.instructions).sum()
    }
}

pub struct Transcript {
    pub steps: Vec<Step>,
    pub memory: Vec<u8>,
}

impl Transcript {
    pub fn assert_same(&self, other: &Self, way: &str) {
        for (number, (a, b)) in self.steps.iter().zip(&other.steps).enumerate() {
            assert!(a == b, "run {number} differs when {way}:\n{a:x?}\n{b:x?}");
        }
        if self.memory != other.memory {
            let at = self.memory.iter().zip(&other.memory).position(|(a, b)| a != b);
            panic!("memory differs at {at:x?} when {way}");
        }
    }
}

/// The interpreter's steps, which `play` must repeat when translated and under `debugger`.
pub fn agreed(
    debugger: &mut Debugger,
    play: impl Fn(Translation, &mut Debugger) -> Transcript,
) -> Vec<Step> {
    let interpreted = play(Translation::Off, &mut Debugger::default());
    interpreted.assert_same(&play(Translation::Eager, &mut Debugger::default()), "translated");
    interpreted.assert_same(&play(Translation::Hot, &mut Debugger::default()), "translated late");
    interpreted.assert_same(&play(Translation::Eager, debugger), "debugged");
    interpreted.steps
}
