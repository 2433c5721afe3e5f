//! PEBS records of formats 0 to 4.

use core::arch::x86_64::_rdtsc;

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{read_msr, write_msr};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, Snippet, expect, expect_within, memory, skip, snippet};

use crate::debug_store::{Buffer, PEBS_FIELDS};
use crate::{
    IA32_PEBS_ENABLE, JNZ, TAKEN, branches, countdown, has_architectural_lbr, lbr, pebs_format,
};

bare::tests![
    registers_and_identity,
    code_of_32_bits,
    reload_and_threshold,
    a_full_buffer_loses_records,
    load_address_source_and_latency,
    store_address,
    adaptive_groups,
    a_fixed_counter_writes_basic_records,
];

const MSR_PEBS_DATA_CFG: u32 = 0x3F2;
const MSR_PEBS_LD_LAT: u32 = 0x3F6;
const OVF_BUF: u64 = 1 << 62;
const ADAPTIVE: u64 = 1 << 34;
const MEMORY_AND_GPRS: u64 = 0b11;
const NEEDS_FORMAT_4: &str = "the model has no adaptive PEBS";

/// Where the fields are. Format 4 is taken with its memory and register groups.
struct Layout {
    size: u64,
    /// RFLAGS, RIP, and then the general registers.
    flags: u64,
    /// The first eight of those, by their encodings.
    order: [u64; 8],
    counters: Option<u64>,
    /// The data address, source and latency.
    memory: Option<u64>,
    eventing_ip: Option<u64>,
    tsc: Option<u64>,
}

fn layout() -> Layout {
    match pebs_format() {
        4 => Layout {
            size: 208,
            flags: 0x40,
            order: [0, 1, 2, 3, 4, 5, 6, 7],
            counters: Some(0x10),
            memory: Some(0x20),
            eventing_ip: Some(0x08),
            tsc: Some(0x18),
        },
        format => Layout {
            size: [144, 176, 192, 200][format as usize],
            flags: 0,
            order: [0, 3, 1, 2, 6, 7, 5, 4],
            counters: (format >= 1).then_some(0x90),
            memory: (format >= 1).then_some(0x98),
            eventing_ip: (format >= 2).then_some(0xB0),
            tsc: (format >= 3).then_some(0xC0),
        },
    }
}

/// Samples `event` in ring 3 on counter 0. `capacity` and `threshold` are in records.
fn arm(event: u64, period: i32, capacity: u64, threshold: u64) -> Buffer {
    let buffer = Buffer::install(PEBS_FIELDS, layout().size, capacity, threshold);
    buffer.set_reset_value(0, (-period).into());
    let adaptive = if pebs_format() == 4 { ADAPTIVE } else { 0 };
    if adaptive != 0 {
        write_msr(MSR_PEBS_DATA_CFG, MEMORY_AND_GPRS);
    }
    let pmu = Pmu::detect();
    pmu.preset(0, -period);
    write_msr(IA32_PEBS_ENABLE, 1);
    pmu.select(0, event | USR | EN | adaptive);
    buffer
}

fn tsc() -> u64 {
    // SAFETY: RDTSC only reads the clock.
    unsafe { _rdtsc() }
}

/// Gives register n, by encoding, the value `first + n`. RSP is left alone.
fn numbered(code: Snippet, first: u64) -> Snippet {
    code.with(|r| {
        [r.rax, r.rcx, r.rdx, r.rbx, _, r.rbp, r.rsi, r.rdi] =
            core::array::from_fn(|n| first + n as u64);
        [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15] =
            core::array::from_fn(|n| first + 8 + n as u64);
    })
}

/// Checks record 0 against a snippet that was [`numbered`], of which `visible` registers show.
fn expect_registers(buffer: Buffer, code: &Snippet, first: u64, visible: u64) {
    const RSP: u64 = 4;
    let Layout { flags, order, .. } = layout();
    for (place, n) in (2..).zip(order.into_iter().chain(8..16)) {
        let expected = match n {
            RSP => code.rsp,
            _ if n < visible => first + n,
            _ => 0,
        };
        let found = buffer.field(0, flags + 8 * place);
        expect(format_args!("register {n}"), Hex(expected), Hex(found));
    }
}

fn registers_and_identity() {
    const FIRST: u64 = 0x1234_5678_0000_0100;
    const CARRY_ALONE: u64 = 0b11;
    let layout = layout();
    let buffer = arm(INSTRUCTIONS, 2, 4, 4);
    let before = tsc();
    let code = numbered(snippet!("nop", "stc", "clc").mode(Mode::User), FIRST).finish();
    let after = tsc();

    let field = |offset| buffer.field(0, offset);
    expect("bytes stored", layout.size, buffer.bytes());
    expect("RFLAGS after STC", Hex(CARRY_ALONE), Hex(field(layout.flags)));
    expect("RIP, that of the CLC", Hex(code.start + 2), Hex(field(layout.flags + 8)));
    expect_registers(buffer, &code, FIRST, 16);
    if let Some(offset) = layout.counters {
        expect("counters", Hex(1), Hex(field(offset)));
    }
    if let Some(offset) = layout.eventing_ip {
        expect("eventing IP, that of the STC", Hex(code.start + 1), Hex(field(offset)));
    }
    if let Some(offset) = layout.tsc {
        expect_within("TSC", before..=after, field(offset));
    }
}

fn code_of_32_bits() {
    const FIRST: u64 = 0x100;
    let buffer = arm(INSTRUCTIONS, 2, 4, 4);
    let code = snippet!(".code32", "nop", "stc", "clc").mode(Mode::User32);
    let code = numbered(code, FIRST).finish();
    expect("bytes stored", layout().size, buffer.bytes());
    expect("RIP", Hex(code.start + 2), Hex(buffer.field(0, layout().flags + 8)));
    expect_registers(buffer, &code, FIRST, 8);
}

fn reload_and_threshold() {
    const LAPS: u64 = 1000;
    let Layout { flags, order, .. } = layout();
    let rcx = flags + 16 + 8 * order.iter().position(|&n| n == 1).unwrap() as u64;
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    let buffer = arm(INSTRUCTIONS, 101, 10, 4);
    let stopped = countdown(LAPS).run();

    expect("at the threshold", Ending::NMI, stopped.ending());
    expect("GLOBAL_STATUS", Hex(OVF_BUF), Hex(read_msr(IA32_PERF_GLOBAL_STATUS)));
    expect("records", 4, buffer.records());
    for record in 0..4 {
        let before_jnz = buffer.field(record, flags + 8) == stopped.start + JNZ;
        let retired = 2 * (LAPS - buffer.field(record, rcx)) - u64::from(before_jnz);
        expect("instructions up to a record", 101 * (record + 1), retired);
    }
    expect("laps before the PMI", 202, LAPS - stopped.rcx);
    let pmu = Pmu::detect();
    expect("the counter", Hex(pmu.mask() - 100), Hex(pmu.read(0)));
}

fn a_full_buffer_loses_records() {
    let buffer = arm(INSTRUCTIONS, 10, 2, 3);
    countdown(50).finish();
    expect("bytes stored", 2 * layout().size, buffer.bytes());
    expect("the counter, not reloaded after 30", 70, Pmu::detect().read(0));
    expect("GLOBAL_STATUS", Hex(1), Hex(read_msr(IA32_PERF_GLOBAL_STATUS)));
}

fn load_address_source_and_latency() {
    const FROM_L1: u64 = 1;
    const FROM_RAM_AFTER_A_WALK: u64 = 0x1A;
    let Some(offset) = layout().memory else { return skip("the format has no data address") };
    let page = memory::unmapped_region();
    memory::map(page, memory::reserve(1) | memory::OPEN);
    write_msr(MSR_PEBS_LD_LAT, 3);
    let load_latency = if pebs_format() == 1 { 0x100B } else { 0x01CD };
    let buffer = arm(load_latency, 1, 4, 4);
    if pebs_format() < 4 {
        write_msr(IA32_PEBS_ENABLE, 1 << 32 | 1);
    }
    let code = snippet!("mov rax, [rbx + 8]", "lfence", "mov rax, [rbx + 16]");
    code.mode(Mode::User).with(|r| r.rbx = page).finish();

    expect("records", 2, buffer.records());
    // The server's memory is further away.
    let miss = if has_architectural_lbr() { 310 } else { 230 };
    let expected = [(page + 8, FROM_RAM_AFTER_A_WALK, miss), (page + 16, FROM_L1, 4)];
    for (record, (address, source, latency)) in (0..).zip(expected) {
        expect("data address", Hex(address), Hex(buffer.field(record, offset)));
        expect("data source", Hex(source), Hex(buffer.field(record, offset + 8)));
        let mut found = buffer.field(record, offset + 16);
        // From the same generation on, the instruction's latency comes first.
        if has_architectural_lbr() {
            expect("the instruction's latency", (found >> 32) + 1, found & 0xFFFF_FFFF);
            found >>= 32;
        }
        // The later models take a cycle more.
        expect_within("modelled latency", latency..=latency + 1, found);
    }
}

fn store_address() {
    const ALL_STORES: u64 = 0x82D0;
    let Some(offset) = layout().memory.filter(|_| pebs_format() >= 2) else {
        return skip("the model does not sample store addresses");
    };
    let page = memory::reserve(1);
    let buffer = arm(ALL_STORES, 1, 4, 4);
    let code = snippet!("clflush [rbx]", "mov [rbx], rax", "add [rbx + 8], rax");
    code.mode(Mode::User).with(|r| r.rbx = page).finish();
    expect("records", 2, buffer.records());
    for record in 0..2 {
        expect("data address", Hex(page + 8 * record), Hex(buffer.field(record, offset)));
        expect("hit in L1", record, buffer.field(record, offset + 8));
    }
}

fn adaptive_groups() {
    const XMMS_AND_FOUR_LBRS: u64 = 3 << 24 | 0b1100;
    const XMMS: u64 = 32;
    const LBRS: u64 = XMMS + 256;
    const SIZE: u64 = LBRS + 4 * 24;
    if pebs_format() < 4 {
        return skip(NEEDS_FORMAT_4);
    }
    let buffer = arm(INSTRUCTIONS, 3, 10, 10);
    write_msr(MSR_PEBS_DATA_CFG, XMMS_AND_FOUR_LBRS);
    let code = snippet!("movq xmm0, rax", "pxor xmm15, xmm15", "pinsrq xmm15, rcx, 1");
    code.mode(Mode::User).with(|r| (r.rax, r.rcx) = (0x11, 0x22)).finish();
    expect("bytes stored", SIZE, buffer.bytes());
    expect("size and format", Hex(SIZE << 48 | XMMS_AND_FOUR_LBRS), Hex(buffer.field(0, 0)));
    for (offset, half) in [(0, 0x11), (8, 0), (240, 0), (248, 0x22)] {
        expect(format_args!("XMM byte {offset}"), Hex(half), Hex(buffer.field(0, XMMS + offset)));
    }

    let buffer = arm(INSTRUCTIONS, 5, 10, 10);
    write_msr(MSR_PEBS_DATA_CFG, XMMS_AND_FOUR_LBRS);
    lbr::start();
    let start = branches().finish().start;
    for (age, (from, to)) in (0..).zip(TAKEN.into_iter().rev()) {
        expect("LBR source", Hex(start + from), Hex(buffer.field(0, LBRS + 24 * age)));
        expect("LBR target", Hex(start + to), Hex(buffer.field(0, LBRS + 24 * age + 8)));
    }
}

fn a_fixed_counter_writes_basic_records() {
    const SIZE: u64 = 32;
    if pebs_format() < 4 {
        return skip(NEEDS_FORMAT_4);
    }
    let buffer = Buffer::install(PEBS_FIELDS, SIZE, 10, 10);
    buffer.set_reset_value(8, -7);
    write_msr(MSR_PEBS_DATA_CFG, MEMORY_AND_GPRS);
    write_msr(IA32_FIXED_CTR0, Pmu::detect().mask());
    write_msr(IA32_PEBS_ENABLE, 1 << GLOBAL_FIXED_SHIFT);
    write_msr(IA32_FIXED_CTR_CTRL, FIXED_USR);
    let start = countdown(5).finish().start;
    expect("bytes stored, for instructions 1 and 8", 2 * SIZE, buffer.bytes());
    for (record, ip) in (0..).zip([start, start + JNZ]) {
        expect("size and format", Hex(SIZE << 48), Hex(buffer.field(record, 0)));
        expect("eventing IP", Hex(ip), Hex(buffer.field(record, 8)));
        expect("counters", Hex(1 << GLOBAL_FIXED_SHIFT), Hex(buffer.field(record, 16)));
    }
}
