//! What a host's counter may stand in for, and what perf calls that.

use std::arch::x86_64::__cpuid;

use perf_event_open_sys::bindings as perf;
use vpmu::{Armed, Counts, InstructionKind, Meaning};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    Cycles,
    ReferenceCycles,
    Instructions,
    Branches,
    ConditionalBranches,
    Loads,
    Stores,
    BranchMisses,
    CacheReferences,
    CacheMisses,
}

/// The `type` and `config` of a perf event.
pub type Code = (u32, u64);

impl Quantity {
    pub const ALL: [Self; 10] = {
        use Quantity::*;
        [
            Cycles,
            ReferenceCycles,
            Instructions,
            Branches,
            ConditionalBranches,
            Loads,
            Stores,
            BranchMisses,
            CacheReferences,
            CacheMisses,
        ]
    };

    /// `None` if only the software CPU can move that counter.
    pub fn of(armed: &Armed) -> Option<Self> {
        Some(match (armed.meaning, armed.kind) {
            (Some(Meaning::Cycles), _) => Self::Cycles,
            (Some(Meaning::ReferenceCycles), _) => Self::ReferenceCycles,
            (Some(Meaning::Instructions), _) => Self::Instructions,
            (Some(Meaning::Branches), _) => Self::Branches,
            (Some(Meaning::BranchMisses), _) => Self::BranchMisses,
            (Some(Meaning::CacheReferences), _) => Self::CacheReferences,
            (Some(Meaning::CacheMisses), _) => Self::CacheMisses,
            (_, Some(InstructionKind::ConditionalBranch)) => Self::ConditionalBranches,
            (_, Some(InstructionKind::Load)) => Self::Loads,
            (_, Some(InstructionKind::Store)) => Self::Stores,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cycles => "cycles",
            Self::ReferenceCycles => "reference cycles",
            Self::Instructions => "instructions",
            Self::Branches => "branches",
            Self::ConditionalBranches => "conditional branches",
            Self::Loads => "loads",
            Self::Stores => "stores",
            Self::BranchMisses => "branch misses",
            Self::CacheReferences => "cache references",
            Self::CacheMisses => "cache misses",
        }
    }

    /// Its count in some code, if that follows from the code's text.
    pub(super) fn within(self, counts: &Counts) -> Option<u64> {
        match self {
            Self::Instructions => Some(counts.instructions),
            Self::Branches => Some(counts.branches),
            Self::ConditionalBranches => Some(counts.conditional_branches),
            Self::Loads => Some(counts.loads),
            Self::Stores => Some(counts.stores),
            _ => None,
        }
    }

    /// The events that may count it on this host. perf has no name for three of them, and their raw
    /// numbers change between generations, so the known loop decides.
    pub(super) fn candidates(self) -> Vec<Code> {
        let generic = |event: u32| vec![(perf::PERF_TYPE_HARDWARE, event.into())];
        let raw = |events: &[u64]| events.iter().map(|&it| (perf::PERF_TYPE_RAW, it)).collect();
        match (self, &__cpuid(0).ebx.to_le_bytes()) {
            (Self::Cycles, _) => generic(perf::PERF_COUNT_HW_CPU_CYCLES),
            (Self::ReferenceCycles, _) => generic(perf::PERF_COUNT_HW_REF_CPU_CYCLES),
            (Self::Instructions, _) => generic(perf::PERF_COUNT_HW_INSTRUCTIONS),
            (Self::Branches, _) => generic(perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
            (Self::BranchMisses, _) => generic(perf::PERF_COUNT_HW_BRANCH_MISSES),
            // BR_INST_RETIRED.CONDITIONAL, then its number from Ice Lake on, and that on an Atom.
            (Self::ConditionalBranches, b"Genu") => raw(&[0x01C4, 0x11C4, 0x7EC4]),
            (Self::ConditionalBranches, b"Auth") => raw(&[0xD1]),
            // MEM_INST_RETIRED, then its numbers on Nehalem. AMD counts only what it dispatches,
            // which a loop that is never mispredicted would not show up.
            (Self::Loads, b"Genu") => raw(&[0x81D0, 0x010B]),
            (Self::Stores, b"Genu") => raw(&[0x82D0, 0x020B]),
            // Elsewhere these are not the last level's: see `amd_zen1_perfmon_event_map`.
            (Self::CacheReferences, b"Genu") => generic(perf::PERF_COUNT_HW_CACHE_REFERENCES),
            (Self::CacheMisses, b"Genu") => generic(perf::PERF_COUNT_HW_CACHE_MISSES),
            _ => Vec::new(),
        }
    }
}
