//! Ways to keep a machine busy for ever.

use bare::interrupts::{self, Frame, INVALID_OPCODE, NMI};
use bare::memory::{self, Level, OPEN, PAGE_SIZE};
use bare::pmu::{EN, INSTRUCTIONS, INT, OS, Pmu};
use bare::{apic, console, cpu, snippet};

/// With interrupts off, as they are in every snippet here but the timer's.
pub fn halt() {
    snippet!("2: hlt", "jmp 2b").finish();
}

pub fn spin() {
    snippet!("2: jmp 2b").finish();
}

/// One instruction that scans 512 GiB, all of it the same page.
pub fn rep() {
    let mut below = memory::allocate(1);
    for _ in [Level::Table, Level::Directory, Level::Pdpt] {
        let table = memory::reserve(1);
        memory::write(table, [below | OPEN; 512]);
        below = table;
    }
    let region = memory::unmapped_region();
    memory::write(memory::entry(region, Level::Pml4), below | OPEN);
    snippet!("repe scasb").with(|r| (r.rdi, r.rcx) = (region, u64::MAX)).finish();
}

/// A handler whose first instruction faults again, so that nothing ever retires.
pub fn exceptions() {
    let fault = snippet!("ud2");
    interrupts::with_gate(INVALID_OPCODE, |gate| gate.entry = fault.start, || fault.run());
}

/// A period of 1 that also counts the NMI handler.
pub fn nmis() {
    let pmu = Pmu::detect();
    let rearm = || {
        pmu.acknowledge();
        apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI);
        pmu.preset(0, -1);
    };
    pmu.reset();
    interrupts::with_handler(
        NMI,
        |_: &mut Frame| rearm(),
        || {
            rearm();
            pmu.select(0, INSTRUCTIONS | OS | INT | EN);
            spin();
        },
    );
}

/// A periodic timer with the shortest period there is.
pub fn timer() {
    const VECTOR: u8 = 0x40;
    const PERIODIC: u32 = 1 << 17;
    const DIVIDE_BY_1: u32 = 0b1011;
    apic::write(apic::TIMER_DIVIDE, DIVIDE_BY_1);
    apic::write(apic::LVT_TIMER, PERIODIC | u32::from(VECTOR));
    apic::write(apic::TIMER_INITIAL_COUNT, 1);
    interrupts::with_handler(
        VECTOR,
        |_: &mut Frame| apic::end_of_interrupt(),
        || loop {
            cpu::wait_for_interrupt();
        },
    );
}

/// One line that never ends.
pub fn console_flood() {
    let text = memory::reserve(1);
    memory::write(text, [b'x'; PAGE_SIZE as usize]);
    let write = snippet!("rep outsb");
    loop {
        write
            .with(|r| (r.rsi, r.rcx, r.rdx) = (text, PAGE_SIZE, console::DATA_PORT.into()))
            .finish();
    }
}

/// Hot code that is never the same twice, to fill any cache of decoded or translated code.
pub fn new_code() {
    const PAGES: u64 = 1024;
    const FUNCTION_SIZE: usize = 16;
    let area = memory::reserve(PAGES);
    let calls = snippet!("2: call rdi", "loop 2b");
    let places = (area..area + PAGES * PAGE_SIZE).step_by(FUNCTION_SIZE).cycle();
    for (value, function) in (0u32..).zip(places) {
        let [a, b, c, d] = value.to_le_bytes();
        memory::write(function, [0xB8, a, b, c, d, 0xC3]); // MOV EAX, value; RET
        assert_eq!(calls.with(|r| (r.rdi, r.rcx) = (function, 200)).finish().rax, value.into());
    }
}
