//! One PCI bus, behind ports 0xCF8 and 0xCFC and in memory: a host bridge and 31 free slots.
//!
//! A device has one memory BAR, already assigned, and interrupts through INTA#, which asks nothing
//! of the guest's kernel configuration. There is no MSI, and extended registers read as zero.

use std::ops::Range;

use super::bus::Bus;
use super::{read_bytes, write_bytes};
use crate::layout::{PAGE_SIZE, PCI_ECAM, PCI_SLOTS, PCI_WINDOW, irq};

pub const MAX_DEVICES: usize = (PCI_SLOTS.end - PCI_SLOTS.start) as usize;

const ADDRESS_ENABLE: u32 = 1 << 31;
const ADDRESS_FUNCTION_SHIFT: u32 = 8;
const ADDRESS_REGISTER: u32 = 0xFC;

const FUNCTIONS_PER_SLOT: u64 = 8;
const ECAM_BYTES_PER_FUNCTION: u64 = 4096;

const VENDOR_ID: usize = 0x00;
const DEVICE_ID: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_ID: usize = 0x08;
const CLASS: usize = 0x0A;
const BAR_0: usize = 0x10;
const CAPABILITIES_POINTER: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3C;
const INTERRUPT_PIN: usize = 0x3D;
const FIRST_CAPABILITY: usize = 0x40;
const CONFIG_SIZE: usize = 256;

const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
const COMMAND_INTERRUPT_DISABLE: u16 = 1 << 10;
const STATUS_CAPABILITIES: u16 = 1 << 4;
const CLASS_HOST_BRIDGE: u16 = 0x0600;
const INTA: u8 = 1;
const VENDOR_SPECIFIC: u8 = 0x09;
/// Red Hat's vendor and device IDs for a generic virtual host bridge.
const HOST_BRIDGE: Identity = Identity { vendor: 0x1B36, device: 0x0008, class: CLASS_HOST_BRIDGE };
const BAR_SIZE: u64 = PAGE_SIZE;

pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    /// The base class and the subclass.
    pub class: u16,
}

/// What a slot holds. The bus keeps its configuration space, and offsets are into its BAR.
pub trait Function: Send {
    fn identity(&self) -> Identity;

    /// What follows the length in each of its vendor-specific capabilities.
    fn capabilities(&self) -> Vec<Vec<u8>>;

    /// Whether it asserts INTA#.
    fn interrupts(&self) -> bool;

    fn read(&mut self, offset: usize, size: u8) -> u64;

    fn write(&mut self, now: u64, offset: usize, size: u8, value: u64, bus: &Bus);
}

struct ConfigSpace {
    bytes: [u8; CONFIG_SIZE],
    writable: [u8; CONFIG_SIZE],
}

impl ConfigSpace {
    fn new(Identity { vendor, device, class }: Identity) -> Self {
        let mut config = Self { bytes: [0; _], writable: [0; _] };
        config.define(VENDOR_ID, &vendor.to_le_bytes(), &[]);
        config.define(DEVICE_ID, &device.to_le_bytes(), &[]);
        config.define(REVISION_ID, &[1], &[]);
        config.define(CLASS, &class.to_le_bytes(), &[]);
        config
    }

    fn of(function: &dyn Function, slot: u8) -> Self {
        let mut config = Self::new(function.identity());
        let commands = COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_INTERRUPT_DISABLE;
        config.define(COMMAND, &COMMAND_MEMORY.to_le_bytes(), &commands.to_le_bytes());
        config.define(STATUS, &STATUS_CAPABILITIES.to_le_bytes(), &[]);
        let address = (PCI_WINDOW.start + u64::from(slot) * BAR_SIZE) as u32;
        config.define(BAR_0, &address.to_le_bytes(), &(!(BAR_SIZE as u32 - 1)).to_le_bytes());
        config.define(INTERRUPT_LINE, &[irq::of_pci_slot(slot)], &[u8::MAX]);
        config.define(INTERRUPT_PIN, &[INTA], &[]);
        let (mut link, mut offset) = (CAPABILITIES_POINTER, FIRST_CAPABILITY);
        for body in function.capabilities() {
            let capability = [&[VENDOR_SPECIFIC, 0, 3 + body.len() as u8], &body[..]].concat();
            config.define(link, &[offset as u8], &[]);
            config.define(offset, &capability, &[]);
            (link, offset) = (offset + 1, offset + capability.len());
        }
        config
    }

    fn define(&mut self, offset: usize, value: &[u8], writable: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
        self.writable[offset..][..writable.len()].copy_from_slice(writable);
    }

    fn write(&mut self, offset: usize, size: u8, value: u64) {
        let mut new = self.bytes;
        write_bytes(&mut new, offset, size, value);
        for ((byte, new), writable) in self.bytes.iter_mut().zip(new).zip(self.writable) {
            *byte = *byte & !writable | new & writable;
        }
    }

    fn commands(&self, bit: u16) -> bool {
        read_bytes(&self.bytes, COMMAND, 2) as u16 & bit != 0
    }

    fn bar(&self) -> Option<Range<u64>> {
        let start = read_bytes(&self.bytes, BAR_0, 4);
        self.commands(COMMAND_MEMORY).then_some(start..start + BAR_SIZE)
    }
}

pub struct Pci {
    address: u32,
    slots: Vec<(ConfigSpace, Option<Box<dyn Function>>)>,
}

impl Pci {
    pub fn new() -> Self {
        Self { address: 0, slots: vec![(ConfigSpace::new(HOST_BRIDGE), None)] }
    }

    /// Fills the next slot, of which there are [`MAX_DEVICES`].
    pub fn plug(&mut self, function: Box<dyn Function>) {
        let slot = self.slots.len();
        assert!(slot <= MAX_DEVICES, "the bus is full");
        self.slots.push((ConfigSpace::of(&*function, slot as u8), Some(function)));
    }

    pub fn address(&self) -> u32 {
        self.address
    }

    pub fn set_address(&mut self, address: u32) {
        self.address = address;
    }

    /// `byte` counts from the first data port.
    pub fn read_data(&mut self, byte: u16, size: u8, bus: &Bus) -> u32 {
        let value = self.selected(byte).and_then(|address| self.mmio_read(address, size, bus));
        value.unwrap_or(u64::MAX) as u32
    }

    pub fn write_data(&mut self, now: u64, byte: u16, size: u8, value: u32, bus: &Bus) {
        if let Some(address) = self.selected(byte) {
            self.mmio_write(now, address, size, value.into(), bus);
        }
    }

    pub fn mmio_read(&mut self, address: u64, size: u8, bus: &Bus) -> Option<u64> {
        if PCI_ECAM.contains(&address) {
            let (config, offset) = self.decode_config(address)?;
            return Some(read_bytes(&config.bytes, offset, size));
        }
        let (device, offset) = self.decode_bar(address)?;
        let value = device.read(offset, size);
        self.drive_lines(bus);
        Some(value)
    }

    pub fn mmio_write(&mut self, now: u64, address: u64, size: u8, value: u64, bus: &Bus) {
        if let Some((config, offset)) = self.decode_config(address) {
            config.write(offset, size, value);
        } else if let Some((device, offset)) = self.decode_bar(address) {
            device.write(now, offset, size, value, bus);
        } else {
            return;
        }
        self.drive_lines(bus);
    }

    /// Where in memory the register lies that the address port names.
    fn selected(&self, byte: u16) -> Option<u64> {
        let function = u64::from((self.address >> ADDRESS_FUNCTION_SHIFT) as u16);
        let offset = u64::from(self.address & ADDRESS_REGISTER) + u64::from(byte);
        let address = PCI_ECAM.start + function * ECAM_BYTES_PER_FUNCTION + offset;
        (self.address & ADDRESS_ENABLE != 0 && PCI_ECAM.contains(&address)).then_some(address)
    }

    fn decode_config(&mut self, address: u64) -> Option<(&mut ConfigSpace, usize)> {
        let offset = address.checked_sub(PCI_ECAM.start)?;
        let function = offset / ECAM_BYTES_PER_FUNCTION;
        let (config, _) = self.slots.get_mut((function / FUNCTIONS_PER_SLOT) as usize)?;
        let register = (offset % ECAM_BYTES_PER_FUNCTION) as usize;
        function.is_multiple_of(FUNCTIONS_PER_SLOT).then_some((config, register))
    }

    fn decode_bar(&mut self, address: u64) -> Option<(&mut Box<dyn Function>, usize)> {
        self.slots.iter_mut().find_map(|(config, device)| {
            let bar = config.bar().filter(|bar| bar.contains(&address))?;
            Some((device.as_mut()?, (address - bar.start) as usize))
        })
    }

    /// Slots may share a pin, which is asserted while any of them asks.
    fn drive_lines(&self, bus: &Bus) {
        let mut asserted = 0u32;
        for (slot, (config, device)) in (0..).zip(&self.slots) {
            let asks = device.as_ref().is_some_and(|device| device.interrupts())
                && !config.commands(COMMAND_INTERRUPT_DISABLE);
            asserted |= u32::from(asks) << irq::of_pci_slot(slot);
        }
        for pin in irq::PCI {
            bus.set_line(pin, asserted >> pin & 1 != 0);
        }
    }
}
