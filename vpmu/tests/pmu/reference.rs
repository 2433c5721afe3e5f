//! A naive PMU to compare with. It takes one cycle at a time and one event at a time, and has no
//! notion of a run.

use vpmu::{BranchKind, Model, Operation, Precision, Width};

use crate::rig::{EDGE, EN, INT, INV, Instruction, LENGTH, OS, OVF_BUF, USR};

const LBR_FRZ: u64 = 1 << 58;
const CTR_FRZ: u64 = 1 << 59;

#[derive(Clone, Copy, Debug, Default)]
pub enum Event {
    Cycles,
    /// So many in a cycle.
    Slots(u64),
    Instructions,
    Branches,
    Calls,
    NotTaken,
    Loads,
    LoadsAndStores,
    /// FP_ARITH_INST_RETIRED and AMD's retired SSE/AVX FLOPs, each with its unit mask.
    FpArith(u8),
    Flops(u8),
    #[default]
    Unsupported,
}

impl Event {
    /// How often the event occurs in one cycle of `instruction`.
    fn occurrences(self, instruction: &Instruction, last_cycle: bool) -> u64 {
        let Instruction { load, store, branch, float, .. } = instruction;
        match self {
            Self::Cycles => 1,
            Self::Slots(width) => width,
            _ if !last_cycle => 0,
            Self::Instructions => 1,
            Self::Branches => branch.is_some().into(),
            Self::Calls => branch.is_some_and(|branch| branch.kind == BranchKind::Call).into(),
            Self::NotTaken => branch.is_some_and(|branch| branch.to.is_none()).into(),
            Self::Loads => load.is_some().into(),
            Self::LoadsAndStores => u64::from(load.is_some()) + u64::from(store.is_some()),
            Self::FpArith(umask) => float.map_or(0, |(operation, width, precision)| {
                let bit = 2 * width as u8 + u8::from(precision == Precision::Single);
                let twice = matches!(operation, Operation::MultiplyAdd | Operation::DotProduct);
                u64::from(umask >> bit & 1) << u8::from(twice)
            }),
            Self::Flops(umask) => float.map_or(0, |(operation, width, precision)| {
                let bits: &[u8] = match operation {
                    Operation::Add => &[0],
                    Operation::Multiply => &[1],
                    Operation::Divide => &[2],
                    Operation::MultiplyAdd => &[3, 3],
                    Operation::DotProduct => &[0, 1],
                    _ => &[],
                };
                let element = if precision == Precision::Single { 32 } else { 64 };
                let size = match width {
                    Width::Packed128 => 128,
                    Width::Packed256 => 256,
                    _ => element,
                };
                bits.iter().map(|bit| u64::from(umask >> bit & 1) * size / element).sum()
            }),
            Self::Unsupported => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counter {
    /// Its bit in the global registers, as a mask.
    pub bit: u64,
    pub value: u64,
    pub reset: u64,
    pub event: Event,
    /// The event select's control bits. A fixed counter's are put in the same form.
    pub control: u64,
    pub condition: bool,
}

impl Counter {
    pub fn is_on(&self) -> bool {
        let supported = !matches!(self.event, Event::Unsupported);
        supported && self.control & EN != 0 && self.control & (OS | USR) != 0
    }

    fn increment(&mut self, instruction: &Instruction, last_cycle: bool) -> u64 {
        let ring = if instruction.user { USR } else { OS };
        if !self.is_on() || self.control & ring == 0 {
            self.condition = false;
            return 0;
        }
        let events = self.event.occurrences(instruction, last_cycle);
        let cmask = self.control >> 24 & 0xFF;
        let before = self.condition;
        self.condition = match (cmask, self.control & INV) {
            (0, _) => events > 0,
            (_, 0) => events >= cmask,
            _ => events < cmask,
        };
        match (self.control & EDGE, cmask) {
            (0, 0) => events,
            (0, _) => self.condition.into(),
            _ => (self.condition && !before).into(),
        }
    }
}

/// A debug store buffer, measured in records.
#[derive(Clone, Debug, Default)]
pub struct Buffer {
    pub size: usize,
    pub threshold: usize,
    pub records: Vec<[u64; 3]>,
    pub written: u64,
    pub lost: u64,
}

impl Buffer {
    /// Returns whether the threshold is reached, or `None` if the record is lost.
    fn push(&mut self, record: [u64; 3]) -> Option<bool> {
        let has_room = self.records.len() < self.size;
        *if has_room { &mut self.written } else { &mut self.lost } += 1;
        has_room.then(|| {
            self.records.push(record);
            self.records.len() >= self.threshold
        })
    }
}

/// One of the two units of IBS.
#[derive(Clone, Debug, Default)]
pub struct Sampler {
    /// The events to go, or 0 while it is off or holds a sample.
    pub left: u64,
    pub counts_cycles: bool,
    /// The addresses that it has sampled.
    pub samples: Vec<u64>,
}

impl Sampler {
    /// Returns whether it samples the instruction.
    fn see(&mut self, instruction: &Instruction) -> bool {
        let before = self.samples.len();
        for _ in 0..if self.counts_cycles { instruction.cycles } else { 1 } {
            self.samples.extend((self.left == 1).then_some(instruction.ip));
            self.left = self.left.saturating_sub(1);
        }
        self.samples.len() != before
    }
}

#[derive(Clone, Debug, Default)]
pub struct Reference {
    pub model: Model,
    pub mask: u64,
    pub counters: Vec<Counter>,
    pub global_control: u64,
    pub status: u64,
    pub pebs_enable: u64,
    /// Its lowest bit stands for whichever turns the model's LBR on.
    pub debugctl: u64,
    /// Records of the eventing IP, the next IP and the counter's bit.
    pub pebs: Buffer,
    /// Records of the source and the target.
    pub bts: Buffer,
    pub lbr_targets: Vec<u64>,
    pub skid: u32,
    /// The value of `retired` at which a skidding PMI will arrive.
    pub pmi_due: Option<u64>,
    pub retired: u64,
    pub overflows: u64,
    pub pmis: Vec<u64>,
    pub ibs_op: Sampler,
    pub ibs_fetch: Sampler,
    pub ibs_interrupts: Vec<u64>,
}

impl Reference {
    pub fn retire(&mut self, instruction: &Instruction) {
        self.retired += 1;
        if self.ibs_op.see(instruction) | self.ibs_fetch.see(instruction) {
            self.ibs_interrupts.push(self.retired);
        }
        if self.record_branch(instruction) {
            self.pmi_due = Some(self.retired);
        }
        let enabled = if self.status & CTR_FRZ == 0 { self.global_control } else { 0 };
        for number in 0..self.counters.len() {
            if enabled & self.counters[number].bit == 0 {
                continue;
            }
            for cycle in 1..=instruction.cycles {
                for _ in
                    0..self.counters[number].increment(instruction, cycle == instruction.cycles)
                {
                    self.count_one(number, Some(instruction));
                }
            }
        }
        self.deliver_pmi();
    }

    /// Events that came with no instruction, and so can have no record or skid.
    pub fn add(&mut self, number: usize, events: u64) {
        (0..events).for_each(|_| self.count_one(number, None));
        self.deliver_pmi();
    }

    pub fn halt(&mut self) {
        self.pmi_due = self.pmi_due.and(Some(self.retired));
        self.deliver_pmi();
    }

    fn debugctl_bit(&self, bit: u32) -> bool {
        self.debugctl >> bit & 1 != 0
    }

    fn record_branch(&mut self, instruction: &Instruction) -> bool {
        let Some(branch) = instruction.branch else { return false };
        let Some(to) = branch.to else { return false };
        if self.debugctl_bit(0) && self.status & LBR_FRZ == 0 {
            self.lbr_targets.push(to);
        }
        let ring_off = [instruction.user, branch.to_user]
            .iter()
            .all(|&user| self.debugctl_bit(if user { 10 } else { 9 }));
        if !self.debugctl_bit(6) || !self.debugctl_bit(7) || ring_off {
            return false;
        }
        self.wrap_bts();
        let pmi = self.bts.push([instruction.ip, to, 0]).is_some()
            && self.bts.records.len() == self.bts.threshold.max(1);
        self.wrap_bts();
        pmi
    }

    fn wrap_bts(&mut self) {
        if !self.debugctl_bit(8) && self.bts.records.len() == self.bts.size {
            self.bts.records.clear();
        }
    }

    fn count_one(&mut self, number: usize, cause: Option<&Instruction>) {
        let counter = &mut self.counters[number];
        counter.value = (counter.value + 1) & self.mask;
        if counter.value != 0 {
            return;
        }
        self.overflows += 1;
        self.status |= counter.bit;
        if counter.control & INT != 0 {
            let due = self.retired + cause.map_or(0, |_| self.skid.into());
            self.pmi_due = Some(self.pmi_due.map_or(due, |earlier| earlier.min(due)));
        }
        if self.pebs_enable & counter.bit != 0
            && let Some(&Instruction { ip, branch, .. }) = cause
            && let next = branch.and_then(|branch| branch.to).unwrap_or(ip + u64::from(LENGTH))
            && let Some(reached_threshold) = self.pebs.push([ip, next, counter.bit])
        {
            counter.value = counter.reset & self.mask;
            self.status &= !counter.bit;
            if reached_threshold {
                self.status |= OVF_BUF;
                self.pmi_due = Some(self.retired);
            }
        }
    }

    fn deliver_pmi(&mut self) {
        let Some(now) = self.pmi_due.take_if(|due| *due == self.retired) else { return };
        self.pmis.push(now);
        let (lbr, counters) = (self.debugctl_bit(11), self.debugctl_bit(12));
        if matches!(self.model, Model::Core2 | Model::Nehalem | Model::Haswell) {
            self.debugctl &= !u64::from(lbr);
            self.global_control *= u64::from(!counters);
        } else {
            self.status |= (u64::from(lbr) * LBR_FRZ) | (u64::from(counters) * CTR_FRZ);
        }
    }
}
