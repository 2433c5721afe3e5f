//! The PMU self-test: what a bare `vmm` runs.
//!
//! It learns the PMU's shape from CPUID, so it suits every model and width. Expected values follow
//! from the vendors' manuals and from the text of the code being counted.
#![no_std]
#![no_main]

mod counting;
mod filters;
mod ibs;
mod lbr;
mod overflow;
mod rdpmc;
mod registers;
mod trace;

use core::arch::x86_64::__cpuid as cpuid;
use core::fmt::{self, Display, Write};

use bare::pmu::Pmu;
use bare::{expect, try_read_msr};

bare::suite! {
    title: Title(Pmu::detect()),
    before_each: || Pmu::detect().reset(),
    groups: [registers, rdpmc, counting, filters, overflow, lbr, ibs, trace],
}

const INTEL_ONLY: &str = "only Intel's PMU has this";
const NO_GLOBAL: &str = "this PMU has no global registers";
const EXACT_ONLY: &str = "needs exact counters: try --engine soft";

/// Whether a unit's register is there, as it must be if CPUID announces it. Some KVMs hide the flag.
fn has_unit(name: &str, is_announced: bool, msr: u32) -> bool {
    let is_there = try_read_msr(msr).is_ok();
    expect(format_args!("this PMU has {name}"), is_announced || is_there, is_there);
    is_there
}

struct Title(Pmu);

impl Display for Title {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Pmu { general_counters, fixed_counters, width, .. } = self.0;
        f.write_str("PMU self-test on ")?;
        let brand = (0x8000_0002..=0x8000_0004)
            .map(cpuid)
            .flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
            .flat_map(u32::to_le_bytes);
        brand.take_while(|&byte| byte != 0).try_for_each(|byte| f.write_char(byte.into()))?;
        write!(
            f,
            "\r\n{general_counters} general and {fixed_counters} fixed counters of {width} bits"
        )
    }
}
