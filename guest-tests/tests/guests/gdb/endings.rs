//! Interrupting, leaving, and ending vmm while it is stopped.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use guest_tests::{Kernel, Result, Suite, Vmm};

use super::{Debugged, assert_same_run, bare, printed, read_line, signal, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, "endings":
        ctrl_c_in_gdb_stops_a_busy_or_halted_guest,
        a_second_gdb_finds_the_guest_running,
        gdb_hears_of_a_crash,
        the_guest_runs_on_when_gdb_dies,
        nonsense_on_the_socket_is_reported,
        the_timeout_and_signals_end_the_wait,
        a_signal_ends_a_stopped_machine,
        a_signal_reaches_a_stopped_command,
    );
}

fn ctrl_c_in_gdb_stops_a_busy_or_halted_guest() -> Result {
    for misdeed in ["spin", "halt", "rep", "exceptions"] {
        let mut debugged = Debugged::start(bare("misbehave", misdeed)?)?;
        let gdb = debugged.gdb("continue\nkill")?.stdout(Stdio::piped()).spawn()?;
        assert_eq!(read_line(debugged.child.stdout.as_mut())?.trim_end(), "begun");
        signal(&gdb, libc::SIGINT);
        let gdb = gdb.wait_with_output()?;
        let said = String::from_utf8_lossy(&gdb.stdout);
        assert!(gdb.status.success() && said.contains("received signal SIGINT"), "{said}");
        debugged.end()?.expect_status(128 + libc::SIGKILL)?;
    }
    Ok(())
}

fn a_second_gdb_finds_the_guest_running() -> Result {
    let mut debugged = Debugged::start(bare("misbehave", "halt")?)?;
    debugged.debug("break *bare_main\ndetach")?;
    assert_eq!(read_line(debugged.child.stdout.as_mut())?.trim_end(), "begun");
    let gdb = debugged.debug("printf \"> %d\\n\", (unsigned) $cr0 >> 31\nkill")?;
    assert_eq!(printed(&gdb), ["1"]);
    debugged.end()?.expect_status(128 + libc::SIGKILL).map(drop)
}

fn gdb_hears_of_a_crash() -> Result {
    let debugged = Debugged::start(bare("misbehave", "triple_fault")?)?;
    assert_eq!(printed(&debugged.debug("continue\nprintf \"> %d\\n\", $_exitcode")?), ["123"]);
    debugged.end()?.expect_status(123).map(drop)
}

fn the_guest_runs_on_when_gdb_dies() -> Result {
    let vmm = bare("debugged", "laps")?;
    let debugged = Debugged::start(vmm.clone())?;
    let script = "set breakpoint always-inserted on\nbreak *lap\nwatch *(long *) &CELL\ncontinue";
    let mut gdb = debugged.gdb(&format!("{script}\nshell kill -KILL $PPID"))?;
    guest_tests::run(&mut gdb)?.expect_status(128 + libc::SIGKILL)?;
    assert_same_run(&debugged.end()?, &vmm.run()?.success()?);
    Ok(())
}

fn nonsense_on_the_socket_is_reported() -> Result {
    let debugged = Debugged::start(bare("debugged", "laps")?)?;
    let mut stream = UnixStream::connect(&debugged.socket)?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let output = debugged.end()?.success()?;
    assert!(output.stderr().contains("without gdb") && output.stdout().contains("counted"));
    Ok(())
}

fn the_timeout_and_signals_end_the_wait() -> Result {
    let output = Debugged::start(bare("debugged", "laps --timeout 1s")?)?.end()?;
    assert_eq!(output.expect_status(124)?.stdout(), "");
    for number in [libc::SIGINT, libc::SIGTERM] {
        let debugged = Debugged::start(bare("debugged", "laps")?)?;
        signal(&debugged.child, number);
        assert_eq!(debugged.end()?.expect_status(128 + number)?.stdout(), "");
    }
    Ok(())
}

/// Connects as gdb does, which stops the machine, and waits for the answer.
fn hold(debugged: &Debugged) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(&debugged.socket)?;
    stream.write_all(b"$?#3f")?;
    let mut answer = [0; 5];
    stream.read_exact(&mut answer)?;
    assert_eq!(&answer, b"+$T05");
    Ok(stream)
}

fn a_signal_ends_a_stopped_machine() -> Result {
    let debugged = Debugged::start(bare("debugged", "laps")?)?;
    // A connection that says nothing must not start the guest.
    UnixStream::connect(&debugged.socket)?;
    let _stream = hold(&debugged)?;
    signal(&debugged.child, libc::SIGTERM);
    assert_eq!(debugged.end()?.expect_status(128 + libc::SIGTERM)?.stdout(), "");
    Ok(())
}

fn a_signal_reaches_a_stopped_command() -> Result {
    let script = "trap 'echo caught; exit 3' TERM; echo ready; while :; do :; done";
    let vmm = Vmm::linux(Kernel::V6_12)?.args(["--", "sh", "-c", script]);
    let mut debugged = Debugged::start(vmm)?;
    drop(hold(&debugged)?);
    assert_eq!(read_line(debugged.child.stdout.as_mut())?, "ready\n");
    let _stream = hold(&debugged)?;
    signal(&debugged.child, libc::SIGTERM);
    assert_eq!(debugged.end()?.expect_status(3)?.stdout(), "caught\n");
    Ok(())
}
