//! What command mode adds to a boot, and how fast bytes cross into and out of the guest.

use std::fs;

use guest_tests::{Program, Result, Vmm, files};

use crate::measure::{Bench, Target, report, time_together};
use crate::turns::Job;
use crate::workloads::{KERNEL, NOTHING, Place};

/// The copy must outlast the variation of the boot, which is subtracted.
const MEGABYTES: usize = 1000;

pub fn start_up(bench: &Bench) -> Result {
    let vmm = Vmm::linux(KERNEL)?.options("--boot-cache off");
    let with_perf = vmm.clone().env("LD_LIBRARY_PATH", files::tool_libraries()?);
    for (name, vmm) in [
        ("true", vmm.clone().options("-- true")),
        ("sh and the basic tools", vmm.clone().options("-- sh -c :")),
        ("perf copied in", with_perf.file("--with", Program::perf()?.0).options("-- true")),
        ("--root /", vmm.options("--root / -- true")),
    ] {
        let round = || {
            let commands = [vmm.command()?, NOTHING.command(bench, Place::Vmm, 1)?];
            Ok(time_together(commands.map(|command| Job(command, 1.0)))?.map(|run| run.seconds))
        };
        bench.compare(round)?.report(name, "bare boot", Target::AtMost(1.25));
    }
    Ok(())
}

pub fn throughput(bench: &Bench) -> Result {
    let folder = files::new_folder()?;
    fs::write(folder.join("data"), vec![1; MEGABYTES * 1_000_000])?;
    // vmm runs under a host shell, which does the redirection.
    let time = |options: &str, operands: &str, redirection: &str, megabytes: usize| {
        let script = format!(
            "\"$@\" {options} -- dd bs=1000000 iflag=fullblock count={megabytes} {operands} {redirection}"
        );
        let vmm = Vmm::linux(KERNEL)?;
        let command = || {
            let mut shell = Program::installed("sh")?.command();
            shell.args(["-c", &script, "sh"]).arg(files::vmm()?).args(&vmm.arguments);
            shell.current_dir(&folder);
            Ok(shell)
        };
        bench.time(command).map(|timed| timed.seconds)
    };
    for (name, options, operands, redirection) in [
        ("standard input", "", "of=/dev/null", "<data"),
        ("standard output", "", "if=/dev/zero", "| wc -c"),
        ("virtio-fs, reading", "--share .", "if=data of=/dev/null", ""),
        ("virtio-fs, writing", "--share .", "if=/dev/zero of=copy", ""),
    ] {
        let [all, none] = [MEGABYTES, 0].map(|size| time(options, operands, redirection, size));
        report(name, MEGABYTES as f64 / (all? - none?), "MB/s", Target::None);
    }
    Ok(())
}
