//! The x86-64 Linux system calls that init makes. Each is in every kernel configuration, or its
//! absence is reported.

use core::arch::{asm, naked_asm};
use core::ffi::{CStr, c_char};
use core::ptr::{from_mut, from_ref, null_mut};
use core::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T> = core::result::Result<T, Errno>;

pub const EINTR: Errno = Errno(4);
pub const EIO: Errno = Errno(5);
pub const EAGAIN: Errno = Errno(11);
pub const EEXIST: Errno = Errno(17);

pub const O_RDONLY: usize = 0;
pub const O_WRONLY: usize = 1;
pub const O_RDWR: usize = 2;
pub const O_NOCTTY: usize = 0o400;
pub const O_APPEND: usize = 0o2000;
pub const O_NONBLOCK: usize = 0o4000;
const O_CLOEXEC: usize = 0o2000000;

const PROT_READ_WRITE: usize = 3;
const CLOCK_REALTIME: usize = 0;

pub const MS_RDONLY: usize = 1;
pub const MS_REMOUNT: usize = 0x20;
pub const MS_BIND: usize = 0x1000;

const S_IFMT: u32 = 0o170000;
pub const S_IFDIR: u32 = 0o040000;
pub const S_IFREG: u32 = 0o100000;
pub const S_IFLNK: u32 = 0o120000;

pub const POLLIN: i16 = 1;
pub const POLLOUT: i16 = 4;

pub const SIGKILL: u32 = 9;
const SIGCHLD: usize = 17;

mod number {
    pub const READ: usize = 0;
    pub const WRITE: usize = 1;
    pub const CLOSE: usize = 3;
    pub const LSEEK: usize = 8;
    pub const MMAP: usize = 9;
    pub const RT_SIGACTION: usize = 13;
    pub const RT_SIGPROCMASK: usize = 14;
    pub const RT_SIGRETURN: usize = 15;
    pub const IOCTL: usize = 16;
    pub const PREAD: usize = 17;
    pub const ACCESS: usize = 21;
    pub const DUP2: usize = 33;
    pub const SOCKET: usize = 41;
    pub const SOCKETPAIR: usize = 53;
    pub const FORK: usize = 57;
    pub const EXECVE: usize = 59;
    pub const EXIT: usize = 60;
    pub const WAIT4: usize = 61;
    pub const KILL: usize = 62;
    pub const FCNTL: usize = 72;
    pub const FTRUNCATE: usize = 77;
    pub const CHDIR: usize = 80;
    pub const MKDIR: usize = 83;
    pub const SYMLINK: usize = 88;
    pub const CHMOD: usize = 90;
    pub const FCHOWN: usize = 93;
    pub const LCHOWN: usize = 94;
    pub const UMASK: usize = 95;
    pub const SETUID: usize = 105;
    pub const SETGID: usize = 106;
    pub const SETSID: usize = 112;
    pub const SETGROUPS: usize = 116;
    pub const MKNOD: usize = 133;
    pub const STATFS: usize = 137;
    pub const SYNC: usize = 162;
    pub const MOUNT: usize = 165;
    pub const UMOUNT2: usize = 166;
    pub const INIT_MODULE: usize = 175;
    pub const FUTEX: usize = 202;
    pub const GETDENTS64: usize = 217;
    pub const CLOCK_SETTIME: usize = 227;
    pub const CLOCK_GETTIME: usize = 228;
    pub const OPENAT: usize = 257;
    pub const NEWFSTATAT: usize = 262;
    pub const UNLINKAT: usize = 263;
    pub const READLINKAT: usize = 267;
    pub const PPOLL: usize = 271;
    pub const UTIMENSAT: usize = 280;
    pub const PIPE2: usize = 293;
    pub const PERF_EVENT_OPEN: usize = 298;
}

/// Makes a system call. Every use below passes pointers that come from live references, with
/// their true lengths, and no call keeps one, which is why the wrappers are safe.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {
        // Unlike a `let`, this keeps the arguments' temporaries alive for the call.
        match &[$($argument as usize),*] as &[usize] {
            given => {
                let mut arguments = [0; 6];
                arguments[..given.len()].copy_from_slice(given);
                // SAFETY: as above.
                unsafe { raw(number::$name, arguments) }
            }
        }
    };
}

/// # Safety
/// The call must not change memory that Rust believes to be unchanged.
unsafe fn raw(number: usize, arguments: [usize; 6]) -> Result<usize> {
    let [rdi, rsi, rdx, r10, r8, r9] = arguments;
    let result: isize;
    // SAFETY: the kernel changes only RAX, RCX, R11 and the memory that the caller vouches for.
    unsafe {
        asm!("syscall", inout("rax") number => result, in("rdi") rdi, in("rsi") rsi, in("rdx") rdx,
            in("r10") r10, in("r8") r8, in("r9") r9, out("rcx") _, out("r11") _, options(nostack));
    }
    if (-4095..0).contains(&result) { Err(Errno(-result as u32)) } else { Ok(result as usize) }
}

// After the macro, which it uses.
mod fd;

pub use fd::*;

/// Zeroed memory that lasts for good.
pub fn allocate(size: usize) -> Result<&'static mut [u8]> {
    const MAP_PRIVATE_ANONYMOUS: usize = 0x22;
    let address = syscall!(MMAP, 0, size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1i32)?;
    // SAFETY: the mapping has that size, is never removed, and has no other reference.
    Ok(unsafe { core::slice::from_raw_parts_mut(address as *mut u8, size) })
}

/// `struct pollfd`.
#[repr(C)]
pub struct Interest {
    fd: i32,
    events: i16,
    seen: i16,
}

impl Interest {
    pub const NONE: Self = Self { fd: -1, events: 0, seen: 0 };

    pub fn is_ready(&self) -> bool {
        self.seen != 0
    }
}

/// Sleeps until a file is ready.
pub fn poll(interests: &mut [Interest]) -> Result<()> {
    syscall!(PPOLL, interests.as_mut_ptr(), interests.len()).map(drop)
}

/// Sleeps until a file is ready, or fails with `EINTR` once a child has changed state. Gives false
/// if `limit` passes first.
pub fn poll_with_children(interests: &mut [Interest], limit: Option<Duration>) -> Result<bool> {
    let unblocked = 0u64;
    let mut limit = limit.map(|limit| [limit.as_secs(), limit.subsec_nanos().into()]);
    let limit = limit.as_mut().map_or(null_mut(), from_mut);
    syscall!(PPOLL, interests.as_mut_ptr(), interests.len(), limit, from_ref(&unblocked), 8)
        .map(|ready| ready > 0)
}

/// Holds SIGCHLD back until `poll_with_children`, so that none is missed.
pub fn watch_children() -> Result<()> {
    const SA_RESTORER: usize = 0x0400_0000;
    extern "C" fn ignore() {}
    #[unsafe(naked)]
    extern "C" fn restore() {
        naked_asm!("mov eax, {}", "syscall", const number::RT_SIGRETURN)
    }
    let action = [ignore as *const () as usize, SA_RESTORER, restore as *const () as usize, 0];
    syscall!(RT_SIGACTION, SIGCHLD, action.as_ptr(), 0, 8)?;
    block_signals(1 << (SIGCHLD - 1))
}

pub fn block_signals(set: u64) -> Result<()> {
    const SIG_SETMASK: usize = 2;
    syscall!(RT_SIGPROCMASK, SIG_SETMASK, from_ref(&set), 0, 8).map(drop)
}

/// Gives the child's id, or 0 in the child.
pub fn fork() -> Result<i32> {
    syscall!(FORK).map(|id| id as i32)
}

pub fn new_session() -> Result<()> {
    syscall!(SETSID).map(drop)
}

/// The NULL-terminated array of strings that `execute` takes.
pub struct Strings(*const *const c_char);

impl Strings {
    pub fn new(strings: impl Iterator<Item = &'static CStr> + Clone) -> Result<Self> {
        let memory = allocate((strings.clone().count() + 1) * size_of::<usize>())?;
        for (slot, string) in memory.as_chunks_mut().0.iter_mut().zip(strings) {
            *slot = (string.as_ptr() as usize).to_ne_bytes();
        }
        Ok(Self(memory.as_ptr().cast()))
    }
}

/// Returns only if it fails.
pub fn execute(program: &CStr, arguments: &Strings, environment: &Strings) -> Result<()> {
    syscall!(EXECVE, program.as_ptr(), arguments.0, environment.0).map(drop)
}

/// The id and wait status of a child that has ended, if any has.
pub fn reap() -> Option<(i32, u32)> {
    const WNOHANG: usize = 1;
    let mut status = 0u32;
    let id = syscall!(WAIT4, -1i32, from_mut(&mut status), WNOHANG).ok()?;
    (id != 0).then_some((id as i32, status))
}

/// Whether anybody was left to signal.
pub fn kill(target: i32, signal: u32) -> bool {
    syscall!(KILL, target, signal).is_ok()
}

pub fn become_user(user: u64, group: u64) -> Result<()> {
    syscall!(SETGROUPS, 1, from_ref(&(group as u32)))?;
    syscall!(SETGID, group)?;
    syscall!(SETUID, user).map(drop)
}

/// Gives the old mask.
pub fn set_umask(mask: usize) -> usize {
    syscall!(UMASK, mask).unwrap_or(0)
}

pub fn exit(status: usize) -> ! {
    loop {
        let _ = syscall!(EXIT, status);
    }
}

pub fn sync() {
    let _ = syscall!(SYNC);
}

pub fn wake_nobody() -> Result<()> {
    const FUTEX_WAKE_PRIVATE: usize = 129;
    syscall!(FUTEX, from_ref(&0u32), FUTEX_WAKE_PRIVATE, 1).map(drop)
}

pub fn mount(source: &CStr, target: &CStr, kind: &CStr, flags: usize, data: &CStr) -> Result<()> {
    syscall!(MOUNT, source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, data.as_ptr()).map(drop)
}

pub fn detach(target: &CStr) -> Result<()> {
    const MNT_DETACH: usize = 2;
    syscall!(UMOUNT2, target.as_ptr(), MNT_DETACH).map(drop)
}

pub fn make_directory(path: &CStr, mode: u64) -> Result<()> {
    syscall!(MKDIR, path.as_ptr(), mode).map(drop)
}

pub fn make_node(path: &CStr, mode: u64, device: u64) -> Result<()> {
    syscall!(MKNOD, path.as_ptr(), mode, device).map(drop)
}

pub fn set_mode(path: &CStr, mode: u64) -> Result<()> {
    syscall!(CHMOD, path.as_ptr(), mode).map(drop)
}

pub fn set_owner(path: &CStr, user: u64, group: u64) -> Result<()> {
    syscall!(LCHOWN, path.as_ptr(), user, group).map(drop)
}

/// How many more files the file system can hold, if it counts them.
pub fn free_inodes(path: &CStr) -> Option<u64> {
    // Positions in `struct statfs`.
    const FILES: usize = 5;
    const FREE_FILES: usize = 6;
    let mut fields = [0u64; 15];
    syscall!(STATFS, path.as_ptr(), fields.as_mut_ptr()).ok()?;
    (fields[FILES] != 0).then_some(fields[FREE_FILES])
}

/// Nanoseconds since 1970. A file that is written from now on has no earlier time than
/// `earliest_date`, and one that has been written has no later time than this.
pub fn date() -> i64 {
    read_clock(CLOCK_REALTIME)
}

pub fn earliest_date() -> i64 {
    const CLOCK_REALTIME_COARSE: usize = 5;
    read_clock(CLOCK_REALTIME_COARSE)
}

fn read_clock(clock: usize) -> i64 {
    let mut time = [0; 2];
    let _ = syscall!(CLOCK_GETTIME, clock, time.as_mut_ptr());
    nanoseconds(time)
}

/// Of a `struct timespec`.
fn nanoseconds([seconds, nanoseconds]: [i64; 2]) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds)
}

pub fn find(path: &CStr) -> Result<()> {
    syscall!(ACCESS, path.as_ptr()).map(drop)
}

pub fn set_date(seconds: u64, nanoseconds: u64) -> Result<()> {
    syscall!(CLOCK_SETTIME, CLOCK_REALTIME, from_ref(&[seconds, nanoseconds])).map(drop)
}

pub fn change_directory(path: &CStr) -> Result<()> {
    syscall!(CHDIR, path.as_ptr()).map(drop)
}

pub fn symlink(target: &CStr, path: &CStr) -> Result<()> {
    syscall!(SYMLINK, target.as_ptr(), path.as_ptr()).map(drop)
}

pub fn load_module(image: &[u8]) -> Result<()> {
    syscall!(INIT_MODULE, image.as_ptr(), image.len(), c"".as_ptr()).map(drop)
}
