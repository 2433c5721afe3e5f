//! Turning the software CPU's translator on, and the means to check that it changes nothing.

use std::hash::{DefaultHasher, Hash, Hasher};

use softcpu::{Cpu, Translation};
use vm_memory::{Address, Bytes, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::Soft;
use crate::host;

/// For testing vmm itself: `off`, `hot` or `eager` says when code is translated, and asks for a
/// digest of the machine at its end.
const OVERRIDE: &str = "VMM_TEST_TRANSLATION";

fn overridden() -> Option<Translation> {
    match std::env::var(OVERRIDE).ok()?.as_str() {
        "off" => Some(Translation::Off),
        "hot" => Some(Translation::Hot),
        "eager" => Some(Translation::Eager),
        _ => None,
    }
}

pub fn enable(cpu: &mut Cpu) {
    if let Err(error) = cpu.set_translation(overridden().unwrap_or(Translation::Hot)) {
        log::warn!(
            "cannot map executable memory ({error}), so the software CPU will be several times \
             slower; counts are the same. Check vm.memfd_noexec, `ulimit -f`, `ulimit -v` and any sandbox"
        );
    }
}

impl Soft {
    /// Prints the digest, if a test has asked for it.
    pub fn tell_digest(&self, memory: &GuestMemoryMmap, cpus: usize) {
        if overridden().is_none() {
            return;
        }
        let (mut registers, mut ram) = (DefaultHasher::new(), DefaultHasher::new());
        (0..cpus).for_each(|number| format!("{:?}", self.state(number)).hash(&mut registers));
        let mut page = [0; 4096];
        for region in memory.iter() {
            for offset in (0..region.len()).step_by(page.len()) {
                let address = region.start_addr().unchecked_add(offset);
                memory.read_slice(&mut page, address).expect("RAM is whole pages");
                ram.write(&page);
            }
        }
        host::tell(&format!(
            "digest: clock {}, instructions {}, registers {:x}, memory {:x}",
            self.now,
            self.instructions,
            registers.finish(),
            ram.finish()
        ));
    }
}
