//! The initramfs format: cpio's "new ASCII" records, with names of any bytes.
//!
//! What we write is not compressed, since an emulated CPU copies far faster than it decompresses.
//! Owners, times and inode numbers are fixed, so the same files give the same archive anywhere.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use firmware::protocol::FILE_TIME;
use libc::{S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG};

use super::tree::{Node, Tree};
use crate::command::error::{Context, Error};

pub const MAGIC: &[u8] = b"070701";
pub const TRAILER: &[u8] = b"TRAILER!!!";
pub const ALIGNMENT: usize = 4;

/// Appends the tree's nodes to `archive`, which may already hold the user's initrd.
pub fn append(archive: &mut Vec<u8>, tree: &Tree) -> Result<(), Error> {
    // Folders that only `--root` has are needed too, to hold our files until it is mounted.
    let implied = tree.nodes.keys().flat_map(|path| path.ancestors());
    let paths: BTreeSet<_> = implied.filter(|path| path.parent().is_some()).collect();
    // The kernel's LZ4 reader takes whatever follows for more blocks, unless it is a zero length.
    archive.resize(archive.len() + if archive.is_empty() { 0 } else { 2 * ALIGNMENT }, 0);
    for path in paths {
        match tree.nodes.get(path) {
            Some(node) => append_node(archive, path, node).to("read", path)?,
            None if tree.initrd.contains_key(path) => {}
            None => append_node(archive, path, &Node::Folder).to("read", path)?,
        }
    }
    append_header(archive, TRAILER, 0, 0, [0; 2]);
    Ok(())
}

fn append_node(archive: &mut Vec<u8>, path: &Path, node: &Node) -> io::Result<()> {
    let name = path.as_os_str().as_bytes();
    let file_mode = |executable| S_IFREG | if executable { 0o755 } else { 0o644 };
    let (mode, bytes, device) = match *node {
        Node::Folder => (S_IFDIR | 0o755, &[][..], [0; 2]),
        Node::Scratch => (S_IFDIR | 0o1777, &[][..], [0; 2]),
        Node::File { executable, ref bytes } => (file_mode(executable), &bytes[..], [0; 2]),
        Node::Link(ref target) => (S_IFLNK | 0o777, target.as_os_str().as_bytes(), [0; 2]),
        Node::Device { major, minor } => (S_IFCHR | 0o666, &[][..], [major, minor]),
        Node::Special => return Ok(()),
        Node::HostFile { executable, size } => {
            append_header(archive, name, file_mode(executable), size as u32, [0; 2]);
            if File::open(path)?.take(size).read_to_end(archive)? as u64 != size {
                return Err(io::Error::other("it shrank while it was being copied"));
            }
            return Ok(());
        }
    };
    append_header(archive, name, mode, bytes.len() as u32, device);
    archive.extend(bytes);
    Ok(())
}

fn append_header(archive: &mut Vec<u8>, name: &[u8], mode: u32, size: u32, device: [u32; 2]) {
    let (inode, user, group, links, holder, checksum) = (0, 0, 0, 1, 0, 0);
    let [major, minor] = device;
    let name_size = name.len() as u32 + 1;
    let fields = [
        inode, mode, user, group, links, FILE_TIME, size, holder, holder, major, minor, name_size,
        checksum,
    ];
    archive.resize(archive.len().next_multiple_of(ALIGNMENT), 0);
    archive.extend(MAGIC);
    archive.extend(fields.iter().flat_map(|field| format!("{field:08X}").into_bytes()));
    archive.extend(name);
    archive.resize((archive.len() + 1).next_multiple_of(ALIGNMENT), 0);
}
