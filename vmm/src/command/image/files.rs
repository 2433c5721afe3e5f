//! The steps by which init makes the tree's files, in the guest's memory.
//!
//! Their order, owners and times are fixed, so the same files give the same guest anywhere.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::mem;
use std::path::{Path, PathBuf};

use firmware::protocol::Step;

use super::boot;
use super::tree::{Node, Tree};
use crate::command::plan::{OnFailure, Plan};
use crate::command::upload::Source;

/// Returns the steps, and the contents for those that take any. It empties the tree's own files.
pub fn plan(tree: &mut Tree) -> (Plan, Vec<Source>) {
    let (mut plan, mut sources) = (Plan::default(), Vec::new());
    // Folders that only `--root` has are needed too, to hold our files until it is mounted.
    let implied = tree.nodes.keys().flat_map(|path| path.ancestors());
    let is_ours = |path: &&Path| tree.nodes.contains_key(*path) || !tree.initrd.contains_key(*path);
    let paths = implied.filter(|path| path.parent().is_some()).filter(is_ours);
    let paths = BTreeSet::from_iter(paths.map(PathBuf::from));
    let at_boot = boot::nodes();
    let mut unstamped = Vec::new();
    for path in &paths {
        let node = tree.nodes.entry(path.clone()).or_insert(Node::Folder);
        if at_boot.get(path) == Some(node) {
            unstamped.extend((*node == Node::Scratch).then_some(path));
            continue;
        }
        let mode = node.mode().to_string();
        let (step, operands): (_, &[&dyn AsRef<OsStr>]) = match node {
            Node::Folder | Node::Scratch => (Step::Folder, &[path, &mode]),
            Node::Link(target) => (Step::Symlink, &[target, path]),
            Node::Fifo => (Step::Node, &[path, &mode]),
            Node::HostFile { size, .. } => {
                sources.push(Source::File { path: tree.view.on_host(path).into(), size: *size });
                (Step::File, &[path, &mode, &size.to_string()])
            }
            Node::File { bytes, .. } => {
                let size = bytes.len();
                sources.push(Source::Bytes(mem::take(bytes)));
                (Step::File, &[path, &mode, &size.to_string()])
            }
            Node::Device { .. } | Node::Special => continue,
        };
        *plan.step(step, operands) = OnFailure::StopAtFile(path.clone());
        unstamped.push(path);
    }
    // Last, since a new entry changes its folder's time.
    for path in unstamped {
        plan.step(Step::Stamp, &[path]);
    }
    (plan, sources)
}
