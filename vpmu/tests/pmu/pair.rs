//! The PMU and the naive reference, given the same steps and compared after each.

use vpmu::{Activity, Config, CounterId, Model, Vendor};

use crate::reference::{Buffer, Counter, Event, Reference};
use crate::rig::*;

/// In IA32_FIXED_CTR_CTRL. The Core 2 reserves these bits.
const ANY_THREAD: u64 = 0x4444;

/// Counters and events are numbered modulo what the model has.
#[derive(Clone, Debug)]
pub enum Step {
    Run(Vec<Instruction>),
    /// Events that the host has counted.
    Add {
        counter: usize,
        events: u64,
    },
    Halt,
    Select {
        counter: u32,
        event: usize,
        control: u64,
    },
    Preset {
        counter: usize,
        value: u64,
        reset: u64,
        /// Through IA32_PMCx even where there is a full-width alias.
        legacy: bool,
    },
    FixedControl(u64),
    GlobalControl(u64),
    Acknowledge(u64),
    PebsEnable(u64),
    DebugCtl(u64),
    /// Empties both buffers, and gives each a size and a threshold in records.
    Drain([usize; 4]),
    /// Starts a period of IBS, of so many sixteens.
    SampleOps {
        period: u64,
        counts_cycles: bool,
    },
    SampleFetches(u64),
}

fn encodings(model: Model) -> Vec<(u64, Event)> {
    use Event::*;
    let intel = [(0x3C, Cycles), (0xC0, Instructions), (0xC4, Branches), (0x01A2, Unsupported)];
    let since_haswell = [(0x02C4, Calls), (0x10C4, NotTaken), (0x81D0, Loads)];
    let since_skylake = [(0x15C7, FpArith(0x15)), (0xFFC7, FpArith(0xFF))];
    match model {
        Model::Zen2 | Model::Zen4 => {
            let basic =
                [(0x76, Cycles), (0xC0, Instructions), (0xC2, Branches), (0x40, LoadsAndStores)];
            [&basic[..], &[(0xFF03, Flops(0xFF)), (0x0503, Flops(0x05))]].concat()
        }
        Model::Core2 => [&intel[..], &[(0x01C0, Loads), (0x0143, LoadsAndStores)]].concat(),
        Model::Nehalem => [&intel[..], &[(0x010B, Loads), (0x0143, LoadsAndStores)]].concat(),
        Model::Icelake | Model::SapphireRapids => {
            [&intel[..], &since_haswell, &since_skylake, &[(0x01A4, slots(model))]].concat()
        }
        Model::Skylake => [&intel[..], &since_haswell, &since_skylake].concat(),
        _ => [&intel[..], &since_haswell].concat(),
    }
}

fn slots(model: Model) -> Event {
    Event::Slots(if model == Model::Icelake { 5 } else { 6 })
}

/// What the manuals say of a model.
struct Facts {
    fixed_counters: usize,
    pebs_counters: u64,
    pebs_size: u64,
    /// Which fields of a record hold the eventing IP, the next IP and the counter's bit.
    pebs_fields: [Option<usize>; 3],
    lbr_depth: u32,
    /// The MSR of the first target.
    lbr_to: u32,
    /// The global status and control, and the MSR that clears the status.
    global: Option<[u32; 3]>,
}

impl Facts {
    fn of(model: Model) -> Self {
        let whole = [Some(22), Some(1), Some(18)];
        let (fixed_counters, pebs_counters, pebs_size, pebs_fields, lbr_depth, lbr_to) = match model
        {
            Model::Core2 => (3, 1, 144, [None, Some(1), None], 4, 0x60),
            Model::Nehalem => (3, 0xF, 176, [None, Some(1), Some(18)], 16, 0x6C0),
            Model::Haswell => (3, 0xF, 192, whole, 16, 0x6C0),
            Model::Skylake => (3, 0xF, 200, whole, 32, 0x6C0),
            Model::Icelake => (4, 0xF_0000_00FF, 32, [Some(1), None, Some(2)], 32, 0x6C0),
            Model::SapphireRapids => (4, 0xF_0000_00FF, 32, [Some(1), None, Some(2)], 32, 0x1600),
            Model::Zen4 => (0, 0, 8, [None; 3], 16, 0xC001_0301),
            _ => (0, 0, 8, [None; 3], 0, 0),
        };
        let global = match model {
            Model::Zen2 => None,
            Model::Zen4 => Some([0, 1, 2].map(|n| AMD_GLOBAL_STATUS + n)),
            _ => Some([GLOBAL_STATUS, GLOBAL_CTRL, GLOBAL_STATUS_RESET]),
        };
        Self { fixed_counters, pebs_counters, pebs_size, pebs_fields, lbr_depth, lbr_to, global }
    }
}

pub struct Pair {
    rig: Rig,
    naive: Reference,
    facts: Facts,
    general: u32,
}

impl Pair {
    pub fn new(config: Config) -> Self {
        let (model, general) = (config.model(), config.counters());
        let facts = Facts::of(model);
        let events = [Event::Instructions, Event::Cycles, Event::Cycles, slots(model)];
        let counters = ((0..general).map(|n| (n, Event::Unsupported)))
            .chain((32..).zip(events).take(facts.fixed_counters))
            .map(|(bit, event)| Counter { bit: 1 << bit, event, ..Counter::default() })
            .collect();
        let (mask, global_control) = ((1 << config.width()) - 1, (1 << general) - 1);
        let skid = *config.skid().end();
        let naive = Reference { model, mask, counters, global_control, skid, ..Default::default() };
        let mut pair = Self { rig: Rig::with(config), naive, facts, general };
        pair.rig.pmu.log_activity();
        pair.apply(&Step::Drain([20, 10, 20, 10]));
        pair
    }

    pub fn apply(&mut self, step: &Step) {
        let Self { rig, naive, .. } = self;
        let amd = naive.model.vendor() == Vendor::Amd;
        let [_, global_control, status_reset] = self.facts.global.unwrap_or_default();
        let counter_bits: u64 = naive.counters.iter().map(|counter| counter.bit).sum();
        match *step {
            Step::Run(ref program) => {
                rig.run(program.iter().copied());
                program.iter().for_each(|instruction| naive.retire(instruction));
            }
            Step::Add { counter, events } => {
                let number = counter % naive.counters.len();
                if !naive.counters[number].is_on() {
                    return;
                }
                naive.add(number, events);
                let id = self.id(number);
                self.rig.pmu.add(id, events);
            }
            Step::Halt => {
                rig.pmu.halt();
                naive.halt();
            }
            Step::Select { counter, event, control } => {
                let counter = counter % self.general;
                let encodings = encodings(naive.model);
                let (code, event) = encodings[event % encodings.len()];
                rig.select(counter, 0);
                rig.select(counter, code | control);
                let counter = &mut naive.counters[counter as usize];
                *counter = Counter { event, control, condition: false, ..*counter };
            }
            Step::Preset { counter, value, reset, legacy } => {
                self.preset(counter, value, reset, legacy)
            }
            Step::SampleOps { .. } | Step::SampleFetches(_) if !amd => {}
            Step::SampleOps { period, counts_cycles } => {
                let mode = if counts_cycles { 0 } else { IBS_OP_CNT_CTL };
                rig.write(IBS_OP_CTL, IBS_OP_EN | mode | period);
                (naive.ibs_op.left, naive.ibs_op.counts_cycles) = (16 * period, counts_cycles);
            }
            Step::SampleFetches(period) => {
                rig.write(IBS_FETCH_CTL, IBS_FETCH_EN | period);
                naive.ibs_fetch.left = 16 * period;
            }
            _ if self.facts.global.is_none() => {}
            Step::FixedControl(_) | Step::PebsEnable(_) | Step::Drain(_) if amd => {}
            Step::FixedControl(bits) => {
                let fixed = &mut naive.counters[self.general as usize..];
                rig.write(FIXED_CTR_CTRL, bits & !ANY_THREAD & ((1 << (4 * fixed.len())) - 1));
                for (n, counter) in fixed.iter_mut().enumerate() {
                    let flag = |bit, flag| (bits >> (4 * n + bit) & 1) * flag;
                    counter.control = EN | flag(0, OS) | flag(1, USR) | flag(3, INT);
                }
            }
            Step::GlobalControl(bits) => {
                naive.global_control = bits & counter_bits;
                rig.write(global_control, naive.global_control);
            }
            Step::Acknowledge(bits) => {
                rig.write(status_reset, bits & naive.status);
                naive.status &= !bits;
                naive.pmi_due = naive.pmi_due.filter(|_| naive.status != 0);
            }
            Step::PebsEnable(bits) => {
                naive.pebs_enable = bits & counter_bits & self.facts.pebs_counters;
                rig.write(PEBS_ENABLE, naive.pebs_enable);
            }
            Step::DebugCtl(bits) if amd => {
                naive.debugctl = bits & 0x1801;
                rig.write(DEBUGCTL, naive.debugctl);
                rig.write(AMD_DBG_EXTN_CFG, (bits & 1) << 6);
            }
            Step::DebugCtl(bits) => {
                rig.write(DEBUGCTL, bits);
                if naive.model == Model::SapphireRapids {
                    rig.write(LBR_CTL, 0x7F_0006 | bits & 1);
                }
                naive.debugctl = bits;
            }
            Step::Drain([bts_size, bts_threshold, pebs_size, pebs_threshold]) => {
                let mut drain = |fields, base: u64, record: u64, size, threshold| {
                    let offsets = [0, 0, size, threshold];
                    rig.machine.store(fields, &offsets.map(|n| base + record * n as u64));
                    Buffer { size, threshold, ..Buffer::default() }
                };
                let record = self.facts.pebs_size;
                naive.bts = drain(BTS_FIELDS, BTS_BUFFER, 24, bts_size, bts_threshold);
                naive.pebs = drain(PEBS_FIELDS, PEBS_BUFFER, record, pebs_size, pebs_threshold);
                rig.write(DS_AREA, AREA);
            }
        }
    }

    fn id(&self, number: usize) -> CounterId {
        match number.checked_sub(self.general as usize) {
            None => CounterId::General(number as u8),
            Some(fixed) => CounterId::Fixed(fixed as u8),
        }
    }

    fn preset(&mut self, number: usize, value: u64, reset: u64, legacy: bool) {
        let number = number % self.naive.counters.len();
        let value = value & self.naive.mask;
        let legacy = legacy || !self.rig.pmu.config().full_width_writes();
        let (msr, slot, kept) = match self.id(number) {
            CounterId::Fixed(n) => (FIXED_CTR0 + u32::from(n), 8 + n, value),
            CounterId::General(n) if self.naive.model.vendor() == Vendor::Amd => {
                (AMD_CTR0 + 2 * u32::from(n), n, value)
            }
            CounterId::General(n) if legacy => (PMC0 + u32::from(n), n, value as i32 as u64),
            CounterId::General(n) => (A_PMC0 + u32::from(n), n, value),
        };
        self.rig.write(msr, value);
        self.rig.machine.store(RESET_VALUES + 8 * u64::from(slot), &[reset]);
        let counter = &mut self.naive.counters[number];
        *counter = Counter { value: kept & self.naive.mask, reset, ..*counter };
    }

    pub fn compare(&mut self) {
        let Self { rig, naive, facts, general } = self;
        rig.pmis.extend(rig.pmu.take_pmi().then_some(rig.retired));
        assert_eq!(rig.pmis, naive.pmis);
        assert_eq!(rig.pmu.is_skidding(), naive.pmi_due.is_some());
        assert_eq!(rig.ibs_interrupts, naive.ibs_interrupts);
        // The log must account for every overflow and record since the last comparison.
        while let Some(activity) = rig.pmu.take_activity() {
            let (buffer, records) = match activity {
                Activity::Overflow { times, .. } => {
                    naive.overflows -= times;
                    continue;
                }
                Activity::Bts(records) => (&mut naive.bts, records),
                Activity::Pebs { records, .. } => (&mut naive.pebs, records),
                Activity::IbsOp(ip) => {
                    assert_eq!([ip, rig.read(IBS_OP_CTL + 1)], [naive.ibs_op.samples.remove(0); 2]);
                    continue;
                }
                Activity::IbsFetch(ip) => {
                    let expected = naive.ibs_fetch.samples.remove(0);
                    assert_eq!([ip, rig.read(IBS_FETCH_CTL + 1)], [expected; 2]);
                    continue;
                }
                _ => continue,
            };
            buffer.written -= records.written;
            buffer.lost -= records.lost;
        }
        let Reference { overflows, bts, pebs, .. } = naive;
        assert_eq!([*overflows, bts.written, bts.lost, pebs.written, pebs.lost], [0; 5]);
        assert!(naive.ibs_op.samples.is_empty() && naive.ibs_fetch.samples.is_empty());
        for (counter, ecx) in naive.counters.iter().zip((0..*general).chain(0x4000_0000..)) {
            assert_eq!(rig.counter(ecx), counter.value, "{counter:x?}");
        }
        let Some([status, control, _]) = facts.global else { return };
        let mut registers = [status, control, DEBUGCTL].map(|msr| rig.read(msr));
        registers[2] |= rig.pmu.read_msr(LBR_CTL).unwrap_or(0) & 1;
        assert_eq!(registers, [naive.status, naive.global_control, naive.debugctl]);
        for (expected, area, size, fields) in [
            (&naive.bts.records, BTS_FIELDS, 24, [Some(0), Some(1), None]),
            (&naive.pebs.records, PEBS_FIELDS, facts.pebs_size, facts.pebs_fields),
        ] {
            let records = rig.machine.records(area, size);
            assert_eq!(records.len(), expected.len());
            for (record, expected) in records.iter().zip(expected) {
                for (field, &expected) in fields.iter().zip(expected) {
                    assert_eq!(field.map_or(expected, |field| record[field]), expected);
                }
            }
        }
        self.compare_lbrs();
    }

    fn compare_lbrs(&self) {
        const AMD_VALID: u64 = 1 << 63;
        let Self { rig, naive, facts: Facts { lbr_depth: depth, lbr_to, .. }, .. } = self;
        let entries = naive.lbr_targets.len() as u32;
        for (age, &target) in (0..*depth).zip(naive.lbr_targets.iter().rev()) {
            let found = match naive.model {
                Model::Zen4 => rig.read(lbr_to + 2 * age) ^ AMD_VALID,
                Model::SapphireRapids => rig.read(lbr_to + age),
                _ => rig.read(lbr_to + (entries - age) % depth),
            };
            assert_eq!(found, target);
        }
        if let Ok(tos) = rig.pmu.read_msr(0x1C9) {
            assert_eq!(tos, u64::from(entries % depth));
        }
    }
}
