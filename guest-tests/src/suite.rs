//! The list of tests, and running it as `cargo test` expects.

use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Check, Engine, Result, Setup, Stop, Vmm, bare, files, linux};

pub struct Suite {
    arguments: Arguments,
    trials: Vec<Trial>,
    /// Trials that only look up the result of another's boot. They go last, so that no worker
    /// thread sits waiting for that boot.
    followers: Vec<Trial>,
}

impl Suite {
    /// Runs those of the tests that `register` adds which the command line selects.
    pub fn main(register: impl FnOnce(&mut Self)) -> ExitCode {
        let arguments = Arguments::from_args();
        let mut suite = Self { arguments, trials: Vec::new(), followers: Vec::new() };
        register(&mut suite);
        suite.trials.append(&mut suite.followers);
        let conclusion = libtest_mimic::run(&suite.arguments, suite.trials);
        files::remove_scratch();
        conclusion.exit_code()
    }

    pub fn test(
        &mut self,
        name: impl Into<String>,
        body: impl FnOnce() -> Result + Send + 'static,
    ) {
        self.trials.push(trial(name.into(), body));
    }

    /// Adds each check as the test `NAME/CHECK`. Those that are selected share a boot.
    pub fn boot(&mut self, name: &str, setup: Setup, checks: Vec<Check>) {
        let test_name = |check: &Check| format!("{name}/{}", check.name);
        let is_selected =
            |check: &Check| !self.arguments.is_filtered_out(&trial(test_name(check), || Ok(())));
        let checks: Vec<_> = checks.into_iter().filter(is_selected).collect();
        let names: Vec<_> = checks.iter().map(test_name).collect();
        let results = Arc::new(LazyLock::new(move || linux::run_checks(&setup, &checks)));
        for (index, name) in names.into_iter().enumerate() {
            let results = Arc::clone(&results);
            let list = if index == 0 { &mut self.trials } else { &mut self.followers };
            list.push(trial(name, move || results[index].clone()));
        }
    }

    /// Adds each test of a bare-metal kernel as `NAME/ENGINE/GROUP/TEST`, on both engines.
    /// `kernel` is as for [`Vmm::bare_metal`].
    pub fn bare_metal(&mut self, name: &str, kernel: Option<&'static str>, options: &str) {
        self.bare_metal_if(name, kernel, options, |_, _| Ok(()));
    }

    /// Like [`Self::bare_metal`], where `require` may skip a test.
    pub fn bare_metal_if(
        &mut self,
        name: &str,
        kernel: Option<&'static str>,
        options: &str,
        require: fn(Engine, &str) -> Result,
    ) {
        let tests = match bare::list(kernel) {
            Ok(tests) => tests,
            Err(stop) => return self.test(name, || Err(stop)),
        };
        for engine in Engine::BOTH {
            for test in &tests {
                let options = format!("{options} --append {test}");
                let required = require(engine, test);
                self.test(format!("{name}/{engine}/{test}"), move || {
                    required?;
                    Vmm::bare_metal(engine, kernel)?.options(&options).run()?.verdict()
                });
            }
        }
    }
}

fn trial(name: String, body: impl FnOnce() -> Result + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match body() {
        Ok(()) => Ok(Completion::Completed),
        Err(Stop::Skipped(reason)) => Ok(Completion::ignored_with(reason)),
        Err(Stop::Failed(message)) => Err(message.into()),
    })
}
