//! Precise sampling.

use guest_tests::{Check, Guest, Result, checks};

use super::maze::{Maze, PERIOD};
use super::recording::{self, Recording, assert_same};

pub fn checks(model: &str) -> Vec<Check> {
    let mut checks = checks![threads_share_out_the_samples_of_other_processes];
    checks.extend(match model {
        "core2" | "nehalem" => checks![samples_that_linux_can_fix_up_are_exact],
        _ => checks![samples_are_of_each_periods_last_instruction, the_most_precise_cycles_work],
    });
    if model == "core2" {
        checks.extend(checks![
            fixed_up_samples_of_32_bit_code_are_exact,
            raw_samples_of_32_bit_code_are_of_the_next_instruction
        ]);
    }
    checks
}

/// Compares the samples that Linux calls exact with the oracle, and returns how many are not.
fn inexact_samples(guest: &mut Guest, maze: &Maze) -> Result<usize> {
    let options = format!("-e instructions:upp -c {PERIOD}");
    let samples = Recording::make(guest, &options, &maze.program)?.samples()?;
    let expected = maze.sampled_instructions();
    assert_eq!(samples.len(), expected.len());
    let exact = samples.iter().zip(expected).filter(|(sample, _)| sample.exact);
    let (found, expected): (Vec<_>, Vec<_>) = exact.map(|(sample, ip)| (sample.ip, ip)).unzip();
    assert_same(&found, &expected);
    Ok(samples.len() - found.len())
}

fn samples_are_of_each_periods_last_instruction(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    assert_eq!(inexact_samples(guest, &maze)?, 0);
    Ok(())
}

/// With no eventing IP, Linux decodes forward from the last branch. That fails for the few samples
/// that come just after a return from the kernel.
fn samples_that_linux_can_fix_up_are_exact(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let inexact = inexact_samples(guest, &maze)?;
    assert!(inexact <= maze.sampled_instructions().len() / 20, "{inexact} are not exact");
    Ok(())
}

/// Linux decodes a 32-bit program as 64-bit code, and so fixes up fewer of its samples.
fn fixed_up_samples_of_32_bit_code_are_exact(guest: &mut Guest) -> Result {
    let maze = Maze::of_32_bits(guest)?;
    let inexact = inexact_samples(guest, &maze)?;
    assert!(inexact <= maze.sampled_instructions().len() / 2, "{inexact} are not exact");
    Ok(())
}

fn raw_samples_of_32_bit_code_are_of_the_next_instruction(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::of_32_bits(guest)?;
    let samples =
        Recording::make(guest, &format!("-e instructions:up -c {PERIOD}"), &program)?.samples()?;
    let found: Vec<_> = samples.iter().map(|sample| sample.ip).collect();
    let next: Vec<_> = trace.instructions.iter().copied().step_by(PERIOD).skip(1).collect();
    assert_same(&found, &next);
    Ok(())
}

fn the_most_precise_cycles_work(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::new(guest)?;
    let record = recording::command(&format!("record -e cycles:uppp -c {PERIOD}"), &program);
    // The first run warms the model's caches, which the PMIs then disturb a little.
    let stat = format!("perf stat -x, -e cycles:u {program}");
    let [_, stat, record] = guest.run_all([stat.clone(), stat, record])?;
    let samples = Recording::from(record)?.samples()?;
    let periods = stat.count("cycles:u")? as usize / PERIOD;
    assert!(samples.len().abs_diff(periods) <= periods / 4, "{} of {periods}", samples.len());
    assert!(samples.iter().all(|sample| sample.exact && trace.instructions.contains(&sample.ip)));
    Ok(())
}

fn threads_share_out_the_samples_of_other_processes(guest: &mut Guest) -> Result {
    let program = guest.program("attach.c", "-pthread")?;
    let output = guest.run(program.to_string())?;
    // Each process runs 50 bursts of a loop of two instructions, which take a cycle.
    for (event, in_a_burst) in [("instructions", 2 * 10_000), ("cycles", 7_000)] {
        let [periods, own, foreign, other] = output.numbers(event)?[..] else { panic!("{output}") };
        assert!(periods >= 50 * in_a_burst / PERIOD as u64, "{event}");
        // The context switches may have lengthened a few periods slightly.
        assert!(own == periods || own + 1 == periods, "{event}");
        assert_eq!((foreign, other), (0, 0), "{event}");
    }
    Ok(())
}
