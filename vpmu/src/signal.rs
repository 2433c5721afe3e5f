//! The elementary things that the PMU can see happen. Every event is a sum of some of them.

use crate::cpu::Counts;
use crate::registers::set_bits;

/// One elementary occurrence. The order matters: the sets below are ranges of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    // From a run's totals.
    Cycle,
    ReferenceCycle,
    Slot,
    MicroOp,
    Instruction,
    Branch,
    Conditional,
    Load,
    Store,
    // From the branch trace.
    ConditionalTaken,
    ConditionalNotTaken,
    Jump,
    IndirectJump,
    Call,
    IndirectCall,
    Return,
    Far,
    // From the branch predictor.
    MissedTaken,
    MissedNotTaken,
    MissedJump,
    MissedCall,
    MissedReturn,
    // From the instruction cache and TLB.
    FetchHit,
    FetchMiss,
    FetchStlbHit,
    FetchWalk,
    // From the data caches, by where an instruction's first load was served.
    LoadL1,
    LoadL2,
    LoadLlc,
    LoadRam,
    /// A first load that took longer than MSR_PEBS_LD_LAT.
    SlowLoad,
    // The same for its further loads, and for all its stores.
    FurtherLoadL1,
    FurtherLoadL2,
    FurtherLoadLlc,
    FurtherLoadRam,
    StoreL1,
    StoreL2,
    StoreLlc,
    StoreRam,
    Prefetch,
    // From the data TLB.
    LoadStlbHit,
    LoadWalk,
    StoreStlbHit,
    StoreWalk,
    // From floating-point arithmetic, as Intel counts it.
    ScalarDouble,
    ScalarSingle,
    Double128,
    Single128,
    Double256,
    Single256,
    // And as AMD does.
    AddFlop,
    MultiplyFlop,
    DivideFlop,
    MultiplyAddFlop,
    // The rest come only from the timing model. Lines that a prefetcher brought from there.
    StreamedLlc,
    StreamedRam,
    // And lines of code.
    FetchLlc,
    FetchRam,
    /// A first load that found its line modified in another processor's cache.
    LoadModified,
    // Slots.
    WrongPathMicroOp,
    UndeliveredSlot,
    // Cycles in which nothing retired, by what the next instruction waited for.
    CoreStall,
    L1Stall,
    L2Stall,
    LlcStall,
    RamStall,
    StoreStall,
    FetchStall,
    Recovery,
    /// The micro-ops that retire, in whole cycles' worth.
    BusyCycle,
    /// A cycle in which some load's first-level miss is outstanding, and one for each such miss.
    PendingCycle,
    PendingMiss,
    // The slots in which nothing retired, worked out from the others. Those of memory are also
    // the back end's.
    WastedSlot,
    BackEndSlot,
    MemorySlot,
    /// A cycle by the CPU's own rule, in which at most one instruction retires.
    OwnCycle,
}

const SIGNALS: usize = Signal::OwnCycle as usize + 1;

/// A set of signals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals(u128);

impl Signals {
    pub const NONE: Self = Self(0);
    /// Those that occur in every cycle. The rest occur in their instruction's last cycle.
    pub const EVERY_CYCLE: Self = Self::range(Signal::Cycle, Signal::Slot);
    pub const FROM_BRANCHES: Self = Self::range(Signal::ConditionalTaken, Signal::FetchWalk);
    pub const BRANCH_KINDS: Self = Self::range(Signal::ConditionalTaken, Signal::Far);
    pub const FROM_PREDICTOR: Self = Self::range(Signal::MissedTaken, Signal::MissedReturn);
    pub const FROM_FETCHES: Self = Self::range(Signal::FetchHit, Signal::FetchWalk);
    pub const FROM_ACCESSES: Self = Self::range(Signal::LoadL1, Signal::StoreWalk);
    pub const FROM_ARITHMETIC: Self = Self::range(Signal::ScalarDouble, Signal::MultiplyAddFlop);
    pub const FLOPS: Self = Self::range(Signal::AddFlop, Signal::MultiplyAddFlop);
    /// Those from accesses that can occur without a first-level cache miss.
    pub const BEYOND_CACHE_MISSES: Self =
        Self::range(Signal::LoadStlbHit, Signal::StoreWalk).with(Self::of(&[
            Signal::LoadL1,
            Signal::FurtherLoadL1,
            Signal::StoreL1,
            Signal::SlowLoad,
        ]));
    /// Those of which one instruction can cause any number.
    pub const BURSTS: Self =
        Self::FROM_FETCHES.with(Self::range(Signal::FurtherLoadL1, Signal::StoreWalk));
    pub const EXACT: Self =
        Self::range(Signal::Instruction, Signal::Far).with(Self::FROM_ARITHMETIC);
    pub const FIRST_LEVEL_HITS: Self =
        Self::of(&[Signal::FetchHit, Signal::LoadL1, Signal::FurtherLoadL1, Signal::StoreL1]);
    /// Those without which an event means nothing unless the timing model runs.
    pub const ONLY_TIMED: Self = Self::range(Signal::LoadModified, Signal::PendingMiss);
    /// Under that model, those that grow with time.
    pub const OF_CYCLES: Self = Self::range(Signal::CoreStall, Signal::PendingMiss)
        .with(Self::range(Signal::Cycle, Signal::ReferenceCycle));
    pub const OF_SLOTS: Self = Self::of(&[
        Signal::Slot,
        Signal::MicroOp,
        Signal::WrongPathMicroOp,
        Signal::UndeliveredSlot,
    ])
    .with(Self::SLOT_KINDS);
    pub const SLOT_KINDS: Self = Self::range(Signal::WastedSlot, Signal::MemorySlot);
    /// Those whose PEBS record describes a load.
    pub const OF_LOADS: Self =
        Self::range(Signal::LoadL1, Signal::FurtherLoadRam).with(Self::of(&[
            Signal::Load,
            Signal::LoadStlbHit,
            Signal::LoadWalk,
            Signal::LoadModified,
        ]));
    /// Those whose PEBS record describes a store.
    pub const OF_STORES: Self = Self::range(Signal::StoreL1, Signal::StoreRam).with(Self::of(&[
        Signal::Store,
        Signal::StoreStlbHit,
        Signal::StoreWalk,
    ]));

    pub const fn of(signals: &[Signal]) -> Self {
        match signals {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u8).with(Self::of(rest)),
        }
    }

    pub const fn range(first: Signal, last: Signal) -> Self {
        Self((2 << last as u8) - (1 << first as u8))
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline]
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub fn contains(self, signal: Signal) -> bool {
        self.0 & 1 << signal as u8 != 0
    }
}

/// How often each signal has occurred in one ring during the current run.
#[derive(Clone, Debug)]
pub struct Tally([u64; SIGNALS]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; SIGNALS])
    }
}

impl Tally {
    #[inline]
    pub fn note(&mut self, signal: Signal) {
        self.0[signal as usize] += 1;
    }

    #[inline]
    pub fn add(&mut self, signal: Signal, times: u64) {
        self.0[signal as usize] += times;
    }

    pub fn set(&mut self, signal: Signal, times: u64) {
        self.0[signal as usize] = times;
    }

    /// Fills in the signals that follow from a run's totals, at `slots` issue slots a cycle.
    pub fn set_totals(&mut self, counts: &Counts, slots: u64) {
        self.set_cycles(counts.cycles, slots);
        self.0[Signal::OwnCycle as usize] = counts.cycles;
        self.0[Signal::MicroOp as usize] = counts.instructions;
        self.0[Signal::Instruction as usize] = counts.instructions;
        self.0[Signal::Branch as usize] = counts.branches;
        self.0[Signal::Conditional as usize] = counts.conditional_branches;
        self.0[Signal::Load as usize] = counts.loads;
        self.0[Signal::Store as usize] = counts.stores;
    }

    fn set_cycles(&mut self, cycles: u64, slots: u64) {
        self.0[Signal::Cycle as usize] = cycles;
        self.0[Signal::ReferenceCycle as usize] = cycles;
        self.0[Signal::Slot as usize] = cycles * slots;
    }

    /// Takes in what the timing model has counted. Its cycles and micro-ops replace the totals'.
    pub fn take_modelled(&mut self, modelled: &Self, cycles: u64, slots: u64) {
        self.set_cycles(cycles, slots);
        self.0[Signal::MicroOp as usize] = 0;
        self.0.iter_mut().zip(&modelled.0).for_each(|(own, more)| *own += more);
    }

    pub fn get(&self, signal: Signal) -> u64 {
        self.0[signal as usize]
    }

    pub fn sum(&self, signals: Signals) -> u64 {
        let (low, high) = self.0.split_at(u64::BITS as usize);
        let sum = |bits, counts: &[u64]| set_bits(bits).map(|signal| counts[signal]).sum::<u64>();
        sum(signals.0 as u64, low) + sum((signals.0 >> u64::BITS) as u64, high)
    }
}
