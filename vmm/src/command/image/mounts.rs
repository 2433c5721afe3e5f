//! The steps that assemble the guest's file system and settings.
//!
//! The initramfs stays the root. The folders of `--root` are bound into it one by one, which lets
//! host files be added to a read-only root on a kernel that has no overlayfs.

use std::path::{Path, PathBuf};

use firmware::protocol::{Step, Stream};

use super::tree::{Area, Node, Tree, sorted_entries};
use crate::command::error::{Context, Error};
use crate::command::plan::{OnFailure, Plan};
use crate::command::streams::Streams;

pub const ROOT_TAG: &str = "root";
/// Where `--root` and the initramfs can be reached while they are being bound into place.
const ROOT_STAGE: &str = "/.vmm/root";
const PRIVATE_STAGE: &str = "/.vmm/private";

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
    ("perf_event_max_sample_rate", "10000000"),
    ("perf_cpu_time_max_percent", "0"),
    ("kptr_restrict", "0"),
    ("hostname", "vmm"),
];

/// Adds the folders that every guest has.
pub fn lay_out(tree: &mut Tree) -> Result<(), Error> {
    for folder in ["/proc", "/sys", "/dev"] {
        tree.insert(folder.into(), Node::Folder)?;
        tree.areas.insert(folder.into(), Area::Kernel);
    }
    for (name, major, minor) in DEVICES {
        tree.insert(Path::new("/dev").join(name), Node::Device { major, minor })?;
    }
    for folder in ["/tmp", "/run", "/dev/shm"] {
        tree.insert(folder.into(), Node::Scratch)?;
        tree.areas.insert(folder.into(), Area::Private);
    }
    let var_tmp = tree.add_folder("/var".as_ref())?.join("tmp");
    if tree.existing(&var_tmp).is_none_or(|node| node.is_folder()) {
        tree.insert(var_tmp.clone(), Node::Scratch)?;
        tree.areas.insert(var_tmp, Area::Private);
    }
    Ok(())
}

/// Adds the steps, and the mount points that they need. The tree must be complete.
pub fn assemble(tree: &mut Tree, plan: &mut Plan) -> Result<(), Error> {
    plan.step(Step::Remount, &[&"/", &"size=90%"]);
    bind(plan, "/".as_ref(), PRIVATE_STAGE.as_ref());
    kernel_file_systems(plan);
    if tree.root.is_some() {
        mount_share(plan, ROOT_TAG, ROOT_STAGE.as_ref(), "ro");
    }
    for (path, area) in tree.areas.clone() {
        let outer = path.parent().map_or(&Area::Private, |parent| tree.area(parent).1);
        match area {
            Area::Root => graft(tree, plan, &path)?,
            Area::Private if *outer != Area::Private => {
                bind(plan, &staged(PRIVATE_STAGE, &path), &path);
            }
            Area::Share { tag, .. } => mount_share(plan, &tag, &path, ""),
            Area::Private | Area::Kernel => {}
        }
    }
    plan.step(Step::Unmount, &[&PRIVATE_STAGE]);
    if tree.root.is_some() {
        plan.step(Step::Unmount, &[&ROOT_STAGE]);
        plan.require(Step::MakeReadOnly, &[&"/"], "cannot make the guest's root read-only".into());
    }
    settings(plan);
    Ok(())
}

fn kernel_file_systems(plan: &mut Plan) {
    *plan.step(Step::Mount, &[&"sysfs", &"/sys", &"sysfs"]) =
        OnFailure::Warn("the guest has no /sys, which perf reads: its kernel needs CONFIG_SYSFS");
    for (kind, target) in [
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("debugfs", "/sys/kernel/debug"),
        ("tracefs", "/sys/kernel/tracing"),
        ("cgroup2", "/sys/fs/cgroup"),
    ] {
        plan.step(Step::Mount, &[&kind, &target, &kind]);
    }
}

pub fn require_disks(plan: &mut Plan, count: usize) {
    let failure = "--disk needs CONFIG_DEVTMPFS, and CONFIG_VIRTIO_BLK and CONFIG_VIRTIO_PCI \
                   built into the kernel or found through --modules";
    for index in 0..count {
        plan.require(Step::Find, &[&format!("/dev/vd{}", disk_letters(index))], failure.into());
    }
}

/// a to z, then aa, as in Linux's `virtblk_name_format`.
fn disk_letters(index: usize) -> String {
    let head = (index / 26).checked_sub(1).map(disk_letters).unwrap_or_default();
    format!("{head}{}", char::from(b'a' + (index % 26) as u8))
}

pub fn link_streams(plan: &mut Plan, streams: Streams) {
    // A socket cannot be opened by name, so init keeps a pipe open in its place.
    let is_socket = (streams.output, streams.errors) == (Stream::Socket, Stream::Merged);
    for (target, path) in [
        ("/proc/self/fd", "/dev/fd"),
        ("/proc/self/fd/0", "/dev/stdin"),
        ("/proc/self/fd/1", "/dev/stdout"),
        (if is_socket { "/proc/1/fd/2" } else { "/proc/self/fd/2" }, "/dev/stderr"),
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

/// Shows the root's `folder` in the guest: whole if it can, and otherwise entry by entry.
fn graft(tree: &mut Tree, plan: &mut Plan, folder: &Path) -> Result<(), Error> {
    tree.nodes.entry(folder.into()).or_insert(Node::Folder);
    if !tree.opened.contains(folder) {
        bind(plan, &staged(ROOT_STAGE, folder), folder);
        return Ok(());
    }
    let source = tree.live_source(folder).expect("the folder is in the root's area");
    for entry in sorted_entries(&source)? {
        let path = folder.join(entry.file_name().expect("an entry has a name"));
        if tree.nodes.contains_key(&path) {
            continue;
        }
        match Node::of(&entry).to("read", &entry)? {
            Node::Folder => graft(tree, plan, &path)?,
            Node::HostFile { .. } => {
                bind(plan, &staged(ROOT_STAGE, &path), &path);
                tree.nodes.insert(path, Node::File { executable: false, bytes: Vec::new() });
            }
            node => drop(tree.nodes.insert(path, node)),
        }
    }
    Ok(())
}

fn staged(stage: &str, path: &Path) -> PathBuf {
    Path::new(stage).iter().chain(path.iter().skip(1)).collect()
}

fn bind(plan: &mut Plan, source: &Path, target: &Path) {
    let failure = format!("cannot mount {} in the guest", target.display());
    plan.require(Step::Bind, &[&source, &target], failure);
}

fn mount_share(plan: &mut Plan, tag: &str, target: &Path, options: &str) {
    let failure = "--root, --share and --modules need CONFIG_VIRTIO_FS and CONFIG_VIRTIO_PCI, \
                   built into the kernel or found through --modules";
    plan.require(Step::Mount, &[&tag, &target, &"virtiofs", &options], failure.into());
}
