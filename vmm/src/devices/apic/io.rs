//! An I/O APIC with 24 edge- or level-triggered pins and an EOI register.
//!
//! Devices say whether their line is asserted, so the polarity bit is stored and has no effect.

use serde::{Deserialize, Serialize};

use super::message::{LEVEL_TRIGGERED, MASKED, Message};

const PINS: usize = 24;

const IOREGSEL: u64 = 0x00;
const IOWIN: u64 = 0x10;
const EOI: u64 = 0x40;

const ID: u8 = 0x00;
const VERSION: u8 = 0x01;
const ARBITRATION: u8 = 0x02;
const REDIRECTION: u8 = 0x10;
const REDIRECTION_END: u8 = REDIRECTION + 2 * PINS as u8;

const VERSION_VALUE: u32 = (PINS as u32 - 1) << 16 | 0x20;
const ID_BITS: u32 = 0x0F00_0000;
/// Of the low and the high half of a redirection entry.
const WRITABLE: [u32; 2] = [0x0001_AFFF, 0xFF00_0000];
/// A level-triggered interrupt has been sent and awaits its EOI.
const REMOTE_IRR: u32 = 1 << 14;

#[derive(Clone, Serialize, Deserialize)]
pub struct IoApic {
    id: u32,
    selected: u8,
    entries: [[u32; 2]; PINS],
    /// A bit for each asserted pin.
    lines: u32,
    /// A bit for each pin with a rising edge that `take_message` has not seen.
    edges: u32,
}

impl IoApic {
    pub fn new() -> Self {
        Self { id: 0, selected: 0, entries: [[MASKED, 0]; PINS], lines: 0, edges: 0 }
    }

    pub fn read(&self, offset: u64) -> u32 {
        match (offset, self.selected) {
            (IOREGSEL, selected) => selected.into(),
            (IOWIN, ID | ARBITRATION) => self.id,
            (IOWIN, VERSION) => VERSION_VALUE,
            (IOWIN, index @ REDIRECTION..REDIRECTION_END) => {
                self.entries.as_flattened()[usize::from(index - REDIRECTION)]
            }
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, value: u32) {
        match (offset, self.selected) {
            (IOREGSEL, _) => self.selected = value as u8,
            (EOI, _) => self.end_of_interrupt(value as u8),
            (IOWIN, ID) => self.id = value & ID_BITS,
            (IOWIN, index @ REDIRECTION..REDIRECTION_END) => {
                let index = usize::from(index - REDIRECTION);
                let (entry, half) = (&mut self.entries[index / 2], index % 2);
                entry[half] = entry[half] & !WRITABLE[half] | value & WRITABLE[half];
                if entry[0] & LEVEL_TRIGGERED == 0 {
                    entry[0] &= !REMOTE_IRR;
                }
            }
            _ => {}
        }
    }

    pub fn set_line(&mut self, pin: u8, asserted: bool) {
        let level = u32::from(asserted) << pin;
        self.edges |= level & !self.lines;
        self.lines = self.lines & !(1 << pin) | level;
    }

    pub fn end_of_interrupt(&mut self, vector: u8) {
        for [low, _] in self.entries.iter_mut().filter(|[low, _]| *low as u8 == vector) {
            *low &= !REMOTE_IRR;
        }
    }

    /// The next interrupt that is due. An edge on a masked pin is lost.
    pub fn take_message(&mut self) -> Option<Message> {
        for (pin, entry) in self.entries.iter_mut().enumerate() {
            let edge = self.edges & 1 << pin != 0;
            self.edges &= !(1 << pin);
            let level_triggered = entry[0] & LEVEL_TRIGGERED != 0;
            let due = if level_triggered { self.lines & 1 << pin != 0 } else { edge };
            if due && entry[0] & (MASKED | REMOTE_IRR) == 0 {
                if level_triggered {
                    entry[0] |= REMOTE_IRR;
                }
                return Some(Message::from_redirection(*entry));
            }
        }
        None
    }
}
