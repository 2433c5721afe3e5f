//! The x86-64 Linux system calls that init makes. Each is in every kernel configuration, or its
//! absence is reported.

use core::arch::{asm, naked_asm};
use core::ffi::{CStr, c_char};
use core::ptr::{from_mut, from_ref};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T> = core::result::Result<T, Errno>;

pub const EINTR: Errno = Errno(4);
pub const EAGAIN: Errno = Errno(11);

pub const O_RDONLY: usize = 0;
pub const O_WRONLY: usize = 1;
pub const O_RDWR: usize = 2;
pub const O_NOCTTY: usize = 0o400;
pub const O_NONBLOCK: usize = 0o4000;
const O_CLOEXEC: usize = 0o2000000;

pub const MS_RDONLY: usize = 1;
pub const MS_REMOUNT: usize = 0x20;
pub const MS_BIND: usize = 0x1000;

pub const S_IFMT: u32 = 0o170000;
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
    pub const CHDIR: usize = 80;
    pub const MKDIR: usize = 83;
    pub const SYMLINK: usize = 88;
    pub const SETSID: usize = 112;
    pub const SYNC: usize = 162;
    pub const MOUNT: usize = 165;
    pub const UMOUNT2: usize = 166;
    pub const INIT_MODULE: usize = 175;
    pub const FUTEX: usize = 202;
    pub const GETDENTS64: usize = 217;
    pub const CLOCK_SETTIME: usize = 227;
    pub const OPENAT: usize = 257;
    pub const NEWFSTATAT: usize = 262;
    pub const READLINKAT: usize = 267;
    pub const PPOLL: usize = 271;
    pub const VMSPLICE: usize = 278;
    pub const PIPE2: usize = 293;
}

/// Makes a system call. Every use below passes pointers that come from live references, with
/// their true lengths, and no call keeps one, which is why the wrappers are safe.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {{
        let given: &[usize] = &[$($argument as usize),*];
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        // SAFETY: as above.
        unsafe { raw(number::$name, arguments) }
    }};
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

/// An open file, closed on drop and on exec.
pub struct Fd(i32);

impl Drop for Fd {
    fn drop(&mut self) {
        let _ = syscall!(CLOSE, self.0);
    }
}

/// `struct stat`.
#[derive(Default)]
#[repr(C)]
pub struct Status {
    _identity: [u64; 3],
    pub mode: u32,
    _owner: [u32; 5],
    pub size: usize,
    _blocks_and_access: [u64; 4],
    pub modified: u64,
    _rest: [u64; 6],
}

/// The `ioctl` requests in use, each with the type of its argument.
pub struct Ioctl<T>(usize, core::marker::PhantomData<T>);

const fn ioctl<T>(request: usize) -> Ioctl<T> {
    Ioctl(request, core::marker::PhantomData)
}

pub const TCGETS: Ioctl<Termios> = ioctl(0x5401);
pub const TCSETS: Ioctl<Termios> = ioctl(0x5402);
pub const TIOCSCTTY: Ioctl<()> = ioctl(0x540E);
/// Rows, columns, and the two sizes in pixels.
pub const TIOCSWINSZ: Ioctl<[u16; 4]> = ioctl(0x5414);
pub const FIONREAD: Ioctl<u32> = ioctl(0x541B);
pub const TIOCSPTLCK: Ioctl<u32> = ioctl(0x4004_5431);
pub const SIOCSIFFLAGS: Ioctl<InterfaceFlags> = ioctl(0x8914);

#[derive(Default)]
#[repr(C)]
pub struct Termios {
    pub input: u32,
    pub output: u32,
    pub control: u32,
    pub local: u32,
    _discipline_and_characters: [u8; 20],
}

/// `struct ifreq`.
#[repr(C)]
pub struct InterfaceFlags {
    pub name: [u8; 16],
    pub flags: [u16; 12],
}

impl Fd {
    const CURRENT_DIRECTORY: i32 = -100;

    pub fn open(path: &CStr, flags: usize) -> Result<Self> {
        syscall!(OPENAT, Self::CURRENT_DIRECTORY, path.as_ptr(), flags | O_CLOEXEC).map(Self::own)
    }

    pub fn open_in(&self, name: &CStr) -> Result<Self> {
        syscall!(OPENAT, self.0, name.as_ptr(), O_RDONLY | O_CLOEXEC).map(Self::own)
    }

    /// The reading end, and the writing end.
    pub fn pipe() -> Result<(Self, Self)> {
        let mut ends = [0i32; 2];
        syscall!(PIPE2, ends.as_mut_ptr(), O_CLOEXEC)?;
        Ok((Self(ends[0]), Self(ends[1])))
    }

    pub fn socket_pair() -> Result<(Self, Self)> {
        const AF_UNIX: usize = 1;
        const SOCK_STREAM: usize = 1;
        let mut ends = [0i32; 2];
        syscall!(SOCKETPAIR, AF_UNIX, SOCK_STREAM | O_CLOEXEC, 0, ends.as_mut_ptr())?;
        Ok((Self(ends[0]), Self(ends[1])))
    }

    pub fn udp_socket() -> Result<Self> {
        const AF_INET: usize = 2;
        const SOCK_DGRAM: usize = 2;
        syscall!(SOCKET, AF_INET, SOCK_DGRAM | O_CLOEXEC).map(Self::own)
    }

    fn own(fd: usize) -> Self {
        Self(fd as i32)
    }

    pub fn try_clone(&self) -> Result<Self> {
        const F_DUPFD_CLOEXEC: usize = 1030;
        syscall!(FCNTL, self.0, F_DUPFD_CLOEXEC).map(Self::own)
    }

    /// Makes this file the process's standard stream `number`.
    pub fn install(&self, number: usize) -> Result<()> {
        syscall!(DUP2, self.0, number).map(drop)
    }

    pub fn non_blocking(self) -> Result<Self> {
        const F_SETFL: usize = 4;
        syscall!(FCNTL, self.0, F_SETFL, O_NONBLOCK).map(|_| self)
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        syscall!(READ, self.0, buffer.as_mut_ptr(), buffer.len())
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<usize> {
        syscall!(PREAD, self.0, buffer.as_mut_ptr(), buffer.len(), offset)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        syscall!(WRITE, self.0, bytes.as_ptr(), bytes.len())
    }

    pub fn ioctl<T>(&self, request: Ioctl<T>, argument: &mut T) -> Result<()> {
        syscall!(IOCTL, self.0, request.0, from_mut(argument)).map(drop)
    }

    /// The other end of this pseudo-terminal.
    pub fn peer(&self) -> Result<Self> {
        const TIOCGPTPEER: usize = 0x5441;
        syscall!(IOCTL, self.0, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC).map(Self::own)
    }

    /// Describes `name` in this folder, following no link, or this file itself if `name` is empty.
    pub fn status(&self, name: &CStr) -> Result<Status> {
        const AT_SYMLINK_NOFOLLOW: usize = 0x100;
        const AT_EMPTY_PATH: usize = 0x1000;
        let mut status = Status::default();
        let flags = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
        syscall!(NEWFSTATAT, self.0, name.as_ptr(), from_mut(&mut status), flags)?;
        Ok(status)
    }

    pub fn read_link(&self, name: &CStr, buffer: &mut [u8]) -> Result<usize> {
        syscall!(READLINKAT, self.0, name.as_ptr(), buffer.as_mut_ptr(), buffer.len())
    }

    /// Calls `visit` with each name in this folder, other than `.` and `..`.
    pub fn for_each_name(&self, visit: &mut dyn FnMut(&CStr) -> Result<()>) -> Result<()> {
        // Offsets in `struct linux_dirent64`.
        const LENGTH: usize = 16;
        const NAME: usize = 19;
        let mut buffer = [0u8; 1024];
        loop {
            let filled = syscall!(GETDENTS64, self.0, buffer.as_mut_ptr(), buffer.len())?;
            if filled == 0 {
                return Ok(());
            }
            let mut entries = &buffer[..filled];
            while !entries.is_empty() {
                let name = CStr::from_bytes_until_nul(&entries[NAME..]).unwrap_or_default();
                if name != c"." && name != c".." {
                    visit(name)?;
                }
                let length = u16::from_le_bytes([entries[LENGTH], entries[LENGTH + 1]]);
                entries = &entries[length.into()..];
            }
        }
    }

    /// Maps this file for good. It must never change.
    pub fn map(&self) -> Result<&'static [u8]> {
        const PROT_READ: usize = 1;
        const MAP_PRIVATE: usize = 2;
        let size = self.status(c"")?.size;
        let address = syscall!(MMAP, 0, size, PROT_READ, MAP_PRIVATE, self.0)?;
        // SAFETY: the mapping has that size, and is never removed.
        Ok(unsafe { core::slice::from_raw_parts(address as *const u8, size) })
    }

    pub fn interest(&self, events: i16) -> Interest {
        Interest { fd: self.0, events, seen: 0 }
    }
}

/// Zeroed memory that lasts for good. It is shared, so a fork does not move it.
pub fn allocate(size: usize) -> Result<&'static mut [u8]> {
    const PROT_READ_WRITE: usize = 3;
    const MAP_SHARED_ANONYMOUS: usize = 0x21;
    let address = syscall!(MMAP, 0, size, PROT_READ_WRITE, MAP_SHARED_ANONYMOUS, -1i32)?;
    // SAFETY: the mapping has that size, is never removed, and has no other reference.
    Ok(unsafe { core::slice::from_raw_parts_mut(address as *mut u8, size) })
}

/// Keeps `memory` in the same page frames for good. Locking would not, since compaction moves
/// locked pages, but it cannot move one that a pipe refers to.
pub fn pin(memory: &[u8]) -> Result<()> {
    const F_SETPIPE_SZ: usize = 1031;
    let pipe = core::mem::ManuallyDrop::new(Fd::pipe()?);
    syscall!(FCNTL, pipe.1.0, F_SETPIPE_SZ, memory.len())?;
    let vector = [memory.as_ptr() as usize, memory.len()];
    syscall!(VMSPLICE, pipe.1.0, vector.as_ptr(), 1).map(drop)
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

/// Sleeps until a file is ready, or fails with `EINTR` once a child has changed state.
pub fn poll_with_children(interests: &mut [Interest]) -> Result<()> {
    let unblocked = 0u64;
    syscall!(PPOLL, interests.as_mut_ptr(), interests.len(), 0, from_ref(&unblocked), 8).map(drop)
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

pub fn kill(target: i32, signal: u32) {
    // It only fails when nobody is left to signal.
    let _ = syscall!(KILL, target, signal);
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

pub fn make_directory(path: &CStr) -> Result<()> {
    syscall!(MKDIR, path.as_ptr(), 0o755).map(drop)
}

pub fn find(path: &CStr) -> Result<()> {
    syscall!(ACCESS, path.as_ptr()).map(drop)
}

pub fn set_date(seconds: u64, nanoseconds: u64) -> Result<()> {
    const CLOCK_REALTIME: usize = 0;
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
