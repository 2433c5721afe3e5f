//! The time from starting the program to its end, for a Linux whose init reboots at once.

use guest_tests::Result;

use crate::measure::{Bench, Target, time_together};
use crate::turns::Job;
use crate::workloads::{NOTHING, Place};

pub fn beside_qemu(bench: &Bench) -> Result {
    let job = |place| NOTHING.command(bench, place, 1).map(|command| Job(command, 1.0));
    let round = || Ok(time_together([job(Place::Vmm)?, job(Place::Qemu)?])?.map(|run| run.seconds));
    bench.compare(round)?.report("vmm", "QEMU", Target::AtMost(0.5));
    Ok(())
}
