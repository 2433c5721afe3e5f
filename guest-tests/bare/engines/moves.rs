//! State that has to go with the machine when it moves.

use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bare::apic::{self, DELIVER_NMI};
use bare::cpu::{self, RFLAGS_TF, read_msr, write_msr};
use bare::interrupts::{self, DEBUG, Frame, NMI};
use bare::memory::{self, OPEN};
use bare::pmu::*;
use bare::{Ending, Hex, Mode, expect, expect_within, smp, snippet};

use crate::{
    DEBUGCTL_LBR, IA32_DEBUGCTL, LONG_NAP, on_the_software_cpu, return_to_kvm, tsc, with_timer,
};

bare::tests![
    fpu_registers,
    upper_halves,
    cpuid_faulting,
    system_registers,
    a_blocked_nmi,
    a_waiting_interrupt,
    a_running_counter,
    new_page_tables,
    new_code,
    a_single_stepped_wrmsr,
    single_steps_over_mov_ss,
];

fn fpu_registers() {
    /// Offsets in an FXSAVE image.
    const CONTROL_WORDS: u64 = 0;
    const MXCSR: u64 = 24;
    const STACK: u64 = 32;
    const XMM: u64 = 160;
    const END: u64 = 416;
    let [original, before, after] = [(); 3].map(|()| memory::allocate(1));
    // Single precision, rounding down, with the top of the stack at 5 and three registers full.
    memory::write(before + CONTROL_WORDS, 0xE0_2800_047F_u64);
    // Rounding up, with two sticky flags.
    memory::write(before + MXCSR, 0x5FA1_u32);
    for at in (STACK..END).step_by(8) {
        let noise = at.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        memory::write(before + at, if at < XMM && at % 16 == 8 { noise >> 48 } else { noise });
    }
    let mut trip = snippet!(
        "fxsave64 [rbx]",
        "fxrstor64 [rsi]",
        "wrmsr",
        "xor eax, eax",
        "wrmsr",
        "sti",
        "hlt",
        "cli",
        "fxsave64 [rdi]",
        "fxrstor64 [rbx]",
    );
    (trip.rbx, trip.rsi, trip.rdi) = (original, before, after);
    trip.set_wrmsr_operands(IA32_DEBUGCTL, DEBUGCTL_LBR);
    with_timer(LONG_NAP, || trip.finish());

    let word = |image: u64, at: u64, bits: u32| Hex(memory::read::<u64>(image + at) << (64 - bits));
    expect(
        "the x87's three words",
        word(before, CONTROL_WORDS, 40),
        word(after, CONTROL_WORDS, 40),
    );
    expect("MXCSR", word(before, MXCSR, 32), word(after, MXCSR, 32));
    let changed = (STACK..END).step_by(8).filter(|&at| word(before, at, 64) != word(after, at, 64));
    expect("changed words of x87 and XMM registers", 0, changed.count() as u64);
}

/// The state goes from KVM to the software CPU, where XMM1's halves change places, and back.
fn upper_halves() {
    const CR4_OSXSAVE: u64 = 1 << 18;
    const ALL_COMPONENTS: u64 = 7;
    const AVX: u32 = 1 << 28;
    if __cpuid(1).ecx & AVX == 0 {
        return bare::skip("the processor has no AVX");
    }
    let [before, after] = [(); 2].map(|()| memory::allocate(1));
    (0..64).for_each(|word| memory::write(before + 8 * word, !word));
    let cr4 = cpu::cr4();
    cpu::set_cr4(cr4 | CR4_OSXSAVE);
    snippet!("xsetbv").with(|r| r.rax = ALL_COMPONENTS).finish();
    let mut trip = snippet!(
        r".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"vmovdqa ymm\n, [rsi + 32 * \n]",
        ".endr",
        "wrmsr",
        "vperm2f128 ymm1, ymm1, ymm1, 1",
        "xor eax, eax",
        "wrmsr",
        "sti",
        "hlt",
        "cli",
        r".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"vmovdqa [rdi + 32 * \n], ymm\n",
        ".endr",
        "vzeroupper",
    );
    (trip.rsi, trip.rdi) = (before, after);
    trip.set_wrmsr_operands(IA32_DEBUGCTL, DEBUGCTL_LBR);
    with_timer(LONG_NAP, || trip.finish());
    for word in 0..64 {
        let expected = !if word / 4 == 1 { word ^ 2 } else { word };
        expect(format_args!("word {word}"), Hex(expected), Hex(memory::read(after + 8 * word)));
    }

    let area_size = || u64::from(__cpuid_count(0xD, 0).ebx);
    expect("the size of an XSAVE area", 832, area_size());
    on_the_software_cpu(|| {
        expect("and after a move", 832, area_size());
        snippet!("xsetbv").with(|r| r.rax = 1).finish();
    });
    return_to_kvm();
    expect("XCR0 as the software CPU set it", 1, snippet!("xgetbv").finish().rax);
    expect("the size for that", 576, area_size());
    cpu::set_cr4(cr4);
}

fn cpuid_faulting() {
    const MSR_PLATFORM_INFO: u32 = 0xCE;
    const MSR_MISC_FEATURES_ENABLES: u32 = 0x140;
    if read_msr(MSR_PLATFORM_INFO) & 1 << 31 == 0 {
        return bare::skip("the processor has no CPUID faulting");
    }
    let faults = || snippet!("cpuid").mode(Mode::User).run().vector == 13;
    write_msr(MSR_MISC_FEATURES_ENABLES, 1);
    on_the_software_cpu(|| {
        expect("a fault after a move", true, faults());
        write_msr(MSR_MISC_FEATURES_ENABLES, 0);
    });
    return_to_kvm();
    expect("once it is off", false, faults());
    on_the_software_cpu(|| write_msr(MSR_MISC_FEATURES_ENABLES, 1));
    return_to_kvm();
    expect("after a move back", true, faults());
    write_msr(MSR_MISC_FEATURES_ENABLES, 0);
}

fn system_registers() {
    /// SYSENTER_EIP, CSTAR, FS_BASE, GS_BASE and KERNEL_GS_BASE, then SYSENTER_CS and TSC_AUX.
    const MSRS: [u32; 7] =
        [0x176, 0xC000_0083, 0xC000_0100, 0xC000_0101, 0xC000_0102, 0x174, 0xC000_0103];
    let value = |seed: u64, msr: u32| seed + u64::from(msr & 0x1FF);
    let set = |seed: u64| {
        MSRS.into_iter().for_each(|msr| write_msr(msr, value(seed, msr)));
        cpu::set_dr2(seed);
        cpu::set_cr2(seed);
        apic::write(apic::TASK_PRIORITY, (seed >> 8) as u32);
    };
    let check = |seed: u64| {
        for msr in MSRS {
            expect(format_args!("MSR {msr:#x}"), Hex(value(seed, msr)), Hex(read_msr(msr)));
        }
        expect("DR2", Hex(seed), Hex(cpu::dr2()));
        expect("CR2", Hex(seed), Hex(cpu::cr2()));
        expect("CR8", Hex(seed >> 12), Hex(snippet!("mov rax, cr8").finish().rax));
    };
    set(0x1000);
    on_the_software_cpu(|| {
        check(0x1000);
        set(0x2000);
    });
    return_to_kvm();
    check(0x2000);
    snippet!("mov cr8, rax").finish();
    expect("the TPR after a write to CR8", 0, u64::from(apic::read(apic::TASK_PRIORITY)));
}

fn a_blocked_nmi() {
    let (entries, nested) = (AtomicU64::new(0), AtomicU64::new(0));
    let handler = |_: &mut Frame| {
        if entries.fetch_add(1, Relaxed) == 0 {
            apic::send(apic::id(), DELIVER_NMI);
            on_the_software_cpu(|| ());
            // Long enough for some forced moves.
            let end = tsc() + LONG_NAP / 50;
            smp::spin_until(|| tsc() > end);
            nested.store(entries.load(Relaxed) - 1, Relaxed);
        }
    };
    interrupts::with_handler(NMI, handler, || {
        apic::send(apic::id(), DELIVER_NMI);
        smp::spin_until(|| entries.load(Relaxed) >= 2);
    });
    expect("NMIs inside the handler", 0, nested.into_inner());
    expect("NMIs in all", 2, entries.into_inner());
}

fn a_waiting_interrupt() {
    const VECTOR: u8 = 0x41;
    apic::send(apic::id(), VECTOR.into());
    let after = on_the_software_cpu(|| snippet!("sti", "inc eax", "inc eax").run());
    apic::end_of_interrupt();
    expect("once interrupts are on", Ending::vector(VECTOR), after.ending());
    expect("instructions in the shadow of STI", 1, after.rax);
}

fn a_running_counter() {
    const START: u64 = 1 << 30;
    let pmu = Pmu::detect();
    pmu.preset(0, START as i32);
    pmu.select(0, pmu.cycles() | USR | OS | EN);
    let before = pmu.read(0);
    let during = on_the_software_cpu(|| pmu.read(0));
    return_to_kvm();
    let after = pmu.read(0);
    expect_within("cycles before a move", START + 1..=during - 1, before);
    expect_within("and after a move back", during + 1..=pmu.read(0) - 1, after);
}

fn new_page_tables() {
    let (linear, old, new) = (memory::unmapped_region(), memory::allocate(1), memory::allocate(1));
    memory::write(old, 1_u64);
    memory::write(new, 2_u64);
    let load = || snippet!("mov rax, [rbx]").mode(Mode::User).with(|r| r.rbx = linear).finish().rax;
    memory::map(linear, old | OPEN);
    expect("through the first mapping", 1, load());
    on_the_software_cpu(|| memory::map(linear, new | OPEN));
    return_to_kvm();
    expect("through one made on the software CPU", 2, load());
    memory::map(linear, old | OPEN);
    expect("and there, through one made on KVM", 1, on_the_software_cpu(load));
}

fn new_code() {
    let code = snippet!("mov eax, 1");
    expect("the first code", 1, on_the_software_cpu(|| code.finish().rax));
    return_to_kvm();
    memory::write(code.start + 1, 2_u8);
    expect("code that was changed on KVM", 2, on_the_software_cpu(|| code.finish().rax));
}

fn a_single_stepped_wrmsr() {
    let mut code = snippet!("wrmsr", "nop").with(|r| r.rflags |= RFLAGS_TF);
    code.set_wrmsr_operands(IA32_PERFEVTSEL0, INSTRUCTIONS | USR | EN);
    let after = code.run();
    expect("the trap", Ending::vector(DEBUG), after.ending());
    expect("its place", 2, after.rip - after.start);
    expect("the select", Hex(INSTRUCTIONS | USR | EN), Hex(read_msr(IA32_PERFEVTSEL0)));
}

/// Under forced moves, some of these shadows begin on one engine and would end on the other.
fn single_steps_over_mov_ss() {
    const LAPS: u64 = 3000;
    on_the_software_cpu(|| ());
    let mut code = snippet!("2: mov ss, bx", "nop", "dec rcx", "jnz 2b");
    (code.rbx, code.rcx, code.rflags) = (code.ss, LAPS, code.rflags | RFLAGS_TF);
    let after_nop = code.end - 5;
    let traps = AtomicU64::new(0);
    let handler = |frame: &mut Frame| _ = traps.fetch_add((frame.rip == after_nop).into(), Relaxed);
    interrupts::with_handler(DEBUG, handler, || code.finish());
    expect("traps after the shadowed instruction", LAPS, traps.into_inner());
}
