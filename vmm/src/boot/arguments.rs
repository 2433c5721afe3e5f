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

/// The machine's arguments, and then `more`.
pub fn linux_arguments(clock_hz: u64, more: &str) -> String {
    format!("{} tsc_early_khz={} {more}", ALWAYS.join(" "), clock_hz / 1000).trim_end().into()
}
