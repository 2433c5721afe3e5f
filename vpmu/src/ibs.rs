//! AMD's instruction-based sampling (APM 2, 13.3).
//!
//! Each instruction is one fetch and one op. A sample describes the very instruction that ends its
//! period, and no period is randomised. A unit stands still while it holds a valid sample.

use bitfield_struct::bitfield;

use crate::cpu::{Branch, BranchKind, Guest};
use crate::model::IbsSpec;
use crate::signal::{Signal, Tally};
use crate::uarch::{self, Level, Served, Translation};

/// In the order of their MSRs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IbsRegister {
    FetchCtl,
    FetchLinAd,
    FetchPhysAd,
    OpCtl,
    OpRip,
    OpData,
    OpData2,
    OpData3,
    DcLinAd,
    DcPhysAd,
    Control,
    BrTarget,
    FetchExtdCtl,
}

use IbsRegister::*;

impl IbsRegister {
    pub const ALL: [Self; 13] = [
        FetchCtl,
        FetchLinAd,
        FetchPhysAd,
        OpCtl,
        OpRip,
        OpData,
        OpData2,
        OpData3,
        DcLinAd,
        DcPhysAd,
        Control,
        BrTarget,
        FetchExtdCtl,
    ];

    /// The bits that are not reserved.
    pub fn bits(self, spec: &IbsSpec) -> u64 {
        match (self, spec.extended) {
            (FetchCtl, false) => 0x07FF_FFFF_FFFF_FFFF,
            (FetchCtl, true) => 0x3FFF_FFFF_FFFF_FFFF,
            (OpCtl, false) => 0x07FF_FFFF_07FE_FFFF,
            (OpCtl, true) => 0x07FF_FFFF_07FF_FFFF,
            (OpData2, false) => 0x37,
            (OpData2, true) => 0xF7,
            _ => u64::MAX,
        }
    }
}

/// IbsControl: its offset is valid, and names the first extended entry of the local vector table.
const LVT_OFFSET_0: u64 = 1 << 8;
/// The control registers leave out this many low bits of a period.
const PERIOD_SHIFT: u32 = 4;

#[bitfield(u64)]
struct FetchControl {
    max_count: u16,
    count: u16,
    latency: u16,
    enable: bool,
    valid: bool,
    complete: bool,
    ic_miss: bool,
    physical_valid: bool,
    #[bits(2)]
    __: u8,
    l1_tlb_miss: bool,
    l2_tlb_miss: bool,
    randomize: bool,
    __: bool,
    l3_miss_only: bool,
    #[bits(4)]
    __: u8,
}

#[bitfield(u64)]
struct OpControl {
    max_count: u16,
    l3_miss_only: bool,
    enable: bool,
    valid: bool,
    counts_ops: bool,
    #[bits(7)]
    max_count_high: u8,
    #[bits(5)]
    __: u8,
    #[bits(27)]
    count: u64,
    #[bits(5)]
    __: u8,
}

#[bitfield(u64)]
struct OpBranch {
    completion_to_retirement: u16,
    tag_to_retirement: u16,
    #[bits(2)]
    __: u8,
    is_return: bool,
    taken: bool,
    mispredicted: bool,
    is_branch: bool,
    #[bits(26)]
    __: u32,
}

#[bitfield(u64)]
struct OpMemory {
    load: bool,
    store: bool,
    l1_tlb_miss: bool,
    l2_tlb_miss: bool,
    #[bits(3)]
    __: u8,
    dc_miss: bool,
    #[bits(9)]
    __: u16,
    linear_valid: bool,
    physical_valid: bool,
    __: bool,
    l2_miss: bool,
    #[bits(11)]
    __: u16,
    miss_latency: u16,
    tlb_refill_latency: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Ibs {
    registers: [u64; IbsRegister::ALL.len()],
    /// The register shows only its upper bits.
    fetches: u64,
    /// The current run's last branch instruction, and whether it was mispredicted.
    pub last_branch: Option<(Branch, bool)>,
}

impl Ibs {
    pub fn read(&self, register: IbsRegister) -> u64 {
        if register == Control { LVT_OFFSET_0 } else { self.registers[register as usize] }
    }

    pub fn write(&mut self, register: IbsRegister, value: u64) {
        self.registers[register as usize] = value;
        if register == FetchCtl {
            self.fetches = u64::from(self.fetch_control().count()) << PERIOD_SHIFT;
        }
    }

    fn set(&mut self, register: IbsRegister, value: impl Into<u64>) {
        self.registers[register as usize] = value.into();
    }

    fn fetch_control(&self) -> FetchControl {
        self.read(FetchCtl).into()
    }

    fn op_control(&self) -> OpControl {
        self.read(OpCtl).into()
    }

    /// Whether the period of op sampling is in cycles.
    pub fn counts_cycles(&self) -> bool {
        !self.op_control().counts_ops()
    }

    /// The ops or cycles up to the next sample, if that unit is counting. Never 0.
    pub fn until_op(&self) -> Option<u64> {
        let control = self.op_control();
        let period = u64::from(control.max_count_high()) << 16 | u64::from(control.max_count());
        let counts = control.enable() && !control.valid() && period != 0;
        counts.then(|| (period << PERIOD_SHIFT).saturating_sub(control.count()).max(1))
    }

    /// Likewise, the fetches.
    pub fn until_fetch(&self) -> Option<u64> {
        let control = self.fetch_control();
        let period = u64::from(control.max_count());
        let counts = control.enable() && !control.valid() && period != 0;
        counts.then(|| (period << PERIOD_SHIFT).saturating_sub(self.fetches).max(1))
    }

    /// The limit on a run's cycles. The sampled fetch runs alone, so that the run's misses are its own.
    pub fn limit(&self) -> u64 {
        let before_fetch = self.until_fetch().map(|fetches| (fetches - 1).max(1));
        [self.until_op(), before_fetch].into_iter().flatten().min().unwrap_or(u64::MAX)
    }

    /// Counts a run whose last instruction is at `ip`, and returns whether that was sampled.
    pub fn count_fetches(&mut self, tallies: &[Tally; 2], ip: u64, guest: &mut impl Guest) -> bool {
        let Some(left) = self.until_fetch() else { return false };
        let total = |signal| tallies[0].get(signal) + tallies[1].get(signal);
        let (control, fetches) = (self.fetch_control(), total(Signal::Instruction));
        // No fetch misses the last level in the model.
        if fetches < left || control.l3_miss_only() {
            self.fetches = if fetches < left { self.fetches + fetches } else { 0 };
            self.set(FetchCtl, control.with_count((self.fetches >> PERIOD_SHIFT) as u16));
            return false;
        }
        let level = if total(Signal::FetchMiss) != 0 { Level::L2 } else { Level::L1 };
        let translation = match [Signal::FetchWalk, Signal::FetchStlbHit].map(total) {
            [0, 0] => Translation::FirstLevel,
            [0, _] => Translation::SecondLevel,
            _ => Translation::Walk,
        };
        let physical = guest.translate(ip).ok();
        // Linux adds the count to the event's, so it stays at the period.
        let sample = FetchControl::new()
            .with_max_count(control.max_count())
            .with_count(control.max_count())
            .with_randomize(control.randomize())
            .with_enable(true)
            .with_valid(true)
            .with_complete(true)
            .with_latency(saturated(uarch::latency(level, translation)))
            .with_ic_miss(level != Level::L1)
            .with_physical_valid(physical.is_some())
            .with_l1_tlb_miss(translation != Translation::FirstLevel)
            .with_l2_tlb_miss(translation == Translation::Walk);
        self.set(FetchCtl, sample);
        self.set(FetchLinAd, ip);
        self.set(FetchPhysAd, physical.unwrap_or(0));
        self.set(FetchExtdCtl, refill_latency(translation));
        true
    }

    /// Likewise. `last` has the last load and the last store of any instruction.
    pub fn count_ops(
        &mut self,
        spec: &IbsSpec,
        tallies: &[Tally; 2],
        ip: u64,
        last: Option<[Served; 2]>,
        guest: &mut impl Guest,
    ) -> bool {
        let Some(left) = self.until_op() else { return false };
        let signal = if self.counts_cycles() { Signal::Cycle } else { Signal::Instruction };
        let (control, events) =
            (self.op_control(), tallies[0].get(signal) + tallies[1].get(signal));
        if events < left {
            self.set(OpCtl, control.with_count(control.count() + events));
            return false;
        }
        let context = guest.context();
        let load = last.filter(|_| context.loaded).map(|[load, _]| load);
        // An op has one address, so a store to another is not described.
        let store = last.filter(|_| context.stored).map(|[_, store]| store);
        let store = store.filter(|store| load.is_none_or(|load| load.linear == store.linear));
        let is_wanted =
            !control.l3_miss_only() || load.is_some_and(|load| load.level == Level::Ram);
        self.set(OpCtl, control.with_count(0).with_valid(is_wanted));
        if is_wanted {
            self.set(OpRip, ip);
            self.describe_branch(ip, load.map_or(0, |load| load.latency));
            self.describe_access(spec, load, store, guest);
        }
        is_wanted
    }

    /// The branch at `ip`, if the run's last one is there.
    pub fn branch_at(&self, ip: u64) -> Option<(Branch, bool)> {
        self.last_branch.filter(|(branch, _)| branch.from == ip)
    }

    fn describe_branch(&mut self, ip: u64, load_latency: u64) {
        let mut data = OpBranch::new()
            .with_completion_to_retirement(1)
            .with_tag_to_retirement(saturated(load_latency + 1));
        let branch = self.branch_at(ip);
        if let Some((branch, mispredicted)) = branch {
            data = data
                .with_is_branch(true)
                .with_taken(branch.taken)
                .with_mispredicted(mispredicted)
                .with_is_return(branch.kind == BranchKind::Return);
        }
        self.set(OpData, data);
        self.set(BrTarget, branch.map_or(0, |(branch, _)| branch.to));
    }

    fn describe_access(
        &mut self,
        spec: &IbsSpec,
        load: Option<Served>,
        store: Option<Served>,
        guest: &mut impl Guest,
    ) {
        let Some(access) = load.or(store) else {
            return [OpData2, OpData3, DcLinAd, DcPhysAd]
                .into_iter()
                .for_each(|it| self.set(it, 0_u64));
        };
        let level = if access.is_modified { Level::Llc } else { access.level };
        let physical = guest.translate(access.linear).ok();
        let missed_load = load.filter(|_| level != Level::L1);
        let data = OpMemory::new()
            .with_load(load.is_some())
            .with_store(store.is_some())
            .with_l1_tlb_miss(access.translation != Translation::FirstLevel)
            .with_l2_tlb_miss(access.translation == Translation::Walk)
            .with_tlb_refill_latency(refill_latency(access.translation))
            .with_dc_miss(level != Level::L1)
            .with_l2_miss(level > Level::L2)
            .with_miss_latency(missed_load.map_or(0, |load| saturated(load.latency)))
            .with_linear_valid(true)
            .with_physical_valid(physical.is_some());
        self.set(OpData2, load.map_or(0, |load| data_source(spec, level, load.is_modified)));
        self.set(OpData3, data);
        self.set(DcLinAd, access.linear);
        self.set(DcPhysAd, physical.unwrap_or(0));
    }
}

/// IbsOpData2. Linux takes any hit beyond L2 for a HITM unless its state is "owned"
/// (`perf_ibs_get_mem_snoop`).
fn data_source(spec: &IbsSpec, level: Level, is_modified: bool) -> u64 {
    const DRAM: u64 = 3;
    const OWNED: u64 = 1 << 5;
    let local_cache = if spec.extended { 1 } else { 2 };
    match level {
        Level::L1 | Level::L2 => 0,
        Level::Llc if is_modified => local_cache,
        Level::Llc => local_cache | OWNED,
        Level::Ram => DRAM,
    }
}

fn refill_latency(translation: Translation) -> u16 {
    let latency = |translation| uarch::latency(Level::L1, translation);
    saturated(latency(translation) - latency(Translation::FirstLevel))
}

fn saturated(cycles: u64) -> u16 {
    cycles.try_into().unwrap_or(u16::MAX)
}
