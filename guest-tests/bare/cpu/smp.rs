//! Starting other processors, and what they share. These need `--cpus 2` or more.

use core::arch::x86_64::__cpuid as cpuid;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bare::interrupts::{Frame, NMI, with_handler};
use bare::smp::{self, START_UP_PAGE, run_on, spin_until};
use bare::{Hex, apic, cpu, expect, memory, snippet};

use crate::{HOT, Page, call_hot, returning};

bare::tests![
    real_mode_start_up,
    each_processor_starts,
    locked_instructions,
    an_ipi_ends_a_halt,
    a_spin_without_pause_ends,
    code_patched_by_another_processor,
    each_has_its_own_address_space,
];

fn real_mode_start_up() {
    const RESULTS: u64 = START_UP_PAGE + 0x800;
    const PE_AND_PG: u64 = 0x8000_0001;
    let code = snippet!(
        ".code16",
        "mov ax, cs",
        "mov ss, ax",
        "mov sp, 0x1000",
        "mov word ptr cs:[0x800], ax",
        "mov eax, cr0",
        "mov dword ptr cs:[0x804], eax",
        "call 2f",
        // The handler of INT 0x21.
        "inc word ptr cs:[0x802]",
        "iret",
        "2: pop word ptr [4 * 0x21]",
        "mov word ptr [4 * 0x21 + 2], cs",
        "int 0x21",
        "int 0x21",
        "mov byte ptr cs:[0x808], 1",
        "3: hlt",
        "jmp 3b",
    );
    memory::write(RESULTS, [0u64; 2]);
    smp::start_in_real_mode(1, code.start, code.end);
    spin_until(|| memory::read::<u8>(RESULTS + 8) != 0);
    expect("CS", Hex(START_UP_PAGE >> 4), Hex(memory::read::<u16>(RESULTS).into()));
    expect("CR0.PE and PG", Hex(0), Hex(u64::from(memory::read::<u32>(RESULTS + 4)) & PE_AND_PG));
    expect("interrupts through the IVT", 2, memory::read::<u16>(RESULTS + 2).into());
}

fn each_processor_starts() {
    for id in 1..smp::processor_count() {
        let identify = || {
            expect("the APIC's ID", u64::from(id), apic::id().into());
            expect("CPUID's", u64::from(id), (cpuid(1).ebx >> 24).into());
        };
        run_on(id, identify, || ());
    }
}

fn locked_instructions() {
    let counters = memory::allocate(1);
    let add = || {
        let code = snippet!(
            "2: lock inc qword ptr [rdi]",
            "3: mov rax, [rdi + 8]",
            "lea rdx, [rax + 1]",
            "pause",
            "lock cmpxchg [rdi + 8], rdx",
            "jne 3b",
            "loop 2b",
        );
        code.with(|r| (r.rdi, r.rcx) = (counters, HOT)).finish();
    };
    run_on(1, add, add);
    expect("LOCK INC", 2 * HOT, memory::read(counters));
    expect("LOCK CMPXCHG", 2 * HOT, memory::read(counters + 8));
}

fn an_ipi_ends_a_halt() {
    const VECTOR: u8 = 0x60;
    for (label, vector, command) in
        [("a vector", VECTOR, VECTOR.into()), ("an NMI", NMI, apic::DELIVER_NMI)]
    {
        let taken_by = AtomicU64::new(0);
        let handler = |frame: &mut Frame| {
            taken_by.store(apic::id().into(), SeqCst);
            apic::end_of_interrupt();
            frame.rbx = 1;
            // An NMI may come before the HLT, so do not go back to it.
            frame.rip = frame.r15;
        };
        let waiting = AtomicBool::new(false);
        let halt = || {
            let code = snippet!("mov byte ptr [rdi], 1", "sti", "hlt");
            let after =
                code.with(|r| (r.rdi, r.r15) = (waiting.as_ptr() as u64, code.end)).finish();
            expect(label, 1, after.rbx);
        };
        let wake = || {
            spin_until(|| waiting.load(SeqCst));
            apic::send(1, command);
        };
        with_handler(vector, handler, || run_on(1, halt, wake));
        expect("the processor that took it", 1, taken_by.into_inner());
    }
}

fn a_spin_without_pause_ends() {
    const TURNS: u64 = 4;
    let turn = memory::allocate(1);
    let play = |first: u64| {
        let code =
            snippet!("2: cmp [rdi], rax", "jne 2b", "inc qword ptr [rdi]", "add eax, 2", "loop 2b");
        // With IF clear, Bochs's VMX does not always exit for the interrupt that would switch vCPUs.
        let code = code.with(|r| r.rflags |= bare::cpu::RFLAGS_IF);
        code.with(|r| (r.rdi, r.rax, r.rcx) = (turn, first, TURNS / 2)).finish();
    };
    run_on(1, || play(1), || play(0));
    expect("turns taken", TURNS, memory::read(turn));
}

fn code_patched_by_another_processor() {
    let function = memory::reserve(1);
    memory::write(function, returning(1));
    expect("before", 1, call_hot(function));
    run_on(1, || memory::write(function, returning(2)), || ());
    cpuid(0);
    expect("after", 2, call_hot(function));
}

fn each_has_its_own_address_space() {
    let (page, root) = (Page::new(), memory::allocate(1));
    memory::write(root, memory::read::<u64>(cpu::cr3()));
    memory::write(page.linear, returning(1));
    expect("here", 1, call_hot(page.linear));
    let elsewhere = || {
        let shared_root = cpu::cr3();
        cpu::set_cr3(root);
        memory::write(Page::at(page.linear).linear, returning(2));
        expect("there, at the same address", 2, call_hot(page.linear));
        cpu::set_cr3(shared_root);
    };
    run_on(1, elsewhere, || ());
    expect("here again", 1, call_hot(page.linear));
}
