//! AMD's instruction-based sampling.

use bare::apic::{self, DELIVER_NMI, EXTENDED_LVT, MASKED};
use bare::cpu::{read_msr, write_msr};
use bare::pmu::leaf;
use bare::{Ending, Hex, Snippet, expect, memory, snippet};

use crate::has_unit;

bare::tests![an_op_ends_its_period, a_fetch_ends_its_period];

const IBS_FETCH_CTL: u32 = 0xC001_1030;
const IBS_FETCH_LINADDR: u32 = 0xC001_1031;
const IBS_OP_CTL: u32 = 0xC001_1033;
const IBS_OP_RIP: u32 = 0xC001_1034;
const IBS_OP_DATA: u32 = 0xC001_1035;
const IBS_OP_DATA3: u32 = 0xC001_1037;
const IBS_DC_LINADDR: u32 = 0xC001_1038;
const IBS_DC_PHYSADDR: u32 = 0xC001_1039;
const IBS_CTL: u32 = 0xC001_103A;
const IBS_BRANCH_TARGET: u32 = 0xC001_103B;

/// The offsets of the three instructions in the loop of [`sample`].
const LOAD: u64 = 2;
const DEC: u64 = 5;
const JNZ: u64 = 8;
const LAPS: u64 = 100_000;

fn has_ibs() -> bool {
    has_unit("IBS", leaf(0x8000_0001).ecx & 1 << 10 != 0, IBS_CTL)
}

/// Writes a control register, and then loads from `address` in a loop until the sample's NMI.
fn sample(control: u32, value: u64, address: u64) -> Snippet {
    let entry = EXTENDED_LVT + 0x10 * (read_msr(IBS_CTL) & 0xF);
    apic::write(entry, DELIVER_NMI);
    let code = snippet!("wrmsr", "2: mov rbx, [rsi]", "dec r8", "jnz 2b");
    let code = code.with(|r| (r.rsi, r.r8) = (address, LAPS));
    let stopped = code.with(|r| r.set_wrmsr_operands(control, value)).run();
    apic::write(entry, MASKED);
    write_msr(control, 0);
    expect("the sample's interrupt", Ending::NMI, stopped.ending());
    stopped
}

fn an_op_ends_its_period() {
    const COUNT_OPS: u64 = 1 << 17 | 1 << 19;
    if !has_ibs() {
        return;
    }
    let (linear, physical) = (memory::unmapped_region(), memory::reserve(1));
    memory::map(linear, physical | memory::OPEN);
    for (period, last) in [(30_016, LOAD), (30_032, DEC), (30_048, JNZ)] {
        let stopped = sample(IBS_OP_CTL, COUNT_OPS | (period / 16), linear + 8);
        expect(format_args!("laps in {period} ops"), (period + 1) / 3, LAPS - stopped.r8);
        expect("the op's address", Hex(stopped.start + last), Hex(read_msr(IBS_OP_RIP)));
        expect("it is a load", last == LOAD, read_msr(IBS_OP_DATA3) & 0b11 == 1);
        expect("it is a taken branch", last == JNZ, read_msr(IBS_OP_DATA) >> 35 & 0b101 == 0b101);
        if last == LOAD {
            expect("its data's linear address", Hex(linear + 8), Hex(read_msr(IBS_DC_LINADDR)));
            expect("and physical address", Hex(physical + 8), Hex(read_msr(IBS_DC_PHYSADDR)));
        } else if last == JNZ {
            expect("its target", Hex(stopped.start + LOAD), Hex(read_msr(IBS_BRANCH_TARGET)));
        }
    }
}

fn a_fetch_ends_its_period() {
    const ENABLE: u64 = 1 << 48;
    if !has_ibs() {
        return;
    }
    let stopped = sample(IBS_FETCH_CTL, ENABLE | (30_032 / 16), memory::reserve(1));
    expect("laps in 30032 fetches", 30_033 / 3, LAPS - stopped.r8);
    expect("the fetch's address", Hex(stopped.start + DEC), Hex(read_msr(IBS_FETCH_LINADDR)));
}
