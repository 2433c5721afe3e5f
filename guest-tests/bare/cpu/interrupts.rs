//! When an interrupt or an NMI is taken.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bare::apic::{self, DELIVER_NMI};
use bare::cpu::{self, RFLAGS_IF};
use bare::interrupts::{Frame, NMI, with_handler};
use bare::{Ending, Hex, Mode, Snippet, expect, expect_within, snippet};

use crate::HOT;

bare::tests![
    the_sti_shadow,
    hlt_in_the_shadow,
    task_priority,
    nmis_block_until_iret,
    any_iret_unblocks_nmis,
    a_timer_breaks_an_endless_loop,
    interrupted_code_is_unharmed,
];

pub const VECTOR: u8 = 0x50;
const INTERRUPT: Ending = Ending::vector(VECTOR);
const DIVIDE_BY_1: u32 = 0b1011;

fn send_self(command: u32) {
    apic::send(apic::id(), command);
}

/// Runs `code`, which must let in an interrupt that is already pending.
fn with_pending_interrupt(label: &str, code: Snippet) -> Snippet {
    send_self(VECTOR.into());
    let after = code.run();
    apic::end_of_interrupt();
    expect(label, INTERRUPT, after.ending());
    after
}

/// A loop that gives a pending interrupt time to arrive.
fn linger() -> Snippet {
    snippet!("2: loop 2b").with(|r| (r.rcx, r.rflags) = (HOT, r.rflags | RFLAGS_IF))
}

fn the_sti_shadow() {
    let after = with_pending_interrupt("STI", snippet!("sti", "inc eax", "inc eax"));
    expect("instructions in its shadow", 1, after.rax);
    let after = with_pending_interrupt(
        "STI, CLI, STI",
        snippet!("sti", "cli", "inc eax", "sti", "nop", "nop"),
    );
    expect("nothing came between STI and CLI", 1, after.rax);
    let popf = snippet!("push rcx", "popfq", "inc eax").with(|r| r.rcx = RFLAGS_IF);
    expect("it has no shadow", 0, with_pending_interrupt("POPF", popf).rax);
}

fn hlt_in_the_shadow() {
    let after = with_pending_interrupt("STI, HLT", snippet!("sti", "hlt"));
    expect("it returns past the HLT", Hex(after.end), Hex(after.rip));
}

fn task_priority() {
    let class = u64::from(VECTOR >> 4);
    cpu::set_cr8(class);
    expect("the APIC's TPR", Hex(VECTOR.into()), Hex(apic::read(apic::TASK_PRIORITY).into()));
    send_self(VECTOR.into());
    expect("at the interrupt's priority", Ending::Finished, linger().run().ending());
    apic::write(apic::TASK_PRIORITY, u32::from(VECTOR) - 1);
    expect("CR8", class - 1, cpu::cr8());
    expect("below it", INTERRUPT, linger().run().ending());
    apic::end_of_interrupt();
    cpu::set_cr8(0);
}

/// Takes an NMI whose handler calls `first` once. Gives all the NMIs, and those inside it.
fn nmis(first: impl Fn() + Sync) -> (u64, u64) {
    let (taken, during_first) = (AtomicU64::new(0), AtomicU64::new(0));
    let handler = |_: &mut Frame| {
        if taken.fetch_add(1, SeqCst) == 0 {
            first();
            during_first.store(taken.load(SeqCst) - 1, SeqCst);
        }
    };
    with_handler(NMI, handler, || {
        send_self(DELIVER_NMI);
        linger().finish();
    });
    (taken.into_inner(), during_first.into_inner())
}

fn nmis_block_until_iret() {
    let (taken, nested) = nmis(|| (0..3).for_each(|_| send_self(DELIVER_NMI)));
    expect("NMIs inside the handler", 0, nested);
    expect("NMIs in all: three more latch as one", 2, taken);
}

fn any_iret_unblocks_nmis() {
    // The first NMI sends a second, and then makes an IRET that stays inside the handler.
    let handler = snippet!(
        "inc ebx",
        "cmp ebx, 1",
        "jne 99f",
        "mov [rdi], esi",
        "mov rax, rsp",
        "lea rdx, [rip + 2f]",
        "push 0",
        "push rax",
        "pushfq",
        "push r8",
        "push rdx",
        "inc ebp",
        "iretq",
        "2: loop 2b",
    );
    let send = snippet!("mov [rdi], esi", "2: jmp 2b").with(|r| {
        (r.rdi, r.rsi) = (apic::BASE + apic::ICR_LOW, (apic::LEVEL_ASSERT | DELIVER_NMI).into());
        (r.r8, r.rcx) = (r.cs, HOT);
    });
    apic::write(apic::ICR_HIGH, u32::from(apic::id()) << 24);
    let after = bare::interrupts::with_gate(NMI, |gate| gate.entry = handler.start, || send.run());
    expect("NMIs", 2, after.rbx);
    expect("the second waited for the IRET", 1, after.rbp);
}

pub fn start_timer(ticks: u32) {
    apic::write(apic::TIMER_DIVIDE, DIVIDE_BY_1);
    apic::write(apic::LVT_TIMER, VECTOR.into());
    apic::write(apic::TIMER_INITIAL_COUNT, ticks);
}

fn a_timer_breaks_an_endless_loop() {
    for (label, code) in [
        ("a direct jump", snippet!("2: jmp 2b")),
        ("an indirect jump", snippet!("lea rax, [rip]", "jmp rax")),
        ("a return", snippet!("lea rax, [rip]", "push rax", "ret")),
    ] {
        start_timer(1000);
        expect(
            label,
            INTERRUPT,
            code.mode(Mode::User).with(|r| r.rflags |= RFLAGS_IF).run().ending(),
        );
        apic::end_of_interrupt();
    }
}

fn interrupted_code_is_unharmed() {
    const INTERRUPTS: u64 = 20;
    // RBX and XMM0 count the laps, by way of flags that must outlive an interrupt at any point.
    let laps = snippet!(
        "pxor xmm0, xmm0",
        "pcmpeqd xmm1, xmm1",
        "2: inc rsi",
        "stc",
        "psubq xmm0, xmm1",
        "adc rbx, 0",
        "cmp [rdi], rcx",
        "nop",
        "jb 2b",
        "movq rax, xmm0",
    );
    let taken = AtomicU64::new(0);
    let handler = |_: &mut Frame| {
        let count = taken.fetch_add(1, SeqCst) + 1;
        apic::end_of_interrupt();
        if count < INTERRUPTS {
            start_timer(100 + count as u32);
        }
    };
    let laps = laps.mode(Mode::User).with(|r| {
        (r.rdi, r.rcx, r.rflags) = (taken.as_ptr() as u64, INTERRUPTS, r.rflags | RFLAGS_IF);
    });
    start_timer(100);
    let after = with_handler(VECTOR, handler, || laps.finish());
    expect_within("laps", 1..=u64::MAX, after.rsi);
    expect("laps, through the carry flag", after.rsi, after.rbx);
    expect("laps, in an XMM register", after.rsi, after.rax);
}
