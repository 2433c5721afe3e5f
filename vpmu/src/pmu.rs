//! The state of one logical processor's PMU, and what follows from it.
//!
//! `access` lets the guest at the registers. `run` counts and records what a CPU reports, with
//! `sampling` for IBS and `tracing` for Processor Trace. `host` takes counts from elsewhere,
//! and `nested` follows a hypervisor into its guest.

mod access;
mod host;
mod nested;
mod run;
mod sampling;
mod timed;
mod tracing;
mod trial;

pub use host::{Armed, InstructionKind, Meaning};

use crate::activity::{Activity, Log};
use crate::config::Config;
use crate::counter::{Counter, CounterId, Filter, MAX_GENERAL, Program};
use crate::ds::bts::Bts;
use crate::events;
use crate::ibs::Ibs;
use crate::lbr::Lbr;
use crate::model::Vendor;
use crate::notice::{Notice, Notices};
use crate::registers::{DebugCtl, EventSelect, FixedControl, PebsDataCfg, set_bits, status};
use crate::signal::{Signals, Tally};
use crate::skid::Skid;
use crate::topdown::Metrics;
use crate::trace::Trace;
use crate::uarch::{DataSide, FetchSide, Predictor};

/// The counter whose slots IA32_PERF_METRICS divides up.
const SLOTS_COUNTER: CounterId = CounterId::Fixed(3);

/// The PMU of one logical processor.
#[derive(Clone, Debug)]
pub struct Pmu {
    config: Config,

    counters: [Counter; CounterId::COUNT],
    selects: [EventSelect; MAX_GENERAL],
    fixed_control: u64,
    /// A model with no such register behaves as if it kept its reset value.
    global_control: u64,
    global_status: u64,
    metrics: Metrics,
    offcore_response: [u64; 2],
    debugctl: DebugCtl,
    ds_area: u64,
    pebs_enable: u64,
    pebs_data_cfg: PebsDataCfg,
    pebs_load_latency: u64,
    pebs_frontend: u64,
    lbr: Lbr,
    ibs: Ibs,
    trace: Trace,
    /// Whether the CPU is a hypervisor's host, and whether it is its guest.
    side: [bool; 2],
    held: [Option<nested::Held>; CounterId::COUNT],

    active: Active,
    tallies: [Tally; 2],
    /// Whether the CPU has ever reported its arithmetic.
    sees_arithmetic: bool,
    bts: Bts,
    predictor: Option<Box<Predictor>>,
    fetch_side: Option<FetchSide>,
    data_side: Option<DataSide>,

    skid: Skid,
    pmi: bool,
    ibs_interrupt: bool,
    withdrawal: bool,
    notices: Notices,
    log: Log,
}

/// What the registers have switched on, worked out whenever they change.
#[derive(Clone, Copy, Debug, Default)]
struct Active {
    /// The counters that can move, by their global bits.
    counters: u64,
    /// Those of them that write PEBS records.
    pebs: u64,
    metrics: bool,
    /// Whether an event counts a share of the slots.
    slot_kinds: bool,
    lbr: bool,
    /// AMD's registers of one branch.
    last_branch: bool,
    /// Whether either unit of IBS is counting.
    ibs: bool,
    /// For each ring.
    bts: [bool; 2],
    branches: bool,
    branch_kinds: bool,
    misses: bool,
    fetches: bool,
    arithmetic: bool,
    accesses: bool,
    /// Whether first-level hits, the data TLB or latencies matter, and not only cache misses.
    every_access: bool,
    /// Whether the timing model is on offer, and something depends on it.
    timed: bool,
}

impl Pmu {
    /// A PMU as it is after a reset.
    pub fn new(config: &Config) -> Self {
        Self {
            config: *config,
            counters: Default::default(),
            selects: Default::default(),
            fixed_control: 0,
            global_control: config.general_bits(),
            global_status: 0,
            metrics: Metrics::default(),
            offcore_response: [0; 2],
            debugctl: DebugCtl::new(),
            ds_area: 0,
            pebs_enable: 0,
            pebs_data_cfg: PebsDataCfg::new(),
            pebs_load_latency: 0,
            pebs_frontend: 0,
            lbr: Lbr::new(config.lbr()),
            ibs: Ibs::default(),
            trace: Trace::default(),
            side: [true, false],
            held: Default::default(),
            active: Active::default(),
            tallies: Default::default(),
            sees_arithmetic: false,
            bts: Bts::default(),
            predictor: None,
            fetch_side: None,
            data_side: None,
            skid: Skid::new(0),
            pmi: false,
            ibs_interrupt: false,
            withdrawal: false,
            notices: Notices::default(),
            log: Log::default(),
        }
    }

    /// The configuration that it was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Chooses the sequence from which skids are drawn.
    pub fn seed(&mut self, seed: u64) {
        self.skid.seed(seed);
    }

    /// Whether a performance-monitoring interrupt has been raised since the last call.
    ///
    /// Deliver it through LVTPC before the next instruction. If a previous PMI has left that entry
    /// masked, hold this one until the guest unmasks it: Linux restarts the counters first.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.pmi)
    }

    /// Whether the guest has acknowledged every overflow since the last call. Drop any PMI that
    /// LVTPC is holding then, or the guest will take it for a stray NMI.
    #[inline]
    pub fn take_withdrawal(&mut self) -> bool {
        std::mem::take(&mut self.withdrawal)
    }

    /// The next thing that the user should be told. Register writes and runs both give rise to them.
    #[inline]
    pub fn take_notice(&mut self) -> Option<Notice> {
        self.notices.take()
    }

    /// Starts to keep what happens for [`take_activity`](Self::take_activity), which must then be
    /// drained after each run.
    pub fn log_activity(&mut self) {
        self.log.start();
    }

    /// The next overflow or batch of records, oldest first.
    pub fn take_activity(&mut self) -> Option<Activity> {
        self.log.take()
    }

    /// Whether an overflow's PMI is still on its way. Hold maskable interrupts back until it has
    /// come, or it will land in their handlers.
    #[inline]
    pub fn is_skidding(&self) -> bool {
        self.skid.left().is_some()
    }

    /// Reports that the CPU has halted, which ends any skid. Report the run that led to it first.
    pub fn halt(&mut self) {
        if self.is_skidding() {
            self.raise_pmi();
        }
    }

    /// Reports that the CPU has delivered a #DB, which stops Intel's LBR and clears DEBUGCTL.BTF.
    /// Report the run that led to it first.
    pub fn debug_exception(&mut self) {
        self.debugctl = self.debugctl.with_lbr(false).with_btf(false);
        self.lbr.debug_exception();
        self.refresh();
    }

    fn raise_pmi(&mut self) {
        self.pmi = true;
        self.skid.cancel();
        let streamlined = self.config.is_streamlined();
        match (self.debugctl.freeze_lbrs_on_pmi(), streamlined) {
            (true, true) => self.global_status |= status::LBR_FRZ,
            (true, false) => self.debugctl.set_lbr(false),
            (false, _) => {}
        }
        match (self.debugctl.freeze_perfmon_on_pmi(), streamlined) {
            (true, true) => self.global_status |= status::CTR_FRZ,
            (true, false) => self.global_control = 0,
            (false, _) => {}
        }
        self.refresh();
    }

    /// Notes an overflow after which the counter went on for `excess` events.
    fn overflow(&mut self, counter: CounterId, excess: u64) {
        self.global_status |= counter.bit();
        self.log.note(Activity::Overflow { counter, times: 1 + (excess >> self.config.width()) });
    }

    /// Brings `active` up to date.
    fn refresh(&mut self) {
        let frozen = self.global_status & status::CTR_FRZ != 0;
        let enabled = if frozen { 0 } else { self.global_control & self.config.counter_bits() };
        let pebs_capable = self.config.perfmon().map_or(0, |perfmon| perfmon.pebs.counters);
        let mut active = Active::default();
        let mut signals = Signals::NONE;
        for id in counters_in(enabled & !self.of_other_side()) {
            let program = &self.counters[id.index()].program;
            if !program.counts() {
                continue;
            }
            active.counters |= id.bit();
            active.timed |= program.depends_on_timing();
            signals = signals.with(program.signals);
            if self.pebs_enable & pebs_capable & id.bit() != 0 {
                active.pebs |= id.bit();
                active.every_access |=
                    program.signals.intersects(Signals::OF_LOADS.with(Signals::OF_STORES));
            }
        }
        active.metrics = self.global_control & status::PERF_METRICS != 0
            && active.counters & SLOTS_COUNTER.bit() != 0;
        active.slot_kinds = active.metrics || signals.intersects(Signals::SLOT_KINDS);
        active.lbr = self.config.lbr().is_some()
            && self.lbr.is_enabled(self.debugctl)
            && self.global_status & status::LBR_FRZ == 0;
        active.last_branch = self.debugctl.lbr() && self.config.model().vendor() == Vendor::Amd;
        let (ibs_op, ibs_fetch) = (self.ibs.until_op().is_some(), self.ibs.until_fetch().is_some());
        active.ibs = ibs_op || ibs_fetch;
        active.bts = [false, true].map(|user| self.debugctl.stores_branches(user));
        let records_branches =
            active.lbr || active.last_branch || active.ibs || active.bts != [false; 2];
        active.branches = records_branches || signals.intersects(Signals::FROM_BRANCHES);
        active.misses = signals.intersects(Signals::FROM_PREDICTOR);
        active.fetches = ibs_fetch || signals.intersects(Signals::FROM_FETCHES);
        active.arithmetic = signals.intersects(Signals::FROM_ARITHMETIC);
        active.branch_kinds = signals.intersects(Signals::BRANCH_KINDS);
        active.every_access |= ibs_op || signals.intersects(Signals::BEYOND_CACHE_MISSES);
        active.timed =
            self.config.is_timed() && (active.timed || active.every_access || active.ibs);
        active.accesses = active.every_access || signals.intersects(Signals::FROM_ACCESSES);
        if let (Some(fetch_side), false) = (&mut self.fetch_side, active.fetches) {
            fetch_side.lose_track();
        }
        self.active = active;
    }

    fn program_general(&mut self, number: usize) {
        let program = self.decode_select(self.selects[number]);
        self.counters[number].set_program(program.unwrap_or_default());
    }

    /// `None` if the select is off, or names an unsupported event.
    fn decode_select(&mut self, select: EventSelect) -> Option<Program> {
        if !select.enable() || !(select.os() || select.usr()) {
            return None;
        }
        let model = self.config.model();
        let intel = model.vendor() == Vendor::Intel;
        let (code, offcore) = (model.code(select), self.config.perfmon().map(|it| &it.offcore));
        let (events, is_timed) = (&model.spec().events, self.config.is_timed());
        let is_filtered = select.cmask() != 0 || select.edge();
        // The shares of the slots are known for a run, and not for its single cycles.
        let signals = events.signals(code, offcore, self.offcore_response, is_timed);
        let Some(signals) =
            signals.filter(|it| !(is_filtered && it.intersects(Signals::SLOT_KINDS)))
        else {
            self.notices.unsupported(model, code);
            return None;
        };
        let program = Program {
            signals,
            rings: [select.os(), select.usr()],
            interrupt: select.int(),
            adaptive: intel && select.into_bits() & EventSelect::ADAPTIVE_RECORD != 0,
            store_latency: code == events::STORE_SAMPLE,
            filter: is_filtered.then_some(Filter {
                threshold: select.cmask().max(1),
                invert: select.inv() && select.cmask() != 0,
                edge: select.edge(),
            }),
        };
        Some(if is_timed { program.for_timing(model.spec().slots) } else { program })
    }

    fn program_fixed(&mut self, number: u8) {
        let bits = self.fixed_control >> (number * FixedControl::BITS);
        let control = FixedControl::from_bits(bits as u8);
        self.counters[CounterId::Fixed(number).index()].set_program(Program {
            signals: events::FIXED[usize::from(number)],
            rings: [control.os(), control.usr()],
            interrupt: control.pmi(),
            adaptive: bits & FixedControl::ADAPTIVE_RECORD != 0,
            ..Program::default()
        });
    }
}

/// The counters whose global bits are set in `mask`.
fn counters_in(mask: u64) -> impl Iterator<Item = CounterId> {
    set_bits(mask).map(CounterId::from_bit)
}
