//! What the processors can tell of why a run has gone wrong.

use std::fmt::Write;

use softcpu::MissingInstruction;
use x86::Sreg;

use crate::machine::{Activity, Machine};

/// A line for each CPU.
pub fn whereabouts(machine: &Machine) -> String {
    let mut text = String::from("when the time ran out:");
    for number in 0..machine.cpus() {
        let state = machine.cpu().state_of(number);
        let (rip, ring) = (state.rip, state.system.segments[Sreg::SS].dpl());
        _ = match machine.activity(number) {
            Activity::NotStarted => write!(text, "\nCPU {number} had not been started"),
            Activity::Halted => write!(text, "\nCPU {number} was idle at {rip:#x} in ring {ring}"),
            Activity::Running => {
                write!(text, "\nCPU {number} was running at {rip:#x} in ring {ring}")
            }
        };
    }
    text
}

/// Names each missing instruction at which the kernel says that it has killed a program, or else
/// the last one before a failure. A program may also try an instruction and catch the signal.
pub fn tell_of_missing_instructions(machine: &Machine, deaths: &[u64], has_failed: bool) {
    let was_fatal = |missing: &&MissingInstruction| deaths.contains(&missing.address.0);
    let mut fatal: Vec<_> = machine.missing_instructions().filter(was_fatal).collect();
    if fatal.is_empty() && has_failed {
        fatal.extend(machine.missing_instructions().next());
    }
    fatal.dedup_by_key(|missing| &missing.text);
    for MissingInstruction { address, text, extension, .. } in fatal.into_iter().rev() {
        log::warn!(
            "the guest came to `{text}` at {address:#x}, which needs {extension}; its CPU lacks that"
        );
    }
    if machine.cpu().has_met_lzcnt() {
        log::warn!(
            "the guest has run LZCNT, which its CPU lacks and so takes for BSR: results may differ \
             from those on the host"
        );
    }
}
