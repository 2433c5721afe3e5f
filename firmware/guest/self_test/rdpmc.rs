//! RDPMC, which KVM never hands over and vmm has to catch.

use bare::cpu::{self, CR4_PCE, write_msr};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, expect, expect_count, snippet};

bare::tests![in_ring_0, in_ring_3, reads_a_running_counter];

const FAULT: Result<Hex, Ending> = Err(Ending::GENERAL_PROTECTION);

fn rdpmc(mode: Mode, index: u32) -> Result<Hex, Ending> {
    // The upper half of RCX is ignored, and those of RAX and RDX are cleared.
    let ones = u64::MAX;
    let rcx = ones << 32 | u64::from(index);
    snippet!("rdpmc").mode(mode).with(|r| (r.rcx, r.rax, r.rdx) = (rcx, ones, ones)).run().edx_eax()
}

fn with_pce(body: impl FnOnce()) {
    let cr4 = cpu::cr4();
    cpu::set_cr4(cr4 | CR4_PCE);
    body();
    cpu::set_cr4(cr4);
}

fn reads_every_kind(mode: Mode) {
    let pmu = Pmu::detect();
    let last = pmu.general_counters - 1;
    pmu.preset(0, 0x1234);
    expect("general counter 0", Ok(Hex(0x1234)), rdpmc(mode, 0));
    pmu.preset(last, -2);
    expect("the last general counter, at -2", Ok(Hex(pmu.mask() - 1)), rdpmc(mode, last));
    expect("a general counter past the last", FAULT, rdpmc(mode, last + 1));
    if pmu.intel {
        write_msr(IA32_FIXED_CTR0 + 1, 0x5678);
        expect("fixed counter 1", Ok(Hex(0x5678)), rdpmc(mode, RDPMC_FIXED | 1));
        let missing = RDPMC_FIXED | pmu.fixed_counters;
        expect("a fixed counter past the last", FAULT, rdpmc(mode, missing));
    }
}

fn in_ring_0() {
    reads_every_kind(Mode::Kernel);
}

fn in_ring_3() {
    expect("without CR4.PCE", FAULT, rdpmc(Mode::User, 0));
    with_pce(|| reads_every_kind(Mode::User));
}

fn reads_a_running_counter() {
    Pmu::detect().select(0, INSTRUCTIONS | USR | EN);
    with_pce(|| {
        let reads =
            snippet!("rdpmc", "mov esi, eax", "mov edi, 5000", "2: dec edi", "jnz 2b", "rdpmc")
                .mode(Mode::User)
                .finish();
        expect_count("instructions between two reads", 3 + 2 * 5000, reads.rax - reads.rsi);
    });
}
