//! The built-in self-test, on each engine, model and width.

use guest_tests::{Engine, MODELS, Result, Suite, Vmm};

use crate::cpu::UNTIL_HOT;

pub fn register(suite: &mut Suite) {
    suite.test("self_test/runs_with_no_arguments", runs_with_no_arguments);
    suite.test("self_test/refuses_an_unknown_test", refuses_an_unknown_test);
    suite.test("self_test/soft/with_tolerances", || {
        Vmm::new(Engine::Soft).options("--append inexact").run()?.verdict()
    });
    suite.test("self_test/soft/translated", || {
        Vmm::new(Engine::Soft).options("--cpus 2").options(UNTIL_HOT).run()?.verdict()
    });
    suite.bare_metal("self_test", None, "--cpus 2");

    let models = MODELS.map(|model| format!("--cpu {model}"));
    let shapes = [
        "width=16",
        "width=20",
        "width=31",
        "width=32",
        "width=33",
        "counters=2",
        "counters=8",
        "full-width-writes=off",
        "skid=3",
        "skid=0..5000",
        "width=16,skid=100001",
    ];
    for options in models.into_iter().chain(shapes.map(|shape| format!("--pmu {shape}"))) {
        for engine in Engine::BOTH {
            let vmm = Vmm::new(engine).options(&options);
            let variant = options.split(' ').next_back().unwrap_or_default();
            suite.test(format!("self_test/{engine}/{variant}"), move || vmm.run()?.verdict());
        }
    }
}

fn runs_with_no_arguments() -> Result {
    let output = Vmm::default().run()?;
    let report = output.stdout();
    assert!(
        report.lines().any(|row| row.split_whitespace().eq(["expected", "counted"])),
        "{output}"
    );
    output.verdict()
}

fn refuses_an_unknown_test() -> Result {
    let output = Vmm::new(Engine::Soft).options("--append countng").run()?.expect_status(2)?;
    assert!(output.stdout().contains("no test named countng"), "{output}");
    Ok(())
}
