//! The interrupt controllers: an xAPIC for each CPU, one I/O APIC, and the routing between them.
//!
//! A CPU's APIC ID starts as its number. SMIs and ExtINT go nowhere.

mod io;
mod local;
mod lvtpc;
mod message;
mod timer;

use serde::{Deserialize, Serialize};

pub use local::{ApicKind, LocalApic};
pub use lvtpc::{Lvtpc, PmiFate};

use crate::layout::{IO_APIC, PAGE_SIZE};
use io::IoApic;
use local::Effect;
use message::{Delivery, Message};

/// As many as a `u64` has bits, since sets of CPUs are masks.
pub const MAX_CPUS: usize = 64;

/// Both kinds of APIC have a 32-bit register at the start of every 16 bytes.
const REGISTER_STRIDE: u64 = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Interrupts {
    pub local: Vec<LocalApic>,
    io: IoApic,
}

impl Interrupts {
    pub fn new(cpus: usize, kind: ApicKind) -> Self {
        let local = (0..cpus).map(|cpu| LocalApic::new(cpu as u8, kind)).collect();
        Self { local, io: IoApic::new() }
    }

    pub fn has_address(&self, cpu: usize, address: u64) -> bool {
        let page = address - address % PAGE_SIZE;
        self.local[cpu].page() == Some(page) || page == IO_APIC
    }

    /// `None` if the address is not an APIC's.
    pub fn mmio_read(&mut self, cpu: usize, now: u64, address: u64) -> Option<u32> {
        let (page, offset) = (address - address % PAGE_SIZE, address % PAGE_SIZE);
        let byte = offset % REGISTER_STRIDE;
        let register = if self.local[cpu].page() == Some(page) {
            self.local[cpu].read(now, offset - byte)
        } else if page == IO_APIC {
            self.io.read(offset - byte)
        } else {
            return None;
        };
        Some(register.unbounded_shr(8 * byte as u32))
    }

    pub fn mmio_write(&mut self, cpu: usize, now: u64, address: u64, value: u32) {
        let (page, offset) = (address - address % PAGE_SIZE, address % PAGE_SIZE);
        if !offset.is_multiple_of(REGISTER_STRIDE) {
            return;
        }
        if self.local[cpu].page() == Some(page) {
            match self.local[cpu].write(now, offset, value) {
                Some(Effect::Send(message)) => self.send(message),
                Some(Effect::LevelEoi(vector)) => {
                    self.io.end_of_interrupt(vector);
                    self.serve_io_apic();
                }
                None => {}
            }
        } else if page == IO_APIC {
            self.io.write(offset, value);
            self.serve_io_apic();
        }
    }

    pub fn set_line(&mut self, pin: u8, asserted: bool) {
        self.io.set_line(pin, asserted);
        if asserted {
            self.serve_io_apic();
        }
    }

    fn serve_io_apic(&mut self) {
        while let Some(message) = self.io.take_message() {
            self.send(message);
        }
    }

    fn send(&mut self, message: Message) {
        let targets = self.local.iter_mut().filter(|apic| apic.is_target(message.destination));
        if message.delivery == Delivery::LowestPriority {
            if let Some(apic) = targets.min_by_key(|apic| apic.arbitration_key()) {
                apic.accept(message);
            }
        } else {
            targets.for_each(|apic| apic.accept(message));
        }
    }
}
