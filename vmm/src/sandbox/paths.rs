//! The Landlock rules that keep vmm inside the folders that it was given.
//!
//! A thread can restrict only itself, before Landlock's ABI 8, and by now there are several. So
//! each is sent a signal, and does it in the handler.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;
use std::{io, thread};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, path_beneath_rules,
};
use rustix::fs::Dir;
use vmm_sys_util::signal::unblock_signal;

/// Later versions add nothing for files that the seccomp filter does not refuse.
const VERSION: ABI = ABI::V3;
const THREADS: &str = "/proc/self/task";
const NO_ANSWER: c_int = -1;

/// What the handler needs, and its answer: an error number, or 0.
static RULES: AtomicI32 = AtomicI32::new(-1);
static ANSWER: AtomicI32 = AtomicI32::new(NO_ANSWER);

/// All that a run may reach by a path, each with whatever lies below it.
#[derive(Clone, Debug, Default)]
pub struct Paths {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Folders in which files may only be removed.
    pub removable: Vec<PathBuf>,
}

impl Paths {
    pub(super) fn is_empty(&self) -> bool {
        self.readable.is_empty() && self.writable.is_empty() && self.removable.is_empty()
    }
}

/// Rules that are not yet in force.
pub struct Rules(OwnedFd);

impl Rules {
    /// Gives `None` on a host without Landlock.
    pub fn new(paths: &Paths) -> Result<Option<Self>, RulesetError> {
        // Version 1 would forbid every rename from one folder to another.
        let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let Ok(ruleset) = required.handle_access(AccessFs::Refer) else { return Ok(None) };
        let never = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock;
        let rules = ruleset
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(VERSION))?
            .create()?
            .add_rules(path_beneath_rules(&paths.readable, AccessFs::from_read(VERSION) & !never))?
            .add_rules(path_beneath_rules(&paths.writable, AccessFs::from_all(VERSION) & !never))?
            .add_rules(path_beneath_rules(&paths.removable, AccessFs::RemoveFile))?;
        Ok(Option::from(rules).map(Self))
    }

    /// Restricts every thread. None may start another meanwhile.
    pub fn enforce(&self) -> io::Result<()> {
        RULES.store(self.0.as_raw_fd(), SeqCst);
        // SAFETY: zeroes are a valid `sigaction`, and the handler is async-signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = restrict_this_thread as *const () as usize;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(signal(), &action, std::ptr::null_mut());
        }
        threads()?.into_iter().try_for_each(restrict)
    }
}

/// Threads inherit their signal mask, and vmm's parent may have left ours blocked.
pub fn unblock() {
    unblock_signal(signal()).expect("the signal exists");
}

fn signal() -> c_int {
    libc::SIGRTMIN()
}

fn threads() -> io::Result<Vec<libc::pid_t>> {
    /// It stays open, since the first rules would keep it from the second.
    static LISTING: Mutex<Option<Dir>> = Mutex::new(None);
    let mut listing = LISTING.lock().unwrap();
    let listing = match &mut *listing {
        Some(listing) => listing,
        none => none.insert(Dir::new(File::open(THREADS)?)?),
    };
    listing.rewind();
    let entries = listing.collect::<Result<Vec<_>, _>>()?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
}

fn restrict(thread: libc::pid_t) -> io::Result<()> {
    // SAFETY: the calls take only integers.
    let send = |signal| unsafe { libc::tgkill(libc::getpid(), thread, signal) } == 0;
    ANSWER.store(NO_ANSWER, SeqCst);
    // A thread that ends never answers. Signal 0 asks whether it is still there.
    let mut is_alive = send(signal());
    while is_alive && ANSWER.load(SeqCst) == NO_ANSWER {
        thread::sleep(Duration::from_micros(20));
        is_alive = send(0);
    }
    match ANSWER.load(SeqCst) {
        0 | NO_ANSWER => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

extern "C" fn restrict_this_thread(_: c_int) {
    let (one, zero): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: the calls take only integers, and errno is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        let done = libc::prctl(libc::PR_SET_NO_NEW_PRIVS, one, zero, zero, zero) == 0
            && libc::syscall(libc::SYS_landlock_restrict_self, RULES.load(SeqCst), zero) == 0;
        ANSWER.store(if done { 0 } else { *errno }, SeqCst);
        *errno = saved;
    }
}
