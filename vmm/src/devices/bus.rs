//! What a peripheral can reach beyond its own registers: RAM and its interrupt line.

use std::mem;
use std::sync::Mutex;

use crate::dma::Dma;

pub struct Bus {
    pub memory: Dma,
    /// Pins of the I/O APIC with their new levels, in order, which the board has yet to pass on.
    lines: Mutex<Vec<(u8, bool)>>,
}

impl Bus {
    pub(super) fn new(memory: Dma) -> Self {
        Self { memory, lines: Mutex::default() }
    }

    pub(super) fn set_line(&self, pin: u8, asserted: bool) {
        self.lines.lock().unwrap().push((pin, asserted));
    }

    /// Gives a pin one edge.
    pub(super) fn pulse(&self, pin: u8) {
        self.lines.lock().unwrap().extend([(pin, true), (pin, false)]);
    }

    pub(super) fn take_lines(&self) -> Vec<(u8, bool)> {
        mem::take(&mut self.lines.lock().unwrap())
    }
}
