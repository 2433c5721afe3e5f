//! The seccomp filter, as seen from outside a running vmm.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use guest_tests::{Engine, Result, Suite, Vmm, skip};

pub fn register(suite: &mut Suite) {
    for engine in Engine::BOTH {
        suite.test(format!("sandbox/{engine}/on_by_default"), move || has_filters(engine, "", 1));
        suite.test(format!("sandbox/{engine}/off_by_its_flag"), move || {
            has_filters(engine, "--no-sandbox", 0)
        });
    }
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
        None => skip("Linux before 5.9 does not show a thread's filters"),
    }
}
