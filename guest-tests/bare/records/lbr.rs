//! The last branch records.

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{read_msr, write_msr};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, Snippet, expect, skip, snippet, try_read_msr};

use crate::{IA32_DEBUGCTL, TAKEN, branches, has_architectural_lbr, lbr_format};

bare::tests![depth, frozen_by_a_pmi, flags_and_cycles, filters, call_stack];

pub const IA32_LBR_CTL: u32 = 0x14CE;
const MSR_LBR_SELECT: u32 = 0x1C8;
const MSR_LASTBRANCH_TOS: u32 = 0x1C9;
const MSR_LBR_INFO_0: u32 = 0xDC0;

const ENABLE: u64 = 1 << 0;
const FREEZE_ON_PMI: u64 = 1 << 11;
const LBR_FRZ: u64 = 1 << 58;
const NO_RING_0: u64 = 1 << 0;
const MISPREDICTED: u64 = 1 << 63;
const NO_FILTERS: &str = "the model has no MSR_LBR_SELECT";

struct Stack {
    from: u32,
    to: u32,
    depth: u32,
}

impl Stack {
    fn detect() -> Self {
        match lbr_format() {
            2 => Self { from: 0x40, to: 0x60, depth: 4 },
            3 | 4 => Self { from: 0x680, to: 0x6C0, depth: 16 },
            _ => Self { from: 0x680, to: 0x6C0, depth: 32 },
        }
    }

    /// The entry of a bank that is `age` older than the newest.
    fn read(&self, bank: u32, age: u32) -> u64 {
        read_msr(bank + (read_msr(MSR_LASTBRANCH_TOS) as u32).wrapping_sub(age) % self.depth)
    }

    /// Checks the newest entries against offsets into `code`, which are given oldest first.
    fn expect(&self, code: &Snippet, branches: &[(u64, u64)]) {
        for (age, (from, to)) in (0..).zip(branches.iter().rev()) {
            let source = self.read(self.from, age) & !MISPREDICTED;
            expect("source", Hex(code.start + from), Hex(source));
            expect("target", Hex(code.start + to), Hex(self.read(self.to, age)));
        }
    }
}

/// Records every branch of ring 3, in whichever kind of LBR there is.
pub fn start() {
    if has_architectural_lbr() {
        return write_msr(IA32_LBR_CTL, 0x7F_0005);
    }
    write_msr(MSR_LBR_SELECT, NO_RING_0);
    write_msr(IA32_DEBUGCTL, ENABLE);
}

/// Records `code` under a filter that also leaves out ring 0. TOS starts at 0.
fn record(select: u64, code: Snippet) -> Snippet {
    write_msr(MSR_LASTBRANCH_TOS, 0);
    write_msr(MSR_LBR_SELECT, NO_RING_0 | select);
    write_msr(IA32_DEBUGCTL, ENABLE);
    let after = code.finish();
    write_msr(IA32_DEBUGCTL, 0);
    write_msr(MSR_LBR_SELECT, 0);
    after
}

fn depth() {
    let Stack { from, to, depth } = Stack::detect();
    for bank in [from, to] {
        write_msr(bank + depth - 1, 0x1234);
        expect("the last entry", Ok(Hex(0x1234)), try_read_msr(bank + depth - 1));
    }
    expect("the source after it", Err(Ending::GENERAL_PROTECTION), try_read_msr(from + depth));
}

fn frozen_by_a_pmi() {
    let pmu = Pmu::detect();
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    pmu.preset(0, -5);
    pmu.select(0, INSTRUCTIONS | USR | EN | INT);
    write_msr(IA32_DEBUGCTL, ENABLE | FREEZE_ON_PMI);
    let code = branches().run();
    expect("after the last branch", Ending::NMI, code.ending());
    Stack::detect().expect(&code, &TAKEN);

    let (debugctl, status) = if pmu.version >= 4 { (ENABLE, LBR_FRZ) } else { (0, 0) };
    expect("DEBUGCTL", Hex(debugctl | FREEZE_ON_PMI), Hex(read_msr(IA32_DEBUGCTL)));
    expect("GLOBAL_STATUS", Hex(status | 1), Hex(read_msr(IA32_PERF_GLOBAL_STATUS)));
}

fn flags_and_cycles() {
    if lbr_format() == 2 {
        return skip("the format has no flags");
    }
    // The RET goes where no CALL has been.
    let code = snippet!("jmp 2f", "2: nop", "nop", "jmp 3f", "3: push rax", "ret", "nop");
    record(0, code.mode(Mode::User).with(|r| r.rax = code.end));
    let stack = Stack::detect();
    let bank = if lbr_format() == 5 { MSR_LBR_INFO_0 } else { stack.from };
    expect("flags of the RET", Hex(0b100), Hex(stack.read(bank, 0) >> 61));
    expect("flags of the JMP", Hex(0), Hex(stack.read(bank, 1) >> 61));
    if bank == MSR_LBR_INFO_0 {
        expect("modelled cycles of NOP, NOP and JMP", 3, stack.read(bank, 1));
    }
}

fn filters() {
    const ALL_KINDS: u64 = 0x1FC;
    const BITS: [u64; 4] = [1 << 7, 1 << 3, 1 << 5, 1 << 6];
    if lbr_format() == 2 {
        return skip(NO_FILTERS);
    }
    for (branch, bit) in TAKEN.into_iter().zip(BITS) {
        let code = record(ALL_KINDS & !bit, branches());
        expect("entries of one kind", 1, read_msr(MSR_LASTBRANCH_TOS));
        Stack::detect().expect(&code, &[branch]);
    }
}

fn call_stack() {
    const CALL_STACK: u64 = 0x3C4;
    if lbr_format() < 4 {
        return skip("the model has no call-stack mode");
    }
    // Offsets 0, 5, 6, 11, 16, 21, 22 and 23.
    let code = snippet!("call 2f", "nop", "2: call 4f", "call 3f", "3: call 99f", "nop", "4: ret");
    let code = record(CALL_STACK, code.mode(Mode::User));
    expect("calls that have not returned", 2, read_msr(MSR_LASTBRANCH_TOS));
    Stack::detect().expect(&code, &[(0, 6), (16, 23)]);
}
