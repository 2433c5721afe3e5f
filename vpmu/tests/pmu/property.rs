//! Random guests. However their instructions fall into runs, no count, PMI or record is lost,
//! doubled or moved; and nothing that they write can cause a panic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use vpmu::{BranchKind, Config, MSR_RANGES, Model};

use crate::reference::{Buffer, Counter, Event, Reference};
use crate::rig::*;

const GENERAL: u32 = 4;

#[derive(Clone, Debug)]
enum Step {
    Run(Vec<Instruction>),
    /// Both numbers are taken modulo what the model has.
    Select {
        counter: u32,
        event: usize,
        control: u64,
    },
    Preset {
        counter: usize,
        value: u64,
        reset: u64,
    },
    FixedControl(u64),
    GlobalControl(u64),
    Acknowledge(u64),
    PebsEnable(u64),
    DebugCtl(u64),
    /// Empties both buffers, and gives each a size and a threshold in records.
    Drain([usize; 4]),
}

fn instruction() -> impl Strategy<Value = Instruction> {
    use BranchKind::*;
    let address = || 0x1000_u64..0x10_0000;
    let transfer = (select(&[Conditional, Call, Return, Far][..]), address(), any::<[bool; 2]>())
        .prop_map(|(kind, to, [taken, to_user])| Transfer {
            kind,
            to: (taken || kind != Conditional).then_some(to),
            to_user,
        });
    let access = || proptest::option::weighted(0.4, address());
    let cycles = prop_oneof![3 => Just(1), 1 => 2_u64..12];
    (address(), any::<bool>(), cycles, access(), access(), proptest::option::of(transfer)).prop_map(
        |(ip, user, cycles, load, store, branch)| Instruction {
            ip,
            user,
            cycles,
            load,
            store,
            branch,
        },
    )
}

/// Mostly values that are about to overflow.
fn counter_value() -> impl Strategy<Value = u64> {
    prop_oneof![8 => (0_u64..40).prop_map(u64::wrapping_neg), 1 => any::<u64>()]
}

/// Random bits, of which three in four are set.
fn mostly_set() -> impl Strategy<Value = u64> {
    any::<[u64; 2]>().prop_map(|[a, b]| a | b)
}

fn step() -> impl Strategy<Value = Step> {
    let filter = (any::<u64>(), select(&[0, 1, 1, 2, 5, 16][..]))
        .prop_map(|(bits, cmask)| bits & (INV | EDGE) | (cmask * CMASK));
    let control = (mostly_set(), prop_oneof![Just(0), filter])
        .prop_map(|(bits, filter)| bits & (ON | INT) | filter);
    prop_oneof![
        6 => vec(instruction(), 1..40).prop_map(Step::Run),
        4 => (0..GENERAL, 0_usize..56, control)
            .prop_map(|(counter, event, control)| Step::Select { counter, event, control }),
        5 => (0_usize..56, counter_value(), counter_value())
            .prop_map(|(counter, value, reset)| Step::Preset { counter, value, reset }),
        1 => mostly_set().prop_map(Step::FixedControl),
        1 => mostly_set().prop_map(Step::GlobalControl),
        2 => mostly_set().prop_map(Step::Acknowledge),
        1 => any::<u64>().prop_map(Step::PebsEnable),
        1 => (mostly_set(), any::<u64>()).prop_map(|(a, b)| Step::DebugCtl(a & 0x1C1 | a & b & 0x1E00)),
        1 => [0_usize..30, 0..32, 0..30, 0..32].prop_map(Step::Drain),
    ]
}

fn encodings(model: Model) -> Vec<(u64, Event)> {
    use Event::*;
    if model == Model::Zen2 {
        return vec![
            (0x76, Cycles),
            (0xC0, Instructions),
            (0xC2, Branches),
            (0x40, LoadsAndStores),
        ];
    }
    let slots = if model == Model::Icelake { Slots } else { Unsupported };
    let common = [(0x3C, Cycles), (0xC0, Instructions), (0xC4, Branches), (0x02C4, Calls)];
    [common, [(0x10C4, NotTaken), (0x81D0, Loads), (0x01A4, slots), (0x01A2, Unsupported)]].concat()
}

/// The PMU and the reference, given the same steps.
struct Pair {
    rig: Rig,
    naive: Reference,
    /// A PEBS record's size, and which fields hold its eventing IP and its counter.
    pebs_layout: (u64, usize, usize),
}

impl Pair {
    fn new(model: Model, width: u32) -> Self {
        let (fixed, pebs_layout) = match model {
            Model::Haswell => (3, (192, 22, 18)),
            Model::Skylake => (3, (200, 22, 18)),
            Model::Icelake => (4, (32, 1, 2)),
            _ => (0, (8, 0, 0)),
        };
        let events = [Event::Instructions, Event::Cycles, Event::Cycles, Event::Slots];
        let general = (0..GENERAL).map(|n| (n, Event::Unsupported));
        let counters = general
            .chain((32..).zip(events).take(fixed))
            .map(|(bit, event)| Counter { bit: 1 << bit, event, ..Counter::default() })
            .collect();
        let mask = (1 << width) - 1;
        let naive = Reference { model, mask, counters, global_control: 0xF, ..Default::default() };
        let config = Config::new(model).with_width(width).unwrap().with_counters(GENERAL).unwrap();
        let mut pair = Self { rig: Rig::with(config), naive, pebs_layout };
        pair.apply(&Step::Drain([20, 10, 20, 10]));
        pair
    }

    fn apply(&mut self, step: &Step) {
        let Self { rig, naive, .. } = self;
        let counter_bits: u64 = naive.counters.iter().map(|counter| counter.bit).sum();
        match *step {
            Step::Run(ref program) => {
                rig.run(program.iter().copied());
                program.iter().for_each(|instruction| naive.retire(instruction));
            }
            Step::Select { counter, event, control } => {
                let encodings = encodings(naive.model);
                let (code, event) = encodings[event % encodings.len()];
                rig.select(counter, 0);
                rig.select(counter, code | control);
                let counter = &mut naive.counters[counter as usize];
                *counter = Counter { event, control, condition: false, ..*counter };
            }
            Step::Preset { counter, value, reset } => self.preset(counter, value, reset),
            _ if naive.model == Model::Zen2 => {}
            Step::FixedControl(bits) => {
                let fixed = &mut naive.counters[GENERAL as usize..];
                rig.write(FIXED_CTR_CTRL, bits & ((1 << (4 * fixed.len())) - 1));
                for (n, counter) in fixed.iter_mut().enumerate() {
                    let flag = |bit, flag| (bits >> (4 * n + bit) & 1) * flag;
                    counter.control = EN | flag(0, OS) | flag(1, USR) | flag(3, INT);
                }
            }
            Step::GlobalControl(bits) => {
                naive.global_control = bits & counter_bits;
                rig.write(GLOBAL_CTRL, naive.global_control);
            }
            Step::Acknowledge(bits) => {
                rig.write(GLOBAL_STATUS_RESET, bits & naive.status);
                naive.status &= !bits;
            }
            Step::PebsEnable(bits) => {
                rig.write(PEBS_ENABLE, bits & counter_bits);
                naive.pebs_enable = if naive.model == Model::Icelake { bits } else { bits & 0xF };
            }
            Step::DebugCtl(bits) => {
                rig.write(DEBUGCTL, bits);
                naive.debugctl = bits;
            }
            Step::Drain([bts_size, bts_threshold, pebs_size, pebs_threshold]) => {
                let mut drain = |fields, base: u64, record: u64, size, threshold| {
                    let offsets = [0, 0, size, threshold];
                    rig.machine.store(fields, &offsets.map(|n| base + record * n as u64));
                    Buffer { size, threshold, records: Vec::new() }
                };
                let record = self.pebs_layout.0;
                naive.bts = drain(BTS_FIELDS, BTS_BUFFER, 24, bts_size, bts_threshold);
                naive.pebs = drain(PEBS_FIELDS, PEBS_BUFFER, record, pebs_size, pebs_threshold);
                rig.write(DS_AREA, AREA);
            }
        }
    }

    fn preset(&mut self, number: usize, value: u64, reset: u64) {
        let number = number % self.naive.counters.len();
        let counter = &mut self.naive.counters[number];
        *counter = Counter { value: value & self.naive.mask, reset, ..*counter };
        let (msr, slot) = match number as u32 {
            n if self.naive.model == Model::Zen2 => (AMD_CTR0 + 2 * n, n),
            n @ ..GENERAL => (A_PMC0 + n, n),
            n => (FIXED_CTR0 + n - GENERAL, 8 + n - GENERAL),
        };
        self.rig.write(msr, counter.value);
        self.rig.machine.store(RESET_VALUES + 8 * u64::from(slot), &[reset]);
    }

    fn compare(&mut self) {
        let Self { rig, naive, pebs_layout: (size, ip, bit) } = self;
        assert_eq!(rig.pmis, naive.pmis);
        for (counter, ecx) in naive.counters.iter().zip((0..GENERAL).chain(0x4000_0000..)) {
            assert_eq!(rig.counter(ecx), counter.value, "{counter:x?}");
        }
        if naive.model == Model::Zen2 {
            return;
        }
        let registers = [GLOBAL_STATUS, GLOBAL_CTRL, DEBUGCTL].map(|msr| rig.read(msr));
        assert_eq!(registers, [naive.status, naive.global_control, naive.debugctl]);
        let mut records = |fields, size, a: usize, b: usize| -> Vec<_> {
            rig.machine.records(fields, size).iter().map(|record| (record[a], record[b])).collect()
        };
        assert_eq!(records(BTS_FIELDS, 24, 0, 1), naive.bts.records);
        assert_eq!(records(PEBS_FIELDS, *size, *ip, *bit), naive.pebs.records);
        let depth = if naive.model == Model::Haswell { 16 } else { 32 };
        assert_eq!(rig.read(0x1C9), naive.lbr_targets.len() as u64 % depth);
        for (n, &target) in naive.lbr_targets.iter().enumerate().rev().take(depth as usize) {
            assert_eq!(rig.read(0x6C0 + ((n as u64 + 1) % depth) as u32), target);
        }
    }
}

/// Values that are often legal, and often point at or near the rig's memory.
fn wild_value() -> impl Strategy<Value = u64> {
    prop_oneof![
        any::<u64>(),
        any::<u32>().prop_map(u64::from),
        0_u64..0x2000,
        counter_value(),
        Just(AREA),
        AREA..MEMORY_END + 0x100,
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn runs_agree_with_one_event_at_a_time(
        model in select(&[Model::Haswell, Model::Skylake, Model::Icelake, Model::Zen2][..]),
        width in 16_u32..=63,
        steps in vec(step(), 1..200),
    ) {
        let mut pair = Pair::new(model, width);
        for step in &steps {
            pair.apply(step);
            pair.compare();
        }
    }

    #[test]
    fn nothing_that_a_guest_writes_panics_or_stalls(
        model in select(&Model::ALL[..]),
        width in 16_u32..=63,
        area in vec(wild_value(), 20),
        writes in vec((select(MSR_RANGES), any::<u32>(), wild_value(), any::<usize>()), 300),
        program in vec(instruction(), 8),
    ) {
        let mut rig = Rig::with(Config::new(model).with_width(width).unwrap());
        rig.machine.store(AREA, &area);
        let events: Vec<_> = model.events().collect();
        for (range, offset, value, event) in writes {
            let msr = range.start() + offset % (range.end() - range.start() + 1);
            prop_assert_eq!(rig.pmu.check_write(msr, value), rig.pmu.write_msr(msr, value));
            let select = events[event % events.len()].encoding() | value & 0x03D7_0000;
            rig.select(offset % 2, select);
            let demand = rig.demand();
            prop_assert!(demand.cycles > 0 && !demand.ring_cycles.contains(&0));
            rig.run(program.iter().copied());
        }
    }
}
