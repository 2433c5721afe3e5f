//! Arguments, variables and the standard streams.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use guest_tests::{Kernel, Program, Result, Suite, Vmm, files};

use super::{Shell, TIMEOUT, start_until_line, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "streams":
        eight_runs_at_once_each_give_exact_output_errors_and_status,
        arguments_pass_through_no_shell,
        random_bytes_come_back_through_cat,
        folder_path_and_chosen_variables_carry_over_with_stdin_closed,
        unread_input_stays_in_its_file,
        a_reader_that_leaves_gives_the_command_sigpipe,
        perf_keeps_its_data_in_a_file_when_the_output_goes_to_a_log,
        the_timing_of_pipes_changes_no_count,
    );
}

fn random_bytes(count: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn eight_runs_at_once_each_give_exact_output_errors_and_status() -> Result {
    let run = |kernel| Vmm::linux(kernel)?.sh("echo o; echo e >&2; exit 22").run();
    let runs = Kernel::BOTH.repeat(4).into_iter().map(|kernel| thread::spawn(move || run(kernel)));
    for run in runs.collect::<Vec<_>>() {
        let output = run.join().expect("it does not panic")?.expect_status(22)?;
        assert_eq!([output.stdout(), output.stderr()], ["o\n", "e\n"]);
    }
    Ok(())
}

fn arguments_pass_through_no_shell() -> Result {
    let words = ["--", "printf", r"%s\n", "a\"; b", "", "$HOME", "--help"];
    let output = vmm()?.args(words).args([OsStr::from_bytes(b"\xff*")]).run()?.success()?;
    assert_eq!(output.stdout, b"a\"; b\n\n$HOME\n--help\n\xff*\n");
    Ok(())
}

fn random_bytes_come_back_through_cat() -> Result {
    let bytes = random_bytes(3_000_000)?;
    let output = Vmm::linux(Kernel::V6_1)?.args(["--", "cat"]).input(&*bytes).run()?.success()?;
    assert!(output.stdout == bytes, "{} bytes came back, or others", output.stdout.len());
    assert_eq!(output.stderr(), "");
    Ok(())
}

fn folder_path_and_chosen_variables_carry_over_with_stdin_closed() -> Result {
    let folder = files::new_folder()?.join("café au lait");
    std::fs::create_dir(&folder)?;
    let mut command = vmm()?
        .options(TIMEOUT)
        .args(["--env", "SET=a b=c", "--env", "PASSED", "--env", "CI_*"])
        .sh(r#"cat; pwd -P; echo "$PATH,$SET,$PASSED,$CI_JOB,$SECRET""#)
        .command()?;
    command.envs([("PATH", "/bin:/usr/bin"), ("PASSED", "p"), ("CI_JOB", "7"), ("SECRET", "s")]);
    // SAFETY: close is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(_ = libc::close(libc::STDIN_FILENO))) };
    let output = command.current_dir(&folder).output()?;
    let expected = format!("{}\n/bin:/usr/bin,a b=c,p,7,\n", folder.canonicalize()?.display());
    assert_eq!(String::from_utf8(output.stdout)?, expected);
    Ok(())
}

fn unread_input_stays_in_its_file() -> Result {
    let mut file = File::open(files::new_file("input", "line\n".repeat(50_000))?)?;
    let mut command = vmm()?.options(TIMEOUT).sh("read line").command()?;
    assert!(command.stdin(file.try_clone()?).status()?.success());
    assert_eq!(file.stream_position()?, "line\n".len() as u64);
    Ok(())
}

fn a_reader_that_leaves_gives_the_command_sigpipe() -> Result {
    let mut child = start_until_line(vmm()?.options(TIMEOUT).args(["--", "yes"]).command()?)?;
    drop(child.stdout.take());
    assert_eq!(child.wait()?.code(), Some(128 + libc::SIGPIPE));
    Ok(())
}

/// Between pipes, as on the host, perf would write its data to one and read it from the other.
fn perf_keeps_its_data_in_a_file_when_the_output_goes_to_a_log() -> Result {
    let perf = Program::perf()?;
    let path = files::new_file("log", "")?;
    let log = File::create(&path)?;
    let script = format!(
        "echo 1; echo 2 >&2; echo 3; {perf} record -q -B -N -e branches true; {perf} evlist
         echo 4 >/dev/stderr"
    );
    let vmm = vmm()?.options(TIMEOUT).env("LD_LIBRARY_PATH", files::tool_libraries()?);
    let mut command = vmm.sh(&script).command()?;
    assert!(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?.success());
    assert_eq!(std::fs::read_to_string(path)?, "1\n2\n3\nbranches\n4\n");
    Ok(())
}

fn the_timing_of_pipes_changes_no_count() -> Result {
    const SIZE: usize = 300_000;
    let perf = Program::perf()?;
    let folder = files::new_folder()?;
    let input = files::new_file("input", random_bytes(SIZE)?)?;
    let counts = |words: &str, stdin: Stdio, delay: Duration| -> Result<String> {
        let mut command = vmm()?
            .options(TIMEOUT)
            .env("LD_LIBRARY_PATH", files::tool_libraries()?)
            .file("--", &perf.0)
            .options(&format!("stat -a -x, -e instructions:k,cycles {words}"))
            .command()?;
        command.current_dir(&folder).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let _silent_pipe = child.stdin.take();
        child.stdout.as_mut().expect("it is piped").read_exact(&mut [0])?;
        thread::sleep(delay);
        let output = child.wait_with_output()?;
        assert_eq!((output.status.code(), 1 + output.stdout.len()), (Some(0), SIZE));
        Ok(String::from_utf8(output.stderr)?)
    };
    let slow = Duration::from_secs(1);

    let from_file = counts("cat", File::open(&input)?.into(), Duration::ZERO)?;
    assert!(from_file.contains("instructions:k"), "{from_file}");
    let mut writer = Command::new("cat").arg(&input).stdout(Stdio::piped()).spawn()?;
    assert_eq!(counts("cat", writer.stdout.take().expect("it is piped").into(), slow)?, from_file);
    writer.wait()?;

    let head = format!("head -c {SIZE} /dev/zero");
    assert_eq!(
        counts(&head, Stdio::piped(), Duration::ZERO)?,
        counts(&head, Stdio::piped(), slow)?
    );
    Ok(())
}
