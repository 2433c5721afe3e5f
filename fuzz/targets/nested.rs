//! SVM and VMX, on the hypervisor of softcpu's random-code tests, with control blocks, nested page
//! tables and guest code of the fuzzer's choosing.

#![no_main]

#[allow(dead_code)]
#[path = "../../softcpu/tests/random_code"]
mod random_code {
    pub mod debugger;
    pub mod forms;
    pub mod machine;
    pub mod nested;
    pub mod observer;
    pub mod program;
    pub mod transcript;
}

use arbitrary::Arbitrary;
use fuzz::Number;
use libfuzzer_sys::fuzz_target;
use random_code::nested::{self, Round};
use random_code::{debugger, observer, program};

#[derive(Arbitrary, Debug)]
struct Input {
    is_vmx: bool,
    seed: u8,
    fields: Vec<(u8, Number)>,
    tables: Vec<(u8, Number)>,
    while_running: Vec<(u16, Number)>,
    code: Vec<u8>,
}

fn values<T>(changes: Vec<(T, Number)>) -> Vec<(T, u64)> {
    changes.into_iter().map(|(place, bits)| (place, bits.get())).collect()
}

fn run(Input { is_vmx, seed, fields, tables, while_running, code }: Input) {
    let (fields, tables, while_running) = (values(fields), values(tables), values(while_running));
    let round = Round { seed: seed.into(), fields, tables, while_running, code };
    // The seed chooses the intercepts, and a machine costs more to make than to run.
    let rounds = [0, 1, 2, 3].map(|n| Round { seed: round.seed + (n << 8), ..round.clone() });
    nested::agreed(is_vmx, &rounds);
}

fuzz_target!(|input: Input| run(input));
