//! `--date` and `--idle`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use guest_tests::{Kernel, Program, Result, Suite, Vmm, fail, files};

use crate::command::{Shell, start_until_line};

/// 2030-01-01 and 2001-02-03.
const FIXED: u64 = 1_893_456_000;
const CHOSEN: u64 = 981_158_400;

pub fn register(suite: &mut Suite) {
    suite.test("time/the_date_is_fixed_chosen_or_the_hosts", the_date_is_fixed_chosen_or_the_hosts);
    suite.test("time/a_timeout_can_wait_for_a_silent_pipe", a_timeout_can_wait_for_a_silent_pipe);
    for idle in ["skip", "wait"] {
        suite.test(format!("time/endless_sleep_leaves_the_host_idle/{idle}"), move || {
            endless_sleep_leaves_the_host_idle(idle)
        });
    }
}

fn the_date_is_fixed_chosen_or_the_hosts() -> Result {
    let host = || SystemTime::UNIX_EPOCH.elapsed().map(|since| since.as_secs());
    let date = |options| {
        let vmm = Vmm::linux(Kernel::V6_12)?.options(options);
        vmm.options("-- date").args(["+date %s"]).run()?.success()?.number("date")
    };
    // A boot takes the guest a second or two.
    assert!((FIXED..FIXED + 10).contains(&date("--root /")?));
    assert!((CHOSEN..CHOSEN + 10).contains(&date("--date 2001-02-03")?));
    let (before, shared) = (host()?, date("--share .")?);
    assert!((before..host()? + 10).contains(&shared));

    let initrd = files::initramfs("/bin/busybox date '+date %s'; /bin/busybox stty -echo")?;
    let vmm = Vmm::linux(Kernel::V6_12)?.file("--initrd", initrd);
    let own = vmm.options("--append quiet --date 2001-02-03").run()?.success()?.number("date")?;
    assert!((CHOSEN..CHOSEN + 10).contains(&own));
    Ok(())
}

fn a_timeout_can_wait_for_a_silent_pipe() -> Result {
    let script = format!("echo; {} sh -c 'read -t 300 line && echo $line'", Program::busybox()?);
    let vmm = Vmm::linux(Kernel::V6_12)?.options("--idle wait --timeout 10m").sh(&script);
    let mut child = vmm.command()?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(child.stdout.take().expect("it is piped"));
    output.read_line(&mut String::new())?;
    thread::sleep(Duration::from_secs(2));
    child.stdin.take().expect("it is piped").write_all(b"late\n")?;
    let mut heard = String::new();
    output.read_to_string(&mut heard)?;
    assert_eq!((child.wait()?.code(), heard.as_str()), (Some(0), "late\n"));
    Ok(())
}

/// It looks at whether vmm is asleep, since a starved process uses little time too.
fn endless_sleep_leaves_the_host_idle(idle: &str) -> Result {
    const LOOKS: usize = 100;
    let vmm = Vmm::linux(Kernel::V6_12)?.options(&format!("--timeout 10m --idle {idle}"));
    let mut child = start_until_line(vmm.sh("echo; sleep infinity").command()?)?;
    let is_asleep = |_: &usize| {
        thread::sleep(Duration::from_millis(7));
        let status = fs::read_to_string(format!("/proc/{}/status", child.id()));
        status.is_ok_and(|status| status.contains("State:\tS"))
    };
    let (start, mut rests) = (Instant::now(), false);
    while !rests && start.elapsed() < Duration::from_mins(2) {
        rests = (0..LOOKS).filter(is_asleep).count() > LOOKS / 2;
    }
    child.kill()?;
    child.wait()?;
    if rests { Ok(()) } else { fail("vmm keeps a core busy") }
}
