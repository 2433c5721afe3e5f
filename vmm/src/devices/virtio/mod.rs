//! Virtio 1.2 devices, and the PCI transport that carries them.
//!
//! Requests are answered within the write that announces them, so they take no guest time and
//! repeat exactly. The transport alone touches guest RAM: a device sees bytes.

mod block;
mod fs;
mod transport;

pub use block::{Disk, DiskError};
pub use fs::FileSystem;
pub use transport::Virtio;

/// A device of one type, whatever its transport.
pub trait Device: Send {
    /// Its device ID.
    const ID: u32;
    const QUEUES: usize;
    /// A request that brings more bytes than this stops the device.
    const MAX_REQUEST: usize;

    /// The feature bits of its own type.
    fn features(&self) -> u64;

    /// Its configuration space, which the driver cannot write.
    fn config(&self) -> &[u8];

    /// Replaces `reply` with the answer to `request`, for which the driver has `room` bytes.
    /// Gives `None` if there is no way to answer, which stops the device.
    fn answer(&mut self, now: u64, request: &[u8], room: usize, reply: &mut Vec<u8>) -> Option<()>;
}
