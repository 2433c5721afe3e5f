//! The default engine on each KVM that `scripts/nested` offers.

use std::env;
use std::sync::Arc;

use guest_tests::{Guest, Kernel, Launcher, Output, Program, Result, Setup, Suite, Vmm};
use guest_tests::{checks, files, statistic};

use super::choice::word_after;
use super::nested::{Nested, it_boots_and_ends_on_kvm};

/// Adds the tests that take too long for CI.
const ALL_HOSTS: &str = "VMM_TEST_ALL_HOSTS";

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
    let all = env::var_os(ALL_HOSTS).is_some();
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
    for (host, in_ci) in [(AMD, true), (INTEL, true), (AMD_LATEST, false), (INTEL_LATEST, false)] {
        if in_ci || all {
            suite.test(format!("hosts/{}/engines", host.0), move || {
                bare_metal(host, Some("engines"), "")
            });
        }
    }
    if all {
        suite.test(format!("hosts/{}/linux_without_acpi", INTEL.0), linux_without_acpi);
        for (name, kernel) in
            [("self_test", None), ("cpu", Some("cpu")), ("records", Some("records"))]
        {
            suite.test(format!("hosts/{}/{name}", INTEL.0), move || bare_metal(INTEL, kernel, ""));
        }
        suite.test(format!("hosts/{}/forced_moves", INTEL.0), || {
            bare_metal(INTEL, Some("engines"), "moves processors")
        });
    }
}

fn nested((_, options): Host) -> Nested {
    Nested { options, wrapper: WITH_PREEMPTION_TIMER }
}

fn assert_on_kvm(output: &Output) {
    assert_eq!(word_after(&output.stderr(), "engine").as_deref(), Some("kvm"), "{output}");
}

/// All of a kernel's tests, or else those that are named with moves forced on them.
fn bare_metal(host: Host, kernel: Option<&str>, with_moves: &str) -> Result {
    let mut vmm = Vmm::default().options("--cpus 2 --stats --append").args([with_moves]);
    if let Some(kernel) = kernel {
        vmm = vmm.file("--kernel", files::bare_kernel(kernel)?);
    }
    if !with_moves.is_empty() {
        vmm = vmm.env("VMM_FORCE_MOVES", "1000000,1");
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
