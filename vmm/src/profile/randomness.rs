//! The random bytes that a thread gets under `vmm stat`.
//!
//! The kernel's depend on all that its boot has seen, down to the size of memory. So vmm writes its
//! own over them, before the thread can look.

use fastrand::Rng;
use softcpu::Cpu;
use x86::Gpr::{RAX, RCX, RDI, RSP};
use x86::{Attributes, Linear, Sreg};

/// The most that Linux gives in one call (`MAX_RW_COUNT`).
const MOST_BYTES: u64 = 1 << 31;

pub struct Randomness {
    pub rng: Rng,
    awaited: Option<Source>,
}

#[derive(Clone, Copy)]
enum Source {
    AuxiliaryVector,
    Getrandom { buffer: u64, returns_to: u64 },
}

impl Randomness {
    pub fn new(rng: Rng) -> Self {
        Self { rng, awaited: None }
    }

    pub fn note_exec(&mut self) {
        self.awaited = Some(Source::AuxiliaryVector);
    }

    /// The thread has just entered the kernel.
    pub fn note_entry(&mut self, cpu: &Cpu) {
        if cpu.register(RAX) == libc::SYS_getrandom as u64 && cpu.rip() == cpu.state().system.lstar
        {
            let (buffer, returns_to) = (cpu.register(RDI), cpu.register(RCX));
            self.awaited = Some(Source::Getrandom { buffer, returns_to });
        }
    }

    /// The thread is about to run in user mode, on this processor.
    pub fn replace(&mut self, cpu: &mut Cpu, processor: usize) {
        let place = match self.awaited {
            Some(Source::AuxiliaryVector) => at_random(cpu, processor).map(|start| (start, 16)),
            Some(Source::Getrandom { buffer, returns_to }) if returns_to == cpu.rip() => {
                Some((buffer, cpu.register(RAX))).filter(|&(_, length)| length < MOST_BYTES)
            }
            // A signal's handler may come first.
            _ => return,
        };
        self.awaited = None;
        let (start, length) = place.unwrap_or_default();
        let mut piece = [0; 4096];
        for offset in (0..length).step_by(piece.len()) {
            let piece = &mut piece[..(length - offset).min(4096) as usize];
            self.rng.fill(piece);
            if cpu.poke(processor, Linear(start) + offset, piece).is_err() {
                break;
            }
        }
    }
}

/// On the stack of a new 64-bit process, the vector follows the arguments and the environment.
fn at_random(cpu: &mut Cpu, processor: usize) -> Option<u64> {
    cpu.state().system.segments[Sreg::CS].has(Attributes::L).then_some(())?;
    let arguments = Linear(cpu.register(RSP)) + 8;
    let mut words = (0..MOST_BYTES / 8).map_while(|number| {
        let mut bytes = [0; 8];
        let count = cpu.peek(processor, arguments + 8 * number, &mut bytes);
        (count == bytes.len()).then(|| u64::from_le_bytes(bytes))
    });
    words.by_ref().filter(|&word| word == 0).nth(1)?;
    loop {
        match (words.next()?, words.next()?) {
            (libc::AT_NULL, _) => return None,
            (libc::AT_RANDOM, address) => return Some(address),
            _ => {}
        }
    }
}
