//! What init takes from vmm once it has booted: its plan, and the contents of the guest's files.
//!
//! The sandbox lets no file be opened by then. So large files are opened now and are read straight
//! into the guest's memory, and small ones, of which there may be any number, are read now.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use vm_memory::bitmap::BitmapSlice;
use vm_memory::{ReadVolatile, VolatileSlice};

use super::error::{Context, Error};

const MOST_OPEN_FILES: u64 = 256;
const LEAST_OPEN_SIZE: u64 = 64 << 10;
const SHRANK: &str = "it shrank while it was being copied";

pub enum Source {
    Bytes(Vec<u8>),
    /// The first `size` bytes of a host file.
    File {
        path: PathBuf,
        size: u64,
    },
}

enum Part {
    Bytes(Cursor<Vec<u8>>),
    File { file: File, path: PathBuf, left: u64 },
}

#[derive(Default)]
pub struct Upload(VecDeque<Part>);

impl Upload {
    /// `overwritten` are files that will not last until they are needed.
    pub fn new(
        plan: Vec<u8>,
        sources: Vec<Source>,
        overwritten: &[PathBuf],
    ) -> Result<Self, Error> {
        let overwritten = Vec::from_iter(overwritten.iter().flat_map(|path| path.canonicalize()));
        let mut large = Vec::from_iter(sources.iter().filter_map(|source| match source {
            Source::File { path, size: size @ LEAST_OPEN_SIZE.. }
                if !overwritten.contains(path) =>
            {
                Some((Reverse(*size), path.clone()))
            }
            _ => None,
        }));
        large.sort();
        // The rest of vmm needs descriptors too, and under KVM some for each CPU.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        large.truncate((limit.saturating_sub(MOST_OPEN_FILES) / 4).min(MOST_OPEN_FILES) as usize);
        let kept_open = BTreeSet::from_iter(large.into_iter().map(|(_, path)| path));

        let head = [plan.len().to_le_bytes().into(), plan].map(Source::Bytes);
        let parts = head.into_iter().chain(sources).map(|source| match source {
            Source::Bytes(bytes) => Ok(Part::Bytes(Cursor::new(bytes))),
            Source::File { path, size } if kept_open.contains(&path) => {
                Ok(Part::File { file: File::open(&path).to("read", &path)?, path, left: size })
            }
            Source::File { path, size } => {
                Ok(Part::Bytes(Cursor::new(read(&path, size).to("read", &path)?)))
            }
        });
        parts.collect::<Result<_, _>>().map(Self)
    }

    /// Fills some of `space`, or none at the end.
    pub fn read(&mut self, mut space: VolatileSlice<impl BitmapSlice>) -> Result<usize, Error> {
        while let Some(part) = self.0.front_mut() {
            let count = match part {
                Part::Bytes(bytes) => bytes.read_volatile(&mut space).expect("both are memory"),
                Part::File { left: 0, .. } => 0,
                Part::File { file, path, left } => {
                    let size = space.len().min(*left as usize);
                    let mut space = space.subslice(0, size).expect("it is no longer");
                    let count = match file.read_volatile(&mut space) {
                        Ok(0) => Err(io::Error::other(SHRANK)),
                        result => result.map_err(io::Error::other),
                    };
                    count.inspect(|&count| *left -= count as u64).to("read", path)?
                }
            };
            if count > 0 {
                return Ok(count);
            }
            self.0.pop_front();
        }
        Ok(0)
    }
}

fn read(path: &Path, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize);
    if File::open(path)?.take(size).read_to_end(&mut bytes)? as u64 != size {
        return Err(io::Error::other(SHRANK));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(upload: &mut Upload) -> Result<Vec<u8>, Error> {
        let (mut all, mut piece) = (Vec::new(), [0; 1000]);
        while let count @ 1.. = upload.read(piece.as_mut_slice().into())? {
            all.extend(&piece[..count]);
        }
        Ok(all)
    }

    #[test]
    fn a_file_gives_the_size_that_the_plan_has_for_it_or_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (path, size) = (file.path().canonicalize().unwrap(), LEAST_OPEN_SIZE);
        file.as_file().set_len(size + 1).unwrap();
        let [mut grown, mut shrunk, mut foreseen] = [0, 0, 1].map(|overwritten| {
            let sources = vec![Source::File { path: path.clone(), size }, Source::Bytes(vec![7])];
            Upload::new(vec![9], sources, &vec![path.clone(); overwritten]).unwrap()
        });
        let expected = [&[1, 0, 0, 0, 0, 0, 0, 0, 9][..], &vec![0; size as usize], &[7]].concat();
        assert!(drain(&mut grown).unwrap() == expected);
        file.as_file().set_len(size - 1).unwrap();
        assert!(drain(&mut shrunk).unwrap_err().to_string().contains(SHRANK));
        assert!(drain(&mut foreseen).unwrap() == expected);
    }
}
