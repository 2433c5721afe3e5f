//! The event tables, and the manual's copy of them.

use std::collections::BTreeMap;
use std::fmt::Write;

use vpmu::BranchKind::*;
use vpmu::modelled::timed_events;
use vpmu::{Class, Model};

use crate::rig::*;

#[test]
fn branch_kinds_count_under_each_models_encoding() {
    // Each kind occurs twice as often as the last, so a count spells out the kinds in it.
    let kinds = [Conditional, Jump, IndirectJump, Call, IndirectCall, Return, Far, Interrupt];
    let each =
        [not_taken(0x1000)].into_iter().chain(kinds.map(|kind| branch(kind, 0x1000, 0x2000)));
    let program = each.enumerate().flat_map(|(n, one)| std::iter::repeat_n(one, 1 << n));
    let expected: [(Model, &[(u64, u64)]); 5] = [
        (Model::Core2, &[(0x00C4, 0xFF), (0x0CC4, 0xFE), (0x03C4, 0x01)]),
        (Model::Nehalem, &[(0x01C4, 0x03), (0x02C4, 0x30), (0x04C4, 0xFF)]),
        (Model::Skylake, &[(0x01C4, 0x03), (0x08C4, 0x40), (0x20C4, 0x7E), (0x40C4, 0x80)]),
        (Model::Icelake, &[(0x01C4, 0x02), (0x10C4, 0x01), (0x11C4, 0x03), (0x80C4, 0x28)]),
        (Model::Zen2, &[(0xC2, 0xFF), (0xC4, 0xFE), (0xC6, 0x80), (0xC8, 0x40), (0xD1, 0x03)]),
    ];
    for (model, events) in expected {
        for &(select, kinds) in events {
            assert_eq!(count(model, select | ON, program.clone()), kinds, "{model} {select:#x}");
        }
    }
}

#[test]
fn an_unsupported_event_counts_nothing_and_is_named_once() {
    let mut rig = Rig::new(Model::Skylake);
    rig.select(0, 0x01A2);
    assert!(rig.notices().is_empty(), "it is not enabled yet");
    rig.select(0, 0x01A2 | ON);
    rig.select(1, 0x01A2 | ON | INV | CMASK);
    rig.run(nops(10));
    assert_eq!([rig.counter(0), rig.counter(1), rig.read(PERFEVTSEL0)], [0, 0, 0x01A2 | ON]);
    let notice = "the skylake event RESOURCE_STALLS cpu/event=0xa2,umask=0x01/ is not supported \
                  and counts 0";
    assert_eq!(rig.notices(), [notice]);
}

#[test]
fn amds_extended_event_bits_choose_another_event() {
    let mut rig = Rig::new(Model::Zen2);
    rig.select(0, 1 << 32 | 0xC0 | ON);
    rig.run(nops(3));
    assert_eq!(rig.counter(0), 0);
    assert!(rig.notices()[0].contains("event=0x1c0"));
}

#[test]
fn slots_that_retire_nothing_are_the_back_ends_and_take_no_cmask() {
    const BACKEND_STALLS: u64 = 1 << 32 | 0x1EA0 | ON;
    let program = [NOP, Instruction { cycles: 3, ..NOP }];
    assert_eq!(count(Model::Zen4, BACKEND_STALLS, program), 6 * 4 - 2);
    let mut rig = Rig::new(Model::Zen4);
    rig.select(0, BACKEND_STALLS | CMASK);
    assert!(rig.notices()[0].contains("not supported"));
}

#[test]
fn trying_every_event_gives_few_notices() {
    let mut rig = Rig::new(Model::Skylake);
    (0..0x1000).for_each(|code| rig.select(0, code | ON));
    let notices = rig.notices();
    assert_eq!(notices.len(), 65);
    assert!(notices[64].starts_with("further unsupported events"));
}

#[test]
fn no_model_lists_an_encoding_twice() {
    for model in Model::all() {
        let mut encodings: Vec<_> =
            model.events().chain(timed_events(model)).map(|event| event.encoding()).collect();
        encodings.sort_unstable();
        assert!(encodings.is_sorted_by(|a, b| a < b), "{model}");
    }
}

/// The manual's tables: one for each generation, with a column for each model in it.
fn manual_tables() -> String {
    use Model::*;
    let mut text = String::new();
    for models in
        [&[Haswell, Skylake, Icelake, SapphireRapids][..], &[Nehalem], &[Core2], &[Zen2, Zen4]]
    {
        let mut rows = BTreeMap::new();
        for (column, model) in models.iter().enumerate() {
            let timed = timed_events(*model).map(|event| (event, true));
            for (event, is_timed) in model.events().map(|event| (event, false)).chain(timed) {
                let raw = event.encoding();
                let key = (raw & !0xFF00, raw, event.name(), event.description());
                rows.entry(key).or_insert(vec!["-"; models.len()])[column] = match event.class() {
                    _ if is_timed => "timed",
                    Class::Exact => "exact",
                    Class::Modelled => "modelled",
                };
            }
        }
        let names: Vec<_> = models.iter().map(|model| model.name()).collect();
        writeln!(text, "\n## {}\n", names.join(", ")).unwrap();
        writeln!(text, "| raw | name | {} | counts |", names.join(" | ")).unwrap();
        writeln!(text, "|{}", "---|".repeat(3 + models.len())).unwrap();
        for ((_, raw, name, counts), classes) in rows {
            writeln!(text, "| r{raw:04x} | {name} | {} | {counts} |", classes.join(" | ")).unwrap();
        }
    }
    text
}

#[test]
fn the_manual_lists_every_event_with_its_class() {
    const MARKER: &str = "<!-- To update the rest: UPDATE_DOCS=1 cargo test -p vpmu manual -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/events.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, tables) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, [prose, MARKER, &manual_tables()].concat()).unwrap();
    } else {
        assert!(tables == manual_tables(), "docs/events.md is out of date. {MARKER}");
    }
}
