//! The seccomp filter and Landlock, as seen from outside a running vmm.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use guest_tests::{Engine, Kernel, Result, Suite, Vmm, files, skip_for_hardware};

use crate::command::Shell;
use crate::shares::take_turns;

pub fn register(suite: &mut Suite) {
    for engine in Engine::BOTH {
        suite.test(format!("sandbox/{engine}/on_by_default"), move || has_filters(engine, "", 1));
        suite.test(format!("sandbox/{engine}/off_by_its_flag"), move || {
            has_filters(engine, "--no-sandbox", 0)
        });
    }
    suite.test("sandbox/landlock_bars_a_file_that_has_left_the_share", landlock_is_in_force);
}

/// The server opens a file again by its descriptor, wherever that leads. Only Landlock can object.
fn landlock_is_in_force() -> Result {
    const VERSION: libc::c_ulong = 1;
    let none: libc::c_ulong = 0;
    // SAFETY: with this flag the call reads no memory.
    if unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, none, none, VERSION) } < 2 {
        return skip_for_hardware("the host's kernel has no Landlock of version 2 or later");
    }
    for (options, status) in [("--no-sandbox", 0), ("", 1)] {
        let (share, outside) = (files::new_folder()?, files::new_folder()?);
        let script = "exec 3>file; echo; read _; cat /proc/self/fd/3";
        let vmm = Vmm::linux(Kernel::V6_12)?.options("--share . --timeout 10m").options(options);
        let mut command = vmm.sh(script).command()?;
        command.current_dir(&share);
        let output =
            take_turns(command, |_| Ok(fs::rename(share.join("file"), outside.join("file"))?))?;
        assert_eq!(
            output.expect_status(status)?.stderr().contains("Permission denied"),
            status == 1
        );
    }
    Ok(())
}

/// Each thread has `count` filters when the guest first speaks, beyond any of a container's.
fn has_filters(engine: Engine, options: &str, count: u32) -> Result {
    let vmm = Vmm::bare_metal(engine, Some("misbehave"))?.options(options);
    let mut command = vmm.options("--append halt --cpus 3 --timeout 5m").command()?;
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut console = BufReader::new(child.stdout.take().expect("stdout is piped"));
    console.read_line(&mut String::new())?;
    let threads = fs::read_dir(format!("/proc/{}/task", child.id()))?;
    let found: Result<Vec<_>> = threads.map(|thread| filters(&thread?.path())).collect();
    child.kill()?;
    child.wait()?;

    let (found, inherited) = (found?, filters("/proc/self".as_ref())?);
    let least = if engine == Engine::Kvm { 4 } else { 2 };
    assert!(found.len() >= least && found.iter().all(|&n| n == inherited + count), "{found:?}");
    Ok(())
}

fn filters(task: &Path) -> Result<u32> {
    let status = fs::read_to_string(task.join("status"))?;
    match status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:")) {
        Some(count) => Ok(count.trim().parse()?),
        None => skip_for_hardware("Linux before 5.9 does not show a thread's filters"),
    }
}
