//! Intel Processor Trace.

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{read_msr, write_msr};
use bare::memory::{self, PAGE_SIZE};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, Snippet, expect, snippet};

use crate::has_unit;

bare::tests![branches_give_their_packets, a_full_region_interrupts, ptwrite_gives_its_operand];

const OUTPUT_BASE: u32 = 0x560;
const OUTPUT_MASK_PTRS: u32 = 0x561;
const RTIT_CTL: u32 = 0x570;
const RTIT_STATUS: u32 = 0x571;

const IN_RING_3: u64 = 1 << 0 | 1 << 3;
const BRANCH_EN: u64 = 1 << 13;

fn has_trace() -> bool {
    has_unit("Processor Trace", leaf(7).ebx & 1 << 25 != 0, RTIT_CTL)
}

fn trace(control: u64, base: u64, mask: u64, code: Snippet) -> Snippet {
    write_msr(OUTPUT_BASE, base);
    write_msr(OUTPUT_MASK_PTRS, mask);
    write_msr(RTIT_STATUS, 0);
    write_msr(RTIT_CTL, IN_RING_3 | control);
    let stopped = code.mode(Mode::User).run();
    write_msr(RTIT_CTL, 0);
    stopped
}

struct Reader {
    at: u64,
    last_ip: u64,
}

impl Reader {
    /// Traces to a single page, and skips the PSB+.
    fn of(control: u64, code: Snippet) -> (Self, Ending) {
        const PSBEND: u16 = 0x2302;
        let page = memory::allocate(1);
        let ending = trace(control, page, PAGE_SIZE - 1, code).ending();
        let end = (page..page + 64).find(|&at| memory::read::<u16>(at) == PSBEND);
        (Self { at: end.map_or(page, |at| at + 2), last_ip: 0 }, ending)
    }

    fn take(&mut self, size: u64) -> u64 {
        self.at += size;
        memory::read::<u64>(self.at - size) & u64::MAX >> (64 - 8 * size)
    }

    fn expect_target(&mut self, name: &str, kind: u64, ip: u64) {
        let header = self.take(1);
        let size = 2 * (header >> 5).clamp(1, 3);
        self.last_ip = self.last_ip >> (8 * size) << (8 * size) | self.take(size);
        expect(format_args!("a {name}"), Hex(kind), Hex(header & 0x1F));
        expect("its address", Hex(ip), Hex(self.last_ip));
    }
}

fn branches_give_their_packets() {
    if !has_trace() {
        return;
    }
    let code = snippet!("2: call 3f", "loop 2b", "jmp rdx", "3: ret");
    let (mut packets, _) = Reader::of(BRANCH_EN, code.with(|r| (r.rcx, r.rdx) = (3, code.end)));
    expect("a MODE for 64-bit code", Hex(0x0199), Hex(packets.take(2)));
    packets.expect_target("TIP.PGE", 0x11, code.start);
    expect("a TNT for three returns and three LOOPs", Hex(0b1111_1100), Hex(packets.take(1)));
    packets.expect_target("TIP for the jump", 0x0D, code.end);
    packets.expect_target("FUP for the fault", 0x1D, code.end);
    expect("a TIP.PGD", Hex(0x01), Hex(packets.take(1)));
}

fn a_full_region_interrupts() {
    const TOPA: u64 = 1 << 8;
    const INTERRUPT: u64 = 1 << 2;
    if !has_trace() {
        return;
    }
    let table = memory::allocate(3);
    memory::write(table, (table + PAGE_SIZE) | INTERRUPT);
    memory::write(table + 8, table + 2 * PAGE_SIZE);
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    let stopped = trace(BRANCH_EN | TOPA, table, 0, known_loop(100_000));
    expect("the PMI", Ending::NMI, stopped.ending());
    expect("GLOBAL_STATUS", Hex(1 << 55), Hex(read_msr(IA32_PERF_GLOBAL_STATUS)));
    expect("no stop and no error", Hex(0), Hex(read_msr(RTIT_STATUS) & 0x30));
    expect("the table's current entry", 1, read_msr(OUTPUT_MASK_PTRS) >> 7 & 0xFFFF);
}

fn ptwrite_gives_its_operand() {
    const PTW_EN: u64 = 1 << 12;
    const OPERAND: u64 = 0x0123_4567_89AB_CDEF;
    if !has_trace() {
        return;
    } else if leaf(0x14).ebx & 1 << 4 == 0 {
        let ending = bare::try_write_msr(RTIT_CTL, PTW_EN);
        return expect("PTWEn is reserved, as advertised", Ending::GENERAL_PROTECTION, ending);
    }
    let (mut packets, ending) =
        Reader::of(PTW_EN, snippet!("ptwrite rax").with(|r| r.rax = OPERAND));
    expect("PTWRITE", Ending::Finished, ending);
    expect("a PTW of eight bytes", Hex(0x3202), Hex(packets.take(2)));
    expect("its payload", Hex(OPERAND), Hex(packets.take(8)));
}
