//! The interpreter against the translator, on the machines of softcpu's random-code tests, with
//! code, registers and tables of the fuzzer's choosing.

#![no_main]

#[allow(dead_code)]
#[path = "../../softcpu/tests/random_code"]
mod random_code {
    pub mod debugger;
    pub mod machine;
    pub mod program;
    pub mod regions;
    pub mod system;
    pub mod transcript;
}

use std::sync::OnceLock;

use arbitrary::Arbitrary;
use fastrand::Rng;
use fuzz::Number;
use libfuzzer_sys::fuzz_target;
use random_code::debugger::{self, Debugger};
use random_code::machine::{self, Mode};
use random_code::transcript::{self, Transcript};
use random_code::{program, regions, system};
use softcpu::Translation;

/// Making an image takes longer than running it, so there are few.
static IMAGES: [OnceLock<Vec<u8>>; 256] = [const { OnceLock::new() }; _];
static LOOP_IMAGE: OnceLock<Vec<u8>> = OnceLock::new();

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    seed: u16,
    setting: Setting,
    code: Vec<Piece<'a>>,
}

#[derive(Arbitrary, Debug)]
enum Setting {
    /// A machine in any mode, with some of its registers and memory replaced.
    System { image: u8, registers: Vec<(u8, Number)>, memory: Vec<(u16, u8)> },
    /// A loop in 64-bit mode, from which each instruction that faults is struck out.
    Loop,
}

#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    Bytes(&'a [u8]),
    /// The instruction that the tests make from a seed.
    Seeded(u16),
}

fn assemble(pieces: &[Piece], bitness: u32) -> Vec<u8> {
    let mut code = Vec::new();
    for piece in pieces {
        match *piece {
            Piece::Bytes(bytes) => code.extend(bytes),
            Piece::Seeded(seed) => {
                code.extend(program::instruction(bitness, &mut Rng::with_seed(seed.into())));
            }
        }
    }
    code.truncate(regions::CODE_SIZE);
    code
}

/// Compares the interpreter with one other way of running, since each takes milliseconds.
fn compare(seed: u16, play: impl Fn(Translation, &mut Debugger) -> Transcript) {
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
        let code = assemble(&code, 64);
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
