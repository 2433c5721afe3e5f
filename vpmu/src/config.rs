//! A model with its departures.

mod discovery;

use std::ops::RangeInclusive;

use crate::counter::{FIRST_FIXED_BIT, MAX_GENERAL};
use crate::model::{
    CacheGeometry, Caches, Global, IbsSpec, LbrSpec, Model, PebsFormat, Perfmon, Vendor,
};
use crate::registers::low_bits;
use crate::trace::Offer;

/// Linux probes a counter with a 16-bit pattern, and cannot form a mask of 64 bits.
const WIDTHS: RangeInclusive<u32> = 16..=63;
/// Far more than any processor's. Interrupts wait for a skidding PMI, so it cannot be endless.
const LONGEST_SKID: u32 = 1_000_000;
const CACHE_SIZES: RangeInclusive<u64> = 4 << 10..=128 << 20;
const MOST_WAYS: u32 = 32;

/// A [`Model`], and how its PMU departs from the real one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    model: Model,
    width: u8,
    counters: u8,
    full_width_writes: bool,
    /// The least and the most.
    skid: [u32; 2],
    caches: Caches,
    timed: bool,
    ibs: bool,
    trace: Option<Offer>,
}

/// A departure that the model's registers cannot express.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The width is out of range.
    #[error("a counter can be {least} to {most} bits wide, not {0}", least = WIDTHS.start(), most = WIDTHS.end())]
    Width(u32),
    /// The model has no MSR addresses for this many counters.
    #[error("{0} can have 1 to {most} general counters, not {1}", most = most_counters(*.0))]
    Counters(Model, u32),
    /// The model has only one way to write a counter.
    #[error("{0} always writes its counters at full width")]
    AlwaysFullWidth(Model),
    /// The skid is too long.
    #[error("a PMI can skid by at most {LONGEST_SKID} instructions, not {0}")]
    LongSkid(u32),
    /// The skid's range is empty.
    #[error("the range of a skid goes from low to high: {1}..{0}, not {0}..{1}")]
    EmptySkid(u32, u32),
    /// The model has no cache at this level.
    #[error("{0} has no cache at level {1}")]
    NoCache(Model, u32),
    /// No cache of this many bytes has a number of sets that is a power of two.
    #[error("a cache can have 4K to 128M, in a power of two times 1 to 31, not {0} bytes")]
    CacheSize(u64),
}

fn most_counters(model: Model) -> u8 {
    match model.vendor() {
        Vendor::Intel => MAX_GENERAL as u8,
        Vendor::Amd => model.spec().counters,
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Model::default())
    }
}

impl Config {
    /// The model as its maker built it, but for what needs more of the embedder: see
    /// [`Self::with_ibs`] and [`Self::with_trace`].
    pub fn new(model: Model) -> Self {
        let spec = model.spec();
        Self {
            model,
            width: spec.width,
            counters: spec.counters,
            full_width_writes: spec.full_width_writes,
            skid: [0; 2],
            caches: spec.caches,
            timed: false,
            ibs: false,
            trace: None,
        }
    }

    /// Makes every counter, general or fixed, `bits` wide: 16 to 63.
    pub fn with_width(self, bits: u32) -> Result<Self, ConfigError> {
        if !WIDTHS.contains(&bits) {
            return Err(ConfigError::Width(bits));
        }
        Ok(Self { width: bits as u8, ..self })
    }

    /// Sets the number of general counters: up to 8 on Intel and 6 on AMD.
    pub fn with_counters(self, counters: u32) -> Result<Self, ConfigError> {
        if !(1..=most_counters(self.model).into()).contains(&counters) {
            return Err(ConfigError::Counters(self.model, counters));
        }
        Ok(Self { counters: counters as u8, ..self })
    }

    /// Offers or withholds Intel's IA32_A_PMCx aliases, which write a counter's whole width.
    pub fn with_full_width_writes(self, offered: bool) -> Result<Self, ConfigError> {
        if !offered && self.model.vendor() == Vendor::Amd {
            return Err(ConfigError::AlwaysFullWidth(self.model));
        }
        Ok(Self { full_width_writes: offered, ..self })
    }

    /// Lets some instructions, of any ring, retire between an overflow and its PMI. The number is
    /// drawn afresh each time; see [`Pmu::seed`](crate::Pmu::seed). PEBS records, and the PMIs of
    /// the debug store's thresholds, do not skid.
    pub fn with_skid(self, instructions: RangeInclusive<u32>) -> Result<Self, ConfigError> {
        match instructions.into_inner() {
            (least, most) if least > most => Err(ConfigError::EmptySkid(least, most)),
            (_, most) if most > LONGEST_SKID => Err(ConfigError::LongSkid(most)),
            (least, most) => Ok(Self { skid: [least, most], ..self }),
        }
    }

    /// Makes the data cache at a level from 1 to 3 so large, with about as many ways as before.
    pub fn with_cache_size(mut self, level: u32, bytes: u64) -> Result<Self, ConfigError> {
        let cache = match level {
            1 => Some(&mut self.caches.l1d),
            2 => Some(&mut self.caches.l2),
            3 => self.caches.l3.as_mut(),
            _ => None,
        };
        let cache = cache.ok_or(ConfigError::NoCache(self.model, level))?;
        let lines = (bytes / u64::from(CacheGeometry::LINE)) as u32;
        let shapes = (1..=MOST_WAYS).map(|ways| CacheGeometry { sets: lines / ways, ways });
        let fits = |shape: &CacheGeometry| {
            shape.sets.is_power_of_two() && u64::from(shape.bytes()) == bytes
        };
        let nearest = shapes.filter(|shape| CACHE_SIZES.contains(&bytes) && fits(shape));
        let nearest = nearest.min_by_key(|shape| shape.ways.abs_diff(cache.ways));
        *cache = nearest.ok_or(ConfigError::CacheSize(bytes))?;
        Ok(self)
    }

    /// Offers instruction-based sampling, if the model has it.
    ///
    /// The embedder must then implement [`Guest::context`](crate::Guest::context) and
    /// [`Guest::translate`](crate::Guest::translate), and deliver
    /// [`Pmu::take_ibs_interrupt`](crate::Pmu::take_ibs_interrupt).
    pub fn with_ibs(self) -> Self {
        Self { ibs: self.model.spec().ibs.is_some(), ..self }
    }

    /// Whether instruction-based sampling is on offer.
    pub fn has_ibs(&self) -> bool {
        self.ibs
    }

    /// Offers Processor Trace, if the model has it. `bus_ratio` is the one in MSR_PLATFORM_INFO, and
    /// `ptwrite` says whether the CPU can run that instruction.
    ///
    /// The embedder must then implement [`Guest::context`](crate::Guest::context) and the guest's
    /// physical accesses, and heed [`Pmu::is_tracing`](crate::Pmu::is_tracing).
    pub fn with_trace(self, bus_ratio: u8, ptwrite: bool) -> Self {
        let spec = self.model.spec().trace.as_ref();
        Self {
            trace: spec.map(|spec| Offer { bus_ratio, ptwrite: ptwrite && spec.ptwrite }),
            ..self
        }
    }

    /// See [`crate::modelled`].
    #[doc(hidden)]
    pub fn with_timing(self, timed: bool) -> Self {
        Self { timed, ..self }
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.timed
    }

    /// The modelled caches.
    pub fn caches(&self) -> Caches {
        self.caches
    }

    /// The model.
    pub fn model(&self) -> Model {
        self.model
    }

    /// The bits in a counter.
    pub fn width(&self) -> u32 {
        self.width.into()
    }

    /// The number of general counters.
    pub fn counters(&self) -> u32 {
        self.counters.into()
    }

    /// Whether a general counter can be written at its whole width.
    pub fn full_width_writes(&self) -> bool {
        self.full_width_writes
    }

    /// How many instructions may retire between an overflow and its PMI.
    pub fn skid(&self) -> RangeInclusive<u32> {
        self.skid[0]..=self.skid[1]
    }

    /// One sentence for each way in which Linux is known to go wrong under these settings.
    pub fn warnings(&self) -> Vec<String> {
        let Self { model, width, counters, full_width_writes, skid: [_, skid], .. } = *self;
        let spec = model.spec();
        let intel = model.vendor() == Vendor::Intel;
        let mut warnings = Vec::new();
        if intel && width < 32 && !full_width_writes {
            warnings.push(format!(
                "Linux can lose counts: without full-width writes it programs periods of up to \
                 2^31 - 1, and misses the whole laps of a {width}-bit counter"
            ));
        }
        if u64::from(skid) >= 1 << (width - 1) {
            warnings.push(format!(
                "Linux can lose counts: it allows half a lap between an overflow and its PMI, and \
                 {skid} instructions can take a {width}-bit counter further"
            ));
        }
        if !intel && width != spec.width {
            warnings.push(format!(
                "Linux will miscount: it takes AMD counters to be {} bits wide, not {width}",
                spec.width
            ));
        }
        if self.metrics() != 0 && width < spec.width {
            warnings.push(format!(
                "Linux will lose slots from a topdown group each time the {width}-bit slots \
                 counter wraps; other events are not affected"
            ));
        }
        let assumed = match model {
            Model::Nehalem | Model::Zen2 => spec.counters,
            _ => 2,
        };
        if counters < assumed {
            warnings.push(format!(
                "Linux's PMU driver needs at least {assumed} general counters on {model}, and \
                 will fail with {counters}"
            ));
        }
        warnings
    }

    pub(crate) fn perfmon(&self) -> Option<&'static Perfmon> {
        self.model.spec().perfmon.as_ref()
    }

    pub(crate) fn lbr(&self) -> Option<&'static LbrSpec> {
        self.model.spec().lbr.as_ref()
    }

    pub(crate) fn ibs(&self) -> Option<&'static IbsSpec> {
        self.model.spec().ibs.as_ref().filter(|_| self.ibs)
    }

    pub(crate) fn trace(&self) -> Option<Offer> {
        self.trace
    }

    pub(crate) fn is_streamlined(&self) -> bool {
        self.model.spec().global == Some(Global::Streamlined)
    }

    /// The bytes in IA32_PERF_METRICS.
    pub(crate) fn metrics(&self) -> u8 {
        self.perfmon().map_or(0, |perfmon| perfmon.metrics)
    }

    pub(crate) fn has_adaptive_pebs(&self) -> bool {
        self.perfmon().is_some_and(|perfmon| perfmon.pebs.format == PebsFormat::Adaptive)
    }

    pub(crate) fn fixed_counters(&self) -> u8 {
        self.perfmon().map_or(0, |perfmon| perfmon.fixed_counters)
    }

    /// A counter's largest value.
    pub(crate) fn counter_mask(&self) -> u64 {
        low_bits(self.width)
    }

    /// The general counters' bits in the global registers.
    pub(crate) fn general_bits(&self) -> u64 {
        low_bits(self.counters)
    }

    /// Every counter's bit in the global registers.
    pub(crate) fn counter_bits(&self) -> u64 {
        self.general_bits() | low_bits(self.fixed_counters()) << FIRST_FIXED_BIT
    }
}
