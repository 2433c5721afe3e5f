//! An entry's file: the blocks of RAM that are not all zero, an index of them with the rest of the
//! machine's state, the offset of that index, and a checksum that is keyed with the entry's key.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use blake3::{Hasher, OUT_LEN};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress};

use super::key::Key;
use crate::memory::Ram;

/// Each run of blocks becomes a mapping, so smaller ones would save less than they cost.
const BLOCK: usize = 32 << 10;
const BUFFER: usize = 1 << 20;
const OFFSET_LEN: usize = size_of::<u64>();

/// The guest's addresses of the blocks, with neighbours joined.
type Extents = Vec<Range<u64>>;

/// An entry that is whole, and was written under the key that found it.
pub struct Entry<T> {
    file: File,
    extents: Extents,
    pub state: T,
}

impl<T: DeserializeOwned> Entry<T> {
    pub(super) fn read(file: File, key: &Key) -> io::Result<Self> {
        let damaged = || io::Error::other("it is damaged");
        let (mut offset, mut checksum) = ([0; OFFSET_LEN], [0; OUT_LEN]);
        let end = file.metadata()?.len().checked_sub((OFFSET_LEN + OUT_LEN) as u64);
        let end = end.ok_or_else(damaged)?;
        file.read_exact_at(&mut offset, end)?;
        file.read_exact_at(&mut checksum, end + OFFSET_LEN as u64)?;
        let summed = (&file).take(end + OFFSET_LEN as u64);
        if Hasher::new_keyed(key.0.as_bytes()).update_reader(summed)?.finalize() != checksum {
            return Err(damaged());
        }
        let offset = u64::from_le_bytes(offset);
        let mut index = vec![0; end.checked_sub(offset).ok_or_else(damaged)? as usize];
        file.read_exact_at(&mut index, offset)?;
        let (extents, state) = postcard::from_bytes(&index).map_err(io::Error::other)?;
        Ok(Self { file, extents, state })
    }

    /// Fills RAM that is still all zeros. The guest's writes never reach the file.
    pub fn map_into(&self, ram: &Ram) -> io::Result<()> {
        let mut offset = 0;
        for extent in &self.extents {
            ram.map_file(extent.clone(), &self.file, offset)?;
            offset += extent.end - extent.start;
        }
        Ok(())
    }
}

pub(super) fn write(file: &File, key: &Key, ram: &Ram, state: &impl Serialize) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(BUFFER, file);
    let mut hasher = Hasher::new_keyed(key.0.as_bytes());
    let mut put = |bytes: &[u8]| {
        hasher.update(bytes);
        file.write_all(bytes)
    };
    let (mut extents, mut offset) = (Extents::new(), 0_u64);
    let (mut buffer, zeros) = (vec![0; BLOCK], vec![0; BLOCK]);
    for bank in ram.banks() {
        for start in bank.clone().step_by(BLOCK) {
            let end = bank.end.min(start + BLOCK as u64);
            let block = &mut buffer[..(end - start) as usize];
            ram.memory().read_slice(block, GuestAddress(start)).expect("a bank is RAM");
            if zeros.starts_with(block) {
                continue;
            }
            put(block)?;
            offset += end - start;
            match extents.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => extents.push(start..end),
            }
        }
    }
    put(&postcard::to_stdvec(&(extents, state)).map_err(io::Error::other)?)?;
    put(&offset.to_le_bytes())?;
    file.write_all(hasher.finalize().as_bytes())?;
    file.flush()
}
