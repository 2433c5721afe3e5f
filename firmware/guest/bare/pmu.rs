//! A small driver for Intel's architectural PMU and AMD's core counters.
//!
//! It is written from the vendors' manuals and shares nothing with `vpmu`, so that a mistake in one
//! shows up against the other.

use core::arch::x86_64::{__cpuid as cpuid, __cpuid_count, CpuidResult};

use crate::cpu::{read_msr, write_msr};
use crate::{Snippet, apic, interrupts, snippet};

pub const IA32_PMC0: u32 = 0xC1;
pub const IA32_PERFEVTSEL0: u32 = 0x186;
pub const IA32_FIXED_CTR0: u32 = 0x309;
pub const IA32_PERF_CAPABILITIES: u32 = 0x345;
pub const IA32_FIXED_CTR_CTRL: u32 = 0x38D;
pub const IA32_PERF_GLOBAL_STATUS: u32 = 0x38E;
pub const IA32_PERF_GLOBAL_CTRL: u32 = 0x38F;
pub const IA32_PERF_GLOBAL_OVF_CTRL: u32 = 0x390;
pub const IA32_A_PMC0: u32 = 0x4C1;
pub const AMD_GLOBAL_STATUS: u32 = 0xC000_0300;
pub const AMD_LEGACY_PERF_CTL0: u32 = 0xC001_0000;
pub const AMD_LEGACY_PERF_CTR0: u32 = 0xC001_0004;
pub const AMD_PERF_CTL0: u32 = 0xC001_0200;
pub const AMD_PERF_CTR0: u32 = 0xC001_0201;

// Fields of an event select.
pub const USR: u64 = 1 << 16;
pub const OS: u64 = 1 << 17;
pub const EDGE: u64 = 1 << 18;
pub const INT: u64 = 1 << 20;
pub const EN: u64 = 1 << 22;
pub const INV: u64 = 1 << 23;
pub const CMASK_SHIFT: u32 = 24;

// The first of the four-bit fields of IA32_FIXED_CTR_CTRL.
pub const FIXED_OS: u64 = 1 << 0;
pub const FIXED_USR: u64 = 1 << 1;
pub const FIXED_PMI: u64 = 1 << 3;

/// The bit of fixed counter 0 in the global registers.
pub const GLOBAL_FIXED_SHIFT: u32 = 32;
/// Selects a fixed counter in the operand of RDPMC.
pub const RDPMC_FIXED: u32 = 1 << 30;

/// Retired instructions, on both vendors' processors.
pub const INSTRUCTIONS: u64 = 0xC0;

const CAPABILITY_FULL_WIDTH_WRITES: u64 = 1 << 13;
const AMD_CORE_COUNTERS: u32 = 6;
const AMD_WIDTH: u32 = 48;

/// The MSRs of the global registers.
#[derive(Clone, Copy)]
pub struct Global {
    pub status: u32,
    pub control: u32,
    pub acknowledge: u32,
}

/// A leaf of CPUID, or zeros if the processor's leaves end before it.
pub fn leaf(number: u32) -> CpuidResult {
    let exists = number <= cpuid(number & 0x8000_0000).eax;
    if exists { __cpuid_count(number, 0) } else { CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 } }
}

/// The PMU as CPUID describes it.
#[derive(Clone, Copy)]
pub struct Pmu {
    pub intel: bool,
    /// CPUID's displayed model number.
    pub model: u32,
    /// Intel's perfmon version. On AMD, 2 for PerfMonV2 and else 0.
    pub version: u32,
    pub general_counters: u32,
    pub fixed_counters: u32,
    pub width: u32,
    /// Whether the aliases at [`IA32_A_PMC0`] exist.
    pub full_width_writes: bool,
}

impl Pmu {
    pub fn detect() -> Self {
        let signature = cpuid(1).eax;
        let model = signature >> 4 & 0xF | signature >> 12 & 0xF0;
        if cpuid(0).ebx.to_le_bytes() != *b"Genu" {
            let extended = leaf(0x8000_0022);
            let is_v2 = extended.eax & 1 != 0;
            return Self {
                intel: false,
                model,
                version: if is_v2 { 2 } else { 0 },
                general_counters: if is_v2 { extended.ebx & 0xF } else { AMD_CORE_COUNTERS },
                fixed_counters: 0,
                width: AMD_WIDTH,
                full_width_writes: false,
            };
        }
        let leaf = cpuid(0xA);
        let [version, general_counters, width, _] = leaf.eax.to_le_bytes().map(u32::from);
        Self {
            intel: true,
            model,
            version,
            general_counters,
            fixed_counters: leaf.edx & 0x1F,
            width,
            full_width_writes: read_msr(IA32_PERF_CAPABILITIES) & CAPABILITY_FULL_WIDTH_WRITES != 0,
        }
    }

    /// The largest value of a counter.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    pub fn select_msr(self, counter: u32) -> u32 {
        if self.intel { IA32_PERFEVTSEL0 + counter } else { AMD_PERF_CTL0 + 2 * counter }
    }

    pub fn counter_msr(self, counter: u32) -> u32 {
        if self.intel { IA32_PMC0 + counter } else { AMD_PERF_CTR0 + 2 * counter }
    }

    pub fn branches(self) -> u64 {
        if self.intel { 0xC4 } else { 0xC2 }
    }

    pub fn cycles(self) -> u64 {
        if self.intel { 0x3C } else { 0x76 }
    }

    pub fn global(self) -> Option<Global> {
        let status = if self.intel { IA32_PERF_GLOBAL_STATUS } else { AMD_GLOBAL_STATUS };
        (self.version >= 2).then_some(Global {
            status,
            control: status + 1,
            acknowledge: status + 2,
        })
    }

    /// Every counter's bit in the global registers.
    pub fn global_bits(self) -> u64 {
        ((1 << self.general_counters) - 1) | ((1 << self.fixed_counters) - 1) << GLOBAL_FIXED_SHIFT
    }

    pub fn select(self, counter: u32, select: u64) {
        write_msr(self.select_msr(counter), select);
    }

    pub fn read(self, counter: u32) -> u64 {
        read_msr(self.counter_msr(counter))
    }

    /// Sets a general counter to a small value. A negative one is that far from overflow.
    pub fn preset(self, counter: u32, value: i32) {
        write_msr(self.counter_msr(counter), i64::from(value) as u64 & self.write_mask());
    }

    /// The bits that matter in a write to [`Self::counter_msr`].
    fn write_mask(self) -> u64 {
        if self.intel { u32::MAX.into() } else { self.mask() }
    }

    /// Clears every overflow flag.
    pub fn acknowledge(self) {
        if let Some(global) = self.global() {
            write_msr(global.acknowledge, read_msr(global.status));
        }
    }

    /// Stops and zeroes the counters, leaves them globally enabled, and masks the PMI.
    pub fn reset(self) {
        for counter in 0..self.general_counters {
            self.select(counter, 0);
            self.preset(counter, 0);
        }
        if self.intel {
            write_msr(IA32_FIXED_CTR_CTRL, 0);
            (0..self.fixed_counters).for_each(|counter| write_msr(IA32_FIXED_CTR0 + counter, 0));
        }
        if let Some(global) = self.global() {
            write_msr(global.control, self.global_bits());
        }
        self.acknowledge();
        // A PMI that came while LVTPC was masked may still be waiting. Let it through.
        interrupts::with_handler(
            interrupts::NMI,
            |_| {},
            || {
                apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI);
                apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI | apic::MASKED);
            },
        );
    }

    /// Counts each of `events` in ring 3, on a counter of its own, while `body` runs.
    pub fn count_user<const N: usize>(self, events: [u64; N], body: impl FnOnce()) -> [u64; N] {
        for (counter, event) in (0..).zip(events) {
            self.preset(counter, 0);
            self.select(counter, event | USR | EN);
        }
        body();
        (0..N as u32).for_each(|counter| self.select(counter, 0));
        core::array::from_fn(|counter| self.read(counter as u32))
    }
}

/// A ring-3 loop whose counts follow from its text. It runs `laps` times, counting RCX down.
pub fn known_loop(laps: u64) -> Snippet {
    snippet!(
        "2: call 3f",
        "mov [rsp - 16], rcx",
        "dec rcx",
        "jnz 2b",
        "jmp 99f",
        "3: mov rax, [rsp - 8]",
        "ret",
    )
    .mode(crate::Mode::User)
    .with(|r| r.rcx = laps)
}

/// The instructions that [`known_loop`] retires.
pub const fn known_loop_instructions(laps: u64) -> u64 {
    6 * laps + 1
}

/// The branches that [`known_loop`] retires, taken or not.
pub const fn known_loop_branches(laps: u64) -> u64 {
    3 * laps + 1
}
