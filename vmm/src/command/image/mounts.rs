//! The steps that assemble the guest's file system.
//!
//! The initramfs stays the root. The folders of `--root` are bound into it one by one, which lets
//! host files be added to a read-only root on a kernel that has no overlayfs.

use std::path::{Path, PathBuf};

use firmware::protocol::{SPARE_OUTPUT, STREAM_LINKS, Step, Stream};

use super::path_of;
use super::tree::{Area, Node, Tree, sorted_entries};
use crate::command::error::{Context, Error};
use crate::command::plan::Plan;
use crate::command::streams::Streams;

pub const ROOT_TAG: &str = "root";
/// Where `--root` and the initramfs can be reached while they are being bound into place.
const ROOT_STAGE: &str = "/.vmm/root";
const PRIVATE_STAGE: &str = "/.vmm/private";

/// Adds /var/tmp, whose place depends on the root.
pub fn lay_out(tree: &mut Tree) -> Result<(), Error> {
    let var_tmp = tree.add_folder("/var".as_ref())?.join("tmp");
    if tree.existing(&var_tmp).is_none_or(|node| node.is_folder()) {
        tree.insert(var_tmp.clone(), Node::Scratch)?;
        tree.areas.insert(var_tmp, Area::Private);
    }
    Ok(())
}

/// Adds the steps, and the mount points that they need. The tree must be complete.
///
/// The guest can do without the shares whose tags are `optional`.
pub fn assemble(tree: &mut Tree, plan: &mut Plan, optional: &[&str]) -> Result<(), Error> {
    // The boot has put /dev/shm, which is the only one in the kernel's folders, in place.
    let is_covered = |tree: &Tree, path: &Path, area: &Area| {
        *area == Area::Private
            && matches!(tree.outer_area(path), Some(Area::Root | Area::Share { .. }))
    };
    let needs_stage = tree.areas.iter().any(|(path, area)| is_covered(tree, path, area));
    if needs_stage {
        bind(plan, "/".as_ref(), PRIVATE_STAGE.as_ref());
    }
    if tree.root.is_some() {
        mount_share(plan, ROOT_TAG, ROOT_STAGE.as_ref(), "ro");
    }
    for (path, area) in tree.areas.clone() {
        match area {
            Area::Root => graft(tree, plan, &path)?,
            Area::Share { tag, .. } if optional.contains(&tag.as_str()) => {
                plan.step(Step::Mount, &[&tag, &path, &"virtiofs"]);
            }
            Area::Share { tag, .. } => mount_share(plan, &tag, &path, ""),
            _ if is_covered(tree, &path, &area) => bind(plan, &staged(PRIVATE_STAGE, &path), &path),
            Area::Private | Area::Kernel => {}
        }
    }
    if needs_stage {
        plan.step(Step::Unmount, &[&PRIVATE_STAGE]);
    }
    if tree.root.is_some() {
        plan.step(Step::Unmount, &[&ROOT_STAGE]);
        plan.require(Step::MakeReadOnly, &[&"/"], "cannot make the guest's root read-only".into());
    }
    Ok(())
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

/// A socket cannot be opened by name, so init keeps a FIFO in its place. It serves its own links
/// over these if the kernel has FUSE. Without, only /dev/stderr is worth leading astray when a
/// process has redirected it.
pub fn link_streams(tree: &mut Tree, plan: &mut Plan, streams: Streams) {
    if streams.output != Stream::Socket {
        return;
    }
    let (fifo, links) = (path_of(SPARE_OUTPUT), path_of(STREAM_LINKS));
    let errors = if streams.errors == Stream::Merged { fifo } else { "/proc/self/fd/2".as_ref() };
    tree.nodes.insert(fifo.into(), Node::Fifo);
    for (path, name, target) in
        [("/dev/stdout", "1", "/proc/self/fd/1".as_ref()), ("/dev/stderr", "2", errors)]
    {
        tree.nodes.insert(links.join(name), Node::Link(target.into()));
        plan.step(Step::Symlink, &[&links.join(name), &path]);
    }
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

pub fn bind(plan: &mut Plan, source: &Path, target: &Path) {
    let failure = format!("cannot mount {} in the guest", target.display());
    plan.require(Step::Bind, &[&source, &target], failure);
}

fn mount_share(plan: &mut Plan, tag: &str, target: &Path, options: &str) {
    let failure = "--root, --share and --modules need CONFIG_VIRTIO_FS and CONFIG_VIRTIO_PCI, \
                   built into the kernel or found through --modules";
    plan.require(Step::Mount, &[&tag, &target, &"virtiofs", &options], failure.into());
}
