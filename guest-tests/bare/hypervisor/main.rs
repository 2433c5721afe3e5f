//! A hypervisor and the PMU, for `--nested`. Its guest is a snippet that shares its segments and page
//! tables, and may use RAX, RCX and RDX. Counts come from the snippets' text.
#![no_std]
#![no_main]

mod svm;
mod vmx;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bare::memory::{self, PAGE_SIZE};
use bare::pmu::Pmu;
use bare::{apic, interrupts};

bare::suite! {
    title: "SVM, VMX and the PMU",
    before_each: || Pmu::detect().reset(),
    groups: [svm, vmx],
}

/// Of each loop, which is enough for it to be translated.
const LAPS: u64 = 10_000;

/// Nested page tables that map the first 64 MiB to themselves, in small pages.
struct Tables {
    root: u64,
    entries: u64,
}

impl Tables {
    const TABLES: u64 = 32;
    /// It is present, writable and a user's to SVM, and readable, writable and executable to VMX.
    const OPEN: u64 = 7;

    fn new() -> Self {
        let (root, entries) = (memory::allocate(3), memory::allocate(Self::TABLES));
        let directory = root + 2 * PAGE_SIZE;
        memory::write(root, (root + PAGE_SIZE) | Self::OPEN);
        memory::write(root + PAGE_SIZE, directory | Self::OPEN);
        for table in 0..Self::TABLES {
            memory::write(directory + 8 * table, (entries + table * PAGE_SIZE) | Self::OPEN);
        }
        let tables = Self { root, entries };
        (0..512 * Self::TABLES).for_each(|page| tables.set(page * PAGE_SIZE, Self::OPEN));
        tables
    }

    fn set(&self, page: u64, flags: u64) {
        memory::write(self.entries + 8 * (page / PAGE_SIZE), page | flags);
    }
}

/// Runs `body` with the PMI as an NMI. It gets the number of NMIs that have been handled.
fn with_pmis(body: impl FnOnce(&dyn Fn() -> u64)) {
    let nmis = AtomicU64::new(0);
    apic::write(apic::LVT_PERFORMANCE, apic::DELIVER_NMI);
    let handler = |_: &mut interrupts::Frame| _ = nmis.fetch_add(1, Relaxed);
    interrupts::with_handler(interrupts::NMI, handler, || body(&|| nmis.load(Relaxed)));
}
