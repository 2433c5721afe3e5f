//! AMD's GuestOnly and HostOnly (APM 2, 13.2.1 and chapter 15).

use core::arch::asm;

use bare::cpu::{self, IA32_EFER, read_msr, write_msr};
use bare::memory::{self, read, write};
use bare::pmu::{AMD_PERF_CTL0, EN, INSTRUCTIONS, INT, OS, Pmu};
use bare::segments::{KERNEL_CODE, KERNEL_DATA};
use bare::{Hex, Snippet, expect, interrupts, snippet};

use crate::{LAPS, Tables, with_pmis};

bare::tests![
    each_side_is_counted_by_itself,
    neither_side_counts_without_svme,
    a_pmi_exits_at_its_instruction,
    rdpmc_exits_or_reads_the_counter,
    a_nested_fault_retires_nothing,
    rdtsc_has_its_offset_or_exits,
    a_bad_state_is_refused,
    faults_come_before_intercepts_of_registers,
    an_exception_is_no_external_event,
    cr8_is_written_to_v_tpr_too,
    a_faulting_instruction_is_given_across_pages,
    watchpoints_are_discarded_while_gif_is_clear,
];

const SVME: u64 = 1 << 12;
const VM_HSAVE_PA: u32 = 0xC001_0117;
const GUEST_ONLY: u64 = 1 << 40;
const HOST_ONLY: u64 = 1 << 41;

// Offsets in the VMCB.
const TSC_OFFSET: u64 = 0x50;
const ASID: u64 = 0x58;
const V_TPR: u64 = 0x60;
const EXITCODE: u64 = 0x70;
const EXITINFO1: u64 = 0x78;
const EXITINFO2: u64 = 0x80;
const NP_ENABLE: u64 = 0x90;
const EVENTINJ: u64 = 0xA8;
const N_CR3: u64 = 0xB0;
const INSTRUCTION_BYTES: u64 = 0xD0;
const CR4: u64 = 0x548;
const RIP: u64 = 0x578;
const RAX: u64 = 0x5F8;

// Exit codes.
const CR0_WRITE: Hex = Hex(0x10);
const DR4_READ: Hex = Hex(0x24);
const UD: Hex = Hex(0x46);
const GP: Hex = Hex(0x4D);
const NMI: Hex = Hex(0x61);
const RDTSC: Hex = Hex(0x6E);
const RDPMC: Hex = Hex(0x6F);
const VMRUN: Hex = Hex(0x80);
const VMMCALL: Hex = Hex(0x81);
const NPF: Hex = Hex(0x400);
const INVALID: Hex = Hex(u64::MAX);

/// Those of [`Guest::run`], from after its first WRMSR up to its second.
const HOST_INSTRUCTIONS: u64 = 6;

struct Guest(u64);

impl Guest {
    fn new(code: Snippet) -> Self {
        write_msr(IA32_EFER, read_msr(IA32_EFER) | SVME);
        write_msr(VM_HSAVE_PA, memory::allocate(1));
        let guest = Self(memory::allocate(1));
        let (gdt, idt) = (cpu::gdt(), interrupts::table());
        for (offset, value) in [
            (ASID, 1),
            (0x410, u64::from(KERNEL_CODE) | 0x29B << 16),
            (0x420, u64::from(KERNEL_DATA) | 0x93 << 16),
            (0x460, u64::from(gdt.limit) << 32),
            (0x468, gdt.base),
            (0x480, u64::from(idt.limit) << 32),
            (0x488, idt.base),
            (0x4D0, read_msr(IA32_EFER)),
            (CR4, cpu::cr4()),
            (0x550, cpu::cr3()),
            (0x558, cpu::cr0()),
            (0x570, cpu::RFLAGS_FIXED),
            (RIP, code.start),
        ] {
            guest.set(offset, value);
        }
        guest.intercept(VMRUN).intercept(VMMCALL)
    }

    fn get(&self, offset: u64) -> u64 {
        read(self.0 + offset)
    }

    fn set(&self, offset: u64, value: u64) {
        write(self.0 + offset, value);
    }

    fn intercept(self, Hex(code): Hex) -> Self {
        self.set(code / 8, self.get(code / 8) | 1 << (code % 8));
        self
    }

    /// Runs with counter 0 so selected, and gives the exit code. GIF stays clear.
    fn run_to_exit(&self, select: u64) -> Hex {
        // SAFETY: the guest changes only RCX and RDX.
        unsafe {
            asm!(
                "wrmsr",
                "mov rax, rsi",
                "vmrun rax",
                "mov ecx, {msr}",
                "xor eax, eax",
                "xor edx, edx",
                "wrmsr",
                msr = const AMD_PERF_CTL0,
                inout("ecx") AMD_PERF_CTL0 => _,
                inout("eax") select as u32 => _,
                inout("edx") (select >> 32) as u32 => _,
                in("rsi") self.0,
            );
        }
        Hex(self.get(EXITCODE))
    }

    fn run(&self, select: u64) -> Hex {
        let code = self.run_to_exit(select);
        set_gif();
        code
    }
}

fn set_gif() {
    // SAFETY: it only lets interrupts in again.
    unsafe { asm!("stgi") };
}

/// One instruction and then two a lap, which count RAX down. The VMMCALL exits, and does not retire.
fn countdown() -> Guest {
    Guest::new(snippet!("mov eax, {laps}", "2: dec rax", "jnz 2b", "vmmcall"; laps = const LAPS))
}

fn each_side_is_counted_by_itself() {
    let (pmu, of_guest) = (Pmu::detect(), 1 + 2 * LAPS);
    for (name, sides, expected) in [
        ("neither bit", 0, HOST_INSTRUCTIONS + of_guest),
        ("GuestOnly", GUEST_ONLY, of_guest),
        ("HostOnly", HOST_ONLY, HOST_INSTRUCTIONS),
        ("both bits", GUEST_ONLY | HOST_ONLY, HOST_INSTRUCTIONS + of_guest),
    ] {
        pmu.preset(0, 0);
        expect("exit code", VMMCALL, countdown().run(INSTRUCTIONS | OS | EN | sides));
        expect(name, expected, pmu.read(0));
    }
}

fn neither_side_counts_without_svme() {
    let pmu = Pmu::detect();
    write_msr(IA32_EFER, read_msr(IA32_EFER) & !SVME);
    pmu.select(0, INSTRUCTIONS | OS | EN | HOST_ONLY);
    expect("with EFER.SVME clear", 0, pmu.read(0));
    write_msr(IA32_EFER, read_msr(IA32_EFER) | SVME);
    expect("once it is set, the counter moves", true, pmu.read(0) > 0);
}

fn a_pmi_exits_at_its_instruction() {
    let (pmu, guest) = (Pmu::detect(), countdown().intercept(NMI));
    pmu.preset(0, -(1 + 2 * 3000));
    with_pmis(|nmis| {
        expect("exit code", NMI, guest.run_to_exit(INSTRUCTIONS | OS | EN | INT | GUEST_ONLY));
        expect("laps left", LAPS - 3000, guest.get(RAX));
        expect("NMIs while GIF is clear", 0, nmis());
        set_gif();
        expect("NMIs after STGI", 1, nmis());
    });
    expect("the counter", 0, pmu.read(0));
}

fn rdpmc_exits_or_reads_the_counter() {
    let code = snippet!("xor ecx, ecx", "nop", "rdpmc", "vmmcall");
    let (pmu, select) = (Pmu::detect(), INSTRUCTIONS | OS | EN | GUEST_ONLY);
    let guest = Guest::new(code);
    expect("exit code", VMMCALL, guest.run(select));
    expect("what RDPMC read", 2, guest.get(RAX));
    pmu.preset(0, 0);
    let guest = Guest::new(code).intercept(RDPMC);
    expect("exit code", RDPMC, guest.run(select));
    expect("the guest's RIP", Hex(code.start + 3), Hex(guest.get(RIP)));
    expect("instructions before the exit", 2, pmu.read(0));
}

fn a_nested_fault_retires_nothing() {
    let (pmu, tables, page) = (Pmu::detect(), Tables::new(), memory::allocate(1));
    let guest = Guest::new(snippet!("nop", "inc qword ptr [rax + 8]", "vmmcall"));
    for (at, value) in [(NP_ENABLE, 1), (N_CR3, tables.root), (RAX, page)] {
        guest.set(at, value);
    }
    let select = INSTRUCTIONS | OS | EN | GUEST_ONLY;
    tables.set(page, 0);
    expect("exit code", NPF, guest.run(select));
    expect("a user's write, of the final address", Hex(1 << 32 | 6), Hex(guest.get(EXITINFO1)));
    expect("the address", Hex(page + 8), Hex(guest.get(EXITINFO2)));
    expect("instructions so far", 1, pmu.read(0));
    tables.set(page, Tables::OPEN);
    expect("exit code", VMMCALL, guest.run(select));
    expect("instructions in all", 2, pmu.read(0));
    expect("what the INC left", 1, read::<u64>(page + 8));
}

fn rdtsc_has_its_offset_or_exits() {
    let code = snippet!(
        "mov ecx, {laps}", "2: rdtsc", "dec ecx", "jnz 2b", "mov eax, edx", "vmmcall";
        laps = const LAPS
    );
    let guest = Guest::new(code);
    guest.set(TSC_OFFSET, 0x77 << 56);
    expect("exit code", VMMCALL, guest.run(0));
    expect("the TSC's top byte", Hex(0x77), Hex(guest.get(RAX) >> 24));
    expect("exit code of the same loop", RDTSC, Guest::new(code).intercept(RDTSC).run(0));
}

fn a_bad_state_is_refused() {
    for (name, offset, value) in [
        ("ASID 0", ASID, 0),
        ("long mode without PAE", CR4, 0),
        ("#BR in 64-bit mode", EVENTINJ, 0x8000_0305),
        ("a reserved vector", EVENTINJ, 0x8000_030F),
    ] {
        let guest = countdown();
        guest.set(offset, value);
        expect(name, INVALID, guest.run(INSTRUCTIONS | OS | EN | GUEST_ONLY));
    }
    expect("instructions of the guest", 0, Pmu::detect().read(0));
}

/// APM 2, table 15-7.
fn faults_come_before_intercepts_of_registers() {
    const DE: u64 = 1 << 3;
    let guest = Guest::new(snippet!("mov rax, dr4")).intercept(DR4_READ).intercept(UD);
    guest.set(CR4, cpu::cr4() & !DE);
    expect("reading DR4", DR4_READ, guest.run(0));
    guest.set(CR4, cpu::cr4() | DE);
    expect("and with CR4.DE", UD, guest.run(0));
    let guest = Guest::new(snippet!("mov cr0, rax")).intercept(CR0_WRITE).intercept(GP);
    expect("writing 0 to CR0", CR0_WRITE, guest.run(0));
    guest.set(RAX, 1 << 31);
    expect("and PG without PE", GP, guest.run(0));
}

fn an_exception_is_no_external_event() {
    const IDTR: u64 = 0x480;
    let guest = Guest::new(snippet!("ud2")).intercept(GP);
    guest.set(IDTR, 0);
    expect("exit code", GP, guest.run(0));
    expect("the error code names #UD's gate", Hex(6 << 3 | 2), Hex(guest.get(EXITINFO1)));
}

fn cr8_is_written_to_v_tpr_too() {
    let guest = Guest::new(snippet!("mov eax, 9", "mov cr8, rax", "vmmcall"));
    expect("exit code", VMMCALL, guest.run(0));
    expect("V_TPR", 9, guest.get(V_TPR));
    expect("the host's CR8", 9, snippet!("mov rax, cr8", "mov cr8, rcx").finish().rax);
}

fn a_faulting_instruction_is_given_across_pages() {
    const MOV_RAX_FROM_RAX: [u8; 3] = [0x48, 0x8B, 0x00];
    let (tables, pages) = (Tables::new(), memory::allocate(3));
    let (start, data) = (pages + 0xFFF, pages + 0x2000);
    write(start, MOV_RAX_FROM_RAX);
    tables.set(data, 0);
    let guest = Guest::new(Snippet::new(start, start));
    for (at, value) in [(NP_ENABLE, 1), (N_CR3, tables.root), (RAX, data)] {
        guest.set(at, value);
    }
    expect("exit code", NPF, guest.run(0));
    expect("their number, and the bytes", Hex(0x8B_480F), Hex(guest.get(INSTRUCTION_BYTES)));
}

fn watchpoints_are_discarded_while_gif_is_clear() {
    write_msr(IA32_EFER, read_msr(IA32_EFER) | SVME);
    let code = snippet!(
        "mov dr0, rax",
        "mov dr7, rcx",
        "clgi",
        "inc byte ptr [rax]",
        "stgi",
        "mov dr7, rdx"
    );
    let watched = code.with(|frame| (frame.rax, frame.rcx) = (memory::allocate(1), 0x1_0001));
    expect("the ending", bare::Ending::Finished, watched.run().ending());
}
