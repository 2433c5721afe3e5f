//! Linux's 64-bit boot protocol, after `Documentation/arch/x86/boot.rst`.

use std::io::{self, Read};

use linux_loader::bootparam::{
    LOADED_HIGH, SETUP_RNG_SEED, boot_e820_entry, boot_params, setup_header,
};
use linux_loader::configurator::linux::LinuxBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use vm_memory::{Bytes, GuestAddress};
use x86::{Gpr, State};

use super::error::Flaw;
use super::segments::{self, Elf};
use super::{HEAD, MAX_KERNEL, Parameters, entry, read_up_to};
use crate::layout::{ACPI_TABLES, BOOT_INFO, BOOT_LISTS, COMMAND_LINE, MIB, PAGE_SIZE, RESET_FLAG};
use crate::memory::{Ram, Size};

/// Enough to seed the kernel's generator at once, so that `getrandom` never waits.
pub type Entropy = [u8; 32];

const UNREGISTERED_LOADER: u8 = 0xFF;
/// Neither of the values, warm or cold, that Linux writes to the reset flag before it reboots.
const NO_RESET_ASKED: u16 = 0xFFFF;
/// What Linux needs to reach init, beyond its own image and its files.
const WORKING_MEMORY: u64 = 16 * MIB;

/// A kernel in memory.
pub struct Image {
    pub header: setup_header,
    pub entry: u64,
    pub end: u64,
}

/// Loads a vmlinux, reading no further than its last segment.
pub fn load_elf(ram: &Ram, mut reader: impl Read, initrd: Option<&[u8]>) -> Result<Image, Flaw> {
    let head = read_up_to(&mut reader, HEAD)?;
    let Elf { entry, segments } = Elf::parse(&head)?;
    let end = segments::end_of(&segments)?;
    require_memory(ram, end, initrd)?;
    let mut reader = head.chain(reader);
    let mut position = 0;
    for segment in segments.iter().filter(|segment| segment.file_size != 0) {
        let gap = segment.offset.checked_sub(position);
        let gap = gap.ok_or_else(|| Flaw::Damaged("its segments overlap".into()))?;
        io::copy(&mut reader.by_ref().take(gap), &mut io::sink())?;
        segment.copy(ram, &mut reader)?;
        position = segment.offset + segment.file_size;
    }
    Ok(Image { header: vmlinux_header(), entry, end })
}

/// A vmlinux, without the symbols and debug data that follow its last segment.
pub fn read_elf(mut reader: impl Read) -> Result<Vec<u8>, Flaw> {
    let mut bytes = read_up_to(&mut reader, HEAD)?;
    let segments = Elf::parse(&bytes)?.segments;
    let ends = segments.iter().map(|segment| segment.offset.saturating_add(segment.file_size));
    let end = ends.max().filter(|&end| end <= MAX_KERNEL).ok_or(Flaw::TooLarge)?;
    reader.take(end.saturating_sub(bytes.len() as u64)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A vmlinux has no setup header. These values are the same in every x86-64 bzImage.
fn vmlinux_header() -> setup_header {
    setup_header {
        boot_flag: 0xAA55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x020C,
        root_flags: 1,
        loadflags: LOADED_HIGH,
        cmdline_size: 2047,
        initrd_addr_max: 0x7FFF_FFFF,
        ..Default::default()
    }
}

pub fn require_memory(ram: &Ram, kernel_end: u64, initrd: Option<&[u8]>) -> Result<(), Flaw> {
    // An initramfs is in memory twice while it is being unpacked.
    let files = 2 * initrd.map_or(0, |initrd| initrd.len() as u64);
    segments::require_memory(ram, kernel_end + files + WORKING_MEMORY, initrd)
}

/// Gives a loaded kernel its command line, initrd, entropy and memory map.
pub fn start(ram: &Ram, image: Image, parameters: &Parameters) -> Result<State, Flaw> {
    let mut hdr = setup_header {
        type_of_loader: UNREGISTERED_LOADER,
        cmd_line_ptr: COMMAND_LINE.start as u32,
        setup_data: BOOT_LISTS,
        ..image.header
    };
    let limit = hdr.cmdline_size as usize;
    entry::put_command_line(ram, parameters.linux_arguments, parameters.append, limit)?;

    let (next, length) = (0u64, size_of::<Entropy>() as u32);
    let seed: [&[u8]; _] = [
        &next.to_le_bytes(),
        &SETUP_RNG_SEED.to_le_bytes(),
        &length.to_le_bytes(),
        &parameters.entropy,
    ];
    ram.put(BOOT_LISTS, &seed.concat());

    if let Some(initrd) = parameters.initrd {
        let size = initrd.len() as u64;
        let top = ram.low_end().min(u64::from(hdr.initrd_addr_max) + 1);
        let address = top.saturating_sub(size) / PAGE_SIZE * PAGE_SIZE;
        if address < image.end {
            return Err(Flaw::InitrdOutOfReach(Size(size)));
        }
        ram.put(address, initrd);
        (hdr.ramdisk_image, hdr.ramdisk_size) = (address as u32, size as u32);
    }

    let mut params = boot_params { hdr, acpi_rsdp_addr: ACPI_TABLES, ..Default::default() };
    for (range, kind) in ram.map() {
        params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type: kind as u32,
        };
        params.e820_entries += 1;
    }
    let params = BootParams::new(&params, GuestAddress(BOOT_INFO));
    LinuxBootConfigurator::write_bootparams(&params, ram.memory()).expect("low memory is RAM");
    ram.put(RESET_FLAG, &NO_RESET_ASKED.to_le_bytes());

    let mut state = entry::long_mode(ram, image.entry);
    state.gpr[Gpr::RSI] = BOOT_INFO;
    Ok(state)
}

/// Whether Linux has begun a reboot, which under `reboot=triple` ends in a triple fault.
pub fn asked_to_reboot(ram: &Ram) -> bool {
    ram.memory().read_obj(GuestAddress(RESET_FLAG)).is_ok_and(|flag: u16| flag != NO_RESET_ASKED)
}
