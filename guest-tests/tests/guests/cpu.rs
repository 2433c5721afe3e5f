//! The processor's system behaviour, from bare metal.

use guest_tests::{Engine, Suite, Vmm};

/// Runs each test often enough for the software CPU to translate all its code.
const UNTIL_HOT: &str = "--cpus 2 --append repeat=40";

pub fn register(suite: &mut Suite) {
    suite.bare_metal("cpu", Some("cpu"), "--cpus 4");
    for (name, kernel) in [("cpu", Some("cpu")), ("self_test", None)] {
        suite.test(format!("{name}/soft/translated"), move || {
            Vmm::bare_metal(Engine::Soft, kernel)?.options(UNTIL_HOT).run()?.verdict()
        });
    }
}
