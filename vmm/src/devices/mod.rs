//! The devices of the machine, shared by both engines.
//!
//! They are plain state machines that never read a host clock: each call is given `now`, in ticks
//! of the machine clock, which is the TSC. An address or port that nothing claims reads as all
//! ones and ignores writes.

mod apic;
mod bus;
mod fw_cfg;
mod pci;
mod peripherals;
mod pit;
pub mod power;
mod rtc;
mod serial;
#[cfg(test)]
mod tests;
pub mod virtio;

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use apic::{ApicKind, LocalApic, Lvtpc, MAX_CPUS, PmiFate};
pub use pci::{Function as PciFunction, MAX_DEVICES as MAX_PCI_DEVICES};
pub use peripherals::Peripherals;

use crate::dma::Dma;
use crate::host::Console;
use crate::layout::{irq, port};
use crate::outcome::Outcome;
use apic::Interrupts;
use fw_cfg::FwCfg;
use pit::Pit;
use rtc::Rtc;

pub struct BoardConfig {
    pub cpus: usize,
    /// The rate of the machine clock.
    pub clock_hz: u64,
    /// The date when the machine clock reads zero.
    pub date: SystemTime,
    pub apic: ApicKind,
}

pub struct Board {
    chipset: Chipset,
    peripherals: Arc<Peripherals>,
    /// The guest RAM that peripherals have written.
    written: Vec<Range<u64>>,
    became_ready: bool,
    outcome: Option<Outcome>,
}

/// The devices that answer at once.
#[derive(Clone, Serialize, Deserialize)]
struct Chipset {
    interrupts: Interrupts,
    pit: Pit,
    rtc: Rtc,
    fw_cfg: FwCfg,
    /// The 8259s deliver nothing. A kernel without ACPI numbers its ISA interrupts only if it
    /// finds that their mask registers hold a value.
    pic_masks: [u8; 2],
}

/// A board whose PCI slots are empty, or hold devices that the guest has yet to find.
#[derive(Serialize, Deserialize)]
pub struct SavedBoard {
    chipset: Chipset,
    uart: serial::Saved,
    pci_address: u32,
}

impl Board {
    pub fn new(config: &BoardConfig, memory: Dma, console: Box<dyn Console>) -> Self {
        Self {
            chipset: Chipset {
                interrupts: Interrupts::new(config.cpus, config.apic),
                pit: Pit::new(config.clock_hz),
                rtc: Rtc::new(config.date, config.clock_hz),
                fw_cfg: FwCfg::new(config.cpus),
                pic_masks: [u8::MAX; 2],
            },
            peripherals: Arc::new(Peripherals::new(memory, console)),
            written: Vec::new(),
            became_ready: false,
            outcome: None,
        }
    }

    /// Fills the next PCI slot, of which there are [`MAX_PCI_DEVICES`].
    pub fn plug(&mut self, function: Box<dyn PciFunction>) {
        self.peripherals.pci().plug(function);
    }

    /// For use without the board. Call [`Self::collect`] afterwards.
    pub fn peripherals(&self) -> Arc<Peripherals> {
        self.peripherals.clone()
    }

    /// `None` once the guest has heard from the host.
    pub fn save(&self) -> Option<SavedBoard> {
        let (uart, pci_address) =
            (self.peripherals.uart().save()?, self.peripherals.pci().address());
        Some(SavedBoard { chipset: self.chipset.clone(), uart, pci_address })
    }

    /// For a board that is new, with RAM as it was.
    pub fn restore(&mut self, SavedBoard { chipset, uart, pci_address }: SavedBoard) {
        self.chipset = chipset;
        self.peripherals.uart().restore(uart);
        self.peripherals.pci().set_address(pci_address);
    }

    pub fn port_read(&mut self, now: u64, port: u16, size: u8) -> u32 {
        let Chipset { pit, rtc, fw_cfg, pic_masks, .. } = &mut self.chipset;
        let byte = match port {
            port::PIC_MASTER_MASK => pic_masks[0],
            port::PIC_SLAVE_MASK => pic_masks[1],
            port::PIT_COUNTER_0 => pit.counter_0.read(now),
            port::PIT_COUNTER_2 => pit.counter_2.read(now),
            port::NMI_STATUS => pit.read_status(now),
            port::RTC_DATA => rtc.read(now),
            port::FW_CFG_DATA => fw_cfg.read(),
            port::KEYBOARD_COMMAND => power::KEYBOARD_STATUS,
            port::SLEEP | port::RESET_CONTROL => 0,
            _ => return self.on_peripherals(|them| them.port_read(port, size)),
        };
        byte.into()
    }

    pub fn port_write(&mut self, now: u64, port: u16, size: u8, value: u32) {
        let Chipset { interrupts, pit, rtc, fw_cfg, pic_masks } = &mut self.chipset;
        let value = value & ones(size) as u32;
        let byte = value as u8;
        match port {
            port::PIC_MASTER_MASK => pic_masks[0] = byte,
            port::PIC_SLAVE_MASK => pic_masks[1] = byte,
            port::PIT_COUNTER_0 => pit.counter_0.write(now, byte),
            port::PIT_COUNTER_2 => pit.counter_2.write(now, byte),
            port::PIT_CONTROL => pit.write_control(now, byte),
            port::NMI_STATUS => pit.write_status(now, byte),
            port::RTC_INDEX => rtc.select(byte),
            port::RTC_DATA => rtc.write(byte),
            port::FW_CFG_SELECTOR => fw_cfg.select(value as u16),
            port::TEST_PINS..=port::TEST_PINS_LAST => {
                interrupts.set_line((port - port::TEST_PINS) as u8, value != 0);
            }
            _ if Peripherals::has_port(port) => {
                self.on_peripherals(|them| them.port_write(now, port, size, value));
            }
            // The first outcome stands.
            _ => self.outcome = self.outcome.take().or(power::outcome_of_write(port, value)),
        }
    }

    /// Whether an access by this CPU is for an APIC, and so not for the peripherals.
    pub fn has_address(&self, cpu: usize, address: u64) -> bool {
        self.chipset.interrupts.has_address(cpu, address)
    }

    pub fn mmio_read(&mut self, cpu: usize, now: u64, address: u64, size: u8) -> u64 {
        match self.chipset.interrupts.mmio_read(cpu, now, address) {
            Some(value) => u64::from(value) & ones(size),
            None => self.on_peripherals(|them| them.mmio_read(address, size)),
        }
    }

    pub fn mmio_write(&mut self, cpu: usize, now: u64, address: u64, size: u8, value: u64) {
        if self.has_address(cpu, address) {
            self.chipset.interrupts.mmio_write(cpu, now, address, (value & ones(size)) as u32);
        } else {
            self.on_peripherals(|them| them.mmio_write(now, address, size, value));
        }
    }

    pub fn waits_for_start_up(&self, cpu: usize) -> bool {
        self.chipset.interrupts.local[cpu].waits_for_start_up()
    }

    pub fn apic(&mut self, cpu: usize) -> &mut LocalApic {
        &mut self.chipset.interrupts.local[cpu]
    }

    /// When a timer next interrupts.
    pub fn next_deadline(&self) -> Option<u64> {
        let apics = self.chipset.interrupts.local.iter().filter_map(LocalApic::next_deadline);
        apics.chain(self.next_pit_deadline()).min()
    }

    pub fn next_pit_deadline(&self) -> Option<u64> {
        self.chipset.pit.counter_0.next_edge()
    }

    /// Fires the timers that are due, and takes in what has arrived from the host.
    pub fn advance(&mut self, now: u64) {
        self.advance_timers(now);
        self.on_peripherals(|them| them.poll(them.uart()));
    }

    pub fn advance_timers(&mut self, now: u64) {
        let Chipset { interrupts, pit, .. } = &mut self.chipset;
        for apic in &mut interrupts.local {
            apic.advance(now);
            if apic.take_storm() {
                self.peripherals.has_storm.store(true, SeqCst);
            }
        }
        if pit.counter_0.advance(now) {
            interrupts.set_line(irq::TIMER, true);
            interrupts.set_line(irq::TIMER, false);
        }
    }

    /// Takes what the peripherals have for the rest of the machine.
    pub fn collect(&mut self) {
        let Peripherals { bus, became_ready, .. } = &*self.peripherals;
        for (pin, asserted) in bus.take_lines() {
            self.chipset.interrupts.set_line(pin, asserted);
        }
        self.written.extend(bus.memory.take_written());
        self.became_ready |= became_ready.swap(false, SeqCst);
    }

    fn on_peripherals<T>(&mut self, access: impl FnOnce(&Peripherals) -> T) -> T {
        let result = access(&self.peripherals);
        self.collect();
        result
    }

    /// A bit for each CPU whose APIC got something new since the last call.
    pub fn take_woken(&mut self) -> u64 {
        let apics = self.chipset.interrupts.local.iter_mut().enumerate();
        apics.fold(0, |mask, (cpu, apic)| mask | u64::from(apic.take_woken()) << cpu)
    }

    /// The guest RAM that devices wrote since the last call.
    pub fn take_written(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.written.drain(..)
    }

    /// Whether [`Self::take_outcome`] or [`Self::take_ready`] has news.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.outcome.is_some() || self.became_ready || self.has_restarted()
    }

    pub fn take_outcome(&mut self) -> Option<Outcome> {
        self.outcome.take().or(self.has_restarted().then_some(Outcome::Reboot))
    }

    /// Whether vmm's init has announced itself since the last call.
    pub fn take_ready(&mut self) -> bool {
        mem::take(&mut self.became_ready)
    }

    /// INIT sends the boot processor to the reset vector, which is to say into the firmware.
    fn has_restarted(&self) -> bool {
        self.waits_for_start_up(0)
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
