//! The ways in which a command can fail, or be stopped.

use std::fs;
use std::process::Stdio;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files, run};

use super::{Shell, TIMEOUT, limit, signal, start_until_line, tests, timeout_beyond, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "endings":
        a_panic_gives_123_and_its_text,
        a_halt_ends_the_run,
        a_kernel_warning_is_shown_and_fails_only_a_strict_run,
        an_endless_loop_times_out_with_124_and_the_kernels_last_lines,
        a_timeout_lets_the_whole_process_group_finish_its_files,
        sigterm_reaches_the_command,
        a_command_that_ignores_sigterm_is_killed_and_its_files_are_saved,
        sigterm_works_while_nobody_reads_the_output,
        output_to_a_full_disk_is_an_error,
        files_that_do_not_fit_are_errors_and_leave_no_part,
        bad_commands_and_files_are_refused_before_the_boot,
        a_lack_of_descriptors_is_named,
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

fn a_kernel_warning_is_shown_and_fails_only_a_strict_run() -> Result {
    // `rcu_init_geometry` has a WARN for this value.
    let warning =
        || Ok::<_, guest_tests::Stop>(vmm()?.options("--append rcutree.rcu_fanout_leaf=1"));
    let output = warning()?.sh("exit 7").run()?.expect_status(7)?;
    for text in ["WARNING: CPU: 0", "rcu_init_geometry", "Call Trace:", "end trace"] {
        assert!(output.stderr().contains(text), "no {text}: {output}");
    }
    assert!(!output.stderr().contains("throttling"), "{output}");
    let output = warning()?.options("--strict -- true").run()?.expect_status(123)?;
    assert!(output.stderr().contains("--strict"), "{output}");

    // A real stall takes the guest many seconds. Its report has lines of these two levels.
    let stall = "echo '<3>rcu: INFO: rcu_sched detected stalls on CPUs/tasks:' >/dev/kmsg
                 echo '<6>task:spinner state:R' >/dev/kmsg";
    let output = vmm()?.options("--strict").sh(stall).run()?.expect_status(123)?;
    assert!(output.stderr().contains("task:spinner"), "{output}");
    let output = vmm()?.options("--strict").sh("echo '<3>no fault' >/dev/kmsg").run()?.success()?;
    assert_eq!(output.stderr(), "");
    Ok(())
}

fn an_endless_loop_times_out_with_124_and_the_kernels_last_lines() -> Result {
    let limit = timeout_beyond(vmm()?.sh("true"))?;
    let script = "trap '' INT; echo '<6>last words' >/dev/kmsg; while :; do :; done";
    let output = vmm()?.options(&limit).sh(script).run()?.expect_status(124)?;
    assert!(output.stderr().contains("--timeout"), "{output}");
    assert!(output.stderr().contains("] last words\n"), "{output}");
    Ok(())
}

/// The outer shell leaves at once, and with a status of its own.
fn a_timeout_lets_the_whole_process_group_finish_its_files() -> Result {
    let share = files::new_folder()?;
    let sharing = || Ok::<_, guest_tests::Stop>(vmm()?.file("--share", &share));
    let limit = timeout_beyond(sharing()?.sh("true"))?;
    let script = format!(
        r#"trap 'exit 0' INT
           env --default-signal=INT sh -c "trap 'sleep .05; echo whole >{}/f; exit' INT
                                           while :; do :; done" &
           wait"#,
        share.display()
    );
    sharing()?.options(&limit).sh(&script).run()?.expect_status(124)?;
    assert_eq!(fs::read_to_string(share.join("f"))?, "whole\n");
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
    let script = format!(
        "{write} of={}/f; cd 'résultats finaux'; {write} of=f; echo kept >g; {write} of=h
         mkdir taken; : >taken/inner",
        share.display()
    );
    fs::create_dir(&out)?;
    fs::set_permissions(&out, fs::metadata(&folder)?.permissions())?;
    fs::write(out.join("taken"), "")?;
    let vmm = vmm()?.options(TIMEOUT).file("--share", &share).file("--out", &out);
    let mut command = vmm.sh(&script).command()?;
    let command = limit(&mut command, libc::RLIMIT_FSIZE, LIMIT).current_dir(&folder);
    let output = run(command)?.expect_status(125)?;
    let errors = output.stderr();
    assert!(errors.lines().any(|line| line.starts_with("dd:") && line.contains("too large")));
    for lost in ["f: File too large", "h: File too large", "taken: Not a dir", "taken/inner: "] {
        assert!(errors.contains(&format!("résultats finaux/{lost}")), "{output}");
    }
    assert_eq!(fs::read_to_string(out.join("g"))?, "kept\n");
    assert_eq!(fs::read_dir(out)?.count(), 2);
    Ok(())
}

/// From a limit too low to start with, up to the first that is enough.
fn a_lack_of_descriptors_is_named() -> Result {
    for descriptors in 4..40 {
        let mut command = vmm()?.options("--out out").sh("ls -d / >out/list").command()?;
        let output = run(limit(&mut command, libc::RLIMIT_NOFILE, descriptors))?;
        if output.status == 0 {
            assert_eq!(output.stderr(), "");
            return Ok(());
        }
        let errors = output.expect_status(125)?.stderr();
        let mut causes = errors.lines().filter(|line| !line.contains("--out lost")).peekable();
        assert!(causes.peek().is_some(), "{errors}");
        assert!(causes.all(|line| line.contains("Too many open files")), "{errors}");
    }
    guest_tests::fail("no limit was enough")
}

fn bad_commands_and_files_are_refused_before_the_boot() -> Result {
    let text = files::new_file("text", "")?;
    let huge = files::new_file("huge", "")?;
    fs::File::options().write(true).open(&huge)?.set_len(10 << 30)?;
    let large = files::new_file("large", "")?;
    fs::File::options().write(true).open(&large)?.set_len(900 << 20)?;
    let cases = [
        (vmm()?.options("-- no-such-program"), 127, "--with"),
        (vmm()?.file("--", &text), 126, "not marked executable"),
        (vmm()?.options("-- /usr"), 126, "folder"),
        (vmm()?.options("--with no-such-file -- true"), 125, "no-such-file"),
        (vmm()?.options("--with /proc/version -- true"), 125, "/proc"),
        (vmm()?.file("--with", &huge).options("-- true"), 125, "whatever --memory is"),
        (vmm()?.file("--with", &huge).options("--memory 4G -- true"), 125, "no guest can be given"),
        (vmm()?.file("--with", &large).options("-- true"), 125, "raise it"),
        (vmm()?.options("--user no-such-user -- true"), 125, "no such user"),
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
