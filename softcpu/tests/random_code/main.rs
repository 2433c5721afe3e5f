//! Random bytes run as code, in every mode and ring, over random page and descriptor tables, and
//! with requests answered at random. softcpu must not panic or hang, and must do the same with the
//! translator on and off, and under a debugger.
//!
//! `RANDOM_CODE_FIRST` and `RANDOM_CODE_SEEDS` choose the seeds.

mod damage;
mod debugger;
mod forms;
mod machine;
mod nested;
mod observer;
mod program;
mod regions;
mod system;
mod transcript;

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use fastrand::Rng;
use softcpu::{Crossing, Exit, Translation};
use x86::Sreg;

use crate::debugger::Debugger;
use crate::machine::Mode;
use crate::transcript::{Agreed, Step, Transcript, agreed};

const STARTS: usize = 32;
const RUNS: usize = 24;
/// Far beyond what one seed takes on the busiest host.
const HUNG: Duration = Duration::from_secs(120);

fn seeds() -> std::ops::Range<u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = setting("RANDOM_CODE_FIRST", 0);
    first..first + setting("RANDOM_CODE_SEEDS", 300)
}

fn random_machine(seed: u64) -> Agreed {
    let mut rng = Rng::with_seed(seed);
    let mode = Mode::ALL[seed as usize % Mode::ALL.len()];
    let image = machine::image(mode, &mut rng);
    let starts = [(); STARTS].map(|()| machine::state(mode, &mut rng));
    agreed(seed, &mut Debugger::new(seed), |way, debugger| {
        system::play(&image, &starts, rng.clone(), way, debugger)
    })
}

#[test]
fn random_code_neither_panics_nor_hangs_and_translates_faithfully() {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || seeds().map(random_machine).all(|one| sender.send(one).is_ok()));
    let (mut visited, mut totals) = (HashSet::new(), [0; 4]);
    for seed in seeds() {
        let Agreed { steps, translated } = match receiver.recv_timeout(HUNG) {
            Ok(agreed) => agreed,
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(RecvTimeoutError::Disconnected) => panic!("seed {seed} fails"),
        };
        totals = std::array::from_fn(|way| totals[way] + translated[way]);
        for step in steps.iter().filter(|step| step.exit == Exit::Yield && step.instructions() > 1)
        {
            let ring = step.state.system.segments[Sreg::SS].dpl();
            visited.insert((Mode::of(&step.state), ring));
        }
    }
    if seeds().count() >= 300 {
        assert!(
            totals.iter().all(|&total| total > 10_000),
            "too little was translated: {totals:?}"
        );
        for mode in Mode::ALL {
            for ring in if mode.protected { 0..4 } else { 0..1 } {
                assert!(visited.contains(&(mode, ring)), "nothing ran in ring {ring} of {mode:?}");
            }
        }
    }
}

#[test]
fn a_damaged_state_runs_like_any_other() {
    let mut instructions = 0;
    for seed in seeds().take(120) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mode = Mode::ALL[seed as usize % Mode::ALL.len()];
        let image = machine::image(mode, &mut rng);
        let starts =
            [(); 4 * STARTS].map(|()| damage::damaged(machine::state(mode, &mut rng), &mut rng));
        let [interpreted, translated] = [Translation::Off, Translation::Eager]
            .map(|way| system::play(&image, &starts, rng.clone(), way, &mut Debugger::default()));
        interpreted.assert_same(&translated, "translated");
        instructions += interpreted.steps.iter().map(Step::instructions).sum::<u64>();
    }
    assert!(instructions > 10 * seeds().take(120).count() as u64, "too little ran");
}

#[test]
fn long_programs_do_the_same_when_translated_or_debugged() {
    let (mut instructions, mut stops, mut totals) = (0, [0; 3], [0; 4]);
    for seed in seeds() {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let code = regions::program(&mut rng);
        let image = regions::image(&mut rng);
        let mut debugger = Debugger::new(seed);
        let Agreed { steps, translated } = agreed(seed, &mut debugger, |way, debugger| {
            regions::play(&image, &code, RUNS, rng.clone(), way, debugger)
        });
        stops = std::array::from_fn(|kind| stops[kind] + debugger.stops[kind]);
        totals = std::array::from_fn(|way| totals[way] + translated[way]);
        instructions += steps.iter().map(Step::instructions).sum::<u64>();
    }
    let seeds = seeds().count() as u64;
    assert!(instructions > 10_000 * seeds, "the programs die too soon");
    let enough = totals.iter().all(|&total| total > instructions / 8);
    assert!(seeds < 100 || enough, "{totals:?} of {instructions} were translated");
    assert!(seeds < 100 || stops.iter().all(|&stops| stops > seeds), "too few stops: {stops:?}");
}

#[test]
fn a_run_that_is_taken_back_leaves_no_mark() {
    for seed in seeds().take(100) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (program, image) = (regions::program(&mut rng), regions::image(&mut rng));
        let play = |way, mut debugger| {
            regions::play(&image, &program, RUNS, rng.clone(), way, &mut debugger)
        };
        let plain = play(Translation::Off, Debugger::default());
        for way in [Translation::Off, Translation::Eager] {
            plain.assert_same(&play(way, Debugger::rewinding(seed)), "rewound");
        }
    }
}

#[test]
fn random_control_blocks_and_nested_tables_stay_within_ram() {
    const ROUNDS: usize = 100;
    for is_vmx in [false, true] {
        let (mut reasons, mut checks, mut translated) = (HashSet::new(), HashSet::new(), 0);
        for seed in seeds().take(seeds().count().div_ceil(3)) {
            println!("seed {seed}");
            let mut rng = Rng::with_seed(seed);
            let rounds = [(); ROUNDS].map(|()| nested::Round::random(&mut rng));
            let (crossings, instructions) = nested::agreed(is_vmx, &rounds);
            translated += instructions;
            for crossing in crossings {
                match crossing {
                    Crossing::Exit { reason, .. } => _ = reasons.insert(reason),
                    Crossing::Failure(check) => _ = checks.insert(check),
                    Crossing::Entry { .. } => {}
                }
            }
        }
        println!("{} reasons, {} checks, {translated} translated", reasons.len(), checks.len());
        let is_varied = reasons.len() >= 25 && checks.len() >= 15 && translated > 100_000;
        assert!(is_varied || seeds().count() < 300, "{reasons:?} {checks:?}");
    }
}

/// Returns how many instructions were translated.
fn assert_observed_alike(
    seed: u64,
    play: impl Fn(Translation, &mut Debugger) -> Transcript,
) -> u64 {
    let [(interpreted, seen), others @ ..] = [
        (Translation::Off, Debugger::default()),
        (Translation::Eager, Debugger::default()),
        (Translation::Hot, Debugger::forgetful(seed)),
        (Translation::Eager, Debugger::new(seed)),
    ]
    .map(|(way, debugger)| {
        let mut debugger = debugger.observing();
        (play(way, &mut debugger).without_times(), debugger.observer.unwrap())
    });
    assert_eq!(seen.instructions, interpreted.statistics.interpreted);
    for (other, also_seen) in &others {
        interpreted.assert_same(other, "observed");
        assert_eq!(seen.digest(), also_seen.digest());
    }
    others[0].0.statistics.translated
}

#[test]
fn an_observer_sees_the_same_and_ends_runs_at_the_same_instruction() {
    let mut translated = 0;
    for seed in seeds().take(seeds().count().div_ceil(3)) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (program, image) = (regions::program(&mut rng), regions::image(&mut rng));
        translated += assert_observed_alike(seed, |way, debugger| {
            regions::play(&image, &program, RUNS, rng.clone(), way, debugger)
        });
        let mode = Mode::ALL[seed as usize % Mode::ALL.len()];
        let image = machine::image(mode, &mut rng);
        let starts = [(); STARTS].map(|()| machine::state(mode, &mut rng));
        assert_observed_alike(seed, |way, debugger| {
            system::play(&image, &starts, rng.clone(), way, debugger)
        });
    }
    assert!(translated > 100 * seeds().count() as u64, "only {translated} were translated");
}

/// Each form runs in a loop of several instances, which is translated from its first lap.
#[test]
fn every_form_does_the_same_when_translated() {
    const ADDRESS_SIZE: u8 = 0x67;
    let mut rng = Rng::with_seed(seeds().start);
    let image = regions::image(&mut rng);
    let mut translated = 0;
    for &form in &*forms::ALL {
        println!("{form:?}");
        let instances = [(); 8].map(|()| [vec![ADDRESS_SIZE], forms::instance(form, &mut rng)]);
        let code = regions::Program { bitness: 64, code: instances.concat().concat() };
        let rng = rng.fork();
        let [interpreted, other] = [Translation::Off, Translation::Eager]
            .map(|way| regions::play(&image, &code, 2, rng.clone(), way, &mut Debugger::default()));
        interpreted.assert_same(&other, "translated");
        translated += usize::from(other.statistics.translated > 0);
    }
    assert!(translated > forms::ALL.len() * 9 / 10, "only {translated} forms were translated");
}
