//! LVTPC, the local APIC's entry for PMIs, as a trace shows it.

use serde::{Deserialize, Serialize};

/// The entry's value, or that of an extended entry.
#[derive(Clone, Copy)]
pub struct Lvtpc(pub u32);

impl Lvtpc {
    pub fn fields(self) -> impl Iterator<Item = (&'static str, u64)> {
        let value = u64::from(self.0);
        [("Vector", value & 0xFF), ("DeliveryMode", value >> 8 & 7), ("Mask", value >> 16 & 1)]
            .into_iter()
    }
}

/// What the entry has done with a PMI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PmiFate {
    /// Sent it to the processor.
    Sent,
    /// Kept it, since the last PMI has left the entry masked. It is sent or dropped later.
    Held,
    Dropped,
}
