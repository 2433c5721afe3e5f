//! Starting a command from the boot cache, beside a boot.

use std::fs;
use std::process::Stdio;

use guest_tests::{Program, Result, Vmm, fail, files};

use crate::measure::{Bench, Target, report, time_alone};
use crate::workloads::KERNEL;

const MIB: f64 = (1 << 20) as f64;

pub fn warm_beside_cold(bench: &Bench) -> Result {
    let cache = files::new_folder()?;
    let vmm = Vmm::linux(KERNEL)?.env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let perf = Program::perf()?.0;
    let command = |name: &str, vmm: Vmm| match name {
        "true" => vmm.options("-- true"),
        _ => vmm.file("--", &perf).options("stat true"),
    };
    for (name, most) in [("true", 0.15), ("perf stat true", 0.3)] {
        let warm = command(name, vmm.clone().file("--boot-cache", &cache));
        let cold = command(name, vmm.clone().options("--boot-cache off"));
        warm.run()?.success()?;
        let round =
            || Ok([time_alone(warm.command()?)?.seconds, time_alone(cold.command()?)?.seconds]);
        bench.compare(round)?.report(&format!("{name}, warm"), "cold", Target::AtMost(most));
        let target = if name == "true" { Target::AtMost(60.0) } else { Target::None };
        report(&format!("{name}, warm: peak resident"), peak_mib(&warm)?, "MiB", target);
    }
    for entry in fs::read_dir(cache)? {
        report("an entry", entry?.metadata()?.len() as f64 / MIB, "MiB", Target::AtMost(100.0));
    }
    Ok(())
}

/// With the guest's RAM, and the pages of the entry that other runs would share.
fn peak_mib(vmm: &Vmm) -> Result<f64> {
    let mut command = vmm.command()?;
    let pid =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.id();
    let mut status = 0;
    // SAFETY: `rusage` is plain data, and both pointers are to live values.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        usage
    };
    if status == 0 { Ok(usage.ru_maxrss as f64 / 1024.0) } else { fail("vmm has failed") }
}
