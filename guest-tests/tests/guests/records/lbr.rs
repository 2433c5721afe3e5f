//! Branch stacks and call chains from the LBR.

use std::collections::HashSet;

use guest_tests::oracle::FlowControl;
use guest_tests::{Check, Guest, Result, checks};

use super::maze::{Maze, PERIOD, within_user_code};
use super::recording::{Recording, assert_same, hex};

pub fn checks(model: &str) -> Vec<Check> {
    // From icelake on, a precise event has its stack in the PEBS record.
    let (depth, event) = match model {
        "zen2" => return Vec::new(),
        "core2" => (4, "instructions:u"),
        "nehalem" | "haswell" | "zen4" => (16, "instructions:u"),
        "skylake" => (32, "instructions:u"),
        _ => (32, "instructions:upp"),
    };
    let mut checks = vec![Check::new("each_stack_is_the_newest_branches", move |guest| {
        each_stack_is_the_newest_branches(guest, depth, event)
    })];
    if model == "sapphirerapids" {
        checks.push(Check::new("so_is_each_in_the_registers", move |guest| {
            each_stack_is_the_newest_branches(guest, depth, "instructions:u")
        }));
        checks.extend(checks![each_branch_has_its_type]);
    }
    if !matches!(model, "core2" | "nehalem" | "zen4") {
        checks.extend(checks![each_call_graph_is_the_true_chain]);
    }
    checks
}

fn each_stack_is_the_newest_branches(guest: &mut Guest, depth: usize, event: &str) -> Result {
    let maze = Maze::new(guest)?;
    let options = format!("-j any,u -e {event} -c {PERIOD}");
    let samples = Recording::make(guest, &options, &maze.program)?.samples()?;
    let expected = maze.sampled_lists(|newest, _, branch| {
        newest.insert(0, branch);
        newest.truncate(depth);
    });
    assert_eq!(samples.len(), expected.len());

    // A visit to the kernel takes up entries, so a stack may be shorter than the LBR.
    let mut full = 0;
    for (sample, newest) in samples.iter().zip(&expected) {
        let stack: Vec<_> = sample.branches.iter().copied().filter(within_user_code).collect();
        assert_same(&stack, &newest[..stack.len()]);
        full += usize::from(stack.len() == depth);
    }
    assert!(full > samples.len() * 3 / 4, "{full} of {} stacks are full", samples.len());
    Ok(())
}

fn each_branch_has_its_type(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::new(guest)?;
    let options = format!("-j any,u,save_type -e instructions:u -c {PERIOD}");
    let stacks = Recording::make(guest, &options, &program)?.read("script -F brstack")?;
    let mut types = HashSet::new();
    for entry in stacks.split_whitespace() {
        let fields: Vec<_> = entry.split('/').collect();
        let expected = match trace.instruction_at(hex(fields[0])?).flow_control() {
            FlowControl::ConditionalBranch => "COND",
            FlowControl::UnconditionalBranch => "UNCOND",
            FlowControl::IndirectBranch => "IND",
            FlowControl::Call => "CALL",
            FlowControl::IndirectCall => "IND_CALL",
            _ => "RET",
        };
        assert_eq!(fields[6], expected, "{entry}");
        types.insert(expected);
    }
    assert_eq!(types.len(), 6);
    Ok(())
}

fn each_call_graph_is_the_true_chain(guest: &mut Guest) -> Result {
    let maze = Maze::new(guest)?;
    let options = format!("--call-graph lbr -e instructions:u -c {PERIOD}");
    let samples = Recording::make(guest, &options, &maze.program)?.samples()?;
    let expected = maze.sampled_lists(|chain, flow, (from, _)| match flow {
        FlowControl::Call | FlowControl::IndirectCall => chain.insert(0, from),
        FlowControl::Return => drop(chain.remove(0)),
        _ => {}
    });
    let chains: Vec<_> = samples.into_iter().map(|sample| sample.call_sites).collect();
    assert_same(&chains, &expected);
    Ok(())
}
