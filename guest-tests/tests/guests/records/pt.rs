//! Processor Trace, as perf and libipt decode it.

use guest_tests::oracle::FlowControl;
use guest_tests::{Check, Guest, Program, Result, checks};

use super::maze::{Maze, within_user_code};
use super::recording::{self, Recording, assert_same, hex};
use crate::isa::require_v3;

/// For each model that has it.
pub fn checks(model: &str) -> Vec<Check> {
    match model {
        "skylake" | "icelake" => checks![perf_decodes_every_branch_and_signal],
        "sapphirerapids" => checks![perf_decodes_every_branch_and_signal, ptwrite_adds_its_operand],
        _ => Vec::new(),
    }
}

/// For a guest with the host's root.
pub fn thorough_checks() -> Vec<Check> {
    checks![
        perf_decodes_every_branch_and_signal,
        every_setting_gives_the_same_branches,
        perf_decodes_32_bit_code,
        a_dynamic_program_decodes,
        a_filter_keeps_one_function,
        a_snapshot_has_the_last_branches,
        a_slow_reader_loses_nothing,
        a_kernel_trace_decodes,
        gdb_steps_backwards,
    ]
}

fn record(guest: &mut Guest, options: &str, program: &Program) -> Result<Recording> {
    require_v3()?;
    Recording::make(guest, options, program)
}

fn user_branches(recording: &Recording) -> Result<Vec<(u64, u64)>> {
    Ok(recording.decoded_branches("be")?.into_iter().filter(within_user_code).collect())
}

/// The oracle does not see an interrupt or a fault that the kernel mends, nor whether a signal that
/// follows a system call came before the return.
fn without_round_trips(branches: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    let mut kept = Vec::new();
    for (from, to) in branches {
        if kept.pop_if(|last| (from == 0 || to == 0) && *last == (to, from)).is_none() {
            kept.push((from, to));
        }
    }
    kept
}

fn perf_decodes_every_branch_and_signal(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::with_signals(guest)?;
    assert_eq!(trace.signals.len(), 3 * 400 / 50);
    let found = record(guest, "-e intel_pt//u", &program)?.decoded_branches("be")?;
    // perf shows the kernel as 0.
    let (mut expected, mut branches) = (Vec::new(), trace.branches().peekable());
    let mut in_kernel = true;
    for (place, &address) in trace.instructions.iter().enumerate() {
        if let Some(&interrupted) = trace.signals.get(&place).filter(|_| !in_kernel) {
            expected.push((interrupted, 0));
            in_kernel = true;
        }
        expected.extend(std::mem::take(&mut in_kernel).then_some((0, address)));
        if let Some(branch) = branches.next_if(|branch| branch.from == address) {
            in_kernel = branch.enters_kernel;
            expected
                .extend(branch.taken.then_some((address, if in_kernel { 0 } else { branch.to })));
        }
    }
    assert_same(&without_round_trips(found), &without_round_trips(expected));
    Ok(())
}

fn every_setting_gives_the_same_branches(guest: &mut Guest) -> Result {
    require_v3()?;
    let Maze { program, trace } = Maze::with_signals(guest)?;
    let settings = [
        "-e intel_pt/cyc,mtc_period=0,psb_period=0/u",
        "-e intel_pt/noretcomp,psb_period=0/u",
        "-e intel_pt/tsc=0,mtc=0/u --per-thread",
        "-e intel_pt//u -e branch-misses:u -c 1000000000",
    ];
    let commands =
        settings.map(|options| recording::command(&format!("record {options}"), &program));
    for output in guest.run_all(commands)? {
        assert_same(&user_branches(&Recording::from(output)?)?, &trace.taken_branches());
    }
    Ok(())
}

fn perf_decodes_32_bit_code(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::of_32_bits(guest)?;
    assert_same(
        &user_branches(&record(guest, "-e intel_pt//u", &program)?)?,
        &trace.taken_branches(),
    );
    Ok(())
}

/// Debian's compiler is at a low address, far from its libraries, and starts another process.
fn a_dynamic_program_decodes(guest: &mut Guest) -> Result {
    require_v3()?;
    let output = guest.run(format!(
        "perf record -q --no-bpf-event -e intel_pt/cyc,psb_period=0/u -o trace {} -E -xc /dev/null &&
         perf script -i trace --itrace=ei100000i -F comm",
        Program::installed("gcc")?
    ))?;
    assert!(output.stdout().contains("cc1") && !output.stdout().contains("trace error"));
    Ok(())
}

fn a_filter_keeps_one_function(guest: &mut Guest) -> Result {
    /// Of a static program.
    const LOAD_ADDRESS: u64 = 0x40_0000;
    let Maze { program, trace } = Maze::new(guest)?;
    let start = program.symbol("spin")?;
    let returns = trace.branches().filter(|it| it.from > start && it.flow == FlowControl::Return);
    let function = start..=returns.map(|branch| branch.from).min().expect("it returns");
    let (size, path) = (function.end() + 1 - start, program.0.display());
    let offset = start - LOAD_ADDRESS;
    let options = format!("-e intel_pt//u --filter 'filter {offset:#x}/{size:#x} @ {path}'");
    let mut expected = trace.taken_branches();
    expected.retain(|(from, _)| function.contains(from));
    assert!(expected.len() > 100);
    assert_same(&user_branches(&record(guest, &options, &program)?)?, &expected);
    Ok(())
}

fn a_snapshot_has_the_last_branches(guest: &mut Guest) -> Result {
    let Maze { program, trace } = Maze::new(guest)?;
    let options = "-e intel_pt/noretcomp,psb_period=0/u --per-thread --snapshot=e -m,2";
    let (found, all) = (user_branches(&record(guest, options, &program)?)?, trace.taken_branches());
    assert!((all.len() / 4..all.len()).contains(&found.len()), "{} of {}", found.len(), all.len());
    assert_same(&found, &all[all.len() - found.len()..]);
    Ok(())
}

/// The trace is nine times the size of the buffer.
fn a_slow_reader_loses_nothing(guest: &mut Guest) -> Result {
    const LAPS: usize = 300_000;
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let recording = record(guest, "-e intel_pt/noretcomp/u -m,32", &program)?;
    assert_eq!(user_branches(&recording)?.len(), 3 * LAPS - 1);
    Ok(())
}

fn ptwrite_adds_its_operand(guest: &mut Guest) -> Result {
    let program = guest.program("ptwrite.S", "-DN=1000")?;
    let recording = record(guest, "-e intel_pt/ptw,fup_on_ptw/u", &program)?;
    let text = recording.read("script --itrace=we -F synth")?;
    let payloads = text.lines().map(|line| hex(line.split_whitespace().nth(3).unwrap_or(line)));
    assert_same(&payloads.collect::<Result<Vec<_>>>()?, &Vec::from_iter((1..=1000).rev()));
    Ok(())
}

fn a_kernel_trace_decodes(guest: &mut Guest) -> Result {
    require_v3()?;
    let Maze { program, trace } = Maze::with_signals(guest)?;
    let output = guest.run(format!(
        "perf record -q --no-bpf-event --kcore -e intel_pt// -o trace {program} &&
         perf script -i trace --itrace=be -F ip,addr,sym,flags | grep -E 'trace error|^ *syscall '"
    ))?;
    let calls = trace.branches().filter(|branch| branch.enters_kernel);
    let lines = output.stdout();
    assert!(lines.lines().all(|line| line.ends_with("entry_SYSCALL_64")));
    let sources = lines.lines().map(|line| hex(line.split_whitespace().nth(1).unwrap_or(line)));
    assert_same(&sources.collect::<Result<Vec<_>>>()?, &Vec::from_iter(calls.map(|it| it.from)));
    Ok(())
}

/// gdb decodes with libipt. Its history ends ahead of the breakpoint, which is on the last call.
fn gdb_steps_backwards(guest: &mut Guest) -> Result {
    require_v3()?;
    let (gdb, Maze { program, trace }) = (Program::installed("gdb")?, Maze::with_signals(guest)?);
    let (last, before) = trace.instructions.split_last().expect("it exits");
    let script = [
        "starti",
        "handle SIGUSR1 SIGSEGV SIGILL nostop noprint pass",
        "set record btrace pt buffer-size 1048576",
        "record btrace pt",
        &format!("break *{last}"),
        "continue",
        "set record instruction-history-size unlimited",
        "record instruction-history /f 1",
        "reverse-stepi 1000",
        "print/x $pc",
    ];
    let arguments = script.map(|command| format!("-ex '{command}'")).join(" ");
    let text = guest.run(format!("{gdb} -nx -batch {arguments} {program}"))?.stdout();
    assert!(!text.contains("decode error"));
    let rows = text.lines().filter_map(|line| line.split_once('\t'));
    // Each signal leaves a row that says that the trace was disabled.
    let rows = rows.filter(|(number, row)| number.parse::<u32>().is_ok() && *row != "[disabled]");
    let history = rows.map(|(_, row)| hex(row.split_whitespace().next().unwrap_or(row)));
    assert_same(&history.collect::<Result<Vec<_>>>()?, before);
    assert!(text.ends_with(&format!("= {:#x}\n", before[before.len() - 1000])));
    Ok(())
}
