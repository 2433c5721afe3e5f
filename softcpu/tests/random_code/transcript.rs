//! What an embedder can see of a guest, which must not depend on the translator, on what code
//! is cached, or on a debugger.

use softcpu::{
    Arithmetic, Cpu, End, Exit, Leg, Limits, Retired, Statistics, Trace, Trail, Translation,
};
use x86::State;

use crate::debugger::Debugger;

#[derive(Debug, PartialEq)]
pub struct Step {
    pub exit: Exit,
    pub state: State,
    pub retired: Retired,
    trace: Trace,
    trail: Trail,
    arithmetic: Vec<(Arithmetic, bool, u64)>,
}

impl Step {
    pub fn after(exit: Exit, limits: &Limits, cpu: &mut Cpu) -> Self {
        let mut retired = cpu.take_retired();
        let [inner, outer] = retired.rings.map(|ring| ring.cycles);
        let [inner_limit, outer_limit] = limits.ring_cycles;
        if inner + outer < limits.cycles && inner < inner_limit && outer < outer_limit {
            retired.last_ip = 0;
        }
        let arithmetic = cpu.arithmetic().collect();
        cpu.clear_arithmetic();
        let (mut trace, trail) = (std::mem::take(cpu.trace()), std::mem::take(cpu.trail()));
        trace.legs = trace.legs.iter().flat_map(parts).collect();
        Self { exit, state: cpu.state(), retired, trace, trail, arithmetic }
    }

    pub fn instructions(&self) -> u64 {
        self.retired.rings.iter().map(|ring| ring.instructions).sum()
    }
}

/// A leg for each outcome and one for the end, which do not depend on how the legs were made.
fn parts(
    &Leg { address, outcomes, count, end, cycles }: &Leg,
) -> impl Iterator<Item = Leg> + use<> {
    let outcome = move |bit: u8| Leg { outcomes: outcomes >> bit & 1, count: 1, ..Leg::default() };
    let address = if matches!(end, End::Open | End::Loop) { 0 } else { address };
    let last = Some(Leg { address, end, cycles, ..Leg::default() });
    (0..count).rev().map(outcome).chain(last.filter(|&last| last != Leg::default()))
}

pub struct Transcript {
    pub steps: Vec<Step>,
    pub memory: Vec<u8>,
    pub statistics: Statistics,
}

impl Transcript {
    /// Under an observer, the times of branches are its to give.
    pub fn without_times(mut self) -> Self {
        let branches = self.steps.iter_mut().flat_map(|step| &mut step.trace.branches);
        branches.for_each(|branch| branch.tsc = 0);
        self
    }

    pub fn assert_same(&self, other: &Self, way: &str) {
        assert_eq!(other.statistics.refusals, 0, "the translator's check fails when {way}");
        for (number, (a, b)) in self.steps.iter().zip(&other.steps).enumerate() {
            assert!(a == b, "run {number} differs when {way}:\n{a:x?}\n{b:x?}");
        }
        if self.memory != other.memory {
            let at = self.memory.iter().zip(&other.memory).position(|(a, b)| a != b);
            panic!("memory differs at {at:x?} when {way}");
        }
    }
}

/// The interpreter's steps, which every other way of running has repeated.
pub struct Agreed {
    pub steps: Vec<Step>,
    /// The instructions that ran in translated code, for each of those ways.
    pub translated: [u64; 4],
}

/// `play` must do the same when translated, when its code is dropped, and under `debugger`.
pub fn agreed(
    seed: u64,
    debugger: &mut Debugger,
    play: impl Fn(Translation, &mut Debugger) -> Transcript,
) -> Agreed {
    let interpreted = play(Translation::Off, &mut Debugger::default());
    assert_eq!(interpreted.statistics.translated, 0);
    let translated = [
        ("translated", Translation::Eager, &mut Debugger::default()),
        ("translated late", Translation::Hot, &mut Debugger::default()),
        ("its code is dropped", Translation::Hot, &mut Debugger::forgetful(seed)),
        ("debugged", Translation::Eager, debugger),
    ]
    .map(|(way, translation, debugger)| {
        let other = play(translation, debugger);
        interpreted.assert_same(&other, way);
        other.statistics.translated
    });
    Agreed { steps: interpreted.steps, translated }
}
