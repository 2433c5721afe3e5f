//! The cache, TLB and predictor models, against what their description implies.

use vpmu::BranchKind::*;
use vpmu::{Access, AccessKind, Model};

use crate::rig::*;

const KIB: u64 = 1024;

/// Loads from `bytes` of memory at every `stride`.
fn walk(bytes: u64, stride: usize) -> impl Iterator<Item = Instruction> + Clone {
    (0..bytes).step_by(stride).map(load)
}

/// What `select` counts during the second of two passes.
fn when_warm(model: Model, select: u64, pass: impl Iterator<Item = Instruction> + Clone) -> u64 {
    let mut rig = Rig::new(model);
    rig.select(0, select | ON);
    rig.run(pass.clone());
    rig.write(PMC0, 0);
    rig.run(pass);
    rig.counter(0)
}

#[test]
fn a_model_runs_only_for_an_event_that_needs_it() {
    for (select, traces) in
        [(0xC5, (true, false)), (0x0283, (true, false)), (0x0151, (false, true))]
    {
        let mut rig = Rig::new(Model::Skylake);
        rig.select(0, select | ON);
        let demand = rig.demand();
        assert_eq!((demand.branches, demand.accesses), traces, "{select:#x}");
    }
}

#[test]
fn each_level_holds_exactly_its_size() {
    for (misses, kib) in [(0x08D1, 32), (0x10D1, 256)] {
        assert_eq!(when_warm(Model::Skylake, misses, walk(kib * KIB, 64)), 0);
        assert_eq!(when_warm(Model::Skylake, misses, walk(2 * kib * KIB, 64)), 2 * kib * KIB / 64);
    }
    for (model, kib) in [(Model::Skylake, 8192), (Model::Core2, 6144)] {
        assert_eq!(when_warm(model, 0x412E, walk(kib * KIB, 64)), 0);
        // The prefetcher catches every second line.
        assert_eq!(when_warm(model, 0x412E, walk(2 * kib * KIB, 64)), kib * KIB / 64);
    }
}

#[test]
fn replacement_is_least_recently_used() {
    // Nine lines of one eight-way set. Line 0 is used again just in time, so line 1 goes.
    let lines = [0, 1, 2, 3, 4, 5, 6, 7, 0, 8, 0, 1];
    assert_eq!(count(Model::Skylake, 0x01D1 | ON, lines.map(|n| load(n * 4096))), 2);
}

#[test]
fn clflush_makes_the_next_load_miss() {
    let mut rig = Rig::new(Model::Skylake);
    rig.select(0, 0x412E | ON);
    rig.run([load(0x40), load(0x40)]);
    let kind = AccessKind::Flush;
    let flush = Access { linear: 0x7F, physical: 0x7F, kind, user: true, first: true };
    rig.pmu.accesses([flush].into_iter());
    rig.run([load(0x40)]);
    assert_eq!(rig.counter(0), 2);
}

#[test]
fn the_tlb_holds_64_pages_and_its_second_level_1536() {
    let pages = |select, count: u64| when_warm(Model::Skylake, select, walk(count * 4096, 4096));
    assert_eq!([pages(0x2008, 64), pages(0x2008, 1536)], [0, 1536]);
    assert_eq!([pages(0x0E08, 1536), pages(0x0E08, 3072)], [0, 3072]);
}

#[test]
fn offcore_events_follow_their_msr() {
    // As Linux programs LLC-loads, LLC-load-misses, LLC-stores and node-load-misses.
    let selections = [
        (Model::Nehalem, [0xF701, 0xF001, 0xF70A, 0x2001]),
        (Model::Haswell, [0x3F_8001_0001, 0x3F_B840_0001, 0x3F_8001_0002, 0x3F_B800_0001]),
        (Model::Skylake, [0x3F_8001_0001, 0x3F_BC00_0001, 0x3F_8001_0002, 0x3F_B800_0001]),
    ];
    for (model, selections) in selections {
        let counts = selections.map(|selection| {
            let mut rig = Rig::new(model);
            rig.select(0, 0x01B7 | ON);
            rig.write(0x1A6, selection);
            rig.run(walk(4 * 64, 64).chain([store(0x9000)]));
            rig.counter(0)
        });
        assert_eq!(counts, [4, 2, 1, 0], "{model}");
    }
}

#[test]
fn instruction_fetches_cover_the_code_between_branches() {
    let lap = |bytes: u64| [branch(Jump, 0x10_0000 + bytes - 2, 0x10_0000); 2].into_iter();
    assert_eq!(when_warm(Model::Skylake, 0x0283, lap(32 * KIB)), 0);
    assert_eq!(when_warm(Model::Skylake, 0x0183, lap(32 * KIB)), 2 * 512);
    assert_eq!(when_warm(Model::Skylake, 0x0283, lap(64 * KIB)), 2 * 1024);
    assert_eq!(when_warm(Model::Skylake, 0x2085, lap(512 * KIB)), 2 * 128);
}

#[test]
fn the_predictor_learns_patterns_but_not_noise() {
    let outcome =
        |taken| if taken { branch(Conditional, 0x1000, 0x2000) } else { not_taken(0x1000) };
    assert_eq!(when_warm(Model::Skylake, 0xC5, (0..999).map(|n| outcome(n % 3 == 0))), 0);
    let noise = (0..10_000).scan(1_u64, |state, _| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some(outcome(*state >> 63 == 0))
    });
    assert!((4_500..5_500).contains(&count(Model::Skylake, 0xC5 | ON, noise)));
}

#[test]
fn indirect_branches_miss_when_the_target_changes() {
    let jumps = [1, 1, 2, 2, 1].map(|to| branch(IndirectJump, 0x1000, to));
    assert_eq!(count(Model::Icelake, 0x80C5 | ON, jumps), 3);
}

#[test]
fn returns_miss_only_below_the_depth_of_the_stack() {
    let calls = (0..20).map(|n| branch(Call, 0x100 * n, 0x100 * (n + 1)));
    let returns = (0..20).rev().map(|n| branch(Return, 0x9000, 0x100 * n + 2));
    assert_eq!(count(Model::Icelake, 0x08C5 | ON, calls.chain(returns)), 4);
}
