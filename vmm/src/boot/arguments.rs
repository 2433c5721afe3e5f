//! The arguments that vmm gives every Linux kernel. docs/machine.md explains each.

const ALWAYS: [&str; 5] =
    ["console=ttyS0", "panic=-1", "nmi_watchdog=0", "tsc=reliable", "8250.nr_uarts=1"];

/// The machine's arguments, and then `more`.
pub fn linux_arguments(clock_hz: u64, has_pci: bool, more: &str) -> String {
    let clock = format!("tsc_early_khz={}", clock_hz / 1000);
    let mut arguments = Vec::from(ALWAYS);
    arguments.push(&clock);
    arguments.extend((!has_pci).then_some("pci=off"));
    arguments.extend(more.split_whitespace());
    arguments.join(" ")
}
