//! The speed of the software CPU, with more and more demanded of its PMU.

use guest_tests::Result;

use crate::measure::{Bench, Target, geometric_mean, optional, report};
use crate::workloads::{Place, chosen};

const RECORD: &str = "record -o /tmp/perf.data";

pub fn plain(bench: &Bench) -> Result {
    let mut ratios = Vec::new();
    for work in chosen(bench) {
        let beside = |place| work.compare(bench, [(Place::Vmm, 1), (place, 1)], 1.0);
        beside(Place::Host)?.report(work.name, "host", Target::None);
        if let Some(ratio) = optional(beside(Place::Qemu))? {
            ratio.report(work.name, "QEMU", Target::AtMost(1.0));
            ratios.push(ratio.value());
        }
    }
    if !ratios.is_empty() {
        report("vmm / QEMU, geometric mean", geometric_mean(&ratios), "", Target::AtMost(0.5));
    }
    Ok(())
}

/// Reports each workload's time on one side as a multiple of its time on the other.
fn cost(bench: &Bench, sides: [(Place, u32); 2], other: &str, most: f64) -> Result {
    for work in chosen(bench) {
        work.compare(bench, sides, most)?.report(work.name, other, Target::AtMost(most));
    }
    Ok(())
}

fn cost_of_perf(bench: &Bench, arguments: &'static str, most: f64) -> Result {
    println!("  perf {arguments}");
    cost(bench, [(Place::Perf(arguments), 1), (Place::Vmm, 1)], "plain", most)
}

pub fn under_perf_stat(bench: &Bench) -> Result {
    cost_of_perf(bench, "stat -e instructions,branches,cycles", 1.05)
}

pub fn under_perf_record(bench: &Bench) -> Result {
    cost_of_perf(bench, RECORD, 1.25)
}

pub fn with_a_trace(bench: &Bench) -> Result {
    cost(bench, [(Place::Traced(RECORD), 1), (Place::Perf(RECORD), 1)], "untraced", 1.2)
}

pub fn with_lbr(bench: &Bench) -> Result {
    cost_of_perf(bench, "record -b -o /tmp/perf.data", 3.0)
}

pub fn with_processor_trace(bench: &Bench) -> Result {
    cost_of_perf(bench, "record -e intel_pt//u -o /tmp/perf.data", 2.5)
}

pub fn with_models(bench: &Bench) -> Result {
    cost_of_perf(bench, "stat -e cache-misses,branch-misses", 5.0)
}

pub fn beside_cachegrind(bench: &Bench) -> Result {
    let sides = [(Place::Perf("stat -e instructions:u"), 1), (Place::Cachegrind, 1)];
    for work in chosen(bench).filter(|work| work.mostly_user_mode) {
        work.compare(bench, sides, 1.0)?.report(work.name, "Cachegrind", Target::AtMost(1.0));
    }
    Ok(())
}

pub fn ten_times_the_work(bench: &Bench) -> Result {
    cost(bench, [(Place::Vmm, 10), (Place::Vmm, 1)], "once", 11.0)
}
