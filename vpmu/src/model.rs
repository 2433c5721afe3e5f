//! The processors on offer. Each is one [`Spec`], from which its CPUID values, its MSRs and
//! their reserved bits all follow.

mod specs;

use std::fmt;
use std::str::FromStr;

use crate::events::{Catalogue, Code, Event, OffcoreSpec};
use crate::registers::EventSelect;

/// A processor whose identity and PMU the guest sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// Intel Core 2 (Penryn): perfmon version 2 and PEBS format 0.
    Core2,
    /// Intel Nehalem: perfmon version 3 and PEBS format 1.
    Nehalem,
    /// Intel Haswell: perfmon version 3, PEBS format 2 and LBR call stacks.
    Haswell,
    /// Intel Skylake: perfmon version 4, PEBS format 3 and Processor Trace.
    #[default]
    Skylake,
    /// Intel Ice Lake: perfmon version 5, adaptive PEBS and topdown metrics.
    Icelake,
    /// AMD Zen 2: six core counters, and IBS.
    Zen2,
    /// AMD Zen 4: PerfMonV2's global registers, and LbrExtV2.
    Zen4,
    /// Intel Sapphire Rapids: architectural LBRs, eight topdown metrics and more latencies in PEBS.
    SapphireRapids,
}

/// Who made a [`Model`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// `GenuineIntel`.
    Intel,
    /// `AuthenticAMD`.
    Amd,
}

/// The shape of one cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheGeometry {
    /// The number of sets, a power of two.
    pub sets: u32,
    /// The number of lines in a set.
    pub ways: u32,
}

/// The caches that a [`Model`]'s cache events are modelled on, for CPUID to describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The first-level instruction cache.
    pub l1i: CacheGeometry,
    /// The first-level data cache.
    pub l1d: CacheGeometry,
    /// The second-level cache.
    pub l2: CacheGeometry,
    /// The third-level cache, if there is one.
    pub l3: Option<CacheGeometry>,
}

/// A name that is not a [`Model`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no CPU model is called '{0}'; the models are {names}", names = Vec::from_iter(Model::all().map(Model::name)).join(", "))]
pub struct UnknownModel(String);

impl Model {
    /// The models of version 0.1.0.
    #[deprecated = "it cannot grow, since its length is in its type: use `Model::all`"]
    pub const ALL: [Self; 6] =
        [Self::Core2, Self::Nehalem, Self::Haswell, Self::Skylake, Self::Icelake, Self::Zen2];

    /// Every model.
    pub fn all() -> impl ExactSizeIterator<Item = Self> + Clone {
        specs::ALL.iter().map(|spec| spec.model)
    }

    /// The lower-case name that [`FromStr`] takes.
    pub fn name(self) -> &'static str {
        self.spec().name
    }

    /// The maker.
    pub fn vendor(self) -> Vendor {
        self.spec().vendor
    }

    /// Family, model and stepping, as in EAX of CPUID leaf 1.
    pub fn signature(self) -> u32 {
        self.spec().signature
    }

    /// The brand string, of fewer than 48 bytes.
    pub fn brand(self) -> &'static str {
        self.spec().brand
    }

    /// The modelled caches.
    pub fn caches(self) -> Caches {
        self.spec().caches
    }

    /// The events that the general counters support. Any other counts 0, with a
    /// [`Notice`](crate::Notice).
    pub fn events(self) -> impl Iterator<Item = &'static Event> {
        self.spec().events.events()
    }

    /// Whether delivering a PMI sets the mask bit of the local APIC's LVTPC entry.
    pub fn pmi_masks_lvtpc(self) -> bool {
        self.vendor() == Vendor::Intel
    }

    /// The event that `select` chooses.
    pub(crate) fn code(self, select: EventSelect) -> Code {
        let extension = if self.vendor() == Vendor::Amd { select.extension() } else { 0 };
        Code { event: u16::from_le_bytes([select.event(), extension]), umask: select.umask() }
    }

    pub(crate) fn spec(self) -> &'static Spec {
        &specs::ALL[self as usize]
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Model {
    type Err = UnknownModel;

    /// Takes a model's name in any case.
    fn from_str(name: &str) -> Result<Self, UnknownModel> {
        let found = Self::all().find(|model| model.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| UnknownModel(name.to_owned()))
    }
}

impl Vendor {
    /// The twelve bytes that CPUID leaf 0 returns in EBX, EDX and ECX.
    pub fn id(self) -> &'static [u8; 12] {
        match self {
            Self::Intel => b"GenuineIntel",
            Self::Amd => b"AuthenticAMD",
        }
    }
}

impl CacheGeometry {
    /// The bytes in a line of any cache.
    pub const LINE: u32 = 64;

    /// The capacity in bytes.
    pub fn bytes(self) -> u32 {
        self.sets * self.ways * Self::LINE
    }
}

/// Everything that sets one model apart.
#[derive(Debug)]
pub(crate) struct Spec {
    pub model: Model,
    pub vendor: Vendor,
    pub name: &'static str,
    pub brand: &'static str,
    pub signature: u32,
    pub counters: u8,
    pub width: u8,
    pub full_width_writes: bool,
    /// Issue slots in a cycle.
    pub slots: u64,
    pub caches: Caches,
    pub events: Catalogue,
    pub global: Option<Global>,
    pub lbr: Option<LbrSpec>,
    pub perfmon: Option<Perfmon>,
    pub ibs: Option<IbsSpec>,
    pub trace: Option<TraceSpec>,
}

#[derive(Debug)]
pub(crate) struct TraceSpec {
    pub ptwrite: bool,
}

#[derive(Debug)]
pub(crate) struct IbsSpec {
    /// Zen 4's extensions: the filter for L3 misses, and other numbers for the data sources.
    pub extended: bool,
}

/// The global control and status registers, by how a PMI freezes the counters and the LBR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Global {
    /// It clears their enable bits.
    Legacy,
    /// It sets status bits, which leaves the guest's control registers alone.
    Streamlined,
}

/// Intel's architectural performance monitoring, and the model-specific parts around it.
#[derive(Debug)]
pub(crate) struct Perfmon {
    pub version: u8,
    /// How many architectural events CPUID leaf 0xA enumerates.
    pub architectural_events: u8,
    pub fixed_counters: u8,
    pub smm_freeze: bool,
    /// The bytes in IA32_PERF_METRICS, or 0 where there is no such MSR.
    pub metrics: u8,
    /// The bits of MSR_PEBS_FRONTEND, likewise.
    pub frontend: u64,
    pub pebs: PebsSpec,
    pub offcore: OffcoreSpec,
}

#[derive(Debug)]
pub(crate) struct PebsSpec {
    pub format: PebsFormat,
    /// The counters that can write records, by their bits in IA32_PEBS_ENABLE.
    pub counters: u64,
    /// The latency field has the instruction's latency beside the cache's.
    pub instruction_latency: bool,
}

/// The record formats, numbered as in IA32_PERF_CAPABILITIES. Up to 3, each extends the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PebsFormat {
    Registers = 0,
    LoadLatency = 1,
    EventingIp = 2,
    Tsc = 3,
    Adaptive = 4,
}

#[derive(Debug)]
pub(crate) struct LbrSpec {
    /// The greatest, a power of two.
    pub depth: u8,
    pub format: LbrFormat,
    /// The first MSR of each bank.
    pub from: u32,
    pub to: u32,
    /// The bits of the MSR that filters branches, or 0 where there is none.
    pub select: u64,
}

/// Where an entry's flags go. Intel's are numbered as in IA32_PERF_CAPABILITIES.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LbrFormat {
    NoFlags = 2,
    MispredictInFrom = 3,
    MispredictAndTsxInFrom = 4,
    Info = 5,
    /// AMD's LbrExtV2.
    ExtV2,
    Architectural = 0x3F,
}
