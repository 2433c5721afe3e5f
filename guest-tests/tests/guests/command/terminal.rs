//! vmm at a terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::{null, null_mut};

use guest_tests::{Result, Suite, Vmm, fail};

use super::{Shell, TIMEOUT, signal, tests, vmm};

pub fn register(suite: &mut Suite) {
    tests!(suite, "terminal":
        the_shell_knows_the_size_and_gets_ctrl_c,
        three_escapes_end_vmm_and_restore_the_terminal,
        a_fatal_signal_restores_the_terminal,
    );
}

/// vmm, with a new pseudo-terminal as its controlling one.
struct Session {
    child: Child,
    terminal: File,
}

impl Session {
    fn start(vmm: Vmm) -> Result<Self> {
        let (mut near, mut far) = (0, 0);
        // The clones are closed on exec, as the originals are not.
        // SAFETY: openpty fills in two descriptors, which then have no other owner.
        let (terminal, far) = unsafe {
            assert_eq!(libc::openpty(&mut near, &mut far, null_mut(), null(), null()), 0);
            (File::from_raw_fd(near).try_clone()?, File::from_raw_fd(far).try_clone()?)
        };
        let mut command = vmm.command()?;
        command.stdin(far.try_clone()?).stdout(far.try_clone()?).stderr(far);
        let take_control = || {
            // SAFETY: neither call takes a pointer.
            match unsafe { libc::setsid().min(libc::ioctl(0, libc::TIOCSCTTY, 0)) } {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        };
        // SAFETY: both calls are async-signal-safe.
        let child = unsafe { command.pre_exec(take_control) }.spawn()?;
        Ok(Self { child, terminal })
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: TIOCSWINSZ reads one `winsize`.
        assert_eq!(unsafe { libc::ioctl(self.terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
    }

    fn is_raw(&self) -> bool {
        // SAFETY: zeroes are a valid `termios`, and the call fills in that one.
        unsafe {
            let mut settings: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.terminal.as_raw_fd(), &mut settings), 0);
            settings.c_lflag & libc::ICANON == 0
        }
    }

    /// Types `keys`, and reads up to the end of `text`.
    fn exchange(&mut self, keys: &str, text: &str) -> Result {
        self.terminal.write_all(keys.as_bytes())?;
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(text.as_bytes()) {
            if self.terminal.read_exact(&mut byte).is_err() {
                return fail(format!("no {text:?} in:\n{}", String::from_utf8_lossy(&seen)));
            }
            seen.extend(byte);
        }
        Ok(())
    }

    fn waiting() -> Result<Self> {
        let mut session = Self::start(vmm()?.options(TIMEOUT).sh("echo ready; read line"))?;
        session.exchange("", "ready\r\n")?;
        assert!(session.is_raw());
        Ok(session)
    }
}

fn the_shell_knows_the_size_and_gets_ctrl_c() -> Result {
    let mut session = Session::start(vmm()?.options(TIMEOUT))?;
    session.resize(31, 99);
    session.exchange("", "\n# ")?;
    session.exchange("stty size\r", "\n31 99\r\n# ")?;
    session.exchange("sh -c 'echo $((6 * 7)); exec sleep 1000'\r", "42\r\n")?;
    session.exchange("\x03", "# ")?;
    session.exchange("echo $?\r", "\n130\r\n# ")?;
    session.resize(41, 77);
    session.exchange("until stty size | grep 7; do :; done\r", "\n41 77\r\n# ")?;
    session.exchange("exit\r", "\n")?;
    assert_eq!(session.child.wait()?.code(), Some(0));
    assert!(!session.is_raw());
    Ok(())
}

fn three_escapes_end_vmm_and_restore_the_terminal() -> Result {
    let mut session = Session::waiting()?;
    session.exchange("\x1d\x1d\x1d", "")?;
    assert_eq!(session.child.wait()?.code(), Some(128 + libc::SIGINT));
    assert!(!session.is_raw());
    Ok(())
}

fn a_fatal_signal_restores_the_terminal() -> Result {
    let mut session = Session::waiting()?;
    signal(&session.child, libc::SIGUSR1);
    assert!(!session.child.wait()?.success());
    assert!(!session.is_raw());
    Ok(())
}
