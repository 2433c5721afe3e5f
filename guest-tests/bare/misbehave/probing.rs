//! Nonsense aimed at each thing that vmm emulates.

use bare::memory::{self, Level, OPEN};
use bare::pmu::*;
use bare::{Mode, apic, console, interrupts, snippet};

/// A physical address with neither RAM nor a device.
pub const NOWHERE: u64 = 0xD000_0000;
const IO_APIC: u64 = 0xFEC0_0000;

const NONSENSE: [u64; 4] = [u64::MAX, 0x8000_0000_8000_0000, 0x5A5A_5A5A_5A5A_5A5A, 0];

pub fn code_from_nowhere() {
    for address in [NOWHERE, apic::BASE] {
        snippet!("jmp rdi").with(|r| r.rdi = address).run();
    }
}

pub fn page_tables_in_a_device() {
    for table in [NOWHERE, apic::BASE, IO_APIC] {
        let region = memory::unmapped_region();
        memory::write(memory::entry(region, Level::Pml4), table | OPEN);
        snippet!("inc qword ptr [rdi]").with(|r| r.rdi = region).run();
    }
}

pub fn every_port() {
    /// The ports that may end the machine, and so end the sweep, and the console's.
    const SPARED: [u16; 7] = [0x64, 0x92, 0xF4, 0x600, 0x604, 0xCF9, console::DATA_PORT];
    let is_spared = |port: &u16| SPARED.iter().any(|spared| spared.abs_diff(*port) < 4);
    let accesses = snippet!("out dx, al", "out dx, ax", "out dx, eax", "in al, dx", "in eax, dx");
    for port in (0..0x1000).chain(0xFFF0..=0xFFFF).filter(|port| !is_spared(port)) {
        for value in [u64::MAX, 0] {
            accesses.with(|r| (r.rdx, r.rax) = (port.into(), value)).run();
        }
    }
}

pub fn device_memory() {
    let accesses = snippet!(
        "mov [rdi], eax",
        "mov [rdi + 1], al",
        "mov [rdi + 13], rax",
        "lock xadd [rdi], eax",
        "movups xmm0, [rdi + 3]",
        "movups [rdi], xmm0",
    );
    // An INIT to itself would end the sweep.
    let offsets = || (0..0x400).step_by(16).filter(|offset| apic::ICR_LOW.abs_diff(*offset) > 16);
    for value in NONSENSE {
        for device in [NOWHERE, IO_APIC, apic::BASE] {
            for offset in offsets().chain([0xFF0]) {
                accesses.with(|r| (r.rdi, r.rax) = (device + offset, value)).run();
            }
        }
    }
    snippet!("fxsave [rdi]").with(|r| r.rdi = NOWHERE).run();
    snippet!("mov rsp, rdi", "call 2f", "2: pop rax").with(|r| r.rdi = NOWHERE + 64).run();
}

pub fn every_pmu_register() {
    const RANGES: [(u32, u32); 8] = [
        (0x40, 0xD0),
        (0x186, 0x1E0),
        (0x300, 0x400),
        (0x4C0, 0x4D0),
        (0x600, 0x601),
        (0x680, 0x6E0),
        (0xDC0, 0xDE0),
        (AMD_PERF_CTL0, AMD_PERF_CTL0 + 16),
    ];
    let sweep = || {
        for value in NONSENSE.into_iter().chain([0xFFFF_FFFF, 0xFFFF, 1]) {
            for msr in RANGES.into_iter().flat_map(|(start, end)| start..end) {
                bare::try_write_msr(msr, value);
                _ = bare::try_read_msr(msr);
            }
        }
    };
    apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI);
    interrupts::with_handler(interrupts::NMI, |_| {}, sweep);
}

/// Most of them do not exist, and vmm has a notice for each.
pub fn every_event() {
    let pmu = Pmu::detect();
    pmu.reset();
    for event in 0..=0xFFFF {
        pmu.select(0, event | USR | EN);
    }
    snippet!("nop").mode(Mode::User).finish();
}
