//! Starting the other processors. Their APIC IDs are taken to count up from 0.

use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::SeqCst};

use crate::{apic, cpu, interrupts, memory, segments};

const FW_CFG_SELECTOR_PORT: u16 = 0x510;
const FW_CFG_DATA_PORT: u16 = 0x511;
const FW_CFG_PROCESSOR_COUNT: u16 = 5;

/// Free memory that a start-up IPI can name.
pub const START_UP_PAGE: u64 = 0x8_0000;

type Work<'a> = &'a (dyn Fn() + Sync);

pub(crate) static START_UP_STACK: AtomicU32 = AtomicU32::new(0);
/// What the processor that is starting should do. It clears this once it has taken the work.
static WORK: AtomicPtr<(Work, &AtomicBool)> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    static start_up_code: u8;
    static start_up_code_end: u8;
}

pub fn processor_count() -> u8 {
    cpu::write_port_16(FW_CFG_SELECTOR_PORT, FW_CFG_PROCESSOR_COUNT);
    cpu::read_port(FW_CFG_DATA_PORT)
}

/// Resets a processor and starts it in real mode, on a copy of the code from `start` to `end`.
pub fn start_in_real_mode(apic_id: u8, start: u64, end: u64) {
    for offset in 0..end - start {
        memory::write(START_UP_PAGE + offset, memory::read::<u8>(start + offset));
    }
    apic::send(apic_id, apic::DELIVER_INIT);
    apic::send(apic_id, apic::DELIVER_START_UP | (START_UP_PAGE / memory::PAGE_SIZE) as u32);
}

/// Starts a processor afresh on `work`, runs `meanwhile` here, and waits for both.
pub fn run_on<T>(apic_id: u8, work: impl Fn() + Sync, meanwhile: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    let mut order = (&work as Work, &done);
    WORK.store((&raw mut order).cast(), SeqCst);
    START_UP_STACK.store(memory::allocate_stack() as u32, SeqCst);
    let (start, end) = (&raw const start_up_code, &raw const start_up_code_end);
    start_in_real_mode(apic_id, start as u64, end as u64);
    spin_until(|| WORK.load(SeqCst).is_null());
    let result = meanwhile();
    spin_until(|| done.load(SeqCst));
    result
}

pub fn spin_until(condition: impl Fn() -> bool) {
    while !condition() {
        core::hint::spin_loop();
    }
}

/// What every processor does first, the boot processor too.
pub(crate) fn init_processor() {
    segments::load();
    cpu::set_idt(interrupts::table());
    apic::enable();
}

pub(crate) extern "C" fn other_processor() -> ! {
    init_processor();
    // SAFETY: `run_on` keeps the order, and all that it refers to, until `done` is set.
    let (work, done) = unsafe { *WORK.swap(ptr::null_mut(), SeqCst) };
    work();
    done.store(true, SeqCst);
    loop {
        cpu::wait_for_interrupt();
    }
}
