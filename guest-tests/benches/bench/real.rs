//! The programs that people test, and code that is hard to emulate, each beside the host.

use std::path::PathBuf;
use std::process::Command;

use guest_tests::{Program, Result, Vmm, fail, files};

use crate::measure::{Bench, Ratio, Target, geometric_mean, report, time_together};
use crate::turns::Job;
use crate::workloads::KERNEL;

const COUNTING: &str = "stat -e instructions";

/// A tool of the host's, and a shell command that runs it in `guest-tests/benches/real`. `$PERF` is
/// a large binary. Each runs on one thread, as all the guest's CPUs would. Those that size their
/// heaps by the machine's memory are told a size, so that both sides do the same work.
pub const PROGRAMS: [(&str, &str); 6] = [
    ("python3", "python3 words.py"),
    ("sqlite3", "sqlite3 :memory: '.read table.sql'"),
    (
        "g++",
        "g++ --param ggc-min-expand=100 --param ggc-min-heapsize=131072 -O1 -S match.cc -o - | cksum",
    ),
    ("xz", "xz -3 -T1 <$PERF | cksum"),
    ("zstd", "zstd -12 --single-thread <$PERF | cksum"),
    ("node", "node --single-threaded --max-semi-space-size=16 --max-old-space-size=2048 tree.js"),
];

pub fn folder() -> Result<PathBuf> {
    files::once("real", || files::stage(&files::in_repository("guest-tests/benches/real")))
}

fn in_folder(script: &str) -> Result<String> {
    let (folder, perf) = (files::shell_word(folder()?), Program::perf()?);
    Ok(format!("cd {folder} && PATH=/usr/bin:/bin PERF={perf} && {script}"))
}

/// vmm on the host's root, running a script under perf with these arguments. The script may need a
/// program of ours.
pub fn in_guest(arguments: &str, script: &str, program: Option<&Program>) -> Result<Command> {
    let vmm = Vmm::linux(KERNEL)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let vmm = program.into_iter().fold(vmm, |vmm, program| vmm.file("--with", &program.0));
    let vmm = vmm.file("--with", folder()?);
    let vmm = vmm.options("--root / --boot-cache off").file("--", Program::perf()?.0);
    vmm.options(arguments).args(["/bin/sh", "-c", &in_folder(script)?]).command()
}

fn on_host(script: &str) -> Result<Command> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &in_folder(script)?]);
    Ok(shell)
}

/// The times of a script in the guest and on the host, each less that of an empty one.
fn beside_the_host(
    bench: &Bench,
    arguments: &str,
    script: &str,
    program: Option<&Program>,
) -> Result<Ratio> {
    bench.compare(|| {
        let [work, boot] = [script, "true"].map(|script| in_guest(arguments, script, program));
        guest_and_host_seconds(script, [work?, boot?], [on_host(script)?, on_host("true")?])
    })
}

/// Each side has the work, and then a run with none, whose time is taken off. Both sides must
/// print the same.
pub fn guest_and_host_seconds(
    name: &str,
    [guest, boot]: [Command; 2],
    [host, start]: [Command; 2],
) -> Result<[f64; 2]> {
    let jobs = [guest, boot, host, start].map(|one| Job(one, 1.0));
    let [guest, boot, host, start] = time_together(jobs)?;
    if guest.output.stdout() != host.output.stdout() {
        return fail(format!("{name} did not print {}{}", host.output.stdout(), guest.output));
    }
    Ok([guest.seconds - boot.seconds, host.seconds - start.seconds])
}

pub fn programs(bench: &Bench) -> Result {
    under_perf(bench, COUNTING, Target::AtMost(4.0), 2.5)
}

pub fn with_the_timing_model(bench: &Bench) -> Result {
    under_perf(bench, "stat -e cycles,cache-misses,branch-misses", Target::None, 10.0)
}

fn under_perf(bench: &Bench, arguments: &str, for_each: Target, mean: f64) -> Result {
    println!("  perf {arguments}");
    let mut ratios = Vec::new();
    for (name, script) in PROGRAMS {
        Program::installed(name)?;
        let ratio = beside_the_host(bench, arguments, script, None)?;
        ratio.report(name, "host", for_each);
        ratios.push(ratio.value());
    }
    report("geometric mean", geometric_mean(&ratios), "", Target::AtMost(mean));
    Ok(())
}

pub fn cliffs(bench: &Bench) -> Result {
    const RARE: &str = "record -o /tmp/perf.data -e r01c7:u -c 10";
    for (name, flags, arguments, work) in [
        ("x87", "", COUNTING, "x87 200000"),
        ("SSE with exceptions unmasked", "", COUNTING, "unmasked 500000"),
        ("RSQRTPS", "", COUNTING, "rsqrt 2000000"),
        ("8 MiB of hot code", "", COUNTING, "large 3000"),
        ("32-bit code", "-m32 -msse2", COUNTING, "integers 600000"),
        ("armed debug registers", "", COUNTING, "armed 600000"),
        ("a rare event with a period of 10", "", RARE, "integers 600000"),
    ] {
        let program = Program::build("cliffs.c", &format!("{flags} -lm"))?;
        let ratio =
            beside_the_host(bench, arguments, &format!("{program} {work}"), Some(&program))?;
        ratio.report(name, "host", Target::AtMost(10.0));
    }
    Ok(())
}
