//! BTS and PEBS records aimed where no record should go.

use bare::cpu::write_msr;
use bare::memory::{self, Level, PAGE_SIZE};
use bare::pmu::*;
use bare::{apic, interrupts};

use crate::probing::NOWHERE;

const IA32_DEBUGCTL: u32 = 0x1D9;
const IA32_PEBS_ENABLE: u32 = 0x3F1;
const IA32_DS_AREA: u32 = 0x600;
/// TR, BTS and BTS_OFF_OS.
const TRACE_RING_3: u64 = 1 << 6 | 1 << 7 | 1 << 9;

/// Records every branch, and nearly every instruction, of a short loop.
fn record_through(area: u64) {
    let pmu = Pmu::detect();
    pmu.reset();
    write_msr(IA32_DS_AREA, area);
    write_msr(IA32_PEBS_ENABLE, 1);
    write_msr(IA32_DEBUGCTL, TRACE_RING_3);
    pmu.preset(0, -1);
    pmu.select(0, 0x0100 | INSTRUCTIONS | USR | EN);
    apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI);
    interrupts::with_handler(interrupts::NMI, |_| {}, || known_loop(200).run());
    write_msr(IA32_DEBUGCTL, 0);
    pmu.select(0, 0);
}

/// Aims both buffers at `start` to `end`.
fn record_into(area: u64, start: u64, end: u64) {
    let (buffer, reload) = ([start, start, end, end], Pmu::detect().mask());
    memory::write(area, [buffer, buffer, [reload; 4]]);
    record_through(area);
}

pub fn anywhere() {
    let (area, unmapped) = (memory::allocate(1), memory::unmapped_region());
    let guard = memory::allocate(1);
    for place in [NOWHERE, apic::BASE, unmapped, 0u64.wrapping_sub(8)] {
        record_through(place);
        record_into(area, place, place.wrapping_add(PAGE_SIZE));
    }
    record_into(area, 0u64.wrapping_sub(100), u64::MAX);
    record_into(area, (1 << 47) - 8, u64::MAX);
    record_into(area, guard + PAGE_SIZE / 2, guard);
    let untouched: [u64; 512] = memory::read(guard);
    assert!(untouched == [0; 512], "a buffer that ends before it starts got a record");
    // The records overwrite the pointers that say where they go.
    record_into(area, area, area + PAGE_SIZE);
}

/// The records overwrite the page table that maps them.
pub fn over_page_tables() {
    let (area, region) = (memory::allocate(1), memory::unmapped_region());
    let table = memory::entry(region, Level::Table);
    memory::map(region, table | memory::OPEN);
    record_into(area, region, region + PAGE_SIZE);
}
