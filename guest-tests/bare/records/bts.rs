//! The branch trace store, and single-stepping on branches.

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{RFLAGS_TF, read_msr, write_msr};
use bare::interrupts::DEBUG;
use bare::pmu::IA32_PERF_GLOBAL_STATUS;
use bare::{Ending, Hex, Snippet, expect};

use crate::debug_store::{BTS_FIELDS, Buffer};
use crate::{IA32_DEBUGCTL, JNZ, TAKEN, branches, countdown};

bare::tests![
    taken_branches_in_order,
    a_kernel_trace_has_only_the_ways_out_and_in,
    the_threshold_interrupts_and_the_maximum_stops,
    a_circular_buffer_wraps,
    an_unmapped_buffer_harms_nothing,
    single_step_on_branches,
];

const BTF: u64 = 1 << 1;
const TR_AND_BTS: u64 = 0b11 << 6;
const BTINT: u64 = 1 << 8;
const OFF_OS: u64 = 1 << 9;
const OFF_USR: u64 = 1 << 10;

const RECORD_SIZE: u64 = 24;
const FROM: u64 = 0;
const TO: u64 = 8;
const FLAGS: u64 = 16;
const PREDICTED: u64 = 1 << 4;

fn trace(flags: u64, code: Snippet) -> Snippet {
    write_msr(IA32_DEBUGCTL, TR_AND_BTS | flags);
    let after = code.run();
    write_msr(IA32_DEBUGCTL, 0);
    after
}

/// A trace of ring 3 begins with the IRET that starts the snippet, and ends with its closing #UD.
fn taken_branches_in_order() {
    let buffer = Buffer::install(BTS_FIELDS, RECORD_SIZE, 10, 10);
    let Snippet { start, end, .. } = trace(BTINT | OFF_OS, branches());
    expect("bytes stored", 6 * RECORD_SIZE, buffer.bytes());
    expect("target of the IRET", Hex(start), Hex(buffer.field(0, TO)));
    for (record, (from, to)) in (1..).zip(TAKEN) {
        expect("source", Hex(start + from), Hex(buffer.field(record, FROM)));
        expect("target", Hex(start + to), Hex(buffer.field(record, TO)));
    }
    expect("source of the #UD", Hex(end), Hex(buffer.field(5, FROM)));
    expect("flags of a direct jump", Hex(PREDICTED), Hex(buffer.field(1, FLAGS)));
}

fn a_kernel_trace_has_only_the_ways_out_and_in() {
    let buffer = Buffer::install(BTS_FIELDS, RECORD_SIZE, 100, 100);
    let code = trace(BTINT | OFF_USR, branches());
    let inside = |offset| {
        let addresses = (0..buffer.records()).map(|record| buffer.field(record, offset));
        addresses.filter(|address| (code.start..=code.end).contains(address)).count() as u64
    };
    expect("branches to the snippet: the IRET", 1, inside(TO));
    expect("branches from it: its closing #UD", 1, inside(FROM));
}

fn the_threshold_interrupts_and_the_maximum_stops() {
    let buffer = Buffer::install(BTS_FIELDS, RECORD_SIZE, 300, 201);
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    let stopped = trace(BTINT | OFF_OS, countdown(1000));
    expect("at the threshold", Ending::NMI, stopped.ending());
    expect("laps before it", 200, 1000 - stopped.rcx);
    expect("records, with that of the NMI", 202, buffer.records());
    expect("GLOBAL_STATUS", Hex(0), Hex(read_msr(IA32_PERF_GLOBAL_STATUS)));
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    expect("past the threshold", Ending::Finished, trace(BTINT | OFF_OS, stopped).ending());
    expect("bytes stored in the end", 300 * RECORD_SIZE, buffer.bytes());
}

fn a_circular_buffer_wraps() {
    let buffer = Buffer::install(BTS_FIELDS, RECORD_SIZE, 8, 9);
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    let after = trace(OFF_OS, countdown(19));
    expect("with the threshold out of reach", Ending::Finished, after.ending());
    expect("index after 20 records in a buffer of 8", 4, buffer.records());
    expect("source in record 0", Hex(after.start + JNZ), Hex(buffer.field(0, FROM)));
}

fn an_unmapped_buffer_harms_nothing() {
    let buffer = Buffer::install(BTS_FIELDS, RECORD_SIZE, 10, 10);
    buffer.unmap();
    expect("the traced code", Ending::Finished, trace(BTINT, countdown(100)).ending());
    expect("bytes stored", 0, buffer.bytes());
    expect("the mapped part of the record", 0, buffer.field(0, FROM));
}

fn single_step_on_branches() {
    let mut code = branches().with(|r| r.rflags |= RFLAGS_TF);
    for (_, to) in TAKEN {
        write_msr(IA32_DEBUGCTL, BTF);
        code = code.run();
        expect("after a taken branch", Ending::vector(DEBUG), code.ending());
        expect("RIP", Hex(code.start + to), Hex(code.rip));
        expect("DEBUGCTL after the #DB", Hex(0), Hex(read_msr(IA32_DEBUGCTL)));
    }
}
