//! The tables of the MultiProcessor Specification 1.4, from which a kernel built without ACPI
//! learns its CPUs and how interrupts are wired.

use crate::layout::{IO_APIC, LOCAL_APIC, MP_TABLE, PCI_SLOTS, irq};

const REVISION: u8 = 4;
const POINTER_LENGTH: usize = 16;
const POINTER_CHECKSUM: usize = 10;
const HEADER_LENGTH: usize = 44;
const HEADER_CHECKSUM: usize = 7;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;

const ENABLED: u8 = 1 << 0;
const BOOT_PROCESSOR: u8 = 1 << 1;
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x20;
const IO_APIC_ID: u8 = 0;
const PCI_BUS: u8 = 0;
const ISA_BUS: u8 = 1;
const VECTORED: u8 = 0;
const TIMER_IRQ: u8 = 0;

/// The floating pointer and then the configuration table, as they lie at [`MP_TABLE`].
pub fn tables(cpus: usize) -> Vec<u8> {
    let mut entries: Vec<_> = (0..cpus as u8).map(processor).collect();
    entries.push([&[BUS, PCI_BUS][..], b"PCI   "].concat());
    entries.push([&[BUS, ISA_BUS][..], b"ISA   "].concat());
    let io_apic = [IO_APIC_ENTRY, IO_APIC_ID, IO_APIC_VERSION, ENABLED];
    entries.push([io_apic, (IO_APIC as u32).to_le_bytes()].concat());
    entries.push(route(ISA_BUS, TIMER_IRQ, irq::TIMER));
    entries.push(route(ISA_BUS, irq::SERIAL, irq::SERIAL));
    // A PCI source is its slot, above two bits that are zero for INTA#.
    entries.extend(PCI_SLOTS.map(|slot| route(PCI_BUS, slot << 2, irq::of_pci_slot(slot))));

    let body = entries.concat();
    let (no_oem_table, no_extended_table) = ([0; 6], [0; 4]);
    let table: [&[u8]; _] = [
        b"PCMP",
        &((HEADER_LENGTH + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"VMM     VMM         ",
        &no_oem_table,
        &(entries.len() as u16).to_le_bytes(),
        &(LOCAL_APIC as u32).to_le_bytes(),
        &no_extended_table,
        &body,
    ];
    let (address, paragraphs) = (MP_TABLE as u32 + POINTER_LENGTH as u32, 1);
    let pointer: [&[u8]; _] = [b"_MP_", &address.to_le_bytes(), &[paragraphs, REVISION], &[0; 6]];
    [sealed(&pointer, POINTER_CHECKSUM), sealed(&table, HEADER_CHECKSUM)].concat()
}

/// The signature and features that follow stay zero, since kernels ask CPUID.
fn processor(id: u8) -> Vec<u8> {
    let flags = if id == 0 { ENABLED | BOOT_PROCESSOR } else { ENABLED };
    [&[PROCESSOR, id, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat()
}

/// With no flags, a line has its bus's own polarity and trigger mode.
fn route(bus: u8, source: u8, pin: u8) -> Vec<u8> {
    vec![IO_INTERRUPT, VECTORED, 0, 0, bus, source, IO_APIC_ID, pin]
}

/// Joins the fields, and sets the byte at `checksum` so that all the bytes add up to zero.
fn sealed(fields: &[&[u8]], checksum: usize) -> Vec<u8> {
    let mut bytes = fields.concat();
    bytes[checksum] = bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
    bytes
}
