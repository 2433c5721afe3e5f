//! The console: vm-superio's 16550A, wired to the host and to the I/O APIC.
//!
//! Sending takes no time. Input stays with the host until the guest listens for it, because
//! drivers throw away whatever they find in the FIFO while they set the port up.

use std::cell::Cell;
use std::convert::Infallible;
use std::iter;

use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};

use super::Bus;
use crate::host::Console;
use crate::layout::irq;

const IER: u8 = 1;
const IIR: u8 = 2;
const LCR: u8 = 3;
const MCR: u8 = 4;
const LSR: u8 = 5;

const IER_RECEIVED_DATA: u8 = 1 << 0;
const IIR_NONE: u8 = 1 << 0;
const IIR_TRANSMITTER_EMPTY: u8 = 1 << 1;
const IIR_RECEIVED_DATA: u8 = 1 << 2;
const LCR_DIVISOR_LATCH: u8 = 1 << 7;
const MCR_LOOPBACK: u8 = 1 << 4;
const LSR_DATA_READY: u8 = 1 << 0;
const FIFO_SIZE: usize = 16;

/// The transmitter is always ready, so a guest that reads LSR this often in a row awaits input.
const POLLS_THAT_AWAIT_INPUT: u8 = 8;

#[derive(Default)]
struct Edge(Cell<bool>);

impl Trigger for Edge {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.set(true);
        Ok(())
    }
}

pub struct Uart {
    chip: Serial<Edge, NoEvents, Vec<u8>>,
    console: Box<dyn Console>,
    interrupts_on_input: bool,
    polls: u8,
}

impl Uart {
    pub fn new(console: Box<dyn Console>) -> Self {
        let chip = Serial::new(Edge::default(), Vec::new());
        Self { chip, console, interrupts_on_input: false, polls: 0 }
    }

    pub fn read(&mut self, offset: u8, bus: &mut Bus) -> u8 {
        self.polls = if offset == LSR { self.polls.saturating_add(1) } else { 0 };
        self.poll(bus);
        let value = self.chip.read(offset);
        // vm-superio forgets received data once IIR or one byte has been read. A 16550 names it,
        // above an empty transmitter, for as long as any is left.
        if offset == IIR && self.interrupts_on_input && self.has_input() {
            return value & !(IIR_NONE | IIR_TRANSMITTER_EMPTY) | IIR_RECEIVED_DATA;
        }
        value
    }

    pub fn write(&mut self, offset: u8, value: u8, bus: &mut Bus) {
        self.polls = 0;
        if offset == IER && self.chip.read(LCR) & LCR_DIVISOR_LATCH == 0 {
            self.interrupts_on_input = value & IER_RECEIVED_DATA != 0;
            // vm-superio keeps a cause that has been disabled, and then gives no edge when it is
            // enabled again. Reading IIR clears them all, and the write raises those that hold.
            self.chip.read(IIR);
        }
        self.chip.write(offset, value).expect("neither a Vec nor an Edge can fail");
        if let Some(byte) = self.chip.writer_mut().pop() {
            self.console.transmit(byte);
            for range in self.console.take_written() {
                bus.wrote(range);
            }
        }
        self.poll(bus);
    }

    /// Refills an empty FIFO if the guest is listening, and passes on the chip's interrupt.
    pub fn poll(&mut self, bus: &mut Bus) {
        let listening = self.interrupts_on_input || self.polls >= POLLS_THAT_AWAIT_INPUT;
        if listening && !self.has_input() && self.chip.read(MCR) & MCR_LOOPBACK == 0 {
            for byte in iter::from_fn(|| self.console.receive()).take(FIFO_SIZE) {
                self.chip.enqueue_raw_bytes(&[byte]).expect("the FIFO was empty");
            }
        }
        if self.chip.interrupt_evt().0.take() {
            bus.pulse_irq(irq::SERIAL);
        }
    }

    pub fn notice_pmi_storm(&mut self) {
        self.console.notice_pmi_storm();
    }

    fn has_input(&mut self) -> bool {
        self.chip.read(LSR) & LSR_DATA_READY != 0
    }
}
