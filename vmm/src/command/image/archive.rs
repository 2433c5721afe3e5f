//! The initramfs format: cpio's "new ASCII" records, with names of any bytes.
//!
//! What we write is not compressed, since an emulated CPU copies far faster than it decompresses.
//! Owners, times and inode numbers are fixed, so the same files give the same archive anywhere.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use firmware::protocol::FILE_TIME;

use super::tree::Node;

pub const MAGIC: &[u8] = b"070701";
pub const TRAILER: &[u8] = b"TRAILER!!!";
pub const ALIGNMENT: usize = 4;

/// Appends nodes of our own to `archive`, which may already hold the user's initrd.
pub fn append<'a>(archive: &mut Vec<u8>, nodes: impl Iterator<Item = (&'a Path, &'a Node)>) {
    // The kernel's LZ4 reader takes whatever follows for more blocks, unless it is a zero length.
    archive.resize(archive.len() + if archive.is_empty() { 0 } else { 2 * ALIGNMENT }, 0);
    for (path, node) in nodes {
        let (bytes, device) = match *node {
            Node::File { ref bytes, .. } => (&bytes[..], [0; 2]),
            Node::Device { major, minor } => (&[][..], [major, minor]),
            _ => (&[][..], [0; 2]),
        };
        let name = path.as_os_str().as_bytes();
        append_header(archive, name, node.mode(), bytes.len() as u32, device);
        archive.extend(bytes);
    }
    append_header(archive, TRAILER, 0, 0, [0; 2]);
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
