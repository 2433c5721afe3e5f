//! The things that events count, whatever a model calls them.

use super::Class;
use crate::signal::Signal::{self, *};
use crate::signal::Signals;

#[derive(Clone, Copy, Debug)]
pub struct Quantity {
    pub description: &'static str,
    pub class: Class,
    pub signals: Signals,
    /// The MSR_OFFCORE_RSP_x that chooses the signals, if one does.
    pub offcore_register: Option<usize>,
    /// Without the timing model, it is unsupported.
    pub needs_timing: bool,
}

const fn modelled(description: &'static str, signals: &[Signal]) -> Quantity {
    let signals = Signals::of(signals);
    Quantity {
        description,
        class: Class::Modelled,
        signals,
        offcore_register: None,
        needs_timing: false,
    }
}

const fn timed(description: &'static str, signals: &[Signal]) -> Quantity {
    Quantity { needs_timing: true, ..modelled(description, signals) }
}

const fn exact(description: &'static str, signals: &[Signal]) -> Quantity {
    Quantity { class: Class::Exact, ..modelled(description, signals) }
}

/// The modelled sum of two quantities that share no signal.
const fn both(description: &'static str, one: Quantity, other: Quantity) -> Quantity {
    Quantity { signals: one.signals.with(other.signals), ..modelled(description, &[]) }
}

/// For an event that on hardware takes in speculative work, of which the model does none.
pub const fn speculative(retired: Quantity) -> Quantity {
    Quantity { class: Class::Modelled, ..retired }
}

pub const fn offcore(register: usize) -> Quantity {
    let description = "last-level cache requests, as its MSR selects";
    Quantity { offcore_register: Some(register), ..modelled(description, &[]) }
}

pub const NEVER: Quantity = modelled("nothing: it does not occur in the model", &[]);

pub const CYCLES: Quantity = modelled("cycles", &[Cycle]);
pub const REFERENCE_CYCLES: Quantity = modelled("reference cycles", &[ReferenceCycle]);
pub const SLOTS: Quantity = modelled("issue slots", &[Slot]);
pub const MICRO_OPS: Quantity = modelled("micro-ops", &[MicroOp]);
pub const FUSED: Quantity = timed("conditional branches, which all fuse", &[Conditional]);
pub const DECODED: Quantity =
    timed("micro-ops, which all come from the decoders", &[MicroOp, WrongPathMicroOp]);
pub const ISSUED: Quantity =
    modelled("micro-ops, also of wrong paths", &[MicroOp, WrongPathMicroOp]);
pub const INSTRUCTIONS: Quantity = exact("instructions", &[Instruction]);
pub const LOADS: Quantity = exact("loads", &[Load]);
pub const STORES: Quantity = exact("stores", &[Store]);
pub const LOADS_AND_STORES: Quantity = exact("loads plus stores", &[Load, Store]);

pub const UNDELIVERED: Quantity =
    modelled("slots that the front end left empty", &[UndeliveredSlot]);
pub const BACK_END_SLOTS: Quantity = modelled("slots stalled in the back end", &[BackEndSlot]);
pub const MEMORY_SLOTS: Quantity = timed("slots stalled on loads or stores", &[MemorySlot]);
pub const WASTED_SLOTS: Quantity = timed("slots lost to mispredictions", &[WastedSlot]);
pub const FETCH_STALLS: Quantity = modelled("cycles stalled on fetching", &[FetchStall]);
pub const RECOVERY: Quantity = modelled("cycles recovering from mispredictions", &[Recovery]);
pub const BACK_END_STALLS: Quantity = modelled(
    "cycles stalled in the back end",
    &[CoreStall, L1Stall, L2Stall, LlcStall, RamStall, StoreStall],
);
pub const RESOURCE_STALLS: Quantity = Quantity { needs_timing: true, ..BACK_END_STALLS };
pub const CODE_STALLS: Quantity = Quantity { needs_timing: true, ..FETCH_STALLS };
pub const EXECUTION_STALLS: Quantity = timed(
    "cycles stalled on loads or arithmetic",
    &[CoreStall, L1Stall, L2Stall, LlcStall, RamStall],
);
pub const LOAD_STALLS: Quantity =
    timed("cycles stalled on loads", &[L1Stall, L2Stall, LlcStall, RamStall]);
pub const L1_MISS_STALLS: Quantity =
    timed("cycles stalled on L1 misses", &[L2Stall, LlcStall, RamStall]);
pub const L2_MISS_STALLS: Quantity = timed("cycles stalled on L2 misses", &[LlcStall, RamStall]);
pub const LLC_MISS_STALLS: Quantity = timed("cycles stalled on last-level misses", &[RamStall]);
pub const STORE_STALLS: Quantity = timed("cycles stalled on the store buffer", &[StoreStall]);
pub const PENDING_MISSES: Quantity =
    timed("outstanding L1 read misses, in each cycle", &[PendingMiss]);
pub const PENDING_CYCLES: Quantity =
    timed("cycles with an L1 read miss outstanding", &[PendingCycle]);
pub const MODIFIED_LOADS: Quantity =
    timed("loads of a line that another CPU has modified", &[LoadModified]);
/// What topdown's formulas need besides.
pub const NEVER_TIMED: Quantity = Quantity { needs_timing: true, ..NEVER };

pub const BRANCHES: Quantity = exact("branches", &[Branch]);
pub const CONDITIONAL: Quantity = exact("conditional branches", &[Conditional]);
pub const CONDITIONAL_TAKEN: Quantity = exact("taken conditional branches", &[ConditionalTaken]);
pub const NOT_TAKEN: Quantity = exact("branches not taken", &[ConditionalNotTaken]);
pub const NEAR_TAKEN: Quantity = exact(
    "taken near branches",
    &[ConditionalTaken, Jump, IndirectJump, Call, IndirectCall, Return],
);
pub const TAKEN: Quantity =
    Quantity { signals: NEAR_TAKEN.signals.with(FAR.signals), ..exact("taken branches", &[]) };
pub const JUMPS: Quantity = exact("near direct jumps", &[Jump]);
pub const INDIRECT: Quantity =
    exact("near indirect jumps and calls", &[IndirectJump, IndirectCall]);
pub const CALLS: Quantity = exact("near calls", &[Call, IndirectCall]);
pub const RETURNS: Quantity = exact("near returns", &[Return]);
pub const FAR: Quantity = exact("far branches", &[Far]);

pub const SCALAR_DOUBLE: Quantity = exact("scalar double arithmetic", &[ScalarDouble]);
pub const SCALAR_SINGLE: Quantity = exact("scalar single arithmetic", &[ScalarSingle]);
pub const SCALAR: Quantity = exact("scalar arithmetic", &[ScalarDouble, ScalarSingle]);
pub const DOUBLE_128: Quantity = exact("128-bit double arithmetic", &[Double128]);
pub const SINGLE_128: Quantity = exact("128-bit single arithmetic", &[Single128]);
pub const DOUBLE_256: Quantity = exact("256-bit double arithmetic", &[Double256]);
pub const SINGLE_256: Quantity = exact("256-bit single arithmetic", &[Single256]);
pub const FOUR_ELEMENTS: Quantity = exact("arithmetic on four elements", &[Single128, Double256]);
pub const PACKED: Quantity =
    exact("packed arithmetic", &[Double128, Single128, Double256, Single256]);
pub const AVX_512: Quantity = exact("nothing: there is no AVX-512", &[]);
pub const ADD_FLOPS: Quantity = exact("elements added or subtracted", &[AddFlop]);
pub const MULTIPLY_FLOPS: Quantity = exact("elements multiplied", &[MultiplyFlop]);
pub const DIVIDE_FLOPS: Quantity = exact("quotients and square roots of elements", &[DivideFlop]);
pub const MULTIPLY_ADD_FLOPS: Quantity = exact("elements of FMAs, twice each", &[MultiplyAddFlop]);
pub const FLOPS: Quantity =
    Quantity { signals: Signals::FLOPS, ..exact("floating-point operations", &[]) };

pub const MISSED: Quantity = both("mispredicted branches", MISSED_TAKEN, MISSED_NOT_TAKEN);
pub const MISSED_CONDITIONAL: Quantity =
    modelled("mispredicted conditional branches", &[MissedTaken, MissedNotTaken]);
pub const MISSED_CONDITIONAL_TAKEN: Quantity =
    modelled("mispredicted taken conditional branches", &[MissedTaken]);
pub const MISSED_NOT_TAKEN: Quantity =
    modelled("mispredicted branches not taken", &[MissedNotTaken]);
pub const MISSED_TAKEN: Quantity =
    modelled("mispredicted taken branches", &[MissedTaken, MissedJump, MissedCall, MissedReturn]);
pub const MISSED_INDIRECT: Quantity =
    modelled("mispredicted indirect jumps and calls", &[MissedJump, MissedCall]);
pub const MISSED_CALLS: Quantity = modelled("mispredicted calls", &[MissedCall]);
pub const MISSED_RETURNS: Quantity = modelled("mispredicted returns", &[MissedReturn]);

pub const FETCHES: Quantity = modelled("instruction cache reads", &[FetchHit, FetchMiss]);
pub const FETCH_HITS: Quantity = modelled("instruction cache hits", &[FetchHit]);
pub const FETCH_MISSES: Quantity = modelled("instruction cache misses", &[FetchMiss]);
pub const FETCH_STLB_HITS: Quantity = modelled("second-level TLB hits by fetches", &[FetchStlbHit]);
pub const FETCH_WALKS: Quantity = modelled("page walks for fetches", &[FetchWalk]);

// Each load instruction once, by its first access.
pub const LOADS_HIT_L1: Quantity = modelled("loads that hit L1", &[LoadL1]);
pub const LOADS_HIT_L2: Quantity = modelled("loads that hit L2", &[LoadL2]);
pub const LOADS_HIT_LLC: Quantity = modelled("loads that hit the last level", &[LoadLlc]);
pub const LOADS_MISS_L1: Quantity = modelled("loads that miss L1", &[LoadL2, LoadLlc, LoadRam]);
pub const LOADS_MISS_L2: Quantity = modelled("loads that miss L2", &[LoadLlc, LoadRam]);
pub const LOADS_MISS_LLC: Quantity = modelled("loads that miss the last level", &[LoadRam]);
pub const SLOW_LOADS: Quantity = modelled("loads slower than MSR_PEBS_LD_LAT", &[SlowLoad]);

// Every access, those of a string instruction included.
pub const L1_LOAD_MISSES: Quantity = both("L1 read misses", L2_LOAD_HITS, LLC_LOADS);
pub const L1_STORE_MISSES: Quantity = both("L1 write misses", L2_STORE_HITS, LLC_STORES);
pub const L1_MISSES: Quantity = both("L1 data misses", L1_LOAD_MISSES, L1_STORE_MISSES);
pub const L2_REFERENCES: Quantity = both("L1 data and instruction misses", L1_MISSES, FETCH_MISSES);
pub const L2_LOAD_HITS: Quantity = modelled("L2 read hits", &[LoadL2, FurtherLoadL2]);
pub const L2_STORE_HITS: Quantity = modelled("L2 write hits", &[StoreL2]);
pub const L2_DATA_HITS: Quantity = both("L2 data hits", L2_LOAD_HITS, L2_STORE_HITS);
pub const L2_HITS: Quantity = both("L2 data and instruction hits", L2_DATA_HITS, FETCH_MISSES);
pub const LLC_LOADS: Quantity =
    modelled("last-level reads", &[LoadLlc, LoadRam, FurtherLoadLlc, FurtherLoadRam]);
pub const LLC_STORES: Quantity = modelled("last-level writes", &[StoreLlc, StoreRam]);
const LLC_DEMANDS: Quantity = both("", LLC_LOADS, LLC_STORES);
pub const LLC_REFERENCES: Quantity = both(
    "last-level references",
    LLC_DEMANDS,
    modelled("", &[StreamedLlc, StreamedRam, FetchLlc, FetchRam]),
);
pub const LLC_HITS: Quantity = modelled("last-level hits", &[LoadLlc, FurtherLoadLlc, StoreLlc]);
pub const LLC_LOAD_MISSES: Quantity =
    modelled("last-level read misses", &[LoadRam, FurtherLoadRam]);
pub const LLC_STORE_MISSES: Quantity = modelled("last-level write misses", &[StoreRam]);
pub const LLC_MISSES: Quantity =
    modelled("last-level misses", &[LoadRam, FurtherLoadRam, StoreRam, StreamedRam, FetchRam]);
pub const PREFETCHES: Quantity =
    modelled("lines prefetched into the last level", &[Prefetch, StreamedRam]);
pub const LLC_FILLS: Quantity = both("last-level misses and prefetches", LLC_MISSES, PREFETCHES);

pub const LOAD_STLB_HITS: Quantity = modelled("second-level TLB hits by reads", &[LoadStlbHit]);
pub const STORE_STLB_HITS: Quantity = modelled("second-level TLB hits by writes", &[StoreStlbHit]);
pub const STLB_HITS: Quantity =
    both("second-level TLB hits by data", LOAD_STLB_HITS, STORE_STLB_HITS);
pub const LOAD_WALKS: Quantity = modelled("page walks for reads", &[LoadWalk]);
pub const STORE_WALKS: Quantity = modelled("page walks for writes", &[StoreWalk]);
pub const WALKS: Quantity = both("page walks for data", LOAD_WALKS, STORE_WALKS);
pub const DTLB_MISSES: Quantity = both("first-level data TLB misses", STLB_HITS, WALKS);
