//! A guest may wreck itself, but vmm stays small, quiet and stoppable.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use guest_tests::{Engine, Output, Result, Suite, Vmm};

const CRASHED: i32 = 123;
const TIMED_OUT: i32 = 124;

/// The most that vmm may print about one guest.
const MOST_MESSAGE_BYTES: usize = 16 << 10;
const GUEST_MIB: u64 = 16;
/// The bound on vmm's own memory.
const MOST_MIB_BEYOND_GUEST: u64 = 150;

const SURVIVED: [&str; 8] = [
    "code_from_nowhere",
    "page_tables_in_a_device",
    "every_port",
    "device_memory",
    "every_pmu_register",
    "every_event",
    "debug_store_anywhere",
    "debug_store_over_page_tables",
];
const ENDLESS: [&str; 8] =
    ["halt", "spin", "rep", "exceptions", "nmis", "timer", "console_flood", "new_code"];

pub fn register(suite: &mut Suite) {
    for engine in Engine::BOTH {
        let name = |test: &str| format!("misbehaving/{engine}/{test}");
        suite.test(name("triple_fault"), move || triple_fault(engine));
        for misdeed in SURVIVED {
            suite.test(name(misdeed), move || ends_with(0, vmm(engine, misdeed)?).map(drop));
        }
        for misdeed in ENDLESS {
            suite.test(name(&format!("{misdeed}/times_out")), move || times_out(engine, misdeed));
            suite.test(name(&format!("{misdeed}/obeys_sigterm")), move || {
                obeys_sigterm(engine, misdeed)
            });
        }
    }
}

fn vmm(engine: Engine, misdeed: &str) -> Result<Vmm> {
    let options = format!("--memory {GUEST_MIB}M --append {misdeed}");
    Ok(Vmm::bare_metal(engine, Some("misbehave"))?.options(&options))
}

fn ends_with(status: i32, vmm: Vmm) -> Result<Output> {
    let output = vmm.run()?.expect_status(status)?;
    assert!(output.stderr.len() <= MOST_MESSAGE_BYTES, "{output}");
    Ok(output)
}

fn triple_fault(engine: Engine) -> Result {
    let output = ends_with(CRASHED, vmm(engine, "triple_fault")?)?;
    assert!(output.stderr().contains("triple fault"), "{output}");
    Ok(())
}

fn times_out(engine: Engine, misdeed: &str) -> Result {
    ends_with(TIMED_OUT, vmm(engine, misdeed)?.options("--timeout 500ms")).map(drop)
}

/// Nobody reads the console after its first line, so a flood also finds its pipe full.
fn obeys_sigterm(engine: Engine, misdeed: &str) -> Result {
    let mut command = vmm(engine, misdeed)?.options("--timeout 5m").command()?;
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut console = BufReader::new(child.stdout.take().expect("stdout is piped"));
    let mut first_line = String::new();
    console.read_line(&mut first_line)?;
    thread::sleep(Duration::from_millis(500));

    let process = fs::read_to_string(format!("/proc/{}/status", child.id()));
    // SAFETY: kill takes no pointers, and the child has not been waited for.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
    let status = child.wait()?;

    assert_eq!(first_line, "begun\r\n");
    assert_eq!(
        status.code().or(status.signal().map(|signal| 128 + signal)),
        Some(128 + libc::SIGTERM)
    );
    let process = process?;
    let peak = process.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak_mib = peak.expect("vmm was running").trim().parse::<u64>()? >> 10;
    assert!(peak_mib <= GUEST_MIB + MOST_MIB_BEYOND_GUEST, "{peak_mib} MiB resident");
    Ok(())
}
