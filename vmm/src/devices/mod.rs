//! The devices of the machine, shared by both engines.
//!
//! They are plain state machines that never read a host clock: each call is given `now`, in ticks
//! of the machine clock, which is the TSC. An address or port that nothing claims reads as all
//! ones and ignores writes.

mod apic;
mod bus;
mod fw_cfg;
mod pci;
mod pit;
pub mod power;
mod rtc;
mod serial;
#[cfg(test)]
mod tests;
pub mod virtio;

use std::ops::Range;
use std::time::SystemTime;

use vm_memory::GuestMemoryMmap;

pub use apic::{LocalApic, Lvtpc, MAX_CPUS, PmiFate};
pub use pci::{Function as PciFunction, MAX_DEVICES as MAX_PCI_DEVICES};

use crate::host::Console;
use crate::layout::port;
use crate::outcome::Outcome;
use bus::Bus;
use fw_cfg::FwCfg;
use pci::Pci;
use pit::Pit;
use rtc::Rtc;
use serial::Uart;

pub type VirtioFs = virtio::Virtio<virtio::FileSystem>;

pub struct BoardConfig {
    pub cpus: usize,
    /// The rate of the machine clock.
    pub clock_hz: u64,
    /// The date when the machine clock reads zero.
    pub date: SystemTime,
    /// Delivering a PMI sets the mask bit of LVTPC, as on Intel and not on AMD.
    pub pmi_masks_lvt: bool,
}

pub struct Board {
    bus: Bus,
    uart: Uart,
    pit: Pit,
    rtc: Rtc,
    fw_cfg: FwCfg,
    pci: Pci,
    /// The 8259s deliver nothing. A kernel without ACPI numbers its ISA interrupts only if it
    /// finds that their mask registers hold a value.
    pic_masks: [u8; 2],
}

impl Board {
    pub fn new(
        config: &BoardConfig,
        memory: GuestMemoryMmap,
        console: Box<dyn Console>,
        shares: Vec<VirtioFs>,
    ) -> Self {
        let mut board = Self {
            bus: Bus::new(memory, apic::Interrupts::new(config.cpus, config.pmi_masks_lvt)),
            uart: Uart::new(console),
            pit: Pit::new(config.clock_hz),
            rtc: Rtc::new(config.date, config.clock_hz),
            fw_cfg: FwCfg::new(config.cpus),
            pci: Pci::new(),
            pic_masks: [u8::MAX; 2],
        };
        shares.into_iter().for_each(|share| board.plug(Box::new(share)));
        board
    }

    /// Fills the next PCI slot, of which there are [`MAX_PCI_DEVICES`].
    pub fn plug(&mut self, function: Box<dyn PciFunction>) {
        self.pci.plug(function);
    }

    pub fn port_read(&mut self, now: u64, port: u16, size: u8) -> u32 {
        let byte = match port {
            port::SERIAL..=port::SERIAL_LAST => {
                self.uart.read((port - port::SERIAL) as u8, &mut self.bus)
            }
            port::PIC_MASTER_MASK => self.pic_masks[0],
            port::PIC_SLAVE_MASK => self.pic_masks[1],
            port::PIT_COUNTER_2 => self.pit.read_counter(now),
            port::NMI_STATUS => self.pit.read_status(now),
            port::RTC_DATA => self.rtc.read(now),
            port::FW_CFG_DATA => self.fw_cfg.read(),
            port::KEYBOARD_COMMAND => power::KEYBOARD_STATUS,
            port::SLEEP | port::RESET_CONTROL => 0,
            port::PCI_ADDRESS if size == 4 => return self.pci.address(),
            port::PCI_DATA..=port::PCI_DATA_LAST => {
                return self.pci.read_data(port - port::PCI_DATA, size, &mut self.bus)
                    & ones(size) as u32;
            }
            _ => return ones(size) as u32,
        };
        byte.into()
    }

    pub fn port_write(&mut self, now: u64, port: u16, size: u8, value: u32) {
        let value = value & ones(size) as u32;
        let byte = value as u8;
        match port {
            port::SERIAL..=port::SERIAL_LAST => {
                self.uart.write((port - port::SERIAL) as u8, byte, &mut self.bus);
            }
            port::PIC_MASTER_MASK => self.pic_masks[0] = byte,
            port::PIC_SLAVE_MASK => self.pic_masks[1] = byte,
            port::PIT_COUNTER_2 => self.pit.write_counter(now, byte),
            port::PIT_CONTROL => self.pit.write_control(now, byte),
            port::NMI_STATUS => self.pit.write_status(now, byte),
            port::RTC_INDEX => self.rtc.select(byte),
            port::RTC_DATA => self.rtc.write(byte),
            port::FW_CFG_SELECTOR => self.fw_cfg.select(value as u16),
            port::PCI_ADDRESS if size == 4 => self.pci.set_address(value),
            port::PCI_DATA..=port::PCI_DATA_LAST => {
                self.pci.write_data(now, port - port::PCI_DATA, size, value, &mut self.bus);
            }
            _ => {
                if let Some(outcome) = power::outcome_of_write(port, value) {
                    self.bus.finish(outcome);
                }
            }
        }
    }

    pub fn mmio_read(&mut self, cpu: usize, now: u64, address: u64, size: u8) -> u64 {
        let value = self.bus.interrupts.mmio_read(cpu, now, address).map(u64::from);
        let value = value.or_else(|| self.pci.mmio_read(address, size, &mut self.bus));
        value.unwrap_or(u64::MAX) & ones(size)
    }

    pub fn mmio_write(&mut self, cpu: usize, now: u64, address: u64, size: u8, value: u64) {
        let value = value & ones(size);
        self.bus.interrupts.mmio_write(cpu, now, address, value as u32);
        self.pci.mmio_write(now, address, size, value, &mut self.bus);
    }

    pub fn waits_for_start_up(&self, cpu: usize) -> bool {
        self.bus.interrupts.local[cpu].waits_for_start_up()
    }

    pub fn apic(&mut self, cpu: usize) -> &mut LocalApic {
        &mut self.bus.interrupts.local[cpu]
    }

    /// When a timer next interrupts.
    pub fn next_deadline(&self) -> Option<u64> {
        self.bus.interrupts.local.iter().filter_map(LocalApic::next_deadline).min()
    }

    /// Fires the timers that are due, and takes in what has arrived from the host.
    pub fn advance(&mut self, now: u64) {
        for apic in &mut self.bus.interrupts.local {
            apic.advance(now);
            if apic.take_storm() {
                self.uart.notice_pmi_storm();
            }
        }
        self.uart.poll(&mut self.bus);
    }

    /// A bit for each CPU whose APIC got something new since the last call.
    pub fn take_woken(&mut self) -> u64 {
        let apics = self.bus.interrupts.local.iter_mut().enumerate();
        apics.fold(0, |mask, (cpu, apic)| mask | u64::from(apic.take_woken()) << cpu)
    }

    /// The guest RAM that devices wrote since the last call.
    pub fn take_written(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.bus.take_written()
    }

    pub fn take_outcome(&mut self) -> Option<Outcome> {
        self.bus.take_outcome()
    }
}

/// The bits of an access of `size` bytes.
fn ones(size: u8) -> u64 {
    !u64::MAX.unbounded_shl(8 * u32::from(size))
}

/// An access to registers that are kept as bytes. Those past the end read as zero.
fn read_bytes(registers: &[u8], offset: usize, size: u8) -> u64 {
    let bytes = registers.iter().skip(offset).take(size.into());
    bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn write_bytes(registers: &mut [u8], offset: usize, size: u8, value: u64) {
    let bytes = registers.iter_mut().skip(offset).take(size.into());
    bytes.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
}

/// How many periods of a clock of `hz` fit in `ticks` of the machine clock.
fn periods(ticks: u64, clock_hz: u64, hz: u64) -> u64 {
    (u128::from(ticks) * u128::from(hz) / u128::from(clock_hz)) as u64
}
