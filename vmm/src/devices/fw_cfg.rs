//! The few items of QEMU's firmware configuration device that kvm-unit-tests read.
//!
//! There are no files and no DMA. Every other item reads as zeros.

use serde::{Deserialize, Serialize};

const SIGNATURE: u16 = 0x00;
const INTERFACE: u16 = 0x01;
const CPU_COUNT: u16 = 0x05;
const MAX_CPU_COUNT: u16 = 0x0F;

const TRADITIONAL_INTERFACE: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct FwCfg {
    cpus: u32,
    /// What is left of the selected item, next byte lowest.
    unread: u32,
}

impl FwCfg {
    pub fn new(cpus: usize) -> Self {
        Self { cpus: cpus as u32, unread: 0 }
    }

    pub fn select(&mut self, key: u16) {
        self.unread = match key {
            SIGNATURE => u32::from_le_bytes(*b"QEMU"),
            INTERFACE => TRADITIONAL_INTERFACE,
            CPU_COUNT | MAX_CPU_COUNT => self.cpus,
            _ => 0,
        };
    }

    pub fn read(&mut self) -> u8 {
        let byte = self.unread as u8;
        self.unread >>= 8;
        byte
    }
}
