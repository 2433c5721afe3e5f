//! Turning the software CPU's translator on, and the means to check that it changes nothing.

use softcpu::{Cpu, Translation};

/// `off` or `eager` here overrides when code is translated. It is for testing vmm itself.
const OVERRIDE: &str = "VMM_TEST_TRANSLATION";

pub fn enable(cpu: &mut Cpu) {
    let translation = match std::env::var(OVERRIDE).as_deref() {
        Ok("off") => Translation::Off,
        Ok("eager") => Translation::Eager,
        _ => Translation::Hot,
    };
    if let Err(error) = cpu.set_translation(translation) {
        log::warn!(
            "cannot map executable memory ({error}), so the software CPU will be several times \
             slower; counts are the same. Check vm.memfd_noexec, `ulimit -f` and any sandbox"
        );
    }
}
