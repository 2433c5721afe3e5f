//! Random bytes run as code, in every mode and ring, over random page and descriptor tables, and
//! with requests answered at random. softcpu must not panic or hang, and must do the same with the
//! translator on and off, and under a debugger.
//!
//! `RANDOM_CODE_FIRST` and `RANDOM_CODE_SEEDS` choose the seeds.

mod debugger;
mod machine;
mod program;
mod regions;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use fastrand::Rng;
use softcpu::{Cpu, Exit, Limits, Reply, Request, Retired, State, Trace, Translation};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::debugger::Debugger;
use crate::machine::{Mode, RAM_SIZE};

const STARTS: usize = 32;
const RUNS_PER_START: usize = 3;
/// An instruction can ask thousands of questions: FXSAVE to a device, or a REP string.
const REPLIES_PER_RUN: usize = 100;
/// Far beyond what one seed takes on the busiest host.
const HUNG: Duration = Duration::from_secs(120);

/// What the embedder can see after a run.
#[derive(Debug, PartialEq)]
struct Step {
    exit: Exit,
    state: State,
    retired: Retired,
    trace: Trace,
}

impl Step {
    fn after(exit: Exit, cpu: &mut Cpu) -> Self {
        let retired = Retired { last_ip: 0, ..cpu.take_retired() };
        Self { exit, state: cpu.state(), retired, trace: std::mem::take(cpu.trace()) }
    }
}

struct Transcript {
    steps: Vec<Step>,
    memory: Vec<u8>,
}

fn limits(rng: &mut Rng) -> Limits {
    let mut cycles = |most| rng.u64(1..most);
    let (short, long) = (cycles(20), cycles(3000));
    let mut rarely = || rng.u8(..6) == 0;
    Limits {
        cycles: if rarely() { short } else { long },
        ring_cycles: [0; 2].map(|_| if rarely() { long / 2 + 1 } else { u64::MAX }),
        interrupt_window: rarely(),
        yield_on_pause: rarely(),
        trace_branches: rarely(),
        trace_accesses: rarely(),
        branch_step: rarely(),
    }
}

fn reply(request: Request, rng: &mut Rng) -> Reply {
    use Request::*;
    match request {
        ReadMsr { .. } | WriteMsr { .. } | Rdpmc { .. } if rng.bool() => Reply::GeneralProtection,
        Cpuid { .. } => Reply::Cpuid([0; 4].map(|_| rng.u32(..))),
        PortWrite { .. } | MmioWrite { .. } | WriteMsr { .. } | WriteCr8 { .. } => Reply::Done,
        _ => Reply::Value(machine::value(rng)),
    }
}

/// Everything follows from the seed.
fn play(seed: u64, translation: Translation, debugger: &mut Debugger) -> Transcript {
    let rng = &mut Rng::with_seed(seed);
    let mode = Mode::ALL[seed as usize % Mode::ALL.len()];
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
    let mut image = machine::image(mode, rng);
    let mut cpu = Cpu::new(memory.clone(), 1);
    cpu.set_translation(translation).unwrap();
    memory.write_slice(&image, GuestAddress(0)).unwrap();
    let mut steps = Vec::new();
    for _ in 0..STARTS {
        cpu.set_state(&machine::state(mode, rng));
        for _ in 0..RUNS_PER_START {
            match rng.u8(..8) {
                0 => cpu.nmi(),
                1 if cpu.interruptible() => cpu.interrupt(rng.u8(..)),
                _ => {}
            }
            let mut exit = debugger.run(&mut cpu, &limits(rng));
            let mut replies = 0..REPLIES_PER_RUN;
            while let (Exit::Request(request), Some(_)) = (&exit, replies.next()) {
                exit = cpu.reply(reply(*request, rng));
            }
            let stuck =
                matches!(exit, Exit::Shutdown | Exit::Request(_) | Exit::Unimplemented { .. });
            steps.push(Step::after(exit, &mut cpu));
            if stuck {
                break;
            }
        }
    }
    memory.read_slice(&mut image, GuestAddress(0)).unwrap();
    Transcript { steps, memory: image }
}

fn assert_same(a: &Transcript, b: &Transcript) {
    for (number, (a, b)) in a.steps.iter().zip(&b.steps).enumerate() {
        assert!(a == b, "run {number} differs:\n{a:x?}\n{b:x?}");
    }
    let difference = a.memory.iter().zip(&b.memory).position(|(a, b)| a != b);
    assert_eq!(difference, None, "memory differs");
}

/// The instructions that retired in ring 0, and in the outer rings.
fn check(seed: u64) -> [u64; 2] {
    let first = play(seed, Translation::Off, &mut Debugger::default());
    assert_same(&first, &play(seed, Translation::Eager, &mut Debugger::default()));
    assert_same(&first, &play(seed, Translation::Hot, &mut Debugger::default()));
    assert_same(&first, &play(seed, Translation::Eager, &mut Debugger::new(seed)));
    [0, 1].map(|ring| first.steps.iter().map(|step| step.retired.rings[ring].instructions).sum())
}

fn seeds() -> std::ops::Range<u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = setting("RANDOM_CODE_FIRST", 0);
    first..first + setting("RANDOM_CODE_SEEDS", 300)
}

#[test]
fn random_code_neither_panics_nor_hangs_and_translates_faithfully() {
    let seeds = seeds();
    let count = seeds.end - seeds.start;
    let (sender, receiver) = mpsc::channel();
    let work = seeds.clone();
    std::thread::spawn(move || work.map(check).try_for_each(|retired| sender.send(retired)));
    let mut totals = [0; 2];
    for seed in seeds {
        match receiver.recv_timeout(HUNG) {
            Ok(retired) => totals = [totals[0] + retired[0], totals[1] + retired[1]],
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} fails"),
        }
    }
    println!("{totals:?} instructions retired");
    assert!(
        count < 100 || totals.iter().all(|&total| total > 10 * count),
        "the machines die too soon"
    );
}
