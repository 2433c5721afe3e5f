//! Counting a command from outside its guest, function by function, for `vmm stat`.
//!
//! The guest's kernel says when the command runs and what it has mapped, as
//! [`firmware::protocol::profile`] describes. The counts are the software CPU's own. While the command
//! runs, each run of the CPU stays in one ring, so the kernel's news never comes in the middle of a
//! program's run.

mod books;
mod calls;
mod code;
mod event;
mod names;
mod randomness;
mod sideband;
mod symbols;
mod tasks;

use firmware::protocol::{CAPACITY, PAGE, profile};
use softcpu::{Cpu, Limits, Mark, Packed, Retired, Traps};
use timing::Milestone;
use vm_memory::{GuestAddress, GuestMemoryMmap};
use x86::Gpr::{RDI, RSI, RSP};
use x86::Linear;

use crate::command::Sources;
use crate::seed::{Seed, Stream};
use books::Books;
use calls::Run;
pub use calls::{Node, ROOT};
use code::Code;
pub use code::Function;
pub use event::{Event, Totals};
use names::Wanted;
use sideband::Ring;
pub use symbols::DEBUG_FILES;
use symbols::Symbols;
use tasks::Tasks;

/// Of an event select: the event, its unit mask and CMASK, and the bits for ring 3, ring 0 and enabling.
const SELECT: u64 = 0xFF43_FFFF;
const ENABLE: u64 = 1 << 22;
/// Ten times a distribution's kallsyms.
const MOST_SYMBOLS: usize = 128 << 20;
/// So that a run's marks stay in the host's caches. Where runs end can move the CPUs' turns, so it holds
/// without marks too.
const LONGEST_RUN: u64 = 1 << 18;
/// A call of the function that `--inside` names begins a new measurement after so many instructions
/// outside it.
const LONG_ABSENCE: u64 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether any modelled event is wanted.
    pub is_timed: bool,
    pub detail: Detail,
    pub names_kernel_functions: bool,
    pub inside: Option<String>,
}

/// Each takes longer than the one before, and gives the same totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// The profile's functions mean nothing.
    Totals,
    Functions,
    Calls,
}

pub struct Profile {
    pub functions: Vec<Function>,
    /// The first is the root, which has no function.
    pub nodes: Vec<Node>,
    /// Modelled events are estimates.
    pub is_thinned: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the guest's kernel lost track of the command, so there are no counts. It needs its driver \
         for this --cpu's PMU, and a free counter"
    )]
    Lost,
    #[error(
        "--inside {0:?}: neither the program nor its libraries have a symbol for that function. It \
         may have been inlined or stripped"
    )]
    NoFunction(String),
    #[error("--inside {0:?}: the command never called that function, which may have been inlined")]
    NeverCalled(String),
    #[error(
        "--inside {0:?}: that function is an IFUNC, whose implementation is chosen as the program \
         runs. Name that one, as --format json shows it"
    )]
    Indirect(String),
}

#[derive(Default)]
struct Processor {
    ring: Option<Ring>,
    /// The event select that holds init's event, while the command runs here.
    gate: Option<u32>,
    thread: Option<u32>,
    /// How its last run began.
    start: (u64, u64),
    was_in_user_mode: bool,
}

pub struct Profiler {
    memory: GuestMemoryMmap,
    settings: Settings,
    processors: Vec<Processor>,
    tasks: Tasks,
    books: Books,
    kallsyms: Vec<u8>,
    is_lost: bool,
    is_thinned: bool,
    /// How many of the tasks' entries have a breakpoint.
    trapped: usize,
    absence: u64,
}

impl Profiler {
    pub fn new(
        settings: &Settings,
        sources: Sources,
        memory: GuestMemoryMmap,
        cpus: usize,
        seed: Seed,
    ) -> Self {
        let sources = if settings.detail == Detail::Totals { Sources::default() } else { sources };
        let code = Code::new(sources, settings.inside.clone().map(Wanted));
        Self {
            memory,
            settings: settings.clone(),
            processors: (0..cpus).map(|_| Processor::default()).collect(),
            tasks: Tasks::new(seed.stream(Stream::Command)),
            books: Books::new(code, settings.detail == Detail::Calls),
            kallsyms: Vec::new(),
            is_lost: false,
            is_thinned: false,
            trapped: 0,
            absence: 0,
        }
    }

    /// Whether the command runs on this processor.
    #[inline]
    pub fn counts(&self, number: usize) -> bool {
        self.processors[number].gate.is_some()
    }

    pub fn is_timed(&self) -> bool {
        self.settings.is_timed
    }

    /// A processor has written one of its PMU's registers.
    pub fn note_write(&mut self, number: usize, msr: u32, value: u64) {
        let gate = &mut self.processors[number].gate;
        let opens = value & SELECT == profile::EVENT | ENABLE;
        *gate = if opens { Some(msr) } else { gate.filter(|&select| select != msr) };
    }

    /// Takes what init passes by CPUID.
    pub fn note_cpuid(&mut self, number: usize, cpu: &mut Cpu, leaf: u32, request: u32) {
        if leaf != profile::LEAF || self.counts(number) {
            return;
        }
        let (address, value) = (Linear(cpu.register(RDI)), cpu.register(RSI) as usize);
        match request {
            profile::RING if value < self.processors.len() => {
                let pages = (0..=profile::RING_PAGES).map(|page| address + (page * PAGE) as u64);
                let frames = pages.map(|page| Some(GuestAddress(cpu.physical_of(page)?.0)));
                self.processors[value].ring = frames.collect::<Option<_>>().map(Ring::new);
            }
            profile::ASK if self.settings.names_kernel_functions => {
                _ = cpu.poke(number, address, &[1])
            }
            profile::SYMBOLS if value <= CAPACITY && self.kallsyms.len() < MOST_SYMBOLS => {
                let start = self.kallsyms.len();
                self.kallsyms.resize(start + value, 0);
                cpu.peek(number, address, &mut self.kallsyms[start..]);
            }
            _ => {}
        }
    }

    /// For RDRAND and RDSEED, if a program of the command's runs them.
    pub fn random(&mut self, number: usize, cpu: &Cpu) -> Option<u64> {
        let thread =
            self.processors[number].thread.filter(|_| self.counts(number) && cpu.is_in_user_mode());
        Some(self.tasks.threads.get_mut(&thread?)?.randomness.rng.u64(..))
    }

    /// Call before each run that counts.
    pub fn begin(&mut self, number: usize, cpu: &mut Cpu, limits: Limits) -> Limits {
        if self.settings.is_timed && self.trapped != self.tasks.entries.len() {
            self.trapped = self.tasks.entries.len();
            let breakpoints = self.tasks.entries.iter().copied().map(Linear).collect();
            cpu.set_traps(&vec![Traps { breakpoints, ..Traps::default() }; self.processors.len()]);
        }
        let processor = &mut self.processors[number];
        let is_in_user_mode = cpu.is_in_user_mode();
        if let Some(thread) = processor.thread.and_then(|id| self.tasks.threads.get_mut(&id)) {
            if is_in_user_mode {
                thread.randomness.replace(cpu, number);
            } else if processor.was_in_user_mode {
                thread.randomness.note_entry(cpu);
            }
        }
        (processor.start, processor.was_in_user_mode) =
            ((cpu.rip(), cpu.register(RSP)), is_in_user_mode);
        let marks = self.settings.detail != Detail::Totals;
        Limits { marks, yield_on_ring_change: true, ring_cycles: [LONGEST_RUN; 2], ..limits }
    }

    /// Call after each run that counts, and after each reply within one.
    pub fn account(
        &mut self,
        number: usize,
        cpu: &mut Cpu,
        retired: &Retired,
        milestones: &[Milestone],
    ) {
        let processor = &mut self.processors[number];
        let (to, stack) = std::mem::replace(&mut processor.start, (cpu.rip(), cpu.register(RSP)));
        let (marks, counts) =
            (&mut cpu.trace().marks, retired.rings[usize::from(processor.was_in_user_mode)]);
        let start = Mark { counts: Packed::default(), to, stack };
        let run = Run { start, marks, end: Packed::new(counts) };
        self.is_thinned |= self.settings.is_timed && milestones.is_empty();
        let Tasks { threads, processes, .. } = &mut self.tasks;
        let thread = processor.thread.and_then(|id| threads.get_mut(&id));
        match (processor.was_in_user_mode, thread) {
            (true, Some(thread)) => {
                self.books.enter_user_run(
                    &run,
                    milestones,
                    &mut thread.stack,
                    &processes[&thread.process],
                );
                self.absence += counts.instructions;
            }
            (true, None) => self.is_lost = true,
            (false, thread) => {
                if self.settings.inside.is_none() || thread.is_some_and(|it| it.stack.is_inside()) {
                    self.books.enter_kernel_run(&run, milestones);
                }
                match processor.ring.as_mut().map(|ring| ring.read(&self.memory)) {
                    Some(Ok(records)) => records.into_iter().for_each(|record| {
                        self.tasks.note(record, &mut processor.thread, self.books.code());
                    }),
                    _ => self.is_lost = true,
                }
            }
        }
        marks.clear();
    }

    /// A processor has stopped at the entry of the function that `--inside` names. Returns whether
    /// the timing model should start afresh, as it does when a program reads the clock.
    pub fn note_entry(&mut self) -> bool {
        std::mem::take(&mut self.absence) >= LONG_ABSENCE
    }

    pub fn finish(mut self, slots_in_a_cycle: u64) -> Result<Profile, Error> {
        let (has_wanted, is_indirect) =
            (self.books.code().has_wanted(), self.books.code().is_wanted_indirect);
        let (functions, nodes) =
            self.books.close(&Symbols::of_kernel(&self.kallsyms), slots_in_a_cycle);
        let has_counts = nodes.iter().any(|node| node.totals[Event::Instructions] != 0);
        match self.settings.inside {
            _ if self.is_lost || functions.iter().all(|function| function.is_kernel) => {
                Err(Error::Lost)
            }
            Some(name) if is_indirect => Err(Error::Indirect(name)),
            Some(name) if !has_wanted => Err(Error::NoFunction(name)),
            Some(name) if !has_counts => Err(Error::NeverCalled(name)),
            _ => Ok(Profile { functions, nodes, is_thinned: self.is_thinned }),
        }
    }
}
