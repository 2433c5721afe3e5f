//! Under KVM, RDPMC is caught at the #GP handler. Nothing else may change for that.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bare::apic::{self, DELIVER_NMI};
use bare::cpu::{self, CR4_PCE, RFLAGS_TF};
use bare::interrupts::{self, DEBUG, Frame, GENERAL_PROTECTION, NMI};
use bare::pmu::Pmu;
use bare::{Ending, Hex, Mode, Snippet, expect, memory, segments, smp, snippet};

bare::tests![
    changes_only_its_own_registers,
    takes_prefixes,
    runs_in_compatibility_mode,
    leaves_nmis_blocked,
    can_be_single_stepped,
    follows_a_new_handler,
    real_faults_are_unharmed,
    breakpoints_still_work,
];

const COUNT: u64 = 0x1234;
const READ: Result<Hex, Ending> = Ok(Hex(COUNT));

/// Runs `body` with [`COUNT`] in counter 0, which ring 3 may read.
fn with_counter(body: impl FnOnce()) {
    let cr4 = cpu::cr4();
    cpu::set_cr4(cr4 | CR4_PCE);
    Pmu::detect().preset(0, COUNT as i32);
    body();
    cpu::set_cr4(cr4);
}

fn changes_only_its_own_registers() {
    const CARRY_AND_ZERO: u64 = 0x41;
    with_counter(|| {
        for mode in [Mode::Kernel, Mode::User] {
            // The processor aligns the stack for an exception, and this one is not aligned.
            let before = snippet!("rdpmc").mode(mode).with(|r| {
                r.rsp -= 12;
                r.rflags |= CARRY_AND_ZERO;
            });
            let after = before.finish();
            expect("the counter", READ, after.edx_eax());
            expect("RSP", Hex(before.rsp), Hex(after.rsp));
            expect("CS", Hex(before.cs), Hex(after.cs));
            expect("SS", Hex(before.ss), Hex(after.ss));
            expect("CF and ZF", Hex(CARRY_AND_ZERO), Hex(after.rflags & CARRY_AND_ZERO));
        }
    });
}

fn takes_prefixes() {
    with_counter(|| {
        expect("DS REX.W RDPMC", READ, snippet!(".byte 0x3E, 0x48", "rdpmc").run().edx_eax())
    });
}

fn runs_in_compatibility_mode() {
    with_counter(|| {
        // In 64-bit code the DEC would be a prefix.
        let after = snippet!(".code32", "rdpmc", "dec eax").mode(Mode::User32).run();
        expect("the counter, less one", Ok(Hex(COUNT - 1)), after.edx_eax());
    });
}

fn leaves_nmis_blocked() {
    let (entries, nested) = (AtomicU64::new(0), AtomicU64::new(0));
    let handler = |_: &mut Frame| {
        if entries.fetch_add(1, Relaxed) == 0 {
            apic::send(apic::id(), DELIVER_NMI);
            // SAFETY: the instruction only writes these registers.
            unsafe { core::arch::asm!("rdpmc", in("ecx") 0, out("eax") _, out("edx") _) };
            // An exit, after which an NMI that was free to come would have.
            apic::read(apic::ID);
            nested.store(entries.load(Relaxed) - 1, Relaxed);
        }
    };
    with_counter(|| {
        interrupts::with_handler(NMI, handler, || {
            apic::send(apic::id(), DELIVER_NMI);
            smp::spin_until(|| entries.load(Relaxed) == 2);
        });
    });
    expect("NMIs inside the handler", 0, nested.into_inner());
}

fn can_be_single_stepped() {
    with_counter(|| {
        let after = snippet!("rdpmc", "nop").mode(Mode::User).with(|r| r.rflags |= RFLAGS_TF).run();
        expect("the trap", Ending::vector(DEBUG), after.ending());
        expect("its place", 2, after.rip - after.start);
        expect("the counter", Hex(COUNT), Hex(after.rax));
    });
}

fn follows_a_new_handler() {
    let endless = snippet!("2: jmp 2b").start;
    let original: u8 = memory::read(endless);
    with_counter(|| {
        interrupts::with_gate(
            GENERAL_PROTECTION,
            |gate| gate.entry = endless,
            || {
                // vmm sees the new gate at an exit.
                Pmu::detect().read(0);
                expect("with the new handler", READ, snippet!("rdpmc").run().edx_eax());
            },
        );
        Pmu::detect().read(0);
        expect("with the old one", READ, snippet!("rdpmc").run().edx_eax());
    });
    expect(
        "the first byte of the one it left",
        Hex(original.into()),
        Hex(memory::read::<u8>(endless).into()),
    );
}

fn real_faults_are_unharmed() {
    let check = |label: &str, code: Snippet, error_code: u16| {
        let after = code.with(|r| r.rdx = COUNT).run();
        expect(
            label,
            Ending::Event { vector: GENERAL_PROTECTION, error_code: error_code.into() },
            after.ending(),
        );
        expect("its place", Hex(after.start), Hex(after.rip));
        expect("RDX", Hex(COUNT), Hex(after.rdx));
    };
    with_counter(|| {
        check("a non-canonical load", snippet!("mov al, [rbx]").with(|r| r.rbx = 1 << 62), 0);
        check("RDMSR in ring 3", snippet!("rdmsr").mode(Mode::User), 0);
        let selector = segments::TSS;
        check("a TSS in DS", snippet!("mov ds, bx").with(|r| r.rbx = selector.into()), selector);
        expect("RDPMC after all that", READ, snippet!("rdpmc").run().edx_eax());
    });
}

fn breakpoints_still_work() {
    const ENABLE_ALL: u64 = 0x55;
    const WHICH: u64 = 0xF;
    let code = snippet!("rdpmc", "nop", "nop", "nop", "nop");
    let setters = [cpu::set_dr0, cpu::set_dr1, cpu::set_dr2, cpu::set_dr3];
    with_counter(|| {
        (2..).zip(setters).for_each(|(offset, set)| set(code.start + offset));
        cpu::set_dr7(ENABLE_ALL);
        let mut at = code;
        for number in 0..4 {
            cpu::set_dr6(0);
            at = at.run();
            expect("the breakpoint", Ending::vector(DEBUG), at.ending());
            expect("its place", 2 + number, at.rip - at.start);
            expect("DR6", Hex(1 << number), Hex(cpu::dr6() & WHICH));
            cpu::set_dr7(cpu::dr7() & !(1 << (2 * number)));
        }
        expect("the counter", READ, at.run().edx_eax());
    });
}
