//! Linux's two interfaces to the branch trace store.

use guest_tests::{Check, Guest, Program, Result, checks};

use super::maze::{Maze, within_user_code};
use super::recording::{Recording, assert_same};

/// The records at which Linux's 64 KiB buffer interrupts.
const THRESHOLD: usize = 2560;

pub fn checks(model: &str) -> Vec<Check> {
    let by_period = match model {
        "nehalem" | "haswell" => checks![linux_refuses_a_period_of_1],
        _ => checks![a_period_of_1_gives_every_branch],
    };
    [by_period, checks![intel_bts_decodes_every_branch, intel_bts_goes_on_past_its_threshold]]
        .concat()
}

fn a_period_of_1_gives_every_branch(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let expected = maze.trace.taken_branches();
    assert!(expected.len() > 2 * THRESHOLD, "the program should fill the buffer a few times");
    let samples = Recording::make(guest, "-e branches:u -c 1 -d", &maze.program)?.samples()?;
    let branches: Vec<_> = samples.iter().map(|sample| (sample.ip, sample.address)).collect();
    assert_same(&branches, &expected);
    Ok(())
}

fn linux_refuses_a_period_of_1(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let [output] =
        guest.run_all([format!("perf record -e branches:u -c 1 -d {}", maze.program)])?;
    assert!(output.status != 0 && output.stderr().contains("Invalid event"));
    Ok(())
}

/// The branches within ring 3 that perf decodes from a trace of `program`.
fn intel_bts(guest: &mut Guest, program: &Program) -> Result<Vec<(u64, u64)>> {
    let recording = Recording::make(guest, "--per-thread -e intel_bts//u", program)?;
    let mut branches = recording.decoded_branches("b")?;
    branches.retain(within_user_code);
    Ok(branches)
}

fn intel_bts_decodes_every_branch(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    assert_same(&intel_bts(guest, &maze.program)?, &maze.trace.taken_branches());
    Ok(())
}

/// The trace is nearly twice the size of the buffer, so perf has to keep up with it.
fn intel_bts_goes_on_past_its_threshold(guest: &mut Guest) -> Result {
    const LAPS: usize = 100_000;
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    assert_eq!(intel_bts(guest, &program)?.len(), 3 * LAPS - 1);
    Ok(())
}
