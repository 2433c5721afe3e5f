//! What this host can count for a guest, found by counting a known loop.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use vpmu::{Armed, Counts, Pmu};

use super::event::{self, Event, Kind};
use super::quantity::{Code, Quantity};

const PMUS: &str = "/sys/bus/event_source/devices";
const KERNEL: [bool; 2] = [true, false];
const USER: [bool; 2] = [false, true];
const ALL_RINGS: [bool; 2] = [true, true];
/// How far a count of the known loop may be off, as a fraction of it.
const TOLERANCE: u64 = 50;

/// How many counters count each quantity.
type Mix = [usize; Quantity::ALL.len()];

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

/// User-mode code that also mispredicts a branch and misses every cache. So that no event can pass
/// for another, it has branches that are taken, not taken and unconditional, and an instruction that
/// loads twice.
pub struct KnownLoop<'a> {
    /// All but the cycles.
    pub counts: Counts,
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
    pub hardware: Vec<(Quantity, Code)>,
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
        let KnownLoop { counts, ref mut run } = *known;
        let guest_only = self.guest_only;
        let mut count = |code, rings| {
            let mut event = Event::open(Kind::Hardware { code, rings, guest_only })?;
            let before = event.start()?;
            run();
            Ok(event.read()? - before)
        };
        let near = |expected: u64, counted: u64| counted.abs_diff(expected) <= expected / TOLERANCE;

        let (instructions, expected) =
            (Quantity::Instructions.candidates()[0], counts.instructions);
        let counted = count(instructions, USER).map_err(|error| match error {
            event::Error::Io(error) if error.kind() == ErrorKind::PermissionDenied => {
                Obstacle::Forbidden
            }
            error => Obstacle::Event(error.to_string()),
        })?;
        if !near(expected, counted) {
            return Err(Obstacle::Miscounted { expected, counted });
        }
        self.kernel_mode = count(instructions, KERNEL).is_ok_and(|n| n <= expected / TOLERANCE);
        // A hypervisor under this host may accept an event and never count it.
        let working = |quantity: Quantity| {
            let is_right = |n| quantity.within(&counts).map_or(n > 0, |expected| near(expected, n));
            let works =
                |&code: &Code| code == instructions || count(code, USER).is_ok_and(is_right);
            Some((quantity, quantity.candidates().into_iter().find(works)?))
        };
        self.hardware = Quantity::ALL.into_iter().filter_map(working).collect();
        Ok(())
    }

    /// The host's event for a quantity, if it has one.
    pub fn code(&self, quantity: Quantity) -> Option<Code> {
        self.hardware.iter().find(|(counted, _)| *counted == quantity).map(|&(_, code)| code)
    }

    /// Whether the host can serve all that the guest has armed.
    pub fn covers(&self, pmu: &Pmu) -> bool {
        let in_hardware = pmu.armed().filter(|armed| self.source(armed) == Source::Hardware);
        let wanted = mix(in_hardware);
        let includes =
            |refused: &Mix| refused.iter().zip(wanted).all(|(&those, these)| those <= these);
        !pmu.needs_more_than_counts()
            && pmu.armed().all(|armed| self.source(&armed) != Source::SoftwareCpu)
            && !self.refused.iter().any(includes)
    }

    pub(super) fn source(&self, armed: &Armed) -> Source {
        let Some(quantity) = Quantity::of(armed) else { return Source::SoftwareCpu };
        // A clock cannot tell one ring from another.
        let is_time = matches!(quantity, Quantity::Cycles | Quantity::ReferenceCycles)
            && armed.rings == ALL_RINGS;
        if self.code(quantity).is_some() && (self.kernel_mode || armed.rings == USER) {
            Source::Hardware
        } else if !is_time {
            Source::SoftwareCpu
        } else if self.task_clock {
            Source::TaskClock
        } else {
            Source::MachineClock
        }
    }

    /// The host's event for a counter, unless its source needs none.
    pub(super) fn kind(&self, armed: &Armed, source: Source) -> Option<Kind> {
        match source {
            Source::Hardware => {
                let code = self.code(Quantity::of(armed)?)?;
                Some(Kind::Hardware { code, rings: armed.rings, guest_only: self.guest_only })
            }
            Source::TaskClock => Some(Kind::TaskClock),
            Source::MachineClock | Source::SoftwareCpu => None,
        }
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
    counters.filter_map(|armed| Quantity::of(&armed)).for_each(|it| mix[it as usize] += 1);
    mix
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
