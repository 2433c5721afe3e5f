//! The initramfs: init, and the files and steps that are the same for every command.
//!
//! Nothing here may depend on the command or its options, since one saved boot serves them all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use firmware::protocol::{BOOT_PLAN, MAILBOX, SAMPLE_RATE, SERIAL_PORT, Step};

use super::tree::{Area, Node, Tree};
use super::{archive, path_of};
use crate::command::error::Error;
use crate::command::plan::{OnFailure, Plan};

pub const INIT: &str = "/.vmm/init";
/// Holds the initramfs's /dev/shm while devtmpfs covers it.
const SHM_STAGE: &str = "/.vmm/shm";
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
const SCRATCH_FOLDERS: [&str; 3] = ["/tmp", "/run", "/dev/shm"];

/// For a kernel without devtmpfs: name, major and minor.
const DEVICES: [(&str, u32, u32); 9] = [
    ("console", 5, 1),
    ("full", 1, 7),
    ("kmsg", 1, 11),
    ("null", 1, 3),
    ("ptmx", 5, 2),
    ("random", 1, 8),
    ("tty", 5, 0),
    ("urandom", 1, 9),
    ("zero", 1, 5),
];

/// Under /proc/sys/kernel. The sample rate cannot be changed once the time limit is off.
const SETTINGS: [(&str, &str); 4] = [
    ("perf_event_max_sample_rate", SAMPLE_RATE),
    ("perf_cpu_time_max_percent", "0"),
    ("kptr_restrict", "0"),
    ("hostname", HOST_NAME),
];
pub const HOST_NAME: &str = "vmm";

/// The console log levels that let warnings through, and all but debugging messages.
const WARNINGS: u8 = 5;
const INFORMATION: u8 = 7;

/// Messages that nobody will see are not worth an exit for each byte. A warning is still heard.
pub fn kernel_arguments(is_quiet: bool) -> String {
    let quiet = if is_quiet { format!(" quiet loglevel={WARNINGS}") } else { String::new() };
    format!("rdinit={INIT}{quiet}")
}

/// Appends to `archive`, and returns what the failure of each step would mean.
pub fn build(archive: &mut Vec<u8>, is_quiet: bool) -> Vec<OnFailure> {
    let mut plan = Plan::default();
    file_systems(&mut plan);
    settings(&mut plan);
    // Parts of the report of a stall are mere information.
    let level = if is_quiet { INFORMATION } else { WARNINGS };
    plan.step(Step::Raise, &[&"/proc/sys/kernel/printk", &level.to_string()]);

    let mut nodes = nodes();
    nodes.extend([
        (INIT.into(), Node::File { executable: true, bytes: firmware::LINUX_INIT.into() }),
        (path_of(BOOT_PLAN).into(), Node::File { executable: false, bytes: plan.bytes }),
        (path_of(SERIAL_PORT).into(), Node::Device { major: 4, minor: 64 }),
        (path_of(MAILBOX).into(), Node::Folder),
    ]);
    archive::append(archive, nodes.iter().map(|(path, node)| (path.as_path(), node)));
    plan.on_failure
}

/// The folders and devices that the guest has before it is given anything.
pub fn nodes() -> BTreeMap<PathBuf, Node> {
    let device =
        |(name, major, minor)| (Path::new("/dev").join(name), Node::Device { major, minor });
    let mut nodes = BTreeMap::from(DEVICES.map(device));
    nodes.extend(KERNEL_FOLDERS.map(|path| (path.into(), Node::Folder)));
    nodes.extend(SCRATCH_FOLDERS.map(|path| (path.into(), Node::Scratch)));
    nodes.insert("/.vmm".into(), Node::Folder);
    nodes
}

/// Tells the tree of them.
pub fn lay_out(tree: &mut Tree) -> Result<(), Error> {
    tree.areas.extend(KERNEL_FOLDERS.map(|path| (path.into(), Area::Kernel)));
    tree.areas.extend(SCRATCH_FOLDERS.map(|path| (path.into(), Area::Private)));
    tree.areas.insert("/.vmm".into(), Area::Kernel);
    nodes().into_iter().try_for_each(|(path, node)| tree.insert(path, node))
}

fn file_systems(plan: &mut Plan) {
    plan.step(Step::Remount, &[&"/", &"size=90%"]);
    *plan.step(Step::Mount, &[&"sysfs", &"/sys", &"sysfs"]) =
        OnFailure::Warn("the guest has no /sys, which perf reads: its kernel needs CONFIG_SYSFS");
    plan.step(Step::Bind, &[&"/dev/shm", &SHM_STAGE]);
    for (kind, target) in [
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("debugfs", "/sys/kernel/debug"),
        ("tracefs", "/sys/kernel/tracing"),
        ("cgroup2", "/sys/fs/cgroup"),
    ] {
        plan.step(Step::Mount, &[&kind, &target, &kind]);
    }
    let failure = "cannot mount /dev/shm in the guest".into();
    plan.require(Step::Bind, &[&SHM_STAGE, &"/dev/shm"], failure);
    plan.step(Step::Unmount, &[&SHM_STAGE]);
    for (target, path) in [
        ("/proc/self/fd", "/dev/fd"),
        ("/proc/self/fd/0", "/dev/stdin"),
        ("/proc/self/fd/1", "/dev/stdout"),
        ("/proc/self/fd/2", "/dev/stderr"),
    ] {
        plan.step(Step::Symlink, &[&target, &path]);
    }
}

fn settings(plan: &mut Plan) {
    *plan.step(Step::Write, &[&"/proc/sys/kernel/perf_event_paranoid", &"-1"]) = OnFailure::Warn(
        "cannot open perf to the guest: its kernel needs CONFIG_PERF_EVENTS and CONFIG_PROC_SYSCTL",
    );
    // A PMI after the rate is raised and before the time limit is off would lower it for good.
    plan.step(Step::Suspend, &[&"/proc/sys/kernel/nmi_watchdog"]);
    for (name, value) in SETTINGS {
        plan.step(Step::Write, &[&format!("/proc/sys/kernel/{name}"), &value]);
    }
    plan.step(Step::Resume, &[]);
    plan.step(Step::Loopback, &[]);
    *plan.step(Step::Futex, &[]) = OnFailure::Warn(
        "perf and any program with threads may abort in the guest: its kernel needs CONFIG_FUTEX",
    );
}
