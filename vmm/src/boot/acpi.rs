//! The ACPI tables of a hardware-reduced machine.
//!
//! That spares Linux the 8259s, the PIT, the PM timer and the SCI. The DSDT has only data: the
//! serial port, the PCI root and its configuration space, and how to power off.

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Memory32Fixed, Name,
    Package, PackageBuilder, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, AccessSize, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use crate::devices::power::{RESET_CPU, SLEEP_TYPE_OFF};
use crate::layout::{ACPI_TABLES, IO_APIC, LOCAL_APIC, PCI_ECAM, PCI_SLOTS, PCI_WINDOW, irq, port};

const OEM: [u8; 6] = *b"VMM   ";
const OEM_TABLE: [u8; 8] = *b"VMM     ";
const OEM_REVISION: u32 = 1;
const HEADER_LENGTH: u32 = 36;
/// The first with 64-bit integers.
const DSDT_REVISION: u8 = 2;
const ALIGNMENT: usize = 16;

/// The FADT's boot architecture flags. Those that announce an 8042 and ISA devices stay clear.
const NO_VGA: u16 = 1 << 2;
/// Linux still reads the date from the RTC, but loads no driver for it.
const NO_CMOS_RTC: u16 = 1 << 5;

/// The root pointer and all that it leads to, as they lie at [`ACPI_TABLES`].
pub fn tables(cpus: usize) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        let address = ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&dsdt());
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(cpus)));
    xsdt.add_entry(place(&mcfg()));
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let register = |port: u16| {
        GAS::new(gas::AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into())
    };
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two say that the buttons are not fixed hardware, and the DSDT has none either.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_RTC).into();
    fadt.reset_reg = register(port::RESET_CONTROL);
    fadt.reset_value = RESET_CPU;
    fadt.sleep_control_reg = register(port::SLEEP);
    fadt.sleep_status_reg = register(port::SLEEP);
    fadt.finalize()
}

fn madt(cpus: usize) -> MADT {
    let controller = LocalInterruptController::Address(LOCAL_APIC as u32);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, controller);
    for cpu in 0..cpus as u8 {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC as u32, 0));
    madt
}

fn mcfg() -> MCFG {
    let (segment, only_bus) = (0, 0);
    let mut mcfg = MCFG::new(OEM, OEM_TABLE, OEM_REVISION);
    mcfg.add_ecam(PCI_ECAM.start, segment, only_bus, only_bus);
    mcfg
}

fn dsdt() -> Sdt {
    let mut aml = Vec::new();
    Name::new("_S5_".into(), &Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut aml);

    let length = (port::SERIAL_LAST - port::SERIAL + 1) as u8;
    let ports = IO::new(port::SERIAL, port::SERIAL, 1, length);
    let (consumer, edge, active_low, shared) = (true, true, false, false);
    let interrupt = Interrupt::new(consumer, edge, active_low, shared, irq::SERIAL.into());
    device("_SB_.COM1", "PNP0501", vec![&ports, &interrupt], None, &mut aml);

    let buses = AddressSpace::new_bus_number(0u16, 0);
    let (first, last) = (PCI_WINDOW.start as u32, PCI_WINDOW.end as u32 - 1);
    let window =
        AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    device("_SB_.PCI0", "PNP0A03", vec![&buses, &window], Some(&interrupt_routes()), &mut aml);

    let ecam =
        Memory32Fixed::new(true, PCI_ECAM.start as u32, (PCI_ECAM.end - PCI_ECAM.start) as u32);
    device("_SB_.RES0", "PNP0C02", vec![&ecam], None, &mut aml);

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_LENGTH, DSDT_REVISION, OEM, OEM_TABLE, OEM_REVISION);
    dsdt.append_slice(&aml);
    dsdt
}

/// Wires INTA# of each slot straight to its pin of the I/O APIC.
fn interrupt_routes() -> Name {
    const ANY_FUNCTION: u32 = 0xFFFF;
    let (inta, no_link) = (0u8, 0u8);
    let mut routes = PackageBuilder::new();
    for slot in PCI_SLOTS {
        let address = u32::from(slot) << 16 | ANY_FUNCTION;
        routes.add_element(&Package::new(vec![&address, &inta, &no_link, &irq::of_pci_slot(slot)]));
    }
    Name::new("_PRT".into(), &routes)
}

fn device(path: &str, id: &str, resources: Vec<&dyn Aml>, more: Option<&Name>, aml: &mut Vec<u8>) {
    let id = Name::new("_HID".into(), &EISAName::new(id));
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
    let children = [&id, &resources].into_iter().chain(more).map(|name| name as &dyn Aml);
    Device::new(path.into(), children.collect()).to_aml_bytes(aml);
}
