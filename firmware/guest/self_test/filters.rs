//! CMASK, INV and edge detection, which make a counter count cycles.
//!
//! The expected values rest on vmm's model of time: at most one instruction retires in a cycle.

use bare::pmu::*;
use bare::{expect, is_exact, skip};

use crate::EXACT_ONLY;

bare::tests![cmask, inv, edge];

const LAPS: u64 = 1000;

const fn at_least(events: u64) -> u64 {
    events << CMASK_SHIFT
}

fn count<const N: usize>(events: [u64; N]) -> [u64; N] {
    Pmu::detect().count_user(events, || _ = known_loop(LAPS).finish())
}

fn cmask() {
    if !is_exact() {
        return skip(EXACT_ONLY);
    }
    let [one, two] = count([INSTRUCTIONS | at_least(1), INSTRUCTIONS | at_least(2)]);
    expect("cycles that retire an instruction", known_loop_instructions(LAPS), one);
    expect("cycles that retire two", 0, two);
}

fn inv() {
    if !is_exact() {
        return skip(EXACT_ONLY);
    }
    let pmu = Pmu::detect();
    let [under_16, cycles] = count([INSTRUCTIONS | INV | at_least(16), pmu.cycles()]);
    expect("cycles that retire under 16: all", cycles, under_16);
    let [no_branch, cycles] = count([pmu.branches() | INV | at_least(1), pmu.cycles()]);
    expect("cycles that retire no branch", cycles - known_loop_branches(LAPS), no_branch);
}

fn edge() {
    if !is_exact() {
        return skip(EXACT_ONLY);
    }
    let pmu = Pmu::detect();
    let code = bare::snippet!("2: dec ecx", "jnz 2b").mode(bare::Mode::User).with(|r| r.rcx = LAPS);
    let edges = [pmu.branches() | EDGE | at_least(1), INSTRUCTIONS | EDGE | at_least(2)];
    let [branches, never] = pmu.count_user(edges, || _ = code.finish());
    expect("rising edges of: a branch retires", LAPS, branches);
    expect("rising edges of: two instructions retire", 0, never);
}
