//! Runs a random machine on two processors, with an embedder that does all that it may, at random.

use fastrand::Rng;
use softcpu::{Cpu, Exit, Limits, Reply, Request, Translation};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Features, Linear, State};

use crate::debugger::Debugger;
use crate::machine;
use crate::transcript::{Step, Transcript};

const PROCESSORS: usize = 2;
const RUNS_PER_START: usize = 3;
/// An instruction can ask thousands of questions: FXSAVE to a device, or a REP string.
const REPLIES_PER_RUN: usize = 100;

fn limits(rng: &mut Rng) -> Limits {
    let mut cycles = |most| rng.u64(1..most);
    let (short, long) = (cycles(20), cycles(3000));
    let mut rarely = || rng.u8(..6) == 0;
    Limits {
        cycles: if rarely() { short } else { long },
        ring_cycles: [0; 2].map(|_| if rarely() { long / 2 + 1 } else { u64::MAX }),
        interrupt_window: rarely(),
        yield_on_pause: rarely(),
        yield_on_ring_change: rarely(),
        yield_before_long_string: rarely(),
        footprints: rarely(),
        marks: rarely(),
        trace_branches: rarely(),
        trace_accesses: rarely(),
        count_arithmetic: rarely(),
        branch_step: rarely(),
        yield_on_context: rarely(),
        as_legs: false,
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

/// What may happen between two runs.
fn meddle(cpu: &mut Cpu, rng: &mut Rng) {
    match rng.u8(..16) {
        0 | 1 => cpu.nmi(),
        2 | 3 if cpu.interruptible() => cpu.interrupt(x86::Vector(rng.u8(..))),
        4 => cpu.select(rng.usize(..PROCESSORS)),
        // As a debug store record would be written.
        5 => {
            let record = &mut [0; 24];
            let _ = cpu.read_linear(Linear(machine::value(rng)), record);
            let _ = cpu.write_linear(Linear(machine::value(rng)), record);
        }
        _ => {}
    }
}

/// Runs for a while from each of `starts`.
pub fn play(
    image: &[u8],
    starts: &[State],
    mut rng: Rng,
    translation: Translation,
    debugger: &mut Debugger,
) -> Transcript {
    let rng = &mut rng;
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), image.len())]).unwrap();
    let mut cpu = Cpu::new(memory.clone(), PROCESSORS);
    cpu.set_features(if rng.u8(..4) == 0 { Features::V2 } else { machine::most_features() });
    cpu.set_translation(translation).unwrap();
    memory.write_slice(image, GuestAddress(0)).unwrap();
    for processor in 0..PROCESSORS {
        cpu.select(processor);
        cpu.set_state(&starts[0]);
    }
    let mut steps = Vec::new();
    for start in starts {
        cpu.set_state(start);
        for _ in 0..RUNS_PER_START {
            meddle(&mut cpu, rng);
            let limits = limits(rng);
            let mut exit = debugger.run(&mut cpu, &limits);
            let mut replies = 0..REPLIES_PER_RUN;
            while let (Exit::Request(request), Some(_)) = (&exit, replies.next()) {
                exit = debugger.reply(&mut cpu, reply(*request, rng));
            }
            let stuck =
                matches!(exit, Exit::Shutdown | Exit::Request(_) | Exit::Unimplemented { .. });
            steps.push(Step::after(exit, &limits, &mut cpu));
            if stuck {
                break;
            }
        }
    }
    let mut image = image.to_vec();
    memory.read_slice(&mut image, GuestAddress(0)).unwrap();
    Transcript { steps, memory: image, statistics: cpu.statistics() }
}
