//! The devices that wait for the host: the serial port, and what the PCI bus holds.
//!
//! Each has a lock of its own, so that a vCPU can use one while the others use the rest of the
//! board. What they have for the board stays on the bus until it is collected.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

use super::bus::Bus;
use super::ones;
use super::pci::Pci;
use super::serial::Uart;
use crate::dma::Dma;
use crate::host::{Console, Control};
use crate::layout::port;

pub struct Peripherals {
    uart: Mutex<Uart>,
    pci: Mutex<Pci>,
    pub(super) bus: Bus,
    /// vmm's init has just announced itself.
    pub(super) became_ready: AtomicBool,
    /// The console has yet to hear of a storm of PMIs.
    pub(super) has_storm: AtomicBool,
}

impl Peripherals {
    pub(super) fn new(memory: Dma, console: Box<dyn Console>) -> Self {
        Self {
            uart: Mutex::new(Uart::new(console)),
            pci: Mutex::new(Pci::new()),
            bus: Bus::new(memory),
            became_ready: AtomicBool::new(false),
            has_storm: AtomicBool::new(false),
        }
    }

    pub fn has_port(port: u16) -> bool {
        matches!(
            port,
            port::SERIAL..=port::SERIAL_LAST | port::PCI_ADDRESS | port::PCI_DATA..=port::PCI_DATA_LAST
        )
    }

    pub fn port_read(&self, port: u16, size: u8) -> u32 {
        let value = match port {
            port::SERIAL..=port::SERIAL_LAST => {
                self.uart().read((port - port::SERIAL) as u8, &self.bus).into()
            }
            port::PCI_ADDRESS if size == 4 => self.pci().address(),
            port::PCI_DATA..=port::PCI_DATA_LAST => {
                self.pci().read_data(port - port::PCI_DATA, size, &self.bus)
            }
            _ => u32::MAX,
        };
        value & ones(size) as u32
    }

    pub fn port_write(&self, now: u64, port: u16, size: u8, value: u32) {
        let value = value & ones(size) as u32;
        match port {
            port::SERIAL..=port::SERIAL_LAST => {
                let mut uart = self.uart();
                let was_ready = uart.console().is_ready();
                uart.write((port - port::SERIAL) as u8, value as u8, &self.bus);
                if !was_ready && uart.console().is_ready() {
                    self.became_ready.store(true, SeqCst);
                }
            }
            port::PCI_ADDRESS if size == 4 => self.pci().set_address(value),
            port::PCI_DATA..=port::PCI_DATA_LAST => {
                self.pci().write_data(now, port - port::PCI_DATA, size, value, &self.bus);
            }
            _ => {}
        }
    }

    pub fn mmio_read(&self, address: u64, size: u8) -> u64 {
        self.pci().mmio_read(address, size, &self.bus).unwrap_or(u64::MAX) & ones(size)
    }

    pub fn mmio_write(&self, now: u64, address: u64, size: u8, value: u64) {
        self.pci().mmio_write(now, address, size, value & ones(size), &self.bus);
    }

    /// Takes in what has arrived from the host, unless another vCPU is using the serial port. That
    /// one comes here next.
    pub fn poll_unless_busy(&self, control: &Control) {
        while (control.has_input() || self.has_storm.load(SeqCst))
            && let Ok(uart) = self.uart.try_lock()
        {
            control.take_input();
            self.poll(uart);
        }
    }

    pub(super) fn poll(&self, mut uart: MutexGuard<Uart>) {
        if self.has_storm.swap(false, SeqCst) {
            uart.console().notice_pmi_storm();
        }
        uart.poll(&self.bus);
    }

    pub(super) fn uart(&self) -> MutexGuard<'_, Uart> {
        self.uart.lock().unwrap()
    }

    pub(super) fn pci(&self) -> MutexGuard<'_, Pci> {
        self.pci.lock().unwrap()
    }
}
