//! Options as people type them, and vmm's own output.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::images::{EXIT, STATUS, multiboot, vmlinux};
use crate::{Desk, assert_exits, assert_refused};

/// mov dx, 0x3F8; again: out dx, al; jmp again
const FLOOD: &[u8] = &[0x66, 0xBA, 0xF8, 0x03, 0xEE, 0xEB, 0xFD];

#[test]
fn any_ordinary_spelling_is_accepted() {
    let desk = Desk::with_kernel(&multiboot(EXIT));
    for options in [
        "--memory 512m --timeout 90s --cpu Skylake",
        "--memory=2GiB --timeout=90 --cpu=ZEN2 --engine Soft",
        "--pmu Width=32,counters=2 --pmu full-width-writes=off",
        "--pmu skid=2 --pmu Skid=0..5,skid=1..=3 --seed 0xBEEF --seed 18446744073709551615",
        "--idle Wait --date now --idle=skip --date 2026-03-01T12:00+01:00",
        "--append -x --append y --cpus 2 --cpus 64",
    ] {
        assert_exits(&desk.run(&format!("--kernel k {options}")), STATUS);
    }
}

#[test]
fn a_slip_suggests_what_was_meant() {
    let desk = Desk::new();
    desk.refuses("--kernal k", "'--kernel'");
    desk.refuses("--cpu skylak", "similar value exists: 'skylake'");
    desk.refuses("--pmu widht=32", "did you mean 'width'");
    desk.refuses("--pmu full_width_writes=off", "did you mean 'full-width-writes'");
    desk.refuses("--pmu x=1", "the keys are width, counters");
    desk.refuses("--initrd i", "--kernel <FILE>");
    desk.refuses("--kernel k perf stat", "put -- before a command");
    desk.refuses("-kernel k", "two dashes");
    assert_refused(&desk.vmm("prob").output().unwrap(), "did you mean 'vmm probe'");
    assert_refused(&desk.vmm("help").output().unwrap(), "did you mean 'vmm --help'");
    assert_refused(&desk.vmm("vmlinuz").output().unwrap(), "--kernel");
}

#[test]
fn a_bad_value_is_told_what_is_allowed() {
    let desk = Desk::new();
    for (options, reason) in [
        ("--memory 0", "2 MiB to 512 GiB"),
        ("--memory 513G", "2 MiB to 512 GiB"),
        ("--memory 99999999999999999999999", "2 MiB to 512 GiB"),
        ("--memory lots", "such as 512M"),
        ("--memory -1", "such as 512M"),
        ("--cpus 0", "1 to 64"),
        ("--cpus 65", "1 to 64"),
        ("--cpus -1", "1 to 64"),
        ("--timeout 0", "more than zero"),
        ("--timeout 9999years", "at most 365 days"),
        ("--timeout soon", "such as 90s"),
        ("--pmu width", "width=NUMBER"),
        ("--pmu width=15", "16 to 63 bits"),
        ("--pmu counters=9", "1 to 8"),
        ("--pmu full-width-writes=maybe", "full-width-writes=on"),
        ("--pmu skid=2-5", "skid=LEAST..MOST"),
        ("--pmu skid=5..2", "2..5, not 5..2"),
        ("--pmu skid=1000001", "at most 1000000"),
        ("--date yesterday", "such as 2026-03-01"),
        ("--idle never", "skip, wait"),
        ("--seed -1", "from 0 to 2^64 - 1"),
    ] {
        desk.refuses(options, reason);
    }
}

#[test]
fn nested_names_what_it_cannot_go_with() {
    let desk = Desk::with_kernel(&multiboot(EXIT));
    desk.refuses("--kernel k --nested --engine kvm", "--nested needs the software CPU");
    desk.refuses("--kernel k --nested --cpu nehalem", "haswell or later");
    assert_refused(&desk.vmm("stat --nested -- true").output().unwrap(), "run perf stat");
    assert_exits(&desk.run("--kernel k --nested --isa v2 --cpu zen2"), STATUS);
}

#[test]
fn help_version_and_completions_go_to_standard_output() {
    for (arguments, text) in [
        ("--help", "Examples:"),
        ("--version", concat!("vmm ", env!("CARGO_PKG_VERSION"))),
        ("completions bash", "--kernel"),
    ] {
        let output = Desk::new().vmm(arguments).output().unwrap();
        assert_exits(&output, 0);
        assert!(String::from_utf8_lossy(&output.stdout).contains(text), "{arguments}");
    }
}

#[test]
fn a_closed_pipe_is_a_quiet_stop_and_a_full_disk_an_error() {
    let desk = Desk::with_kernel(&multiboot(FLOOD));
    let as_if_by_sigpipe = 128 + libc::SIGPIPE as u8;
    for (mut vmm, status) in [
        (desk.vmm("--help"), 0),
        (desk.vmm("completions zsh"), 0),
        (desk.vmm("probe"), 0),
        (desk.machine("--kernel k"), as_if_by_sigpipe),
    ] {
        let (_, closed) = std::io::pipe().map(|(reader, writer)| (drop(reader), writer)).unwrap();
        assert_exits(&vmm.stdout(closed).output().unwrap(), status);
        let full = File::create("/dev/full").unwrap();
        assert_refused(&vmm.stdout(full).output().unwrap(), "No space left");
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_refused() {
    let desk = Desk::with_kernel(&multiboot(EXIT));
    desk.refuses("--kernel k --pmu-trace missing/trace.json", "missing/trace.json: No such file");
    desk.refuses("--kernel k --pmu-trace .", "Is a directory");
    desk.refuses("--kernel k --pmu-trace /dev/full", "No space left");
}

#[test]
fn an_output_never_replaces_an_input() {
    let desk = Desk::with_kernel(&multiboot(EXIT)).with("module", b"data");
    desk.refuses("--kernel k --pmu-trace ./k", "overwrite ./k, which --kernel names");
    desk.refuses("--kernel k --initrd module --console-log module", "which --initrd names");
    desk.refuses("--kernel k --console-log log --pmu-trace log", "which --console-log names");
    assert_eq!(std::fs::read(desk.0.path().join("k")).unwrap(), multiboot(EXIT));
    assert_eq!(desk.run("--kernel k --console-log /dev/null --pmu-trace /dev/null").stderr, b"");
}

#[test]
fn a_console_log_that_cannot_grow_is_an_error() {
    let desk = Desk::with_kernel(&multiboot(FLOOD));
    let mut full = desk.machine("--kernel k --console-log /dev/full");
    assert_refused(&full.stdout(Stdio::null()).output().unwrap(), "log: No space left");

    let mut limited = desk.machine("--kernel k --console-log log");
    let limit = Rlimit { current: Some(4096), maximum: Some(4096) };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { limited.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
    assert_refused(&limited.stdout(Stdio::null()).output().unwrap(), "log: File too large");
}

#[test]
fn a_full_standard_error_changes_no_status() {
    let desk = Desk::with_kernel(&multiboot(EXIT));
    for (options, status) in [("--kernel k --stats", STATUS), ("--kernel nowhere", 125)] {
        let full = File::create("/dev/full").unwrap();
        assert_exits(&desk.machine(options).stderr(full).output().unwrap(), status);
    }
}

#[test]
fn the_timeout_covers_a_kernel_that_never_arrives() {
    let (silent, _writer) = std::io::pipe().unwrap();
    let desk = Desk::new();
    let output = desk.machine("--kernel /dev/stdin --timeout 10ms").stdin(silent).output().unwrap();
    assert_eq!(output.status.code(), Some(124));
    assert!(String::from_utf8_lossy(&output.stderr).contains("--timeout ran out"));
}

#[test]
fn more_shares_than_the_bus_has_slots_are_refused() {
    let desk = Desk::with_kernel(&vmlinux(EXIT));
    let share = |number: u8| {
        fs::create_dir(desk.0.path().join(number.to_string())).unwrap();
        format!(" --share {number}")
    };
    let shares: String = (0..32).map(share).collect();
    desk.refuses(&format!("--kernel k {shares} -- true"), "at most 31 folders");
}

#[test]
fn a_bad_disk_is_refused_with_its_cause() {
    let mut padded = multiboot(EXIT);
    padded.resize(padded.len().next_multiple_of(512), 0);
    let desk = Desk::with_kernel(&padded).with("a,b", &[0; 512]).with("odd", &[0; 513]);
    let desk = desk.with("empty", b"").with_sparse("qcow", b"QFI\xFB", 512);
    for (options, reason) in [
        ("--disk nowhere,ro", "nowhere as a disk: No such file"),
        ("--disk .", "neither a file nor a block device"),
        ("--disk odd", "513 bytes are not whole sectors"),
        ("--disk empty", "it is empty"),
        ("--disk qcow,ro", "a qcow2 image"),
        ("--disk a,b --disk ./a,b,ro", "only readers can share"),
        ("--disk k", "--disk would overwrite k, which --kernel names"),
        ("--disk a,b,ro --pmu-trace a,b", "which --disk names"),
        ("--disk a,b --console-log a,b", "which --disk names"),
        (&"--disk a,b,ro ".repeat(32), "at most 31 folders and disks"),
    ] {
        desk.refuses(&format!("--kernel k {options}"), reason);
    }
    assert_exits(&desk.run("--kernel k --disk a,b,RO --disk a,b,ro --disk k,ro"), STATUS);
}

#[test]
fn the_variable_names_the_kernel_of_a_command_only() {
    let desk = Desk::with_kernel(&vmlinux(EXIT));
    let run = |kernel, options| desk.machine(options).env("VMM_KERNEL", kernel).output().unwrap();
    assert_eq!(run("k", "-- true").status.code(), Some(STATUS.into()));
    assert_refused(&run("gone", "-- true"), "gone, which $VMM_KERNEL names: No such file");
    assert_eq!(run("gone", "--kernel k -- true").status.code(), Some(STATUS.into()));
    assert_exits(&run("k", "--append list"), 0);
}
