//! The time from starting the program to its end, for a Linux whose init reboots at once.

use guest_tests::Result;

use crate::measure::{Bench, Target, report};
use crate::workloads::{NOTHING, Place};

pub fn beside_qemu(bench: &Bench) -> Result {
    let vmm = NOTHING.time(bench, Place::Vmm, 1)?.seconds;
    report("vmm", vmm, "s", Target::None);
    let qemu = NOTHING.time(bench, Place::Qemu, 1)?.seconds;
    report("QEMU", qemu, "s", Target::None);
    report("vmm / QEMU", vmm / qemu, "", Target::AtMost(0.5));
    Ok(())
}
