//! What one processor's run has cost so far, and how much more it may.

use softcpu::Counts;
use vpmu::modelled::{Budget, MOST_PENDING, Report, Signal, Signals};

use crate::milestone::Milestone;

/// Why no micro-op retired in a slot. The instruction that was next to retire answers for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    Core,
    /// It waited for a load from there.
    L1,
    L2,
    Llc,
    Ram,
    /// It waited for room in the store buffer.
    Stores,
    Misprediction,
    /// It missed the instruction cache or TLB.
    FetchLatency,
    /// It followed a taken branch, or is one.
    FetchBandwidth,
}

/// The signal for whole cycles of each stall.
const STALL_CYCLES: [(Stall, Signal); 7] = [
    (Stall::Core, Signal::CoreStall),
    (Stall::L1, Signal::L1Stall),
    (Stall::L2, Signal::L2Stall),
    (Stall::Llc, Signal::LlcStall),
    (Stall::Ram, Signal::RamStall),
    (Stall::Stores, Signal::StoreStall),
    (Stall::FetchLatency, Signal::FetchStall),
];

/// A branch, once it has retired.
#[derive(Clone, Copy)]
pub struct Resolved {
    pub tsc: u64,
    pub mispredicted: bool,
}

/// Slots of one ring that are not yet in its tally, which takes most in whole cycles.
#[derive(Clone, Default)]
struct Slots {
    stalls: [u64; 16],
    busy: u64,
    /// The sum of the times for which misses were outstanding, and the time for which any was.
    pending: [u64; 2],
}

#[derive(Clone)]
pub struct Ledger {
    width: u64,
    /// When the last instruction retired.
    pub now: u64,
    /// How many times over each stall and each signal counts.
    pub weight: u64,
    /// The run ends with the instruction that retires this late.
    pub limit: u64,
    pub report: Report,
    pub branches: Vec<Resolved>,
    pub milestones: Vec<Milestone>,
    /// Those that it has seen since the last report, and the time of that.
    pub instructions: u64,
    reported: u64,
    /// Misses of a program that the model has heard of too late, and their slots.
    owed: [u64; 2],
    pub budget: Budget,
    slots: [Slots; 2],
    ring: usize,
    watched: Signals,
    /// What to add to the cycles of `now` for the time-stamp counter, and to its slots for
    /// those of the machine clock.
    tsc_offset: u64,
    clock_offset: u64,
}

impl Ledger {
    pub fn new(width: u64) -> Self {
        Self {
            width,
            now: 0,
            weight: 1,
            limit: 0,
            report: Report::default(),
            branches: Vec::new(),
            milestones: Vec::new(),
            instructions: 0,
            reported: 0,
            owed: [0; 2],
            budget: Budget::NONE,
            slots: Default::default(),
            ring: 0,
            watched: Signals::NONE,
            tsc_offset: 0,
            clock_offset: 0,
        }
    }

    pub fn begin(&mut self, budget: &Budget, now: u64, tsc: u64) {
        self.budget = *budget;
        self.tsc_offset = tsc.wrapping_sub(self.now / self.width);
        self.clock_offset = now.wrapping_mul(self.width).wrapping_sub(self.now);
    }

    /// The machine clock.
    pub fn machine_slots(&self) -> u64 {
        self.clock_offset.wrapping_add(self.now)
    }

    pub fn tsc_at(&self, slot: u64) -> u64 {
        self.tsc_offset.wrapping_add(slot / self.width)
    }

    /// Instructions of this ring follow.
    pub fn open(&mut self, user: bool) {
        self.ring = user.into();
        self.watched = self.budget.watched[self.ring];
        let cycles = self.budget.cycles.min(self.budget.ring_cycles[self.ring]);
        self.limit = self.now.saturating_add(self.slots_in(cycles));
    }

    /// The slots from now until so many more cycles have ended.
    pub fn slots_in(&self, cycles: u64) -> u64 {
        cycles.saturating_mul(self.width).saturating_sub(self.now % self.width)
    }

    pub fn owe(&mut self, misses: u64, slots: u64) {
        self.owed = [self.owed[0] + misses, self.owed[1] + slots];
    }

    /// Enters what the open ring owes, for its next instruction to answer for. Returns the slots.
    #[inline(always)]
    pub fn pay(&mut self) -> u64 {
        if self.owed[0] == 0 || !self.is_in_user_mode() || self.weight != 1 {
            return 0;
        }
        let [misses, slots] = std::mem::take(&mut self.owed);
        self.weight = misses;
        self.note(Signal::LoadRam);
        self.weight = 1;
        self.stall(Stall::Ram, slots);
        slots
    }

    /// These instructions of this ring have retired unseen.
    pub fn skim(&mut self, user: bool, counts: &Counts) {
        let micro_ops = Milestone::of_skimmed(counts).slots;
        self.open(user);
        self.close(self.now + micro_ops, micro_ops);
    }

    #[inline(always)]
    pub fn is_in_user_mode(&self) -> bool {
        self.ring != 0
    }

    /// The last of them, with this many micro-ops in all, has retired then.
    pub fn close(&mut self, retired: u64, micro_ops: u64) {
        let cycles = retired / self.width - self.now / self.width;
        self.now = retired;
        for left in [&mut self.budget.cycles, &mut self.budget.ring_cycles[self.ring]] {
            *left = left.saturating_sub(cycles);
        }
        self.slots[self.ring].busy += micro_ops;
        self.report.cycles[self.ring] += cycles;
        self.report.tallies[self.ring].add(Signal::MicroOp, micro_ops);
    }

    #[inline(always)]
    pub fn stall(&mut self, stall: Stall, slots: u64) {
        self.slots[self.ring % 2].stalls[stall as usize] += slots;
    }

    /// A miss was outstanding for so long, and for so long no other was.
    pub fn pending(&mut self, slots: u64, alone: u64) {
        let [sum, any] = &mut self.slots[self.ring].pending;
        (*sum, *any) = (*sum + self.weight * slots, *any + self.weight * alone);
    }

    /// For a signal that the budget never watches.
    #[inline(always)]
    pub fn count(&mut self, signal: Signal) {
        self.report.tallies[self.ring % 2].add(signal, self.weight);
    }

    #[inline(always)]
    pub fn note(&mut self, signal: Signal) {
        self.count(signal);
        if self.watched.contains(signal) {
            self.budget.events = self.budget.events.saturating_sub(self.weight);
            if self.budget.events == 0 {
                self.limit = 0;
            }
        }
    }

    /// So many more instructions have retired, the last of them then.
    pub fn note_milestone(&mut self, instructions: usize, now: u64) {
        let (instructions, tally) =
            (self.instructions + instructions as u64, &self.report.tallies[self.ring]);
        self.milestones.push(Milestone::new(instructions, now - self.reported, tally));
    }

    pub fn take_report(&mut self) -> Report {
        (self.instructions, self.reported) = (0, self.now);
        let width = self.width;
        let whole = |slots: &mut u64| std::mem::replace(slots, *slots % width) / width;
        let rings = self.slots.iter_mut().zip(&mut self.report.tallies).zip(self.report.cycles);
        for ((slots, tally), cycles) in rings {
            for (stall, signal) in STALL_CYCLES {
                let cycles = whole(&mut slots.stalls[stall as usize]);
                tally.add(signal, cycles);
                if stall == Stall::FetchLatency {
                    tally.add(Signal::UndeliveredSlot, cycles * width);
                }
            }
            let starved = std::mem::take(&mut slots.stalls[Stall::FetchBandwidth as usize]);
            tally.add(Signal::UndeliveredSlot, starved);
            // Half of a misprediction goes on the wrong path, and half on recovering from it.
            let wasted = &mut slots.stalls[Stall::Misprediction as usize];
            let halves = std::mem::replace(wasted, *wasted % (2 * width)) / (2 * width);
            tally.add(Signal::Recovery, halves);
            tally.add(Signal::WrongPathMicroOp, halves * width);
            tally.add(Signal::BusyCycle, whole(&mut slots.busy));
            // A miss is entered whole when it starts, and must be reported as its cycles pass.
            let rates = [(Signal::PendingMiss, MOST_PENDING), (Signal::PendingCycle, 1)];
            for (pending, (signal, rate)) in slots.pending.iter_mut().zip(rates) {
                let due = (*pending / width).min(cycles * rate);
                *pending -= due * width;
                tally.add(signal, due);
            }
        }
        let last = self.report.last;
        std::mem::replace(&mut self.report, Report { last, ..Report::default() })
    }
}
