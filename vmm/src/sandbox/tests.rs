//! Each filter is put on a thread of its own. The calls that test it have arguments for which the
//! kernel itself would refuse them, but not with ENOSYS.

use std::{io, thread};

use libc::*;
use rustix::fs::CWD;

use super::{Needs, Paths, Rules, Sandbox, compile};

const NONE: Needs = Needs {
    kvm: false,
    shares: false,
    writable_shares: false,
    out: false,
    disks: false,
    gdb: false,
    boot_cache: false,
    counting: false,
    narrowing: false,
};
const ALL: Needs = Needs {
    kvm: true,
    shares: true,
    writable_shares: true,
    out: true,
    disks: true,
    gdb: true,
    boot_cache: true,
    counting: true,
    narrowing: true,
};

const BAD: c_long = -1;
const NULL: c_long = 0;
const KVM_RUN: c_long = 0xAE80;
const KVM_CREATE_VM: c_long = 0xAE01;
/// Above the highest process ID that Linux can give.
const NO_PROCESS: c_long = 1 << 23;

type Call = (&'static str, c_long, [c_long; 3]);

fn confined<T: Send>(needs: Needs, work: impl FnOnce() -> T + Send) -> T {
    let confined = || {
        seccompiler::apply_filter(&compile(needs)).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

fn is_refused((name, number, [a, b, c]): Call) -> bool {
    // SAFETY: no argument is the address of anything, and the call is checked to have failed.
    assert_eq!(unsafe { syscall(number, a, b, c, NULL, NULL, NULL) }, -1, "{name}");
    io::Error::last_os_error().raw_os_error() == Some(ENOSYS)
}

#[test]
fn no_run_may_start_a_program_or_reach_the_network_or_another_process() {
    let calls: [Call; _] = [
        ("execve", SYS_execve, [NULL; 3]),
        ("execveat", SYS_execveat, [BAD, NULL, NULL]),
        ("clone of a process", SYS_clone, [CLONE_SIGHAND.into(), NULL, NULL]),
        ("clone3", SYS_clone3, [NULL; 3]),
        ("socket", SYS_socket, [AF_INET.into(), BAD, 0]),
        ("connect", SYS_connect, [BAD, NULL, 0]),
        ("kill", SYS_kill, [NO_PROCESS, 0, 0]),
        ("tgkill", SYS_tgkill, [NO_PROCESS, NO_PROCESS, 0]),
        ("ptrace", SYS_ptrace, [PTRACE_PEEKDATA.into(), NO_PROCESS, NULL]),
        ("another's counter", SYS_perf_event_open, [NULL, NO_PROCESS, BAD]),
        ("a whole CPU's counter", SYS_perf_event_open, [NULL, BAD, 0]),
        ("io_uring_setup", SYS_io_uring_setup, [0, NULL, 0]),
        ("a device node", SYS_mknodat, [BAD, NULL, S_IFCHR.into()]),
        ("TIOCSTI", SYS_ioctl, [BAD, TIOCSTI as c_long, NULL]),
        ("TIOCSTI with high bits", SYS_ioctl, [BAD, 1 << 32 | TIOCSTI as c_long, NULL]),
        ("KVM_CREATE_VM", SYS_ioctl, [BAD, KVM_CREATE_VM, 0]),
    ];
    confined(ALL, || calls.into_iter().for_each(|call| assert!(is_refused(call), "{}", call.0)));
}

#[test]
fn a_call_is_allowed_only_to_the_runs_that_need_it() {
    let open = |name, flags: c_int| (name, SYS_openat, [BAD, NULL, flags.into()]);
    let reading = Needs { shares: true, ..NONE };
    let (out, not_kvm) = (Needs { out: true, ..reading }, Needs { kvm: false, ..ALL });
    for (call, without, with) in [
        (open("reading", O_RDONLY), NONE, reading),
        (open("writing", O_WRONLY), reading, out),
        (open("creating", O_CREAT), reading, out),
        (open("truncating", O_TRUNC), reading, out),
        (("open", SYS_open, [NULL, O_RDWR.into(), 0]), out, ALL),
        (("unlinkat", SYS_unlinkat, [BAD, NULL, 0]), reading, out),
        (("renameat", SYS_renameat, [BAD, NULL, BAD]), NONE, Needs { boot_cache: true, ..NONE }),
        (("accept4", SYS_accept4, [BAD, NULL, NULL]), out, ALL),
        (("fdatasync", SYS_fdatasync, [BAD, 0, 0]), out, ALL),
        (("setxattr", SYS_setxattr, [NULL; 3]), out, ALL),
        (("fchmod", SYS_fchmod, [BAD, 0, 0]), reading, out),
        (("KVM_RUN", SYS_ioctl, [BAD, KVM_RUN, 0]), not_kvm, ALL),
        (("its own counter", SYS_perf_event_open, [NULL, 0, BAD]), not_kvm, ALL),
    ] {
        assert!(confined(without, || is_refused(call)), "{}", call.0);
        assert_eq!(confined(with, || is_refused(call)), is_refused(call), "{}", call.0);
    }
}

#[test]
fn threads_start_and_inherit_the_filter() {
    let open = || is_refused(("open", SYS_open, [NULL; 3]));
    let thread = thread::Builder::new().name("inner".into());
    assert!(confined(NONE, || thread.spawn(open).unwrap().join().unwrap()));
}

/// The rules bind the whole process for good, so the test runs again in one of its own.
#[test]
fn landlock_keeps_every_thread_inside_the_folders() {
    use std::{env, fs, process, sync};
    const TOP: &str = "VMM_TEST_FOLDERS";
    let Some(top) = env::var_os(TOP).map(std::path::PathBuf::from) else {
        let top = tempfile::TempDir::new().unwrap();
        for folder in ["readable", "writable", "writable/below", "other"] {
            fs::create_dir(top.path().join(folder)).unwrap();
            fs::write(top.path().join(folder).join("file"), "").unwrap();
        }
        let name = "sandbox::tests::landlock_keeps_every_thread_inside_the_folders";
        let mut again = process::Command::new(env::current_exe().unwrap());
        let output = again.args(["--exact", name]).env(TOP, top.path()).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains(" 1 passed"), "{report}");
    };
    let (readable, writable) = (vec![top.join("readable")], vec![top.join("writable")]);
    let narrow = Paths { readable, writable, removable: Vec::new() };
    let wide = Paths { writable: vec![top.clone()], ..Paths::default() };
    let reach = || {
        ["readable/file", "writable/file", "other/file"]
            .map(|file| [fs::read(top.join(file)).is_ok(), fs::write(top.join(file), "").is_ok()])
    };
    // Where the host has no Landlock, nothing may change.
    let free = Rules::new(&narrow).unwrap().is_none();
    let expected = [[true, free], [true, true], [free, free]];
    let (enforced, wait) = sync::mpsc::channel::<()>();
    thread::scope(|scope| {
        let earlier = scope.spawn(move || (wait.recv(), reach()).1);
        Sandbox::new(ALL, wide).enter().unwrap();
        assert_eq!(reach(), [[true; 2]; 3]);
        Sandbox::new(Needs { narrowing: false, ..ALL }, narrow).enter().unwrap();
        drop(enforced);
        assert_eq!([reach(), earlier.join().unwrap()], [expected; 2]);
    });
    rustix::fs::renameat(CWD, top.join("writable/file"), CWD, top.join("writable/below/moved"))
        .unwrap();
    assert!(is_refused(("seccomp", SYS_seccomp, [BAD, 0, NULL])));
}
