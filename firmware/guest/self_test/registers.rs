//! What the PMU's MSRs hold, and which accesses fault.

use bare::cpu::{read_msr, write_msr};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, expect, skip, smp, snippet, try_read_msr, try_write_msr};

use crate::INTEL_ONLY;

bare::tests![
    each_counter_has_its_own_registers,
    counter_writes_fit_the_width,
    full_width_aliases,
    reserved_bits_fault,
    missing_registers_fault,
    each_processor_has_its_own_pmu,
];

const FAULT: Ending = Ending::GENERAL_PROTECTION;
const PATTERN: u64 = 0xFEDC_BA98_7654_3210;

fn each_counter_has_its_own_registers() {
    let pmu = Pmu::detect();
    let general = 0..pmu.general_counters;
    let select = |counter| INSTRUCTIONS | USR | INV | u64::from(counter) << CMASK_SHIFT;
    for counter in general.clone() {
        pmu.select(counter, select(counter));
        pmu.preset(counter, 100 + counter as i32);
    }
    let selects = general.clone().filter(|&n| read_msr(pmu.select_msr(n)) == select(n));
    let values = general.filter(|&n| pmu.read(n) == 100 + u64::from(n));
    expect("event selects that read back", pmu.general_counters.into(), selects.count() as u64);
    expect("general counters that read back", pmu.general_counters.into(), values.count() as u64);

    if pmu.intel {
        let fixed = IA32_FIXED_CTR0..IA32_FIXED_CTR0 + pmu.fixed_counters;
        fixed.clone().for_each(|msr| write_msr(msr, msr.into()));
        let values = fixed.filter(|&msr| read_msr(msr) == msr.into());
        expect("fixed counters that read back", pmu.fixed_counters.into(), values.count() as u64);
    } else {
        expect("the legacy select 1", Hex(select(1)), Hex(read_msr(AMD_LEGACY_PERF_CTL0 + 1)));
        expect("the legacy counter 1", 101, read_msr(AMD_LEGACY_PERF_CTR0 + 1));
    }
}

fn write_and_read(msr: u32, value: u64) -> Result<Hex, Ending> {
    match try_write_msr(msr, value) {
        Ending::Finished => try_read_msr(msr),
        fault => Err(fault),
    }
}

fn counter_writes_fit_the_width() {
    let pmu = Pmu::detect();
    let fitted = |value| Ok(Hex(value & pmu.mask()));
    let written = |value| write_and_read(pmu.counter_msr(0), value);
    if pmu.intel {
        expect("IA32_PMC0 keeps 32 bits", fitted(PATTERN & 0xFFFF_FFFF), written(PATTERN));
        expect("IA32_PMC0 extends bit 31", fitted(0xFFFF_FFFF_8000_0001), written(0x8000_0001));
        let fixed = write_and_read(IA32_FIXED_CTR0, PATTERN & pmu.mask());
        expect("IA32_FIXED_CTR0 keeps the whole width", fitted(PATTERN), fixed);
    } else {
        expect("PERF_CTR0 drops bits past the width", fitted(PATTERN), written(PATTERN));
        expect("PERF_CTR0 does not extend bit 31", fitted(0x8000_0001), written(0x8000_0001));
    }
}

fn full_width_aliases() {
    let pmu = Pmu::detect();
    if !pmu.full_width_writes {
        return expect(
            "IA32_A_PMC0 is absent, as advertised",
            FAULT,
            try_write_msr(IA32_A_PMC0, 0),
        );
    }
    for (label, value) in [("keeps the whole width", PATTERN), ("does not extend", 0x8000_0001)] {
        let value = value & pmu.mask();
        write_msr(IA32_A_PMC0, value);
        expect(format_args!("IA32_A_PMC0 {label}"), Hex(value), Hex(pmu.read(0)));
    }
    if let Some(too_wide) = pmu.mask().checked_add(1) {
        expect("a bit past the width", FAULT, try_write_msr(IA32_A_PMC0, too_wide));
    }
}

fn reserved_bits_fault() {
    let pmu = Pmu::detect();
    if !pmu.intel {
        return skip(INTEL_ONLY);
    }
    let next_general = 1 << pmu.general_counters;
    let next_fixed = 1 << (GLOBAL_FIXED_SHIFT + pmu.fixed_counters);
    for (label, msr, value) in [
        ("IA32_PERFEVTSEL0, bit 63", IA32_PERFEVTSEL0, 1 << 63 | INSTRUCTIONS),
        (
            "IA32_FIXED_CTR_CTRL, a missing counter",
            IA32_FIXED_CTR_CTRL,
            1 << (4 * pmu.fixed_counters),
        ),
        ("GLOBAL_CTRL, a missing general counter", IA32_PERF_GLOBAL_CTRL, next_general),
        ("GLOBAL_CTRL, a missing fixed counter", IA32_PERF_GLOBAL_CTRL, next_fixed),
        ("GLOBAL_OVF_CTRL, a missing counter", IA32_PERF_GLOBAL_OVF_CTRL, next_general),
        ("GLOBAL_STATUS is read-only", IA32_PERF_GLOBAL_STATUS, 1),
        ("IA32_PERF_CAPABILITIES is read-only", IA32_PERF_CAPABILITIES, 0),
    ] {
        expect(label, FAULT, try_write_msr(msr, value));
    }
    expect("a refused write changes nothing", Hex(0), Hex(read_msr(IA32_PERFEVTSEL0)));
}

fn missing_registers_fault() {
    let pmu = Pmu::detect();
    let next = pmu.general_counters;
    expect("a counter past the last", Err(FAULT), try_read_msr(pmu.counter_msr(next)));
    expect("a select past the last", FAULT, try_write_msr(pmu.select_msr(next), 0));
    let next_fixed = IA32_FIXED_CTR0 + pmu.fixed_counters;
    expect("a fixed counter past the last", Err(FAULT), try_read_msr(next_fixed));
    let from_user = snippet!("rdmsr").mode(Mode::User).with(|r| r.rcx = pmu.counter_msr(0).into());
    expect("any register, from ring 3", FAULT, from_user.run().ending());
}

fn each_processor_has_its_own_pmu() {
    if smp::processor_count() < 2 {
        return skip("needs --cpus 2");
    }
    let pmu = Pmu::detect();
    pmu.preset(0, 1111);
    let on_second = || {
        expect("counter 0 of processor 1", 0, pmu.read(0));
        pmu.preset(0, 2222);
    };
    smp::run_on(1, on_second, || ());
    expect("counter 0 of processor 0", 1111, pmu.read(0));
    // INIT leaves counters alone, and the test may be repeated.
    smp::run_on(1, || pmu.preset(0, 0), || ());
}
