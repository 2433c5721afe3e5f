//! Linux's two interfaces to the branch trace store.

use guest_tests::{Check, Guest, Result, checks};

use super::maze::{Maze, within_user_code};
use super::recording::{self, Recording, assert_same, hex};

/// The records at which Linux's 64 KiB buffer interrupts.
const THRESHOLD: usize = 2560;

pub fn checks(model: &str) -> Vec<Check> {
    match model {
        "nehalem" | "haswell" => {
            checks![linux_refuses_a_period_of_1, intel_bts_decodes_every_branch]
        }
        _ => checks![a_period_of_1_gives_every_branch, intel_bts_decodes_every_branch],
    }
}

fn a_period_of_1_gives_every_branch(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let expected = maze.trace.taken_branches();
    assert!(expected.len() > 2 * THRESHOLD, "the program should fill the buffer a few times");
    let samples =
        Recording::make(guest, "-e branches:u -c 1 -d -m 1024", &maze.program)?.samples()?;
    let branches: Vec<_> = samples.iter().map(|sample| (sample.ip, sample.address)).collect();
    assert_same(&branches, &expected);
    Ok(())
}

fn linux_refuses_a_period_of_1(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let [output] =
        guest.run_all([format!("perf record -e branches:u -c 1 -d {}", maze.program)])?;
    assert!(output.status != 0 && output.stderr().contains("Invalid argument"));
    Ok(())
}

fn intel_bts_decodes_every_branch(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let command = recording::command("record --per-thread -e intel_bts//u", &maze.program);
    let mut branches = Vec::new();
    for line in Recording::from(guest.run(command)?)?.read("script --itrace=b -F ip,addr")?.lines()
    {
        let (from, to) = line.split_once("=>").unwrap_or_else(|| panic!("not a branch: {line}"));
        branches.push((hex(from.trim())?, hex(to.trim())?));
    }
    branches.retain(within_user_code);
    assert_same(&branches, &maze.trace.taken_branches());
    Ok(())
}
