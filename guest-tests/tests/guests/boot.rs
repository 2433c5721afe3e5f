//! Booting Linux: the console, a user's own initramfs, and each form that a kernel comes in.

use std::fs;
use std::path::PathBuf;

use guest_tests::{Engine, Kernel, Program, Result, Suite, Vmm, fail, files, run};

/// The compressors, with the options that Linux's build gives them but at their fastest.
const COMPRESSIONS: [(&str, &[u8], &str); 4] = [
    ("gzip", b"\x1F\x8B", "-n -1"),
    ("lz4", b"\x02\x21\x4C\x18", "-l -1"),
    ("xz", b"\xFD7zXZ", "--check=crc32 --x86 --lzma2=preset=0"),
    ("zstd", b"\x28\xB5\x2F\xFD", "-1"),
];

// Offsets in a bzImage, from Linux's boot protocol.
const SETUP_SECTS: usize = 0x1F1;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24C;

pub fn register(suite: &mut Suite) {
    for kernel in Kernel::BOTH {
        suite.test(format!("boot/{kernel}/reaches_a_shell"), move || reaches_a_shell(kernel));
    }
    suite.test("boot/own_initramfs_and_arguments", own_initramfs_and_arguments);
    suite.test("boot/vmlinux", || boots(vmlinux()?));
    for (compressor, _, options) in COMPRESSIONS {
        suite.test(format!("boot/{compressor}_payload"), || boots(repack(compressor, options)?));
    }
}

fn reaches_a_shell(kernel: Kernel) -> Result {
    let console = Vmm::linux(kernel)?.input("echo $((6 * 7))th\nexit\n").run()?.success()?.stdout();
    assert!(console.contains("Linux version") && console.contains("42th"), "{console}");
    Ok(())
}

fn own_initramfs_and_arguments() -> Result {
    let initramfs = files::initramfs("echo \"the colour is $colour\"; /bin/busybox poweroff -f")?;
    let vmm = Vmm::linux(Kernel::V6_12)?.file("--initrd", initramfs);
    let console = vmm.args(["--append", "colour=\"deep blue\""]).run()?.success()?.stdout();
    assert!(console.contains("the colour is deep blue"), "{console}");
    assert!(console.contains("reboot: Power down"), "{console}");
    Ok(())
}

fn boots(kernel: PathBuf) -> Result {
    let vmm = Vmm::new(Engine::Soft).file("--kernel", kernel).file("--", Program::busybox()?.0);
    let output = vmm.options("uname -r").run()?.success()?;
    assert!(output.stdout().starts_with("6.12."), "{output}");
    Ok(())
}

fn field(image: &[u8], offset: usize) -> usize {
    u32::from_le_bytes(*image[offset..].first_chunk().expect("a whole header")) as usize
}

/// What the payload's offset counts from.
fn protected_mode_start(image: &[u8]) -> usize {
    (usize::from(image[SETUP_SECTS]) + 1) * 512
}

/// Debian's kernel, unpacked by the compressor's own program.
fn vmlinux() -> Result<PathBuf> {
    files::once("vmlinux", || {
        let image = fs::read(Kernel::V6_12.path()?)?;
        let start = protected_mode_start(&image) + field(&image, PAYLOAD_OFFSET);
        let payload = &image[start..][..field(&image, PAYLOAD_LENGTH)];
        let Some(&(compressor, ..)) = COMPRESSIONS.iter().find(|c| payload.starts_with(c.1)) else {
            return fail("Debian's kernel has an unknown compression");
        };
        let length_size = if compressor == "gzip" { 0 } else { size_of::<u32>() };
        let packed = files::new_file("payload", &payload[..payload.len() - length_size])?;
        let unpacked = run(Program::installed(compressor)?.command().arg("-dc").arg(packed))?;
        files::new_file("vmlinux", unpacked.success()?.stdout)
    })
}

/// Debian's bzImage, with its header pointing to a new payload at the end of the file.
fn repack(compressor: &str, options: &str) -> Result<PathBuf> {
    let vmlinux = vmlinux()?;
    let mut command = Program::installed(compressor)?.command();
    let mut payload =
        run(command.args(options.split(' ')).arg("-c").arg(&vmlinux))?.success()?.stdout;
    // A payload ends with its unpacked length, as a gzip stream does anyway.
    if compressor != "gzip" {
        payload.extend((fs::metadata(vmlinux)?.len() as u32).to_le_bytes());
    }
    let mut image = fs::read(Kernel::V6_12.path()?)?;
    let offset = image.len() - protected_mode_start(&image);
    for (field, value) in [(PAYLOAD_OFFSET, offset), (PAYLOAD_LENGTH, payload.len())] {
        image[field..][..4].copy_from_slice(&(value as u32).to_le_bytes());
    }
    files::new_file("bzImage", [image, payload].concat())
}
