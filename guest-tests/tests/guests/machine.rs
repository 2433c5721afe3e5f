//! The machine as Linux finds it: its tables, memory, resets and shared folders.

use std::fs;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files, run};

/// Each boot tries another size of machine, and ends in another of Linux's ways to reboot.
const MACHINES: [(Kernel, u64, u64, &str); 4] = [
    (Kernel::V6_1, 1, 512, "--append reboot=kbd --cpu zen2"),
    (Kernel::V6_1, 4, 512, "--append reboot=triple"),
    (Kernel::V6_12, 1, 4096, "--append reboot=acpi"),
    (Kernel::V6_12, 4, 512, "--append reboot=bios"),
];

pub fn register(suite: &mut Suite) {
    for (kernel, cpus, mib, options) in MACHINES {
        let name = format!("machine/{kernel}/boots_cleanly_and_reboots/{cpus}_cpus");
        suite.test(name, move || boots_cleanly_and_reboots(kernel, cpus, mib, options));
    }
    suite.test("machine/linux_starts_on_the_8254", linux_starts_on_the_8254);
    suite.test("machine/a_share_is_a_posix_file_system", a_share_is_a_posix_file_system);
}

fn boots_cleanly_and_reboots(kernel: Kernel, cpus: u64, mib: u64, options: &str) -> Result {
    let script = "b=/bin/busybox
                  $b dmesg -r | $b grep -E '^<[0-4]>|crng init done|Detected .* MHz'
                  echo cpus $($b nproc); echo year $($b date +%Y)
                  $b awk '/MemTotal/ { print \"mib\", int($2 / 1024) }' /proc/meminfo
                  $b stty -echo # Waits until the console has sent everything.";
    let vmm = Vmm::linux(kernel)?.file("--initrd", files::initramfs(script)?);
    let options = format!("--cpus {cpus} --memory {mib}M --append quiet {options}");
    let output = vmm.options(&options).run()?.success()?;
    let console = output.stdout();
    let complaint = |line: &&str| (0..=4).any(|level| line.starts_with(&format!("<{level}>")));
    assert_eq!(console.lines().find(complaint), None, "{output}");
    for text in ["crng init done", "Detected 3000.000 MHz", "reboot: Restarting system"] {
        assert!(console.contains(text), "no {text}: {output}");
    }
    assert_eq!([output.number("cpus")?, output.number("year")?], [cpus, 2030]);
    // The kernel keeps some for itself.
    assert!((mib * 7 / 8..mib).contains(&output.number("mib")?), "{output}");
    Ok(())
}

/// As a kernel without ACPI must on a KVM that drops TSC deadlines.
fn linux_starts_on_the_8254() -> Result {
    let vmm = Vmm::linux(Kernel::GENERIC)?.args(["--append", "acpi=off lapic=notscdeadline"]);
    let vmm = vmm.options("--cpus 2").file("--", Program::busybox()?.0);
    let script = "$0 sleep 0.1 && $0 awk '/timer$/ { print \"ticks\", $2 + $3 }' /proc/interrupts";
    let output = vmm.args(["sh", "-c", script]).args([Program::busybox()?.0]).run()?.success()?;
    assert!(output.number("ticks")? > 0, "{output}");
    Ok(())
}

fn a_share_is_a_posix_file_system() -> Result {
    let (share, program) = (files::new_folder()?, Program::build("file_operations.c", "")?);
    let vmm = Vmm::linux(Kernel::V6_12)?.options("--share .").file("--", program.0);
    run(vmm.command()?.current_dir(&share))?.success()?;
    assert_eq!(fs::read_dir(&share)?.count(), 1);
    assert_eq!(fs::read_to_string(share.join("kept"))?, "kept\n");
    Ok(())
}
