//! The socket's file, and what is refused before the boot.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use guest_tests::{Engine, Result, Suite, Vmm, files};

use super::{Debugged, bare, signal, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, "socket":
        what_cannot_work_is_refused_with_its_cause,
        a_live_socket_is_refused_and_a_stale_one_replaced,
        a_file_that_takes_the_socket_s_name_is_kept,
    );
}

fn what_cannot_work_is_refused_with_its_cause() -> Result {
    let folder = files::new_folder()?;
    fs::write(folder.join("notes"), "mine")?;
    symlink("nowhere", folder.join("link"))?;
    let at = |name: &str| Vmm::new(Engine::Soft).file("--gdb", folder.join(name));
    let cases = [
        (at("missing/gdb.sock"), "folder does not exist"),
        (at(&"x".repeat(108)), "107 bytes"),
        (at("notes"), "not a socket"),
        (at("link"), "not a socket"),
        (at("."), "not a socket"),
        (at("gdb.sock").options("--gdb :1234"), "TCP"),
        (at("gdb.sock").options("--engine kvm"), "--engine soft"),
    ];
    for (vmm, cause) in cases {
        let output = vmm.run()?.expect_status(125)?;
        assert!(output.stderr().contains(cause) && output.stdout.is_empty(), "{output}");
    }
    assert_eq!(fs::read_to_string(folder.join("notes"))?, "mine");
    assert_eq!(fs::read_dir(&folder)?.count(), 2);
    Ok(())
}

fn a_live_socket_is_refused_and_a_stale_one_replaced() -> Result {
    let mut first = Debugged::start(bare("debugged", "laps --engine auto")?)?;
    let socket = first.socket.clone();
    assert_eq!(fs::metadata(&socket)?.permissions().mode() & 0o777, 0o600);
    let refused = Vmm::new(Engine::Soft).file("--gdb", &socket).run()?.expect_status(125)?;
    assert!(refused.stderr().contains("listening"), "{refused}");

    first.child.kill()?;
    first.child.wait()?;
    assert!(socket.exists());
    let second = Debugged::start_at(socket, bare("debugged", "laps")?, |_| ())?;
    signal(&second.child, libc::SIGTERM);
    second.end()?.expect_status(128 + libc::SIGTERM).map(drop)
}

fn a_file_that_takes_the_socket_s_name_is_kept() -> Result {
    let mut debugged = Debugged::start(bare("debugged", "laps")?)?;
    fs::remove_file(&debugged.socket)?;
    fs::write(&debugged.socket, "mine")?;
    signal(&debugged.child, libc::SIGTERM);
    debugged.child.wait()?;
    assert_eq!(fs::read_to_string(&debugged.socket)?, "mine");
    Ok(())
}
