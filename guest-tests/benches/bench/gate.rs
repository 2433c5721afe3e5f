//! `vmm stat` beside Cachegrind. Both model caches and branches.

use std::fs;
use std::path::Path;
use std::process::Command;

use guest_tests::{Program, Result, Vmm, fail, files};

use crate::measure::{Bench, Target, geometric_mean, report, time_alone};
use crate::real::{self, PROGRAMS};
use crate::workloads::KERNEL;

/// xz takes about 60 ms over so much of the perf binary.
const SHORT_INPUT: usize = 600_000;
/// Cachegrind always counts each function, but keeps no calls.
const WAYS: [(&str, &str); 2] = [("totals", ""), ("functions", "--format json")];

pub fn beside_cachegrind(bench: &Bench) -> Result {
    let perf = Program::perf()?;
    let input = files::new_file("input", &fs::read(&perf.0)?[..SHORT_INPUT])?;
    let xz = Program::installed("xz")?.0.display().to_string();
    let short = [&xz, "-3", "-T1", "-c", &input.display().to_string()];
    let host = bench.time(|| {
        let mut command = Command::new(short[0]);
        command.args(&short[1..]);
        Ok(command)
    })?;
    // This fills the boot cache.
    time_alone(stat("", &input, &short)?)?;
    let name = format!("xz, {:.0} ms on the host", 1000.0 * host.seconds);
    compare(bench, &name, &input, &short, Target::AtMost(1.0))?;

    let mut ratios = Vec::new();
    for (name, script) in PROGRAMS {
        Program::installed(name)?;
        let script = format!("PATH=/usr/bin:/bin PERF={perf} && {script}");
        ratios.push(compare(bench, name, &perf.0, &["/bin/sh", "-c", &script], Target::None)?);
    }
    for (way, (name, _)) in WAYS.into_iter().enumerate() {
        let mean = geometric_mean(&Vec::from_iter(ratios.iter().map(|ratios| ratios[way])));
        report(&format!("geometric mean, {name}"), mean, "", Target::AtMost(0.25));
    }
    Ok(())
}

fn stat(options: &str, with: &Path, words: &[&str]) -> Result<Command> {
    let mut vmm = Vmm::linux(KERNEL)?.options("--root /").options(options).file("--with", with);
    vmm.arguments.insert(0, "stat".into());
    let mut command = vmm.options("--").args(words).command()?;
    command.current_dir(real::folder()?);
    Ok(command)
}

/// The ratio for each of [`WAYS`], of whole runs from start to report.
fn compare(
    bench: &Bench,
    name: &str,
    with: &Path,
    words: &[&str],
    target: Target,
) -> Result<Vec<f64>> {
    let theirs = bench.time(|| {
        let mut peer = bench.peer("valgrind")?;
        peer.args(["--tool=cachegrind", "--cache-sim=yes", "--branch-sim=yes"]);
        peer.args(["--trace-children=yes", "--cachegrind-out-file=/dev/null"]);
        peer.args(words).current_dir(real::folder()?);
        Ok(peer)
    })?;
    let ratio = |(way, options)| {
        let ours = bench.time(|| stat(options, with, words))?;
        if ours.output.stdout != theirs.output.stdout {
            return fail(format!("{name} printed something else: {}", ours.output));
        }
        let label =
            format!("{name}, {way}: {:.2} s / Cachegrind {:.2} s", ours.seconds, theirs.seconds);
        report(&label, ours.seconds / theirs.seconds, "", target);
        Ok(ours.seconds / theirs.seconds)
    };
    WAYS.into_iter().map(ratio).collect()
}
