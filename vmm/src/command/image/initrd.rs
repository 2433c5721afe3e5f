//! Lists the files in a user's initrd, so that the command's can be fitted in among them.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

use super::archive::{ALIGNMENT, MAGIC, TRAILER};
use super::tree::Node;
use crate::command::error::Error;

/// The same format, with a checksum.
const CHECKSUM_MAGIC: &[u8] = b"070702";
const HEADER_SIZE: usize = 110;
const FIELD_SIZE: usize = 8;
/// Positions among a header's fields.
const MODE: usize = 1;
const FILE_SIZE: usize = 6;
const NAME_SIZE: usize = 11;

pub type Listing = BTreeMap<PathBuf, Node>;

/// An initrd is plain archives, such as microcode, and then perhaps a compressed one.
pub fn list(initrd: &[u8]) -> Result<Listing, Error> {
    let mut listing = Listing::new();
    let rest = list_plain(initrd, &mut listing)?;
    if !rest.is_empty() {
        let inner = crate::boot::decompress(rest).map_err(|error| {
            Error::Initrd(format!("it is no plain cpio archive, and cannot be unpacked: {error}"))
        })?;
        if !list_plain(&inner, &mut listing)?.is_empty() {
            return Err(Error::Initrd("it does not hold a cpio archive in the newc format".into()));
        }
    }
    Ok(listing)
}

/// Returns what follows the last record.
fn list_plain<'a>(mut bytes: &'a [u8], listing: &mut Listing) -> Result<&'a [u8], Error> {
    loop {
        bytes = &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..];
        if !bytes.starts_with(MAGIC) && !bytes.starts_with(CHECKSUM_MAGIC) {
            return Ok(bytes);
        }
        bytes = list_record(bytes, listing).ok_or(Error::Initrd("it is cut or damaged".into()))?;
    }
}

fn list_record<'a>(record: &'a [u8], listing: &mut Listing) -> Option<&'a [u8]> {
    let field = |index: usize| {
        let digits = record.get(MAGIC.len() + index * FIELD_SIZE..)?.get(..FIELD_SIZE)?;
        u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let name = CStr::from_bytes_until_nul(record.get(HEADER_SIZE..)?).ok()?.to_bytes();
    let start = (HEADER_SIZE + field(NAME_SIZE)? as usize).next_multiple_of(ALIGNMENT);
    let (contents, rest) = record.get(start..)?.split_at_checked(field(FILE_SIZE)? as usize)?;
    let mode = field(MODE)?;
    let node = match mode & S_IFMT {
        S_IFDIR => Node::Folder,
        S_IFREG => Node::File { executable: mode & 0o111 != 0, bytes: Vec::new() },
        // The kernel's own tool ends a target with a NUL.
        S_IFLNK => Node::Link(OsStr::from_bytes(contents.split(|&byte| byte == 0).next()?).into()),
        _ => Node::Special,
    };
    if name != TRAILER {
        listing.insert(Path::new("/").join(OsStr::from_bytes(name)), node);
    }
    Some(rest)
}
