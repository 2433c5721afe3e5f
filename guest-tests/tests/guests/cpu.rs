//! The processor's system behaviour, from bare metal and from under Linux.

use std::path::Path;

use guest_tests::{Engine, Guest, Kernel, Result, Setup, Suite, Vmm, checks, skip_for_hardware};

/// Runs each test often enough for the software CPU to translate all its code.
pub const UNTIL_HOT: &str = "--append repeat=40";

/// Where PVM, a KVM that needs neither VMX nor SVM, is itself unlike a processor.
const PVM_DEPARTURES: &[(&str, &str)] = &[
    ("exceptions/alignment_check", "ignores CR0.AM"),
    ("exceptions/control_registers", "ignores the upper halves of CR0 and CR4"),
    ("delivery/int_from_ring_3", "raises #UD for INT in ring 3"),
    ("delivery/double_faults", "turns any fault in a delivery into #DF"),
    ("delivery/iret_checks", "checks too little of an IRET's frame"),
    ("delivery/syscall_and_sysret", "stays in ring 3 after SYSCALL"),
    ("paging/huge_pages", "has no 1 GiB pages"),
    ("interrupts/the_sti_shadow", "delivers interrupts late"),
    ("debug/mov_ss_hides_a_step", "steps after MOV SS"),
    ("debug/data_breakpoints", "has no data breakpoints"),
    ("debug/a_watchpoint_deep_in_a_loop", "has no data breakpoints"),
    ("shadow/a_watchpoint_waits_for_the_next_instruction", "has no data breakpoints"),
    ("shadow/a_watchpoint_follows_a_system_call", "has no data breakpoints"),
    ("shadow/a_watchpoint_follows_a_software_interrupt", "has no data breakpoints"),
    ("compatibility/legacy_instructions", "raises #UD for DAA"),
    ("moves/cpuid_faulting", "cannot make CPUID fault"),
];

pub fn register(suite: &mut Suite) {
    suite.bare_metal_if("cpu", Some("cpu"), "--cpus 4", host_is_faithful);
    suite.test("cpu/soft/translated", || all_tests(Engine::Soft, UNTIL_HOT));
    suite.test("cpu/kvm/moved_to_the_software_cpu", || {
        all_tests(Engine::Kvm, "--append counter=armed")
    });
    suite.boot("cpu/linux", Setup::soft(Kernel::V6_12), checks![signals_after_a_watched_mov_ss]);
}

/// Linux drops a watchpoint's trap that arrives in the kernel, and a fault loses it.
fn signals_after_a_watched_mov_ss(guest: &mut Guest) -> Result {
    let program = guest.program("ss_shadow.c", "")?;
    let output = guest.run(program.to_string())?.stdout();
    let expected = [
        "nop: TRAP+1",
        "int1: TRAP+1",
        "int3: TRAP+1",
        "int_3: TRAP+2",
        "int_4: SEGV+2",
        "int_1: SEGV+0",
        "system_call:",
        "page_fault: SEGV+0",
        "hlt: SEGV+0",
        "stepped: TRAP+1",
        "stepped_int1: TRAP+1",
        // Intel suppresses the breakpoint. AMD's processors take it, and lose the watchpoint.
        "breakpoint: TRAP+1",
    ];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
    Ok(())
}

fn all_tests(engine: Engine, options: &str) -> Result {
    Vmm::bare_metal(engine, Some("cpu"))?.options("--cpus 2").options(options).run()?.verdict()
}

pub fn host_is_faithful(engine: Engine, test: &str) -> Result {
    engine.require()?;
    let assisted =
        ["kvm_intel", "kvm_amd"].iter().any(|name| Path::new("/sys/module").join(name).exists());
    match PVM_DEPARTURES.iter().find(|&&(name, _)| name == test) {
        Some((_, departure)) if engine == Engine::Kvm && !assisted => {
            skip_for_hardware(format!("a KVM with no hardware assistance {departure}"))
        }
        _ => Ok(()),
    }
}
