//! The arguments that vmm gives every Linux kernel. docs/machine.md explains each.

const ALWAYS: [&str; 7] = [
    "console=ttyS0",
    "8250.nr_uarts=1",
    "panic=-1",
    "nmi_watchdog=0",
    "tsc=reliable",
    "cryptomgr.notests",
    "initcall_blacklist=jent_mod_init",
];

/// Arguments with which a kernel finds no I/O APIC, and when.
const WITHOUT_INTERRUPTS: [(&str, &str); 3] =
    [("noapic", ""), ("nolapic", ""), ("acpi=off", ", unless it has CONFIG_X86_MPPARSE")];

/// Linux would say nothing of these, and wait for ever.
pub fn warn_of_hangs(append: &str) {
    for (argument, condition) in WITHOUT_INTERRUPTS {
        if append.split_whitespace().any(|word| word == argument) {
            log::warn!("with {argument} the kernel gets no interrupts and will hang{condition}");
        }
    }
}

/// The machine's arguments, and then `more`.
pub fn linux_arguments(clock_hz: u64, more: &str) -> String {
    format!("{} tsc_early_khz={} {more}", ALWAYS.join(" "), clock_hz / 1000).trim_end().into()
}
