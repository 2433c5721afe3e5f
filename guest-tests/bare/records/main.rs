//! Each field of the PEBS, BTS and LBR records of an Intel model. Expected values come from the
//! manual's layouts and from the text of each snippet, whose byte offsets its comments give.
#![no_std]
#![no_main]

mod bts;
mod debug_store;
mod lbr;
mod pebs;

use bare::cpu::{read_msr, write_msr};
use bare::pmu::{IA32_PERF_CAPABILITIES, Pmu};
use bare::{Mode, Snippet, snippet};

const IA32_DEBUGCTL: u32 = 0x1D9;
const IA32_PEBS_ENABLE: u32 = 0x3F1;

bare::suite! {
    title: "PEBS, BTS and LBR records",
    before_each: reset,
    groups: [bts, pebs, lbr],
}

fn reset() {
    write_msr(IA32_DEBUGCTL, 0);
    if has_architectural_lbr() {
        write_msr(lbr::IA32_LBR_CTL, 0);
    }
    write_msr(IA32_PEBS_ENABLE, 0);
    Pmu::detect().reset();
}

fn lbr_format() -> u64 {
    read_msr(IA32_PERF_CAPABILITIES) & 0x3F
}

fn has_architectural_lbr() -> bool {
    lbr_format() == 0x3F
}

fn pebs_format() -> u64 {
    read_msr(IA32_PERF_CAPABILITIES) >> 8 & 0xF
}

/// The offset of the JNZ in [`countdown`].
const JNZ: u64 = 3;

/// A ring-3 loop of two instructions a lap, which counts RCX down.
fn countdown(laps: u64) -> Snippet {
    snippet!("2: dec rcx", "jnz 2b").mode(Mode::User).with(|r| r.rcx = laps)
}

/// The offsets of the source and target of each taken branch in [`branches`].
const TAKEN: [(u64, u64); 4] = [(0, 3), (3, 12), (12, 8), (10, 13)];

/// A jump, a call, a return, a conditional branch that falls through and an indirect jump.
fn branches() -> Snippet {
    let code = snippet!("jmp 2f", "nop", "2: call 3f", "jz 99f", "jmp rax", "3: ret");
    code.mode(Mode::User).with(|r| r.rax = code.end)
}
