//! Running a small guest on the whole KVM engine, to find out what this host gets wrong before a
//! real guest would hang on it.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use firmware::trial::{Check, PASSED};

use crate::boot::{Kernel, Parameters};
use crate::engine::counters::Obstacle;
use crate::engine::isa::InstructionSet;
use crate::engine::kvm::Host;
use crate::engine::{Engine, Stop};
use crate::host::{Console, Control};
use crate::layout::MIB;
use crate::machine::{Config, Machine, Wiring};
use crate::memory::Ram;
use crate::outcome::Outcome;

/// A trial takes milliseconds. This is for one that hangs, and allows for a host that is very busy.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MEMORY: u64 = 4 * MIB;

/// What the guest could not do.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a test guest failed at {}: {how}", describe(*check))]
pub struct Flaw {
    check: Check,
    how: String,
}

/// Tries `host`, and stops it from using any source of counts that gives no PMI. The error is a
/// flaw that there is no way round.
pub fn prove(host: &mut Host) -> Result<(), Flaw> {
    let mut offered = host.backing.clone();
    host.backing.hardware.clear();
    host.backing.task_clock = false;
    let is_offered = |&check: &Check| check != Check::TscDeadlineTimer || host.tsc_deadline;
    let checks: Vec<_> = Check::ALL.into_iter().filter(is_offered).collect();
    let verdict = run(host, &checks);

    if verdict.is_ok() && offered.task_clock {
        host.backing.task_clock = true;
        offered.task_clock = run(host, &[Check::ClockPmi]).is_ok();
    }
    host.backing = offered;
    if verdict.is_ok()
        && !host.backing.hardware.is_empty()
        && run(host, &[Check::InstructionPmi]).is_err()
    {
        host.backing.hardware.clear();
        host.obstacle = Some(Obstacle::NoOverflow);
    }
    verdict
}

fn run(host: &Host, checks: &[Check]) -> Result<(), Flaw> {
    let passed = Arc::new(AtomicUsize::new(0));
    let (outcome, came_back) = run_guest(host, checks, Tally(passed.clone()))
        .unwrap_or_else(|error| (Outcome::Failure(error.to_string()), false));
    judge(checks, passed.load(SeqCst), came_back, outcome)
}

/// Also says whether the machine has come back from a move.
fn run_guest(
    host: &Host,
    checks: &[Check],
    console: Tally,
) -> Result<(Outcome, bool), Box<dyn Error>> {
    let (ram, control) = (Ram::new(MEMORY)?, Control::new());
    let numbers: Vec<_> = checks.iter().map(|&check| (check as usize).to_string()).collect();
    let parameters = Parameters {
        cpus: 1,
        initrd: None,
        linux_arguments: "",
        append: &numbers.join(" "),
        entropy: Default::default(),
    };
    let entry = Kernel::trial().load(&ram, &parameters)?;
    let (pmu, seed) = Default::default();
    let (isa, _) = InstructionSet::of(Default::default()).within(host.features);
    let config =
        Config { pmu, timing: Default::default(), isa, cpus: 1, seed, date: SystemTime::now() };
    let wiring = Wiring {
        console: Box::new(console),
        control: control.clone(),
        timeline: None,
        moves: Default::default(),
        notes_sources: false,
    };
    let mut machine = Machine::new(&config, &Engine::Kvm(host.clone()), ram, wiring)?;
    machine.start_at(&entry);

    let (running, ended) = mpsc::channel::<()>();
    let watchdog = thread::Builder::new().spawn(move || {
        _ = ended.recv_timeout(TIME_LIMIT);
        control.stop(Outcome::Timeout);
    })?;
    let Stop::Ended(outcome) = machine.run() else { unreachable!("nothing else stops it") };
    drop(running);
    watchdog.join().expect("it does not panic");
    let stats = machine.stats(Default::default());
    Ok((outcome, stats.kvm.is_some_and(|kvm| kvm.moves_to_kvm > 0)))
}

fn judge(checks: &[Check], passed: usize, came_back: bool, outcome: Outcome) -> Result<(), Flaw> {
    let (check, how) = match (checks.get(passed), outcome) {
        (None, _) if came_back || !checks.contains(&Check::Move) => return Ok(()),
        (None, _) => (Check::Move, "it never came back".into()),
        (Some(&check), Outcome::Timeout) => (check, "it hung".into()),
        (Some(&check), outcome) => (check, outcome.message().unwrap_or("it went wrong".into())),
    };
    Err(Flaw { check, how })
}

fn describe(check: Check) -> &'static str {
    match check {
        Check::OneShotTimer => "the one-shot timer",
        Check::PeriodicTimer => "the periodic timer",
        Check::TscDeadlineTimer => "the TSC-deadline timer",
        Check::Nmi => "NMIs",
        Check::Rdpmc => "RDPMC with an interrupt waiting",
        Check::Move => "a move to the software CPU and back",
        Check::ClockPmi => "a PMI from a clock",
        Check::InstructionPmi => "a PMI from a count of instructions",
    }
}

/// Counts the checks that have passed.
struct Tally(Arc<AtomicUsize>);

impl Console for Tally {
    fn transmit(&mut self, byte: u8) {
        self.0.fetch_add((byte == PASSED).into(), SeqCst);
    }

    fn receive(&mut self) -> Option<u8> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flaw_names_the_check_that_did_not_end() {
        let flaw = judge(&Check::ALL, 2, false, Outcome::Timeout).unwrap_err();
        assert_eq!(flaw.to_string(), "a test guest failed at the TSC-deadline timer: it hung");
    }

    #[test]
    fn a_machine_that_stays_on_the_software_cpu_has_failed() {
        let judge = |came_back| judge(&Check::ALL, Check::ALL.len(), came_back, Outcome::Exit(0));
        assert_eq!(judge(false).unwrap_err().check, Check::Move);
        assert_eq!(judge(true), Ok(()));
    }
}
