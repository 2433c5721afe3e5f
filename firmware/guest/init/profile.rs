//! What the guest does for `vmm stat`. `protocol::profile` describes it.

use core::arch::asm;

use crate::linux::{self, Fd, O_RDONLY};
use crate::plan::{Plan, number};
use crate::protocol::{PAGE, Step, profile};

/// The bits of `struct perf_event_attr` that follow `read_format`.
mod flag {
    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const PINNED: u64 = 1 << 2;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const TASK: u64 = 1 << 13;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const COMM_EXEC: u64 = 1 << 24;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

/// Opens the event that the command inherits, if the plan asks for it. Init's own stays disabled.
pub fn start(plan: &Plan) -> linux::Result<()> {
    use flag::*;
    const TYPE_RAW: u64 = 4;
    const SAMPLE_TID: u64 = 2;
    const WORDS: usize = 8;
    let flags = (DISABLED | INHERIT | PINNED | ENABLE_ON_EXEC | EXCLUDE_USER | EXCLUDE_KERNEL)
        | (MMAP | COMM | COMM_EXEC | TASK | CONTEXT_SWITCH | SAMPLE_ID_ALL);
    let kind_and_size = TYPE_RAW | (size_of::<[u64; WORDS]>() as u64) << 32;
    let attributes: [_; WORDS] = [kind_and_size, profile::EVENT, 0, SAMPLE_TID, 0, flags, 0, 0];
    for cpu in 0..number(plan.first(Step::Profile)) as usize {
        let event = match Fd::perf_event(&attributes, cpu) {
            // The kernel's arguments may have left it offline.
            Err(_) if cpu != 0 => continue,
            event => event?,
        };
        let ring = event.map_ring((1 + profile::RING_PAGES) * PAGE)?;
        for page in 0..=profile::RING_PAGES {
            // SAFETY: the page lies in the mapping. Reading it makes the kernel map it.
            unsafe { ring.add(page * PAGE).read_volatile() };
        }
        call(profile::RING, ring, cpu);
        core::mem::forget(event);
    }
    Ok(())
}

/// Gives vmm the kernel's symbols, if it wants them and the kernel has any.
pub fn finish(plan: &Plan, buffer: &mut [u8]) {
    buffer[0] = 0;
    plan.all(Step::Profile).for_each(|_| call(profile::ASK, buffer.as_mut_ptr(), 0));
    if buffer[0] != 0
        && let Ok(symbols) = Fd::open(c"/proc/kallsyms", O_RDONLY)
    {
        while let Ok(length @ 1..) = symbols.read(buffer) {
            call(profile::SYMBOLS, buffer.as_ptr(), length);
        }
    }
}

fn call(request: u32, address: *const u8, value: usize) {
    // SAFETY: CPUID changes only these registers, and vmm only the byte that `ASK` names.
    unsafe {
        asm!("mov {saved}, rbx", "cpuid", "mov rbx, {saved}", saved = out(reg) _,
            inout("eax") profile::LEAF => _, inout("ecx") request => _, out("edx") _,
            in("rdi") address, in("rsi") value, options(nostack));
    }
}
