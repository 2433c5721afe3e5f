//! Every fixed address, port and interrupt line of the machine.

use std::ops::Range;

pub use x86::PAGE_SIZE;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The word of the BIOS data area that asks for a warm or a cold start.
pub const RESET_FLAG: u64 = 0x472;
pub const BOOT_GDT: u64 = 0x1000;
/// Linux's `boot_params`, or the Multiboot information block.
pub const BOOT_INFO: u64 = 0x2000;
/// Linux's `setup_data` list, or Multiboot's memory map and module list.
pub const BOOT_LISTS: u64 = 0x3000;
pub const BOOT_STACK_TOP: u64 = 0x8000;
/// Six pages that map the first 4 GiB to itself.
pub const BOOT_PAGE_TABLES: u64 = 0x8000;
pub const COMMAND_LINE: Range<u64> = 0x2_0000..0x3_0000;
/// RAM that the memory map reserves, where a PC has its video memory and BIOS.
pub const FIRMWARE: Range<u64> = 0x9_FC00..MIB;
pub const ACPI_TABLES: u64 = 0xE_0000;
pub const MP_TABLE: u64 = 0xF_0000;
pub const RESET_VECTOR: u64 = 0xF_FFF0;

/// No RAM lies here. What does not fit below continues above.
pub const DEVICE_HOLE: Range<u64> = 3 * GIB..4 * GIB;
pub const PCI_WINDOW: Range<u64> = 0xE000_0000..0xF000_0000;
/// The configuration space of PCI bus 0.
pub const PCI_ECAM: Range<u64> = 0xF000_0000..0xF000_0000 + MIB;
/// Those that devices fill. The host bridge has slot 0.
pub const PCI_SLOTS: Range<u8> = 1..32;
pub const IO_APIC: u64 = 0xFEC0_0000;
pub const LOCAL_APIC: u64 = x86::apic::BASE.0;
/// A page that is mapped only while no vCPU runs, to flush KVM's shadow MMU.
pub const KVM_SPARE_PAGE: u64 = 0xFFFB_0000;
/// Three pages that KVM needs for real mode on older Intel hosts.
pub const KVM_TSS: u64 = 0xFFFB_D000;

pub mod port {
    pub const PIC_MASTER_MASK: u16 = 0x21;
    pub const PIT_COUNTER_0: u16 = 0x40;
    pub const PIT_COUNTER_2: u16 = 0x42;
    pub const PIT_CONTROL: u16 = 0x43;
    pub const NMI_STATUS: u16 = 0x61;
    pub const KEYBOARD_COMMAND: u16 = 0x64;
    pub const RTC_INDEX: u16 = 0x70;
    pub const RTC_DATA: u16 = 0x71;
    pub const PIC_SLAVE_MASK: u16 = 0xA1;
    pub const EXIT: u16 = 0xF4;
    pub const SERIAL: u16 = 0x3F8;
    pub const SERIAL_LAST: u16 = 0x3FF;
    pub const FW_CFG_SELECTOR: u16 = 0x510;
    pub const FW_CFG_DATA: u16 = 0x511;
    /// ACPI's sleep control and sleep status registers.
    pub const SLEEP: u16 = 0x600;
    pub const PCI_ADDRESS: u16 = 0xCF8;
    pub const RESET_CONTROL: u16 = 0xCF9;
    pub const PCI_DATA: u16 = 0xCFC;
    pub const PCI_DATA_LAST: u16 = 0xCFF;
    /// One for each ISA pin of the I/O APIC, where kvm-unit-tests expect them.
    pub const TEST_PINS: u16 = 0x2000;
    pub const TEST_PINS_LAST: u16 = 0x200F;
}

/// Pins of the I/O APIC.
pub mod irq {
    use std::ops::Range;

    pub const TIMER: u8 = 2;
    pub const SERIAL: u8 = 4;
    pub const PCI: Range<u8> = 16..24;

    pub fn of_pci_slot(slot: u8) -> u8 {
        PCI.start + slot % (PCI.end - PCI.start)
    }
}
