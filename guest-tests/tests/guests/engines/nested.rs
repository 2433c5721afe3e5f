//! The KVM engine under Linux's own kvm-amd, on a host that `scripts/nested` starts.
//!
//! Those hosts have no PMU, so the counts are the software CPU's and are exact.

use std::ffi::OsString;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use guest_tests::{
    Check, Engine, Guest, Kernel, Launcher, Output, Program, Result, Setup, Suite, Vmm,
};
use guest_tests::{checks, files, run, run_for, statistic};

use crate::{perf, records};

/// Ends a hung test. An emulator inside an emulator takes minutes.
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Of counting, sampling, groups and RDPMC. Folding has checks of its own.
const PERF_CHECKS: [&str; 6] = [
    "a_loop_is_exact",
    "record_takes_a_sample_each_period",
    "the_rings_add_up",
    "a_group_read_keeps_values_with_their_ids",
    "rdpmc_agrees_with_read",
    "rdpmc_with_no_event_kills_only_its_process",
];
const FOLDING_CHECKS: [&str; 2] = ["folding_is_exact", "the_kernel_has_no_complaint"];
const RECORD_CHECKS: [&str; 4] = [
    "linux_finds_the_model",
    "a_period_of_1_gives_every_branch",
    "intel_bts_decodes_every_branch",
    "samples_are_of_each_periods_last_instruction",
];

/// For where all would be slow, as the software CPU is inside QEMU.
pub fn pick(mut checks: Vec<Check>, names: &[&str]) -> Vec<Check> {
    checks.retain(|check| names.contains(&check.name()));
    assert_eq!(checks.len(), names.len(), "one of {names:?} has gone");
    checks
}

/// Those that take too long for CI.
pub fn long_tests_are_wanted() -> bool {
    std::env::var_os("VMM_TEST_ALL_HOSTS").is_some()
}

pub fn register(suite: &mut Suite) {
    let mut boot = |name: &str, host: &'static [&'static str], options: &str, more: Vec<Check>| {
        let launcher: Option<Arc<dyn Launcher>> = Some(Arc::new(Nested::new(host)));
        let setup = Setup { engine: Engine::Kvm, launcher, ..Setup::soft(Kernel::V6_12) };
        let all = [pick(perf::checks(), &PERF_CHECKS), more, checks![it_boots_and_ends_on_kvm]];
        suite.boot(name, setup.options("--stats").options(options), all.concat());
    };
    let folding = || pick(perf::folding::checks(24), &FOLDING_CHECKS);
    let records = pick(records::bts_and_pebs_checks("skylake"), &RECORD_CHECKS);
    boot("nested/npt", &[], "--pmu width=24", [records, folding()].concat());
    if long_tests_are_wanted() {
        boot("hosts/amd-6.12/shadow_mmu", &["--shadow-mmu"], "--pmu width=24", folding());
    }
    let watchdog =
        checks![folding_is_exact_beside_the_watchdog, the_watchdog_runs_on_the_machine_clock];
    boot(
        "nested/watchdog",
        &["--user"],
        "--pmu width=26 --cpus 2 --append nmi_watchdog=1",
        watchdog,
    );
    suite.test("nested/shares_and_disks", shares_and_disks);
    suite.test("nested/ten_thousand_moves", ten_thousand_moves);
}

pub struct Nested {
    /// Of `scripts/nested`.
    pub options: &'static [&'static str],
    /// A shell script that runs vmm as `"$@"`.
    pub wrapper: &'static str,
}

impl Nested {
    pub fn new(options: &'static [&'static str]) -> Self {
        Self { options, wrapper: r#""$@""# }
    }

    fn option(&self, name: &str) -> Option<&str> {
        self.options.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1])
    }
}

impl Launcher for Nested {
    fn launch(&self, vmm: &Vmm) -> Result<Output> {
        // Each of these skips the test where the script would fail.
        let on_bochs = self.option("--kvm") == Some("intel");
        for program in if on_bochs { &["bochs", "xorriso"][..] } else { &["qemu-system-x86_64"] } {
            Program::installed(program)?;
        }
        Program::busybox()?;
        files::fetch(&["modules", self.option("--kernel").unwrap_or("6.12")])?;

        let mut command = Command::new(files::in_repository("scripts/nested"));
        command.args(self.options).envs(vmm.environment.iter().cloned());
        for file in vmm.files.iter().chain([&files::vmm()?]) {
            command.arg("--with").arg(file);
        }
        command.args(["--", "sh", "-c", self.wrapper, "sh", "env"]);
        for (name, value) in &vmm.environment {
            command.arg([OsString::from(name), value.clone()].join("=".as_ref()));
        }
        run_for(command.arg(files::vmm()?).args(&vmm.arguments), TIME_LIMIT)
    }
}

/// This goes last in a boot.
pub fn it_boots_and_ends_on_kvm(guest: &mut Guest) -> Result {
    let init = guest.run("sleep 1; dmesg | grep 'as init process'")?.stdout();
    let booted_at: f64 = init.split(['[', ']']).nth(1).unwrap_or_default().trim().parse()?;
    let figure = |label| statistic(&guest.vmm_stderr, label);
    assert!(figure("seconds on KVM before any move")? > booted_at, "{}", guest.vmm_stderr);
    assert_eq!(figure("moves back to KVM")?, figure("moves to the software CPU")?);
    Ok(())
}

/// The watchdog's counter folds too, so the number of PMIs says nothing here.
fn folding_is_exact_beside_the_watchdog(guest: &mut Guest) -> Result {
    const LAPS: u64 = 12_000_000; // More instructions than 26 bits hold.
    let program = guest.program("loop.S", &format!("-DN={LAPS}"))?;
    let stat = guest.run(format!("perf stat -x, -e instructions:u {program}"))?;
    assert_eq!(stat.count("instructions:u")?, 6 * LAPS + 4);
    Ok(())
}

fn the_watchdog_runs_on_the_machine_clock(guest: &mut Guest) -> Result {
    let log = guest.run("dmesg")?.stdout();
    assert!(log.contains("NMI watchdog: Enabled"));
    for complaint in ["NMI received for unknown reason", "hard LOCKUP", "unchecked MSR access"] {
        assert!(!log.contains(complaint), "{complaint}");
    }
    let report = &guest.vmm_stderr;
    assert!(report.contains("cycles in all rings, from the machine clock"), "{report}");
    Ok(())
}

/// They appear once the machine has stopped for init, and are served from any vCPU's thread.
fn shares_and_disks() -> Result {
    const WRAPPER: &str = r#"mkdir share && yes | head -c 4096 >disk && "$@" && cat share/*"#;
    let busybox = Program::busybox()?;
    let script = format!(
        "for cpu in 1 2; do {busybox} taskset $cpu {busybox} head -c 4 /dev/vda >share/$cpu & done; wait"
    );
    let vmm = Vmm::new(Engine::Kvm).file("--kernel", Kernel::LATEST.path()?);
    let modules = Kernel::LATEST.modules()?;
    let mut vmm = vmm.options("--cpus 2 --share share --disk disk --modules").args([&modules]);
    vmm.files.extend(
        ["modules.builtin", "kernel/drivers/block/virtio_blk.ko.xz"].map(|it| modules.join(it)),
    );
    let vmm = vmm.file("--", busybox.0).args(["sh", "-c", &script]);
    let output = Nested { options: &[], wrapper: WRAPPER }.launch(&vmm)?.success()?;
    assert_eq!(output.stdout(), "y\n".repeat(4));
    Ok(())
}

fn ten_thousand_moves() -> Result {
    // The workload runs until its input ends, which is when vmm has said that the moves are done.
    const WRAPPER: &str = r#"
        until grep -qs 'have been forced' said || [ -e status ]; do sleep 1; done |
            { "$@" 2>said; echo $? >status; }
        cat said >&2; exit $(cat status)"#;
    crate::isa::require_v3()?;
    let workload = Program::build("checksum.c", "-mavx2 -frounding-math -static -lm")?;
    let busybox = Program::busybox()?;
    let script = format!(
        "{workload} move && {busybox} dmesg | {busybox} grep -i clocksource &&
         {busybox} cat /sys/devices/system/clocksource/clocksource0/current_clocksource"
    );
    let vmm = Vmm::new(Engine::Kvm)
        .file("--kernel", Kernel::V6_12.path()?)
        .options("--stats")
        .env("VMM_FORCE_MOVES", "10000,1")
        .file("--with", &workload.0)
        .file("--", busybox.0)
        .args(["sh", "-c", &script]);
    let output = Nested { options: &[], wrapper: WRAPPER }.launch(&vmm)?.success()?;

    let on_host = run(&mut workload.command())?.success()?;
    assert_eq!(output.number("checksum")?, on_host.number("checksum")?, "{output}");
    assert_eq!((output.number("wrong")?, output.number("backwards")?), (0, 0), "{output}");
    assert!(output.number("rounds")? > 2 && output.number("alarms")? > 0, "{output}");
    assert!(statistic(&output.stderr(), "moves back to KVM")? > 5000.0, "{output}");
    assert!(
        output.stdout().ends_with("\ntsc\n") && !output.stdout().contains("unstable"),
        "{output}"
    );
    Ok(())
}
