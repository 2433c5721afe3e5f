//! Kernel and initrd files, good and bad.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use crate::images::*;
use crate::{Desk, assert_exits, assert_refused};

const GIB: u64 = 1 << 30;
/// With an initrd and no command, a Linux kernel is left to itself.
const LINUX: &str = "--kernel k --initrd i";

fn linux(kernel: &[u8]) -> Desk {
    Desk::with_kernel(kernel).with("i", b"A")
}

#[test]
fn every_format_boots() {
    let mut kernels = Vec::from(payloads(&vmlinux(EXIT)).map(|payload| bzimage(&[], &payload)));
    let self_extracting = bzimage(EXIT, b"BZh9");
    kernels.extend([self_extracting, vmlinux(EXIT), multiboot(EXIT), multiboot_elf(EXIT)]);
    for kernel in kernels {
        assert_exits(&linux(&kernel).run(LINUX), STATUS);
    }
}

#[test]
fn a_kernel_may_be_a_symlink_a_pipe_or_have_any_name() {
    let desk = Desk::new();
    let name = OsStr::from_bytes(b"noyau \xC3\xA9t\xE9");
    let desk = desk.with(name, &multiboot(EXIT));
    assert_exits(&desk.machine("--kernel").arg(name).output().unwrap(), STATUS);
    symlink(name, desk.0.path().join("link")).unwrap();
    assert_exits(&desk.run("--kernel link"), STATUS);

    let mut vmm = desk.machine("--kernel /dev/stdin").stdin(Stdio::piped()).spawn().unwrap();
    vmm.stdin.take().unwrap().write_all(&multiboot(EXIT)).unwrap();
    assert_eq!(vmm.wait().unwrap().code(), Some(STATUS.into()));
}

#[test]
fn a_file_that_is_no_kernel_is_named_for_what_it_is() {
    let arm = patched(vec![0; 40_000], 0x38, b"ARM\x64");
    let multiboot_2 = patched(vec![0; 64], 8, b"\xD6\x50\x52\xE8");
    let x86_32 = patched(bzimage(EXIT, b"BZh9"), 0x236, &[0]);
    let files: [(&[u8], &str); _] = [
        (b"", "k is empty"),
        ("CONFIG_X86=y\r\n# généré\n".as_bytes(), "k is a text file"),
        (&[1, 2, 3], "k is not a kernel"),
        (&arm, "for Arm"),
        (&patched(arm.clone(), 0, b"MZ"), "for Arm"),
        (&gzip(&arm), "for Arm"),
        (&patched(vmlinux(EXIT), 18, &[183]), "for Arm"),
        (&patched(vmlinux(EXIT), 80, &[0; 8]), "an ELF program"),
        (&gzip(&vmlinux(EXIT)), "a compressed file"),
        (&gzip(&b"070701".repeat(200)), "belongs to --initrd"),
        (b"!<arch>\ndebian-binary", "a Debian package"),
        (&multiboot_2, "Multiboot 2"),
        (&x86_32, "a 32-bit Linux kernel"),
    ];
    for (file, reason) in files {
        Desk::with_kernel(file).refuses("--kernel k", reason);
    }
}

#[test]
fn a_missing_file_a_folder_and_an_empty_initrd_are_named() {
    let desk = Desk::with_kernel(&multiboot(EXIT)).with("empty", b"");
    desk.refuses("--kernel nowhere", "kernel nowhere: No such file");
    desk.refuses("--kernel .", "is a folder; --kernel takes a file");
    desk.refuses("--kernel k --initrd nowhere", "initrd nowhere: No such file");
    desk.refuses("--kernel k --initrd .", "is a folder; --initrd takes a file");
    desk.refuses("--kernel k --initrd empty", "the initrd empty is empty");
}

#[test]
fn a_cut_kernel_is_called_so() {
    let image = patched(bzimage(&[], &gzip(&vmlinux(EXIT))), 0, b"MZ");
    for length in [100, 0x210, 0x300, image.len() / 2, image.len() - 32] {
        linux(&image[..length]).refuses(LINUX, "cut short");
    }
    for image in [vmlinux(EXIT), multiboot_elf(&[0x90; 100])] {
        for length in [10, 122] {
            linux(&image[..length]).refuses(LINUX, "cut short");
        }
    }
}

#[test]
fn a_damaged_payload_is_called_so() {
    for payload in payloads(&vmlinux(EXIT)) {
        let middle = payload.len() / 2;
        let with_a_gap = [&payload[..middle], &payload[middle + 9..]].concat();
        for payload in [with_a_gap, patched(payload, 0, b"??")] {
            linux(&bzimage(&[], &payload)).refuses(LINUX, "k is damaged");
        }
    }
}

#[test]
fn a_wrong_checksum_is_noticed() {
    let [gzip, xz, lz4, zstd] = payloads(&vmlinux(EXIT));
    for (payload, checksum_from_end) in [(gzip, 8), (xz, 16), (zstd, 8)] {
        let at = payload.len() - checksum_from_end;
        linux(&bzimage(&[], &patched(payload, at, b"????"))).refuses(LINUX, "k is damaged");
    }
    // LZ4 has none, which leaves the file's own. Tools that edit a kernel do not update that.
    let image = bzimage(&[], &lz4);
    let end = image.len() - 4;
    let mut crc = flate2::Crc::new();
    crc.update(&image[..end]);
    assert_exits(
        &linux(&patched(image.clone(), end, &(!crc.sum()).to_le_bytes())).run(LINUX),
        STATUS,
    );
    let output = linux(&patched(image, end, b"????")).run(LINUX);
    assert!(String::from_utf8_lossy(&output.stderr).contains("may be damaged"));
}

#[test]
fn a_segment_must_fit_the_machine() {
    let (address, memory_size) = (88, 104);
    for (field, value, reason) in [
        (address, 0x1000, "no free RAM"),
        (address, u64::MAX, "no free RAM"),
        (memory_size, u64::MAX, "limit of 1 GiB"),
    ] {
        linux(&patched(vmlinux(EXIT), field, &value.to_le_bytes())).refuses(LINUX, reason);
    }
}

#[test]
fn too_little_memory_names_an_amount_that_is_enough() {
    let desk = linux(&vmlinux(EXIT));
    let output = desk.run(&format!("{LINUX} --memory 8M"));
    assert_refused(&output, "has 8 MiB; raise --memory");
    let message = String::from_utf8(output.stderr).unwrap();
    let needed = message.split(' ').find_map(|word| word.parse::<u32>().ok()).unwrap();
    assert_exits(&desk.run(&format!("{LINUX} --memory {needed}M")), STATUS);
}

#[test]
fn files_past_the_limits_are_refused() {
    let desk = Desk::new().with_sparse("k", &bzimage(EXIT, b"BZh9"), GIB + 1);
    desk.refuses("--kernel k", "limit of 1 GiB");
    let desk = Desk::with_kernel(&vmlinux(EXIT)).with_sparse("i", b"", 2 * GIB);
    desk.refuses(LINUX, "limit of 1920 MiB");
}

#[test]
fn the_debug_data_of_a_vmlinux_does_not_count() {
    let desk = Desk::new().with_sparse("k", &vmlinux(EXIT), 2 * GIB).with("i", b"A");
    assert_exits(&desk.run(LINUX), STATUS);
}

#[test]
fn a_command_line_that_the_kernel_would_cut_is_refused() {
    let arguments = format!("{LINUX} --append {}", "x".repeat(2000));
    linux(&vmlinux(EXIT)).refuses(&arguments, "a command line of 2047 bytes");
}

#[test]
fn an_argument_that_would_hang_linux_is_named() {
    let desk = linux(&vmlinux(EXIT));
    let output = desk.run(&format!("{LINUX} --append quiet --append noapic"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("with noapic the kernel gets no"));
    assert_exits(&desk.run(&format!("{LINUX} --append noapictimer")), STATUS);
}

#[test]
fn the_initrd_is_where_the_kernel_is_told() {
    // mov eax, [rsi + ramdisk_image]; mov al, [rax]; out 0xF4, al
    let for_linux = vmlinux(&[0x8B, 0x86, 0x18, 0x02, 0, 0, 0x8A, 0x00, 0xE6, 0xF4]);
    // mov eax, [ebx + mods_addr]; mov eax, [eax]; mov al, [eax]; out 0xF4, al
    let for_multiboot = multiboot(&[0x8B, 0x43, 24, 0x8B, 0x00, 0x8A, 0x00, 0xE6, 0xF4]);
    for kernel in [for_linux, for_multiboot] {
        for memory in ["64M", "6G"] {
            assert_exits(&linux(&kernel).run(&format!("{LINUX} --memory {memory}")), b'A');
        }
    }
}
