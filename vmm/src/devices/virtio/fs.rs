//! The file system device (virtio 1.2, section 5.11), with one request queue and no DAX window.

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::{Immutable, IntoBytes};

use super::Device;
use crate::fuse;

/// `virtio_fs_config`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Config {
    tag: [u8; 36],
    num_request_queues: u32,
}

pub struct FileSystem {
    config: Config,
    server: fuse::Server,
}

impl FileSystem {
    /// The guest mounts it by `tag`, of at most 36 bytes.
    pub fn new(tag: &str, server: fuse::Server) -> Self {
        let mut config = Config { tag: [0; _], num_request_queues: Self::QUEUES as u32 - 1 };
        config.tag[..tag.len()].copy_from_slice(tag.as_bytes());
        Self { config, server }
    }
}

impl Device for FileSystem {
    const ID: u32 = VIRTIO_ID_FS;
    /// The high-priority queue and one for requests.
    const QUEUES: usize = 2;
    const MAX_REQUEST: usize = fuse::MAX_REQUEST;

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> &[u8] {
        self.config.as_bytes()
    }

    fn answer(&mut self, now: u64, request: &[u8], _: usize, reply: &mut Vec<u8>) -> Option<()> {
        self.server.answer(now, request, reply);
        Some(())
    }
}
