//! Random guests. However their instructions fall into runs, no count, PMI or record is lost,
//! doubled or moved; and nothing that they write can cause a panic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use vpmu::{BranchKind, Config, MSR_RANGES, Model, Operation, Precision, Width};

use crate::pair::{Pair, Step};
use crate::rig::*;
use crate::trace::naive;

fn instruction() -> impl Strategy<Value = Instruction> {
    use BranchKind::*;
    use Operation::*;
    let address = || 0x1000_u64..0x10_0000;
    let transfer = (select(&[Conditional, Call, Return, Far][..]), address(), any::<[bool; 2]>())
        .prop_map(|(kind, to, [taken, to_user])| Transfer {
            kind,
            to: (taken || kind != Conditional).then_some(to),
            to_user,
        });
    let access = || proptest::option::weighted(0.4, address());
    let cycles = prop_oneof![3 => Just(1), 1 => 2_u64..12];
    let float = proptest::option::of((
        select(&[Add, Multiply, Divide, MultiplyAdd, DotProduct, Other][..]),
        select(&[Width::Scalar, Width::Packed128, Width::Packed256][..]),
        select(&[Precision::Single, Precision::Double][..]),
    ));
    (address(), any::<bool>(), cycles, access(), access(), proptest::option::of(transfer), float)
        .prop_map(|(ip, user, cycles, load, store, branch, float)| Instruction {
            ip,
            user,
            cycles,
            load,
            store,
            branch,
            float,
            ..NOP
        })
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
        1 => (vec(instruction(), 1..8), 1_usize..100)
            .prop_map(|(lap, laps)| Step::Run(lap.repeat(laps))),
        1 => (0_usize..56, prop_oneof![15 => 0_u64..60, 1 => 0_u64..140_000])
            .prop_map(|(counter, events)| Step::Add { counter, events }),
        1 => Just(Step::Halt),
        4 => (0_u32..8, 0_usize..56, control)
            .prop_map(|(counter, event, control)| Step::Select { counter, event, control }),
        5 => (0_usize..56, counter_value(), counter_value(), any::<bool>()).prop_map(
            |(counter, value, reset, legacy)| Step::Preset { counter, value, reset, legacy }
        ),
        1 => mostly_set().prop_map(Step::FixedControl),
        1 => mostly_set().prop_map(Step::GlobalControl),
        2 => mostly_set().prop_map(Step::Acknowledge),
        1 => any::<u64>().prop_map(Step::PebsEnable),
        1 => (mostly_set(), any::<u64>()).prop_map(|(a, b)| Step::DebugCtl(a & 0x1C1 | a & b & 0x1E00)),
        1 => [0_usize..30, 0..32, 0..30, 0..32].prop_map(Step::Drain),
        1 => (0_u64..8, any::<bool>())
            .prop_map(|(period, counts_cycles)| Step::SampleOps { period, counts_cycles }),
        1 => (0_u64..8).prop_map(Step::SampleFetches),
    ]
}

fn config() -> impl Strategy<Value = Config> {
    let width = prop_oneof![Just(16), 16_u32..=63];
    let skid = prop_oneof![Just(0), 1_u32..30];
    (select(Vec::from_iter(Model::all())), width, 1_u32..=8, any::<bool>(), skid).prop_map(
        |(model, width, counters, full_width, skid)| {
            let config = Config::new(model).with_width(width).unwrap();
            let config = config.with_skid(skid..=skid).unwrap();
            let config = config.with_counters(counters).unwrap_or(config);
            config.with_full_width_writes(full_width).unwrap_or(config)
        },
    )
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
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn runs_agree_with_one_event_at_a_time(
        config in config(),
        steps in vec(step(), 1..200),
    ) {
        let mut pair = Pair::new(config);
        for step in &steps {
            pair.apply(step);
            pair.compare();
        }
    }

    #[test]
    fn a_trace_agrees_with_one_instruction_at_a_time(case in naive::case()) {
        case.check();
    }

    #[test]
    fn nothing_that_a_guest_writes_panics_or_stalls(
        config in config(),
        area in vec(wild_value(), 20),
        writes in vec((select(MSR_RANGES), any::<u32>(), wild_value(), any::<usize>()), 300),
        program in vec(instruction(), 8),
    ) {
        let mut rig = Rig::with(config);
        rig.machine.store(AREA, &area);
        let events: Vec<_> = config.model().events().collect();
        for (range, offset, value, event) in writes {
            let msr = range.start() + offset % (range.end() - range.start() + 1);
            prop_assert_eq!(rig.pmu.check_write(msr, value), rig.pmu.write_msr(msr, value));
            let select = events[event % events.len()].encoding() | value & 0x03D7_0000;
            rig.select(offset % config.counters(), select);
            let demand = rig.demand();
            prop_assert!(demand.cycles > 0 && !demand.ring_cycles.contains(&0));
            rig.run(program.iter().copied());
        }
    }
}
