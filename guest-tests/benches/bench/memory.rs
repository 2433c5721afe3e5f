//! What vmm keeps resident besides the guest's own RAM.

use std::fs;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use guest_tests::{Result, fail};

use crate::measure::{Bench, Target, report};
use crate::real;
use crate::workloads::{GUEST_MIB, NOTHING, Place, chosen};

const LIMIT_MIB: f64 = 250.0;
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);

pub fn beyond_guest_ram(bench: &Bench) -> Result {
    let workloads = chosen(bench).flat_map(|work| [(work, 1), (work, 10)]);
    for (work, scale) in [(NOTHING, 1)].into_iter().chain(workloads) {
        let peak = peak_mib(work.command(bench, Place::Vmm, scale)?)?;
        report(
            &format!("peak, for {} x {scale}", work.name),
            peak,
            "MiB",
            Target::AtMost(LIMIT_MIB),
        );
    }
    for (name, script) in real::PROGRAMS {
        let peak = peak_mib(real::in_guest("stat -o /dev/null", script, None)?)?;
        report(&format!("peak, for {name}"), peak, "MiB", Target::AtMost(LIMIT_MIB));
    }
    Ok(())
}

fn peak_mib(mut vmm: Command) -> Result<f64> {
    let mut child = vmm.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    let mut peak = None;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // The file goes away, or is empty, while the process ends.
        let smaps = fs::read_to_string(format!("/proc/{}/smaps", child.id())).unwrap_or_default();
        peak = peak.max(kib_beyond_guest_ram(&smaps));
        thread::sleep(SAMPLE_PERIOD);
    };
    match peak {
        _ if !status.success() => fail(format!("vmm ended with {status}")),
        Some(kib) => Ok(kib as f64 / 1024.0),
        None => fail(format!("vmm has no mapping of exactly {GUEST_MIB} MiB")),
    }
}

/// The proportional set size of all mappings but the one that is as large as the guest's RAM.
fn kib_beyond_guest_ram(smaps: &str) -> Option<u64> {
    let field = |name: &'static str| {
        let values = smaps.lines().filter_map(move |line| line.strip_prefix(name));
        values.filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok())
    };
    let mappings = || field("Size:").zip(field("Pss:"));
    let ram = mappings().filter(|&(size, _)| size == GUEST_MIB << 10).map(|(_, pss)| pss).max()?;
    Some(mappings().map(|(_, pss)| pss).sum::<u64>() - ram)
}
