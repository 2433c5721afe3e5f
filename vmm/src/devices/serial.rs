//! The console: vm-superio's 16550A, wired to the host and to the I/O APIC.
//!
//! Sending takes no time. Input stays with the host until the guest listens for it, because
//! drivers throw away whatever they find in the FIFO while they set the port up.

use std::cell::Cell;
use std::convert::Infallible;
use std::iter;

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use super::bus::Bus;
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
/// A boot that says more than this is not saved.
const MAX_SENT: usize = 1 << 20;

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
    /// All that the guest has sent, for as long as nothing else has shaped the console.
    sent: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    #[serde(with = "Registers")]
    chip: SerialState,
    interrupts_on_input: bool,
    polls: u8,
    sent: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Uart {
    pub fn new(console: Box<dyn Console>) -> Self {
        let chip = Serial::new(Edge::default(), Vec::new());
        Self { chip, console, interrupts_on_input: false, polls: 0, sent: Some(Vec::new()) }
    }

    pub fn read(&mut self, offset: u8, bus: &Bus) -> u8 {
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

    pub fn write(&mut self, offset: u8, value: u8, bus: &Bus) {
        self.polls = 0;
        if offset == IER && self.chip.read(LCR) & LCR_DIVISOR_LATCH == 0 {
            self.interrupts_on_input = value & IER_RECEIVED_DATA != 0;
            // vm-superio keeps a cause that has been disabled, and then gives no edge when it is
            // enabled again. Reading IIR clears them all, and the write raises those that hold.
            self.chip.read(IIR);
        }
        self.chip.write(offset, value).expect("neither a Vec nor an Edge can fail");
        if let Some(byte) = self.chip.writer_mut().pop() {
            let is_replayable = |sent: &Vec<u8>| sent.len() < MAX_SENT && !self.console.is_ready();
            self.sent = self.sent.take().filter(is_replayable);
            self.sent.iter_mut().for_each(|sent| sent.push(byte));
            self.console.transmit(byte);
        }
        self.poll(bus);
    }

    /// Refills an empty FIFO if the guest is listening, and passes on the chip's interrupt.
    pub fn poll(&mut self, bus: &Bus) {
        let listening = self.interrupts_on_input || self.polls >= POLLS_THAT_AWAIT_INPUT;
        if listening && !self.has_input() && self.chip.read(MCR) & MCR_LOOPBACK == 0 {
            for byte in iter::from_fn(|| self.console.receive()).take(FIFO_SIZE) {
                self.chip.enqueue_raw_bytes(&[byte]).expect("the FIFO was empty");
                self.sent = None;
            }
        }
        if self.chip.interrupt_evt().0.take() {
            bus.pulse(irq::SERIAL);
        }
    }

    pub fn console(&mut self) -> &mut dyn Console {
        &mut *self.console
    }

    pub fn save(&self) -> Option<Saved> {
        let Self { interrupts_on_input, polls, .. } = *self;
        Some(Saved {
            chip: self.chip.state(),
            interrupts_on_input,
            polls,
            sent: self.sent.clone()?,
        })
    }

    /// The console is brought to where it was by hearing the same bytes.
    pub fn restore(&mut self, Saved { chip, interrupts_on_input, polls, sent }: Saved) {
        self.chip = Serial::from_state(&chip, Edge::default(), NoEvents, Vec::new())
            .expect("its FIFO is empty");
        // vm-superio raises a pending cause again, but the I/O APIC has had that edge.
        self.chip.interrupt_evt().0.take();
        sent.iter().for_each(|&byte| self.console.transmit(byte));
        (self.interrupts_on_input, self.polls, self.sent) =
            (interrupts_on_input, polls, Some(sent));
    }

    fn has_input(&mut self) -> bool {
        self.chip.read(LSR) & LSR_DATA_READY != 0
    }
}
