//! What a VM entry and a VM exit do to Intel's PMU (SDM 3C, and 3B, "EPT-Friendly PEBS").

use core::arch::asm;

use bare::cpu::{self, read_msr, write_msr};
use bare::memory::{self, read, write};
use bare::pmu::{EN, IA32_PERF_GLOBAL_CTRL, IA32_PMC0, INSTRUCTIONS, INT, OS, Pmu};
use bare::segments::{KERNEL_CODE, KERNEL_DATA, TSS};
use bare::{Hex, Snippet, expect, expect_within, interrupts, snippet};

use crate::{LAPS, Tables, with_pmis};

bare::tests![
    global_control_is_switched,
    lists_load_and_store_counters,
    debugctl_is_switched,
    a_pmi_exits_at_its_instruction,
    rdpmc_exits_or_reads_the_counter,
    a_pebs_record_waits_for_its_page,
    the_preemption_timer_wakes_a_halted_guest,
    a_bad_state_is_refused,
    a_pebs_record_outlasts_a_saved_counter,
    time_passes_for_a_guest_that_only_faults,
    the_preemption_timer_ignores_writes_to_the_tsc,
    the_preemption_timer_moves_in_the_shortest_stay,
];

const VMXE: u64 = 1 << 13;
const IA32_DEBUGCTL: u32 = 0x1D9;
const IA32_PEBS_ENABLE: u32 = 0x3F1;
const IA32_VMX_BASIC: u32 = 0x480;
const IA32_VMX_MISC: u32 = 0x485;
const IA32_DS_AREA: u32 = 0x600;

// Fields. A list has an address and a count.
const EXIT_STORE_LIST: [u64; 2] = [0x2006, 0x400E];
const EXIT_LOAD_LIST: [u64; 2] = [0x2008, 0x4010];
const ENTRY_LOAD_LIST: [u64; 2] = [0x200A, 0x4014];
const EPT_POINTER: u64 = 0x201A;
const GUEST_PHYSICAL_ADDRESS: u64 = 0x2400;
const GUEST_DEBUGCTL: u64 = 0x2802;
const GUEST_PERF_GLOBAL_CTRL: u64 = 0x2808;
const HOST_PERF_GLOBAL_CTRL: u64 = 0x2C04;
const PIN_CONTROLS: u64 = 0x4000;
const PRIMARY_CONTROLS: u64 = 0x4002;
const EXIT_CONTROLS: u64 = 0x400C;
const ENTRY_CONTROLS: u64 = 0x4012;
const SECONDARY_CONTROLS: u64 = 0x401E;
const INSTRUCTION_ERROR: u64 = 0x4400;
const EXIT_REASON: u64 = 0x4402;
const EXIT_INTERRUPTION: u64 = 0x4404;
const ACTIVITY_STATE: u64 = 0x4826;
const TIMER_VALUE: u64 = 0x482E;
const EXIT_QUALIFICATION: u64 = 0x6400;
const GUEST_RIP: u64 = 0x681E;

// Exit reasons.
const NMI: Hex = Hex(0);
const RDPMC: Hex = Hex(15);
const VMCALL: Hex = Hex(18);
const INVALID_GUEST_STATE: Hex = Hex(1 << 31 | 33);
const EPT_VIOLATION: Hex = Hex(48);
const TIMER: Hex = Hex(52);
/// Stands for VMfail.
const FAILED: Hex = Hex(u64::MAX);

fn get(field: u64) -> u64 {
    let value;
    // SAFETY: it writes only that register and the flags.
    unsafe { asm!("vmread {}, {}", out(reg) value, in(reg) field) };
    value
}

fn set(field: u64, value: u64) {
    // SAFETY: it writes only the VMCS and the flags.
    unsafe { asm!("vmwrite {}, {}", in(reg) field, in(reg) value) };
}

fn set_bit(field: u64, bit: u32) {
    set(field, get(field) | 1 << bit);
}

fn set_list([address, count]: [u64; 2], msr: u32, value: u64) -> u64 {
    let list = memory::allocate(1);
    write(list, [msr.into(), value]);
    set(address, list);
    set(count, 1);
    list + 8
}

/// VMX operation, with a current VMCS.
struct Guest {
    /// The guest's RAX.
    rax: u64,
}

impl Guest {
    fn new(code: Snippet) -> Self {
        cpu::set_cr4(cpu::cr4() | VMXE);
        let [region, vmcs] = [(); 2].map(|()| memory::allocate(1));
        [region, vmcs].into_iter().for_each(|page| write(page, read_msr(IA32_VMX_BASIC) as u32));
        // SAFETY: both pages are new.
        unsafe {
            asm!("vmxon [{0}]", "vmclear [{1}]", "vmptrld [{1}]", in(reg) &region, in(reg) &vmcs)
        };
        let (gdt, idt) = (cpu::gdt(), interrupts::table());
        let descriptor = read::<u64>(gdt.base + u64::from(TSS));
        let tss = descriptor >> 16 & 0xFF_FFFF | descriptor >> 56 << 24;
        // Each control register, table and selector is set for the guest and then for the host.
        for (fields, value) in [
            ([0x6800, 0x6C00], cpu::cr0()),
            ([0x6802, 0x6C02], cpu::cr3()),
            ([0x6804, 0x6C04], cpu::cr4()),
            ([0x6814, 0x6C0A], tss),
            ([0x6816, 0x6C0C], gdt.base),
            ([0x6818, 0x6C0E], idt.base),
            ([0x802, 0xC02], KERNEL_CODE.into()),
            ([0x804, 0xC04], KERNEL_DATA.into()),
            ([0x80E, 0xC0C], TSS.into()),
        ] {
            fields.into_iter().for_each(|field| set(field, value));
        }
        let unusable = 1 << 16;
        let rights = [unusable, 0x209B, 0x93, unusable, unusable, unusable, unusable, 0x8B];
        (0x4814..).step_by(2).zip(rights).for_each(|(field, rights)| set(field, rights));
        for (field, value) in [
            (PIN_CONTROLS, 0x16),
            (PRIMARY_CONTROLS, 0x0401_E172),
            (EXIT_CONTROLS, 0x3_6DFF | 1 << 9),
            (ENTRY_CONTROLS, 0x11FF | 1 << 9),
            (0x2800, u64::MAX),
            (0x6820, cpu::RFLAGS_FIXED),
            (GUEST_RIP, code.start),
        ] {
            set(field, value);
        }
        Self { rax: 0 }
    }

    /// With counter 0 on in the guest alone.
    fn counting(self, select: u64) -> Self {
        write_msr(IA32_PERF_GLOBAL_CTRL, 0);
        Pmu::detect().select(0, select | INSTRUCTIONS | OS | EN);
        set_bit(ENTRY_CONTROLS, 13);
        set_bit(EXIT_CONTROLS, 12);
        set(GUEST_PERF_GLOBAL_CTRL, 1);
        self
    }

    /// Gives the exit reason.
    fn run(&mut self) -> Hex {
        let has_failed: u8;
        // SAFETY: the guest changes only RAX, RCX and RDX, and an exit comes back to the label with
        // this stack and with ZF clear.
        unsafe {
            asm!(
                "mov ecx, 0x6C14", "vmwrite rcx, rsp",
                "mov ecx, 0x6C16", "lea rdx, [rip + 2f]", "vmwrite rcx, rdx",
                "vmresume",
                "vmlaunch",
                "2: setz cl",
                inout("rax") self.rax, out("cl") has_failed, out("rdx") _,
            );
        }
        if has_failed != 0 { FAILED } else { Hex(get(EXIT_REASON)) }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SAFETY: it leaves VMX operation.
        unsafe { asm!("vmxoff") };
    }
}

/// One instruction and then two a lap, which count RAX down. The VMCALL exits, and does not retire.
fn countdown() -> Snippet {
    snippet!("mov eax, {laps}", "2: dec rax", "jnz 2b", "vmcall"; laps = const LAPS)
}

fn global_control_is_switched() {
    let (pmu, mut guest) = (Pmu::detect(), Guest::new(countdown()).counting(0));
    pmu.select(1, INSTRUCTIONS | OS | EN);
    set(HOST_PERF_GLOBAL_CTRL, 2);
    expect("exit reason", VMCALL, guest.run());
    expect("IA32_PERF_GLOBAL_CTRL", 2, read_msr(IA32_PERF_GLOBAL_CTRL));
    expect("the guest's instructions", 1 + 2 * LAPS, pmu.read(0));
    expect_within("the host's since the exit, and its printing", 1..=u64::MAX, pmu.read(1));
    set(GUEST_RIP, countdown().start);
    set(HOST_PERF_GLOBAL_CTRL, 0);
    pmu.select(1, 0);
    guest.run();
    expect("the guest's after a second run", 2 + 4 * LAPS, pmu.read(0));
}

fn lists_load_and_store_counters() {
    let mut guest = Guest::new(countdown()).counting(0);
    set_list(ENTRY_LOAD_LIST, IA32_PMC0, 500);
    let stored = set_list(EXIT_STORE_LIST, IA32_PMC0, 0);
    set_list(EXIT_LOAD_LIST, IA32_PMC0, 7);
    expect("exit reason", VMCALL, guest.run());
    expect("the stored counter", 500 + 1 + 2 * LAPS, read::<u64>(stored));
    expect("the host's counter", 7, Pmu::detect().read(0));
}

fn debugctl_is_switched() {
    const LBR: u64 = 1;
    const LASTBRANCH_TOS: u32 = 0x1C9;
    const LASTBRANCH_0_TO_IP: u32 = 0x6C0;
    let code = countdown();
    let mut guest = Guest::new(code);
    set(GUEST_DEBUGCTL, LBR);
    expect("exit reason", VMCALL, guest.run());
    expect("the host's DEBUGCTL", 0, read_msr(IA32_DEBUGCTL));
    expect("the guest's", LBR, get(GUEST_DEBUGCTL));
    let newest = read_msr(LASTBRANCH_0_TO_IP + read_msr(LASTBRANCH_TOS) as u32);
    expect("the last branch's target", Hex(code.start + 5), Hex(newest));
}

fn a_pmi_exits_at_its_instruction() {
    let mut guest = Guest::new(countdown()).counting(INT);
    set_bit(PIN_CONTROLS, 3);
    Pmu::detect().preset(0, -(1 + 2 * 3000));
    with_pmis(|nmis| {
        expect("exit reason", NMI, guest.run());
        expect("the interruption", Hex(0x8000_0202), Hex(get(EXIT_INTERRUPTION)));
        expect("laps left", LAPS - 3000, guest.rax);
        // The end of a snippet is an IRET, which unblocks NMIs.
        snippet!("nop").run();
        expect("NMIs that the exit has not used up", 0, nmis());
    });
}

fn rdpmc_exits_or_reads_the_counter() {
    let code = snippet!("xor ecx, ecx", "nop", "rdpmc", "vmcall");
    let mut guest = Guest::new(code).counting(0);
    expect("exit reason", VMCALL, guest.run());
    expect("what RDPMC read", 2, guest.rax);
    set(GUEST_RIP, code.start);
    set_bit(PRIMARY_CONTROLS, 11);
    expect("exit reason", RDPMC, guest.run());
    expect("the guest's RIP", Hex(code.start + 3), Hex(get(GUEST_RIP)));
    expect("instructions of both runs", 3 + 2, Pmu::detect().read(0));
}

fn a_pebs_record_waits_for_its_page() {
    record_into_a_missing_page(|| {});
}

fn a_pebs_record_outlasts_a_saved_counter() {
    record_into_a_missing_page(|| write_msr(IA32_PMC0, read_msr(IA32_PMC0)));
}

fn record_into_a_missing_page(meanwhile: fn()) {
    const BASIC_RECORD: u64 = 32;
    const PERIOD: u64 = 6000;
    let (tables, area, buffer) = (Tables::new(), memory::allocate(1), memory::allocate(1));
    let code = countdown();
    let mut guest = Guest::new(code).counting(0);
    set_bit(PRIMARY_CONTROLS, 31);
    set_bit(SECONDARY_CONTROLS, 1);
    set(EPT_POINTER, tables.root | 0x1E);
    write(area + 0x20, [buffer, buffer, buffer + 0x1000, u64::MAX, PERIOD.wrapping_neg()]);
    write_msr(IA32_DS_AREA, area);
    set_list(ENTRY_LOAD_LIST, IA32_PEBS_ENABLE, 1);
    set_list(EXIT_LOAD_LIST, IA32_PEBS_ENABLE, 0);
    Pmu::detect().preset(0, -(PERIOD as i32));
    let records = || (read::<u64>(area + 0x28) - buffer) / BASIC_RECORD;

    tables.set(buffer, 0);
    expect("exit reason", EPT_VIOLATION, guest.run());
    expect("an asynchronous write", Hex(0x1_0182), Hex(get(EXIT_QUALIFICATION)));
    expect("its address", Hex(buffer), Hex(get(GUEST_PHYSICAL_ADDRESS)));
    expect("laps left", LAPS - PERIOD / 2, guest.rax);
    expect("records so far", 0, records());
    meanwhile();
    tables.set(buffer, Tables::OPEN);
    expect("exit reason", VMCALL, guest.run());
    expect("records in all", (1 + 2 * LAPS) / PERIOD, records());
    for record in 0..records() {
        let ip = read(buffer + record * BASIC_RECORD + 8);
        expect("the eventing IP is the DEC's", Hex(code.start + 5), Hex(ip));
    }
}

fn the_preemption_timer_wakes_a_halted_guest() {
    const TICKS: u64 = 100_000;
    let mut guest = Guest::new(snippet!("hlt"));
    set_bit(PIN_CONTROLS, 6);
    set(TIMER_VALUE, TICKS);
    let start = read_msr(0x10);
    let reason = guest.run();
    let ticks = (read_msr(0x10) - start) >> (read_msr(IA32_VMX_MISC) & 0x1F);
    expect("exit reason", TIMER, reason);
    expect_within("the timer's ticks", TICKS..=TICKS + TICKS / 100, ticks);
    expect("activity state", 1, get(ACTIVITY_STATE));
}

/// Its handler of #UD is a UD2, on an interrupt stack.
fn time_passes_for_a_guest_that_only_faults() {
    const GUEST_TR_LIMIT: u64 = 0x480E;
    const GUEST_IDTR_LIMIT: u64 = 0x4812;
    const GUEST_GDTR_LIMIT: u64 = 0x4810;
    const GUEST_TR_BASE: u64 = 0x6814;
    const GUEST_IDTR_BASE: u64 = 0x6818;
    let (code, [idt, tss]) = (snippet!("ud2"), [(); 2].map(|()| memory::allocate(1)));
    let gate = code.start & 0xFFFF | u64::from(KERNEL_CODE) << 16 | 0x8E01 << 32;
    write(idt + 16 * 6, gate | code.start >> 16 << 48);
    write(tss + 0x24, tss + 0x1000);
    let mut guest = Guest::new(code);
    set_bit(PIN_CONTROLS, 6);
    set(TIMER_VALUE, 100_000);
    set(GUEST_IDTR_BASE, idt);
    set(GUEST_TR_BASE, tss);
    [GUEST_TR_LIMIT, GUEST_IDTR_LIMIT, GUEST_GDTR_LIMIT].into_iter().for_each(|it| set(it, 0xFF));
    expect("exit reason", TIMER, guest.run());
}

fn the_preemption_timer_ignores_writes_to_the_tsc() {
    const IA32_TSC_ADJUST: u32 = 0x3B;
    let mut guest = Guest::new(countdown());
    set_bit(PIN_CONTROLS, 6);
    set(TIMER_VALUE, 100 * LAPS);
    set_list(ENTRY_LOAD_LIST, IA32_TSC_ADJUST, 1 << 40);
    set_list(EXIT_LOAD_LIST, IA32_TSC_ADJUST, 0);
    expect("exit reason", VMCALL, guest.run());
}

fn the_preemption_timer_moves_in_the_shortest_stay() {
    let mut guest = Guest::new(snippet!("nop", "vmcall"));
    set_bit(PIN_CONTROLS, 6);
    set_bit(EXIT_CONTROLS, 22);
    set(TIMER_VALUE, LAPS);
    expect("exit reason", VMCALL, guest.run());
    expect_within("the saved value", LAPS - 100..=LAPS - 1, get(TIMER_VALUE));
}

fn a_bad_state_is_refused() {
    let mut guest = Guest::new(countdown()).counting(0);
    set(GUEST_PERF_GLOBAL_CTRL, 1 << 20);
    expect("a counter that the guest cannot have", INVALID_GUEST_STATE, guest.run());
    set(HOST_PERF_GLOBAL_CTRL, 1 << 20);
    expect("one that the host cannot", FAILED, guest.run());
    expect("the error is for the host's state", 8, get(INSTRUCTION_ERROR));
    expect("instructions of the guest", 0, Pmu::detect().read(0));
}
