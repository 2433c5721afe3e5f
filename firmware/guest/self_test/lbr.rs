//! The last branch records of Sapphire Rapids and Zen 4.

use bare::apic::{self, DELIVER_NMI, LVT_PERFORMANCE};
use bare::cpu::{read_msr, write_msr};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, expect, snippet};

use crate::{has_unit, overflow};

bare::tests![intels_stack_freezes_at_a_pmi, amds_stack_freezes_at_a_pmi];

const DEBUGCTL: u32 = 0x1D9;
const FREEZE_LBRS_ON_PMI: u64 = 1 << 11;
const LBR_FRZ: u64 = 1 << 58;

/// Turns the LBR on through `control`, and runs a jump, a call and a return in ring 3 before a PMI.
/// `entry` gives the source and target of an age.
fn expect_a_frozen_stack(control: u32, enable: u64, entry: impl Fn(u32) -> [u64; 2]) {
    let pmu = Pmu::detect();
    let code = snippet!("jmp 2f", "nop", "2: call 4f", "3: pause", "loop 3b", "4: ret");
    let code = code.mode(Mode::User).with(|r| r.rcx = 1 << 20);
    apic::write(LVT_PERFORMANCE, DELIVER_NMI);
    write_msr(DEBUGCTL, FREEZE_LBRS_ON_PMI);
    write_msr(control, enable);
    overflow::arm(3, INT);
    expect("the PMI", Ending::NMI, code.run().ending());
    pmu.select(0, 0);
    let status = pmu.global().map_or(0, |global| read_msr(global.status));
    expect("GLOBAL_STATUS", Hex(LBR_FRZ | 1), Hex(status));
    for (age, offsets) in (0..).zip([[12, 8], [3, 12], [0, 3]]) {
        for ((end, offset), found) in ["source", "target"].into_iter().zip(offsets).zip(entry(age))
        {
            expect(format_args!("{end} {age}"), Hex(code.start + offset), Hex(found));
        }
    }
    write_msr(control, 0);
    write_msr(DEBUGCTL, 0);
}

fn intels_stack_freezes_at_a_pmi() {
    const IA32_LBR_CTL: u32 = 0x14CE;
    /// In both rings, all but the LOOP of a skid.
    const ENABLE: u64 = 0x7E_0007;
    if !has_unit("an architectural LBR", leaf(7).edx & 1 << 19 != 0, IA32_LBR_CTL) {
        return;
    }
    let entry = |age| [0x1500, 0x1600].map(|bank| read_msr(bank + age));
    expect_a_frozen_stack(IA32_LBR_CTL, ENABLE, entry);
    for (age, (name, code)) in (0..).zip([("return", 5), ("call", 4), ("jump", 2)]) {
        expect(format_args!("the type of a {name}"), code, read_msr(0x1200 + age) >> 56 & 0xF);
    }
}

fn amds_stack_freezes_at_a_pmi() {
    const SELECT: u32 = 0xC000_010E;
    const DBG_EXTN_CFG: u32 = 0xC000_010F;
    const STACK: u32 = 0xC001_0300;
    const ADDRESS: u64 = (1 << 58) - 1;
    /// The LOOP of a skid is left out.
    const NO_CONDITIONALS: u64 = 1 << 2;
    if !has_unit("LbrExtV2", leaf(0x8000_0022).eax & 0b110 == 0b110, DBG_EXTN_CFG) {
        return;
    }
    write_msr(SELECT, NO_CONDITIONALS);
    let entry = |age| [0, 1].map(|end| read_msr(STACK + 2 * age + end) & ADDRESS);
    expect_a_frozen_stack(DBG_EXTN_CFG, 1 << 6, entry);
}
