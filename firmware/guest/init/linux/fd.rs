//! The system calls that take a file descriptor.

use core::ffi::CStr;
use core::ptr::{from_mut, from_ref};

use super::*;

const AT_SYMLINK_NOFOLLOW: usize = 0x100;
const PROT_READ: usize = 1;
const MAP_SHARED: usize = 1;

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
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    _owner: [u32; 5],
    pub size: usize,
    _blocks: [u64; 2],
    accessed: [i64; 2],
    modified: [i64; 2],
    _rest: [u64; 5],
}

impl Status {
    pub fn kind(&self) -> u32 {
        self.mode & S_IFMT
    }

    pub fn was_read_since_written(&self) -> bool {
        self.accessed > self.modified
    }

    /// In nanoseconds since 1970.
    pub fn modified(&self) -> i64 {
        nanoseconds(self.modified)
    }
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
    /// Stands for the working directory, in which any path is a name.
    pub const CWD: &Self = &Self(-100);

    pub fn open(path: &CStr, flags: usize) -> Result<Self> {
        syscall!(OPENAT, Self::CWD.0, path.as_ptr(), flags | O_CLOEXEC).map(Self::own)
    }

    pub fn open_in(&self, name: &CStr) -> Result<Self> {
        syscall!(OPENAT, self.0, name.as_ptr(), O_RDONLY | O_CLOEXEC).map(Self::own)
    }

    /// Makes a file that must not exist yet.
    pub fn create(&self, name: &CStr, mode: u64) -> Result<Self> {
        const O_CREAT_EXCL: usize = 0o300;
        let flags = O_RDWR | O_CREAT_EXCL | O_CLOEXEC;
        syscall!(OPENAT, self.0, name.as_ptr(), flags, mode).map(Self::own)
    }

    /// Calls `make`, and again without whatever is in its way at `name`.
    pub fn replace<T>(&self, name: &CStr, make: impl Fn() -> Result<T>) -> Result<T> {
        match make() {
            Err(EEXIST) => self.remove(name).and_then(|()| make()),
            result => result,
        }
    }

    /// Removes a file, or a folder that is empty.
    pub fn remove(&self, name: &CStr) -> Result<()> {
        const AT_REMOVEDIR: usize = 0x200;
        let unlink = |flags: usize| syscall!(UNLINKAT, self.0, name.as_ptr(), flags).map(drop);
        unlink(0).or_else(|_| unlink(AT_REMOVEDIR))
    }

    pub fn set_time(&self, name: &CStr, seconds: u64) -> Result<()> {
        let times = [[seconds, 0]; 2];
        syscall!(UTIMENSAT, self.0, name.as_ptr(), from_ref(&times), AT_SYMLINK_NOFOLLOW).map(drop)
    }

    pub fn set_owner(&self, user: u64, group: u64) -> Result<()> {
        syscall!(FCHOWN, self.0, user, group).map(drop)
    }

    pub fn number(&self) -> u64 {
        self.0 as u64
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

    pub fn seek_to_end(&self) -> Result<()> {
        const SEEK_END: usize = 2;
        syscall!(LSEEK, self.0, 0, SEEK_END).map(drop)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        syscall!(WRITE, self.0, bytes.as_ptr(), bytes.len())
    }

    pub fn write_all(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes)?..];
        }
        Ok(())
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
        const MAP_PRIVATE: usize = 2;
        let size = self.status(c"")?.size;
        let address = syscall!(MMAP, 0, size, PROT_READ, MAP_PRIVATE, self.0)?;
        // SAFETY: the mapping has that size, and is never removed.
        Ok(unsafe { core::slice::from_raw_parts(address as *const u8, size) })
    }

    /// Gives this file `size` bytes, and maps them for good. Nothing else may have it open.
    pub fn map_shared(&self, size: usize) -> Result<&'static mut [u8]> {
        syscall!(FTRUNCATE, self.0, size)?;
        let address = syscall!(MMAP, 0, size, PROT_READ_WRITE, MAP_SHARED, self.0)?;
        // SAFETY: the mapping has that size, is never removed, and has no other reference.
        Ok(unsafe { core::slice::from_raw_parts_mut(address as *mut u8, size) })
    }

    /// An event of this task on one CPU, given its `struct perf_event_attr`.
    pub fn perf_event(attributes: &[u64], cpu: usize) -> Result<Self> {
        const FD_CLOEXEC: usize = 8;
        syscall!(PERF_EVENT_OPEN, attributes.as_ptr(), 0, cpu, -1i32, FD_CLOEXEC)
            .map(|fd| Self(fd as i32))
    }

    /// Maps an event's ring for good. It is read-only, so the kernel never waits for its reader.
    pub fn map_ring(&self, size: usize) -> Result<*const u8> {
        syscall!(MMAP, 0, size, PROT_READ, MAP_SHARED, self.0).map(|address| address as *const u8)
    }

    pub fn interest(&self, events: i16) -> Interest {
        Interest { fd: self.0, events, seen: 0 }
    }
}
