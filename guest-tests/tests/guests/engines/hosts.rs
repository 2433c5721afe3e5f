//! The default engine on each KVM that `scripts/nested` offers.

use std::sync::Arc;

use guest_tests::{Engine, checks, files, skip_for_hardware, statistic};
use guest_tests::{Guest, Kernel, Launcher, Output, Program, Result, Setup, Suite, Vmm};

use super::choice::word_after;
use super::nested::{Nested, it_boots_and_ends_on_kvm, long_tests_are_wanted};

/// A name, and options for `scripts/nested`.
type Host = (&'static str, &'static [&'static str]);

const AMD: Host = ("amd-6.12", &[]);
const AMD_LATEST: Host = ("amd-latest", &["--kernel", "latest"]);
const INTEL: Host = ("intel-6.12", &["--kvm", "intel"]);
const INTEL_LATEST: Host = ("intel-latest", &["--kvm", "intel", "--kernel", "latest"]);

/// Runs `"$@"` on a host that is not the easy case: without this timer, the KVM of Linux 6.12 would
/// pass TSC deadlines on.
const WITH_PREEMPTION_TIMER: &str = r#"
    ! grep -s N /sys/module/kvm_intel/parameters/preemption_timer >&2 && "$@""#;

pub fn register(suite: &mut Suite) {
    let all = long_tests_are_wanted();
    for (host, in_ci) in [(AMD_LATEST, true), (INTEL, false), (INTEL_LATEST, false)] {
        if in_ci || all {
            let launcher: Option<Arc<dyn Launcher>> = Some(Arc::new(nested(host)));
            let setup = Setup { launcher, ..Setup::soft(Kernel::V6_12) };
            let checks = checks![
                auto_picks_kvm_and_linux_sleeps,
                a_loop_is_exact,
                precise_samples_come_each_period,
                it_boots_and_ends_on_kvm,
            ];
            suite.boot(
                &format!("hosts/{}", host.0),
                setup.options("--engine auto --stats"),
                checks,
            );
        }
    }
    for (host, in_ci) in [(AMD, false), (INTEL, true), (AMD_LATEST, false), (INTEL_LATEST, false)] {
        if in_ci || all {
            suite.test(format!("hosts/{}/engines", host.0), move || {
                bare_metal(host, Some("engines"), Vmm::default())
            });
        }
    }
    if all {
        suite.test(format!("hosts/{}/linux_without_acpi", INTEL.0), linux_without_acpi);
        for (name, kernel) in [("self_test", None), ("records", Some("records"))] {
            suite.test(format!("hosts/{}/{name}", INTEL.0), move || {
                bare_metal(INTEL, kernel, Vmm::default())
            });
        }
        suite.test(format!("hosts/{}/cpu", INTEL.0), cpu_tests_on_bochs);
        suite.test(format!("hosts/{}/{NOT_ON_BOCHS}", INTEL.0), || {
            skip_for_hardware("Bochs drops a waiting debug trap at INT n")
        });
        suite.test(format!("hosts/{}/forced_moves", INTEL.0), || {
            let vmm = Vmm::default().args(["--append", "moves processors"]);
            bare_metal(INTEL, Some("engines"), vmm.env("VMM_FORCE_MOVES", "1000000,1"))
        });
    }
}

fn nested((_, options): Host) -> Nested {
    Nested { options, wrapper: WITH_PREEMPTION_TIMER }
}

fn assert_on_kvm(output: &Output) {
    assert_eq!(word_after(&output.stderr(), "engine").as_deref(), Some("kvm"), "{output}");
}

const NOT_ON_BOCHS: &str = "shadow/a_watchpoint_follows_a_software_interrupt";

fn cpu_tests_on_bochs() -> Result {
    let list = Vmm::bare_metal(Engine::Soft, Some("cpu"))?.options("--append list").run()?.stdout();
    // Whole groups go by their names, which keeps the command line short.
    let mut names: Vec<&str> = list
        .lines()
        .filter(|&name| name != NOT_ON_BOCHS)
        .map(|name| match name.split_once('/') {
            Some((group, _)) if !NOT_ON_BOCHS.starts_with(group) => group,
            _ => name,
        })
        .collect();
    names.dedup();
    bare_metal(INTEL, Some("cpu"), Vmm::default().args(["--append", &names.join(" ")]))
}

fn bare_metal(host: Host, kernel: Option<&str>, vmm: Vmm) -> Result {
    let mut vmm = vmm.options("--cpus 2 --stats");
    if let Some(kernel) = kernel {
        vmm = vmm.file("--kernel", files::bare_kernel(kernel)?);
    }
    let output = nested(host).launch(&vmm)?;
    output.verdict()?;
    assert_on_kvm(&output);
    Ok(())
}

fn auto_picks_kvm_and_linux_sleeps(guest: &mut Guest) -> Result {
    guest.run("sleep 0.1")?;
    assert!(statistic(&guest.vmm_stderr, "seconds on KVM")? > 0.1, "{}", guest.vmm_stderr);
    Ok(())
}

const LAPS: u64 = 1_000_000;
const INSTRUCTIONS: u64 = 6 * LAPS + 4;

fn a_loop_is_exact(guest: &mut Guest) -> Result {
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let stat = guest.run(format!("perf stat -x, -e instructions:u,branches:u {program}"))?;
    assert_eq!(
        [stat.count("instructions:u")?, stat.count("branches:u")?],
        [INSTRUCTIONS, 3 * LAPS + 1]
    );
    Ok(())
}

fn precise_samples_come_each_period(guest: &mut Guest) -> Result {
    const PERIOD: u64 = 100_003;
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let samples = guest.run(format!(
        "perf record -BNq --no-bpf-event -o data -e instructions:upp -c {PERIOD} {program} &&
         perf script -i data -F ip"
    ))?;
    assert_eq!(samples.stdout().lines().count() as u64, INSTRUCTIONS / PERIOD);
    Ok(())
}

/// With no TSC deadlines either, it has to start on the 8254.
fn linux_without_acpi() -> Result {
    let vmm = Vmm::default()
        .file("--kernel", Kernel::GENERIC.path()?)
        .options("--stats --append acpi=off")
        .file("--", Program::busybox()?.0)
        .options("sleep 0.1");
    assert_on_kvm(&nested(INTEL).launch(&vmm)?.success()?);
    Ok(())
}
