//! What both boot protocols hand over: a command line, and a processor with flat segments.

use x86::{Cr0, Cr4, DescriptorTable, Efer, Gpr, PageEntry, Segment, Sreg, State};
use zerocopy::IntoBytes;

use super::error::Flaw;
use crate::layout::{BOOT_GDT, BOOT_PAGE_TABLES, BOOT_STACK_TOP, COMMAND_LINE, MIB, PAGE_SIZE};
use crate::memory::Ram;

/// Linux's protocol fixes the selectors of 64-bit code and of data.
const CODE_32: u16 = 0x08;
const CODE_64: u16 = 0x10;
const DATA: u16 = 0x18;
const GDT: [u64; 4] = [0, Segment::FLAT_CODE_32, Segment::FLAT_CODE_64, Segment::FLAT_DATA];

const LARGE_PAGE_SIZE: u64 = 2 * MIB;
const ENTRIES_PER_TABLE: u64 = 512;
/// Each maps 1 GiB.
const DIRECTORIES: u64 = 4;

/// Writes `ours` and then the user's text, if the kernel's `limit` and the machine's allow it.
pub fn put_command_line(ram: &Ram, ours: &str, append: &str, limit: usize) -> Result<(), Flaw> {
    let limit = limit.min((COMMAND_LINE.end - COMMAND_LINE.start) as usize - 1);
    let line = format!("{ours} {append}");
    let line = line.trim_end();
    if line.len() > limit {
        let room = limit.saturating_sub(ours.len() + 1);
        return Err(Flaw::CommandLineTooLong { limit, room, given: append.len() });
    }
    ram.put(COMMAND_LINE.start, line.as_bytes());
    Ok(())
}

/// 32-bit mode with paging and interrupts off.
pub fn protected_mode(ram: &Ram, entry: u64) -> State {
    ram.put(BOOT_GDT, GDT.as_bytes());
    let mut state = State::reset();
    state.rip = entry;
    state.gpr[Gpr::RSP] = BOOT_STACK_TOP;
    let system = &mut state.system;
    system.gdtr = DescriptorTable { base: BOOT_GDT, limit: size_of_val(&GDT) as u16 - 1 };
    system.idtr = DescriptorTable::default();
    system.segments = [segment(DATA); _];
    system.segments[Sreg::CS] = segment(CODE_32);
    system.cr0 = Cr0::PE | Cr0::ET;
    state
}

/// 64-bit mode with the first 4 GiB mapped to itself.
pub fn long_mode(ram: &Ram, entry: u64) -> State {
    let [pml4, pointers, directories] = [0, 1, 2].map(|page| BOOT_PAGE_TABLES + page * PAGE_SIZE);
    let put_entries = |table, count, first: u64, step: u64| {
        let entries =
            (0..count).map(|index| (first + index * step) | (PageEntry::P | PageEntry::RW).0);
        ram.put(table, entries.collect::<Vec<u64>>().as_bytes());
    };
    put_entries(pml4, 1, pointers, PAGE_SIZE);
    put_entries(pointers, DIRECTORIES, directories, PAGE_SIZE);
    put_entries(directories, DIRECTORIES * ENTRIES_PER_TABLE, PageEntry::PS.0, LARGE_PAGE_SIZE);

    let mut state = protected_mode(ram, entry);
    let system = &mut state.system;
    system.segments[Sreg::CS] = segment(CODE_64);
    system.cr0 |= Cr0::PG;
    system.cr3 = pml4;
    system.cr4 = Cr4::PAE;
    system.efer = Efer::LME | Efer::LMA;
    state
}

fn segment(selector: u16) -> Segment {
    Segment::from_descriptor(selector, GDT[usize::from(selector) / size_of::<u64>()])
}
