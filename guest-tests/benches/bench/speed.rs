//! The speed of the software CPU, with more and more demanded of its PMU.

use guest_tests::Result;

use crate::measure::{Bench, Target, geometric_mean, optional, report};
use crate::workloads::{Place, chosen};

const RECORD: &str = "record -o /tmp/perf.data";

pub fn plain(bench: &Bench) -> Result {
    let mut ratios = Vec::new();
    for work in chosen(bench) {
        let (vmm, host) =
            (work.seconds(bench, Place::Vmm, 1)?, work.seconds(bench, Place::Host, 1)?);
        let label = format!("{}: vmm {vmm:.2} s / host {host:.2} s", work.name);
        report(&label, vmm / host, "", Target::None);
        if let Some(qemu) = optional(work.seconds(bench, Place::Qemu, 1))? {
            let label = format!("{}: vmm {vmm:.2} s / QEMU {qemu:.2} s", work.name);
            report(&label, vmm / qemu, "", Target::AtMost(1.0));
            ratios.push(vmm / qemu);
        }
    }
    if !ratios.is_empty() {
        report("vmm / QEMU, geometric mean", geometric_mean(&ratios), "", Target::AtMost(0.5));
    }
    Ok(())
}

/// Reports each workload's time under perf as a multiple of its plain time.
fn cost_of(bench: &Bench, perf_arguments: &'static str, most: f64) -> Result {
    println!("  perf {perf_arguments}");
    for work in chosen(bench) {
        let plain = work.seconds(bench, Place::Vmm, 1)?;
        let watched = work.seconds(bench, Place::Perf(perf_arguments), 1)?;
        let label = format!("{}: {watched:.2} s / plain {plain:.2} s", work.name);
        report(&label, watched / plain, "", Target::AtMost(most));
    }
    Ok(())
}

pub fn under_perf_stat(bench: &Bench) -> Result {
    cost_of(bench, "stat -e instructions,branches,cycles", 1.05)
}

pub fn under_perf_record(bench: &Bench) -> Result {
    cost_of(bench, RECORD, 1.25)
}

pub fn with_a_trace(bench: &Bench) -> Result {
    for work in chosen(bench) {
        let untraced = work.seconds(bench, Place::Perf(RECORD), 1)?;
        let traced = work.seconds(bench, Place::Traced(RECORD), 1)?;
        let label = format!("{}: {traced:.2} s / untraced {untraced:.2} s", work.name);
        report(&label, traced / untraced, "", Target::AtMost(1.2));
    }
    Ok(())
}

pub fn with_lbr(bench: &Bench) -> Result {
    cost_of(bench, "record -b -o /tmp/perf.data", 3.0)
}

pub fn with_models(bench: &Bench) -> Result {
    cost_of(bench, "stat -e cache-misses,branch-misses", 5.0)
}

pub fn beside_cachegrind(bench: &Bench) -> Result {
    for work in chosen(bench).filter(|work| work.mostly_user_mode) {
        let cachegrind = work.seconds(bench, Place::Cachegrind, 1)?;
        let vmm = work.seconds(bench, Place::Perf("stat -e instructions:u"), 1)?;
        let label = format!("{}: vmm {vmm:.2} s / Cachegrind {cachegrind:.2} s", work.name);
        report(&label, vmm / cachegrind, "", Target::AtMost(1.0));
    }
    Ok(())
}

pub fn ten_times_the_work(bench: &Bench) -> Result {
    for work in chosen(bench) {
        let (one, ten) =
            (work.seconds(bench, Place::Vmm, 1)?, work.seconds(bench, Place::Vmm, 10)?);
        let label = format!("{}: {ten:.2} s / {one:.2} s", work.name);
        report(&label, ten / one, "", Target::AtMost(11.0));
    }
    Ok(())
}
