//! What this host can count for a guest, found by counting a known loop.

use std::arch::x86_64::__cpuid;
use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use vpmu::{Armed, Meaning, Pmu};

use super::event::{self, Event, Kind};

const PMUS: &str = "/sys/bus/event_source/devices";
const KERNEL: [bool; 2] = [true, false];
const USER: [bool; 2] = [false, true];
const ALL_RINGS: [bool; 2] = [true, true];
/// How far a count of the known loop may be off, as a fraction of it.
const TOLERANCE: u64 = 50;

const MEANINGS: [Meaning; 7] = [
    Meaning::Cycles,
    Meaning::ReferenceCycles,
    Meaning::Instructions,
    Meaning::Branches,
    Meaning::BranchMisses,
    Meaning::CacheReferences,
    Meaning::CacheMisses,
];

/// How many counters count each of [`MEANINGS`].
type Mix = [usize; MEANINGS.len()];

/// Where counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    SoftwareCpu,
    Hardware,
    /// The time for which the host ran the processor's thread, in ticks of the machine clock.
    TaskClock,
    /// The ticks of the machine clock that passed inside KVM_RUN.
    MachineClock,
}

/// User-mode code that also mispredicts a branch and misses every cache.
pub struct KnownLoop<'a> {
    pub instructions: u64,
    pub branches: u64,
    pub run: &'a mut dyn FnMut(),
}

/// Why the host's hardware counters are not used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("the host has no PMU")]
    NoPmu,
    #[error("the host has two kinds of core, and a counter works on only one")]
    Hybrid,
    #[error("this user may not open them")]
    Forbidden,
    #[error("they counted {counted} user-mode instructions in a loop of {expected}")]
    Miscounted { expected: u64, counted: u64 },
    #[error("an overflow of theirs did not interrupt a test guest")]
    NoOverflow,
    #[error("{0}")]
    Event(String),
}

#[derive(Clone, Debug)]
pub struct Backing {
    /// The events that hardware has been seen to count.
    pub hardware: Vec<Meaning>,
    /// Hardware may count ring 0 too.
    pub kernel_mode: bool,
    pub task_clock: bool,
    /// The sets of events that the host has failed to count at once. That need not be for their
    /// number: before Alder Lake, only one fixed counter takes reference cycles.
    refused: Vec<Mix>,
    guest_only: bool,
}

impl Backing {
    /// Tries each source. `guest_only` says that the loop runs in a KVM guest of this thread.
    pub fn find(known: &mut KnownLoop, guest_only: bool) -> (Self, Option<Obstacle>) {
        let mut backing = Self {
            hardware: Vec::new(),
            kernel_mode: false,
            task_clock: Event::open(Kind::TaskClock).is_ok(),
            refused: Vec::new(),
            guest_only,
        };
        let obstacle = backing.try_hardware(known).err();
        (backing, obstacle)
    }

    fn try_hardware(&mut self, known: &mut KnownLoop) -> Result<(), Obstacle> {
        if Path::new(PMUS).join("cpu_atom").exists() {
            return Err(Obstacle::Hybrid);
        }
        if !Path::new(PMUS).join("cpu").exists() {
            return Err(Obstacle::NoPmu);
        }
        let KnownLoop { instructions, branches, ref mut run } = *known;
        let mut count = |meaning, rings| {
            let mut event = Event::open(self.kind(meaning, rings))?;
            let before = event.start()?;
            run();
            Ok(event.read()? - before)
        };
        let near = |expected: u64, counted: u64| counted.abs_diff(expected) <= expected / TOLERANCE;

        let counted = count(Meaning::Instructions, USER).map_err(|error| match error {
            event::Error::Io(error) if error.kind() == ErrorKind::PermissionDenied => {
                Obstacle::Forbidden
            }
            error => Obstacle::Event(error.to_string()),
        })?;
        if !near(instructions, counted) {
            return Err(Obstacle::Miscounted { expected: instructions, counted });
        }
        let kernel_mode =
            count(Meaning::Instructions, KERNEL).is_ok_and(|n| n <= instructions / TOLERANCE);
        // A hypervisor under this host may accept an event and never count it.
        let works = |&meaning: &Meaning| match meaning {
            Meaning::Instructions => true,
            // Elsewhere these are not the last level's: see `amd_zen1_perfmon_event_map`.
            Meaning::CacheReferences | Meaning::CacheMisses if !host_is_intel() => false,
            Meaning::Branches => count(meaning, USER).is_ok_and(|counted| near(branches, counted)),
            _ => count(meaning, USER).is_ok_and(|counted| counted > 0),
        };
        self.hardware = MEANINGS.into_iter().filter(works).collect();
        self.kernel_mode = kernel_mode;
        Ok(())
    }

    /// Whether the host can serve all that the guest has armed.
    pub fn covers(&self, pmu: &Pmu) -> bool {
        let in_hardware = pmu.armed().filter(|armed| self.source(armed) == Source::Hardware);
        let wanted = mix(in_hardware);
        let includes =
            |refused: &Mix| refused.iter().zip(wanted).all(|(&those, these)| those <= these);
        !pmu.needs_every_instruction()
            && pmu.armed().all(|armed| self.source(&armed) != Source::SoftwareCpu)
            && !self.refused.iter().any(includes)
    }

    pub(super) fn source(&self, armed: &Armed) -> Source {
        let Some(meaning) = armed.meaning else { return Source::SoftwareCpu };
        // A clock cannot tell one ring from another.
        let is_time = matches!(meaning, Meaning::Cycles | Meaning::ReferenceCycles)
            && armed.rings == ALL_RINGS;
        if self.hardware.contains(&meaning) && (self.kernel_mode || armed.rings == USER) {
            Source::Hardware
        } else if !is_time {
            Source::SoftwareCpu
        } else if self.task_clock {
            Source::TaskClock
        } else {
            Source::MachineClock
        }
    }

    pub(super) fn kind(&self, meaning: Meaning, rings: [bool; 2]) -> Kind {
        Kind::Hardware { meaning, rings, guest_only: self.guest_only }
    }

    /// Stops asking for what the host has just failed to give, beside `others` in hardware.
    pub(super) fn narrow(&mut self, failed: Armed, source: Source, others: &[Armed]) {
        match (source, others) {
            (Source::TaskClock, _) => self.task_clock = false,
            (_, []) => self.hardware.clear(),
            _ => self.refused.push(mix(others.iter().copied().chain([failed]))),
        }
    }
}

fn mix(counters: impl Iterator<Item = Armed>) -> Mix {
    let mut mix = Mix::default();
    let place = |armed: Armed| MEANINGS.iter().position(|&meaning| Some(meaning) == armed.meaning);
    counters.filter_map(place).for_each(|place| mix[place] += 1);
    mix
}

fn host_is_intel() -> bool {
    __cpuid(0).ebx.to_le_bytes() == *b"Genu"
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::SoftwareCpu => "the software CPU",
            Self::Hardware => "a host counter",
            Self::TaskClock => "the host's task clock",
            Self::MachineClock => "the machine clock",
        })
    }
}

pub fn name(meaning: Meaning) -> &'static str {
    match meaning {
        Meaning::Cycles => "cycles",
        Meaning::ReferenceCycles => "reference cycles",
        Meaning::Instructions => "instructions",
        Meaning::Branches => "branches",
        Meaning::BranchMisses => "branch misses",
        Meaning::CacheReferences => "cache references",
        Meaning::CacheMisses => "cache misses",
    }
}
