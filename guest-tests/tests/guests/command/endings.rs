//! The ways in which a command can fail, or be stopped.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files, run};

use super::{Shell, TIMEOUT, signal, start_until_line, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "endings":
        a_panic_gives_123_and_its_text,
        a_halt_ends_the_run,
        an_endless_loop_times_out_with_124,
        sigterm_reaches_the_command,
        a_command_that_ignores_sigterm_is_killed_and_its_files_are_saved,
        sigterm_works_while_nobody_reads_the_output,
        output_to_a_full_disk_is_an_error,
        files_that_do_not_fit_are_errors_and_leave_no_part,
        bad_commands_and_files_are_refused_before_the_boot,
        a_program_missing_from_the_guest_suggests_with,
        a_kernel_without_virtio_fs_is_told_the_option,
    );
}

fn a_panic_gives_123_and_its_text() -> Result {
    let log = files::new_folder()?.join("console.log");
    let run = vmm()?.file("--console-log", &log).sh("echo c >/proc/sysrq-trigger").run()?;
    let output = run.expect_status(123)?;
    let panic = "Kernel panic - not syncing: sysrq triggered crash";
    assert!(
        output.stderr().contains(panic) && !output.stderr().contains("Linux version"),
        "{output}"
    );
    assert_eq!(output.stdout(), "");
    let log = fs::read_to_string(log)?;
    assert!(log.contains("Linux version") && log.contains(panic), "{log}");
    Ok(())
}

fn a_halt_ends_the_run() -> Result {
    vmm()?.file("--", Program::busybox()?.0).options("halt -f").run()?.success().map(drop)
}

fn an_endless_loop_times_out_with_124() -> Result {
    // The limit has to outlast the boot on a host of any speed, so time a boot first.
    let start = Instant::now();
    vmm()?.sh("true").run()?.success()?;
    let limit = format!("--timeout {}ms", 2 * start.elapsed().as_millis());
    let output = vmm()?.options(&limit).sh("while :; do :; done").run()?.expect_status(124)?;
    assert!(output.stderr().contains("--timeout"), "{output}");
    Ok(())
}

fn sigterm_reaches_the_command() -> Result {
    let script = "trap 'echo caught; exit 3' TERM; echo ready; while :; do :; done";
    let child = start_until_line(vmm()?.options(TIMEOUT).sh(script).command()?)?;
    signal(&child, libc::SIGTERM);
    let output = child.wait_with_output()?;
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(3), &b"caught\n"[..]));
    Ok(())
}

fn a_command_that_ignores_sigterm_is_killed_and_its_files_are_saved() -> Result {
    let out = files::new_folder()?;
    let script = "trap '' TERM; echo partial >result; echo ready; while :; do :; done";
    let mut command = vmm()?.options(TIMEOUT).options("--out .").sh(script).command()?;
    command.current_dir(&out);
    let mut child = start_until_line(command)?;
    signal(&child, libc::SIGTERM);
    assert_eq!(child.wait()?.code(), Some(128 + libc::SIGTERM));
    assert_eq!(fs::read_to_string(out.join("result"))?, "partial\n");
    Ok(())
}

fn sigterm_works_while_nobody_reads_the_output() -> Result {
    let mut child = start_until_line(vmm()?.options(TIMEOUT).args(["--", "yes"]).command()?)?;
    signal(&child, libc::SIGTERM);
    assert_eq!(child.wait()?.code(), Some(128 + libc::SIGTERM));
    Ok(())
}

fn output_to_a_full_disk_is_an_error() -> Result {
    let mut command = vmm()?.options(TIMEOUT).options("-- echo x").command()?;
    let output = command.stdin(Stdio::null()).stdout(fs::File::create("/dev/full")?).output()?;
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8(output.stderr)?.contains("standard output: No space left"));
    Ok(())
}

/// A limit on the size of files stands in for a full disk. The code cache is such a file too.
fn files_that_do_not_fit_are_errors_and_leave_no_part() -> Result {
    const LIMIT: u64 = 64 << 20;
    let folder = files::new_folder()?;
    let (share, out) = (files::new_folder()?, folder.join("résultats finaux"));
    let write = format!("dd if=/dev/zero bs=1 count=1 seek={LIMIT}");
    let script = format!("{write} of={}/f; {write} of='résultats finaux/f'", share.display());
    let vmm = vmm()?.options(TIMEOUT).file("--share", &share).file("--out", &out);
    let mut command = vmm.sh(&script).command()?;
    let limit = libc::rlimit { rlim_cur: LIMIT, rlim_max: LIMIT };
    // SAFETY: the closure makes one system call, with a pointer to its own live value.
    unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_FSIZE, &limit))) };
    let output = run(command.current_dir(&folder))?.expect_status(125)?;
    let errors = output.stderr();
    assert!(errors.lines().any(|line| line.starts_with("dd:") && line.contains("too large")));
    assert!(errors.contains("résultats finaux/f: File too large"), "{output}");
    assert_eq!(fs::read_dir(out)?.count(), 0);
    Ok(())
}

fn bad_commands_and_files_are_refused_before_the_boot() -> Result {
    let text = files::new_file("text", "")?;
    let huge = files::new_file("huge", "")?;
    fs::File::options().write(true).open(&huge)?.set_len(10 << 30)?;
    let cases = [
        (vmm()?.options("-- no-such-program"), 127, "--with"),
        (vmm()?.file("--", &text), 126, "not marked executable"),
        (vmm()?.options("-- /usr"), 126, "folder"),
        (vmm()?.options("--with no-such-file -- true"), 125, "no-such-file"),
        (vmm()?.options("--with /proc/version -- true"), 125, "/proc"),
        (vmm()?.file("--with", &huge).options("-- true"), 125, "--memory"),
        (vmm()?.file("--out", &text).options("-- true"), 125, "text"),
        (vmm()?.file("--share", &text).options("-- true"), 125, "not a directory"),
        (vmm()?.file("--modules", files::new_folder()?).options("-- true"), 125, ".ko"),
        (vmm()?.options("--env =1 -- true"), 125, "NAME=VALUE"),
    ];
    for (vmm, status, cause) in cases {
        let output = vmm.run()?.expect_status(status)?;
        assert!(output.stderr().contains(cause), "{output}");
    }
    Ok(())
}

fn a_program_missing_from_the_guest_suggests_with() -> Result {
    let output = vmm()?.options("-- env whoami").run()?.expect_status(127)?;
    assert!(output.stderr().contains("--with") && output.stderr().contains("--root"), "{output}");
    Ok(())
}

fn a_kernel_without_virtio_fs_is_told_the_option() -> Result {
    let output = Vmm::linux(Kernel::V6_1)?.options("--root / -- true").run()?.expect_status(125)?;
    assert!(output.stderr().contains("CONFIG_VIRTIO_FS"), "{output}");
    Ok(())
}
