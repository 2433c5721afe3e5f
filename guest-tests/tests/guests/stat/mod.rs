//! `vmm stat`. Most of these count `gated.c`, whose text gives the expected values.

mod baselines;
mod counts;
mod hermetic;
mod recipes;
mod reports;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use guest_tests::{Kernel, Output, Program, Result, Suite, Vmm, fail, files, run};
use serde_json::Value;

const LAPS: u64 = 1_000_000;
/// The instructions of one call of `work`, and of all that it leads to.
const WORK: u64 = 2 + 3 * LAPS + 1;

pub fn register(suite: &mut Suite) {
    type Test = (&'static str, fn() -> Result);
    let groups: [&[Test]; _] =
        [baselines::TESTS, counts::TESTS, hermetic::TESTS, recipes::TESTS, reports::TESTS];
    for &(name, test) in groups.concat().iter() {
        suite.test(format!("stat/{name}"), test);
    }
}

macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        pub const TESTS: &[(&str, fn() -> Result)] = &[$((stringify!($test), $test)),+];
    };
}
use tests;

/// A folder that holds a program as `bench`.
struct Checkout(PathBuf);

impl Checkout {
    fn new() -> Result<Self> {
        Self::at("checkout")
    }

    fn at(path: &str) -> Result<Self> {
        let checkout = Self(files::new_folder()?.join(path));
        fs::create_dir_all(&checkout.0)?;
        fs::set_permissions(&checkout.0, fs::Permissions::from_mode(0o777))?;
        checkout.build(LAPS)?;
        Ok(checkout)
    }

    fn build(&self, laps: u64) -> Result {
        self.install(&Program::build("gated.c", &format!("-O2 -pthread -DLAPS={laps}"))?)
    }

    fn install(&self, program: &Program) -> Result {
        Ok(fs::copy(&program.0, self.0.join("bench")).map(drop)?)
    }

    /// `vmm stat` with these words, which spaces separate.
    fn command(&self, words: &str) -> Result<Command> {
        let mut vmm = Vmm::linux(Kernel::V6_12)?.options(words);
        vmm.arguments.insert(0, "stat".into());
        let mut command = vmm.command()?;
        command.current_dir(&self.0);
        Ok(command)
    }

    fn stat(&self, words: &str) -> Result<Output> {
        run(&mut self.command(words)?)
    }

    /// The report of a run that must succeed.
    fn json(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_slice(
            &self.stat(&format!("--format json {words}"))?.success()?.stderr,
        )?)
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.0.join(file))?)
    }
}

fn number(value: &Value) -> Result<u64> {
    value.as_u64().map_or_else(|| fail(format!("{value} is no count")), Ok)
}

fn total(report: &Value, event: &str, mode: &str) -> Result<u64> {
    number(&report["events"][event][mode])
}

fn functions(report: &Value) -> &[Value] {
    report["functions"].as_array().expect("it has functions")
}

fn count_of(report: &Value, function: &str, event: &str) -> Result<u64> {
    match functions(report).iter().find(|it| it["name"] == function) {
        Some(function) => number(&function["counts"][event]),
        None => fail(format!("there is no {function} in {report}")),
    }
}
