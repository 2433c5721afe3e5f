//! Extended attributes, of the `user` namespace only. The others hold the host's capabilities,
//! labels and access lists, which are not the guest's to read or set.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::modes::refuse_sealed;
use super::protocol::{SetxattrIn, XattrSize};
use super::write::Writer;
use super::{Server, put};

const NAMESPACE: &[u8] = b"user.";
/// Linux's XATTR_SIZE_MAX and XATTR_LIST_MAX.
const MAX_SIZE: usize = 64 << 10;

impl Server {
    pub(super) fn get_xattr(
        &self,
        node: u64,
        room: XattrSize,
        name: &OsStr,
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        let name = served(name)?;
        let (file, mut value) = (self.nodes.get(node)?, Vec::with_capacity(MAX_SIZE));
        fs::getxattr(file.alias(), name, spare_capacity(&mut value))?;
        give(&value, room, reply)
    }

    pub(super) fn list_xattrs(
        &self,
        node: u64,
        room: XattrSize,
        reply: &mut Vec<u8>,
    ) -> Result<()> {
        let (file, mut all) = (self.nodes.get(node)?, Vec::with_capacity(MAX_SIZE));
        fs::listxattr(file.alias(), spare_capacity(&mut all))?;
        let names = all.split_inclusive(|&byte| byte == 0);
        give(
            &Vec::from_iter(names.filter(|name| name.starts_with(NAMESPACE))).concat(),
            room,
            reply,
        )
    }
}

impl Writer<'_> {
    pub fn set_xattr(self, node: u64, new: SetxattrIn, name: &OsStr, data: &[u8]) -> Result<()> {
        let value = data.get(..new.size as usize).ok_or(Errno::INVAL)?;
        let (file, flags) = (self.0.nodes.get(node)?, XattrFlags::from_bits_retain(new.flags));
        refuse_sealed(&file)?;
        fs::setxattr(file.alias(), served(name)?, value, flags)
    }

    pub fn remove_xattr(self, node: u64, name: &OsStr) -> Result<()> {
        let file = self.0.nodes.get(node)?;
        refuse_sealed(&file)?;
        fs::removexattr(file.alias(), served(name)?)
    }
}

fn served(name: &OsStr) -> Result<&OsStr> {
    if name.as_bytes().starts_with(NAMESPACE) { Ok(name) } else { Err(Errno::OPNOTSUPP) }
}

/// A request with no room asks for the size.
fn give(bytes: &[u8], room: XattrSize, reply: &mut Vec<u8>) -> Result<()> {
    match room.size as usize {
        0 => put(reply, XattrSize { size: bytes.len() as u32, padding: 0 }),
        size if size < bytes.len() => return Err(Errno::RANGE),
        _ => reply.extend(bytes),
    }
    Ok(())
}
