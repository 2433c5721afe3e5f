//! The interpreter against the translator, on the machines of softcpu's random-code tests, with
//! code, registers and tables of the fuzzer's choosing.

#![no_main]

#[allow(dead_code)]
#[path = "../../softcpu/tests/random_code"]
mod random_code {
    pub mod debugger;
    pub mod forms;
    pub mod machine;
    pub mod observer;
    pub mod program;
    pub mod regions;
    pub mod system;
    pub mod transcript;
}

use std::sync::OnceLock;

use arbitrary::{Arbitrary, Unstructured};
use fastrand::Rng;
use fuzz::{Number, Script};
use libfuzzer_sys::fuzz_target;
use random_code::debugger::{self, Debugger};
use random_code::machine::{self, Mode};
use random_code::transcript::{self, Transcript};
use random_code::{forms, observer, program, regions, system};
use softcpu::Translation;

/// Making an image takes longer than running it, so there are few.
static IMAGES: [OnceLock<Vec<u8>>; 256] = [const { OnceLock::new() }; _];
static LOOP_IMAGE: OnceLock<Vec<u8>> = OnceLock::new();

#[derive(Arbitrary, Debug)]
struct Input {
    seed: u16,
    setting: Setting,
    code: Script<Piece>,
}

#[derive(Arbitrary, Debug)]
enum Setting {
    /// A machine in any mode, with some of its registers and memory replaced.
    System { image: u8, registers: Vec<(u8, Number)>, memory: Vec<(u16, u8)> },
    /// A loop of 64-bit or 32-bit code, from which each instruction that faults is struck out.
    Loop,
}

/// Up to seven raw bytes, or the instruction that the tests make from a seed.
#[derive(Debug)]
enum Piece {
    Bytes(Vec<u8>),
    Seeded(u32),
}

impl Arbitrary<'_> for Piece {
    fn arbitrary(input: &mut Unstructured) -> arbitrary::Result<Self> {
        Ok(match usize::from(input.arbitrary::<u8>()? % 32) {
            length @ 1..8 => Self::Bytes(input.bytes(length.min(input.len()))?.into()),
            _ => Self::Seeded(input.arbitrary()?),
        })
    }
}

fn assemble(pieces: &[Piece], bitness: u32) -> Vec<u8> {
    let bytes = pieces.iter().flat_map(|piece| match piece {
        Piece::Bytes(bytes) => bytes.clone(),
        Piece::Seeded(seed) => program::instruction(bitness, &mut Rng::with_seed((*seed).into())),
    });
    bytes.take(regions::CODE_SIZE).collect()
}

/// Compares the interpreter with one other way of running, since each takes milliseconds.
fn compare(seed: u16, play: impl Fn(Translation, &mut Debugger) -> Transcript) {
    if seed % 8 == 3 {
        let [(interpreted, seen), (other, also_seen)] =
            [Translation::Off, Translation::Eager].map(|way| {
                let mut debugger = Debugger::default().observing();
                (play(way, &mut debugger).without_times(), debugger.observer.map(|it| it.digest()))
            });
        assert_eq!(seen, also_seen);
        return interpreted.assert_same(&other, "observed");
    }
    let (way, other) = match seed % 8 {
        0 => ("debugged", play(Translation::Eager, &mut Debugger::new(seed.into()))),
        1 | 2 => ("translated late", play(Translation::Hot, &mut Debugger::default())),
        _ => ("translated", play(Translation::Eager, &mut Debugger::default())),
    };
    play(Translation::Off, &mut Debugger::default()).assert_same(&other, way);
}

fn run(Input { seed, setting, code }: Input) {
    let mut rng = Rng::with_seed(seed.into());
    let Setting::System { image: number, registers, memory } = setting else {
        let image = LOOP_IMAGE.get_or_init(|| regions::image(&mut Rng::with_seed(0)));
        let bitness = if seed >> 8 < 64 { 32 } else { 64 };
        let code = regions::Program { bitness, code: assemble(&code, bitness) };
        compare(seed, |way, debugger| regions::play(image, &code, 2, rng.clone(), way, debugger));
        return;
    };
    let mode = Mode::ALL[usize::from(number) % Mode::ALL.len()];
    let make = || machine::image(mode, &mut Rng::with_seed(number.into()));
    let mut image = IMAGES[usize::from(number)].get_or_init(make).clone();
    let mut starts = [(); 2].map(|()| machine::state(mode, &mut rng));
    let (entry, code) = (starts[0].rip, assemble(&code, mode.bitness));
    image[entry as usize..][..code.len()].copy_from_slice(&code);
    memory.into_iter().for_each(|(at, byte)| image[usize::from(at)] = byte);
    for start in &mut starts {
        start.rip = entry;
        for &(number, value) in &registers {
            start.gpr[usize::from(number % 16)] = value.get();
        }
    }
    compare(seed, |way, debugger| system::play(&image, &starts, rng.clone(), way, debugger));
}

fuzz_target!(|input: Input| run(input));
