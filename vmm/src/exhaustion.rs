//! Ending with status 125 and the cause when the host has no more memory, wherever that shows.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::{fmt, panic, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::host;

/// More than the main thread's stack grows to.
const STACK: usize = 512 << 10;
/// With less room than this left, a thread can fail to start.
const SPARE: usize = 4 << 20;

/// The system's allocator, which ends vmm where it would fail. Rust would abort.
pub struct Allocator;

// SAFETY: each call goes to `System` as it came, and gives what that gave.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        granted(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

/// A limit on vmm's memory: the option of `ulimit` that sets it, and its bytes.
#[derive(Clone, Copy)]
struct Limit(char, u64);

/// Read at the start, since the seccomp filter refuses the call.
static LIMIT: OnceLock<Limit> = OnceLock::new();

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(option, bytes) = self;
        write!(f, "`ulimit -{option}` is {}: raise it, or lower --memory or --cpus", bytes >> 10)
    }
}

/// Covers the failures that do not pass through the allocator. Call it first.
pub fn prepare() {
    let limits = [('v', Resource::As), ('d', Resource::Data)];
    let set = limits.map(|(option, resource)| Some(Limit(option, getrlimit(resource).current?)));
    if let Some(limit) = set.into_iter().flatten().min_by_key(|limit| limit.1) {
        LIMIT.get_or_init(|| limit);
        end_if_short();
        end_aborts();
        // A stack that cannot grow is a SIGSEGV.
        if getrlimit(Resource::Stack).current.is_none_or(|size| size >= 2 * STACK as u64) {
            grow_stack();
        }
    }
    // Rust panics in a new thread for which it cannot map a signal stack.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        end_if_short();
        report(panic);
    }));
}

/// Adds the limit on memory to a message that it may explain. A thread with no stack is EAGAIN.
pub fn explain(message: String) -> String {
    let names = |errno| message.contains(&io::Error::from_raw_os_error(errno).to_string());
    match LIMIT.get().filter(|_| names(libc::ENOMEM) || names(libc::EAGAIN)) {
        Some(limit) => format!("{message}. Memory is limited, and {limit}"),
        None => message,
    }
}

/// glibc aborts when it has no memory for a thread's destructors.
fn end_aborts() {
    extern "C" fn on_abort(_: libc::c_int) {
        end_if_short();
    }
    // SAFETY: the handler only makes system calls. If it returns, `abort` goes on.
    unsafe { libc::signal(libc::SIGABRT, on_abort as *const () as usize) };
}

#[inline(never)]
fn grow_stack() {
    black_box(&mut [0u8; STACK]);
}

fn end_if_short() {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and nothing uses it before it is removed.
    let probe = unsafe {
        mmap_anonymous(ptr::null_mut(), SPARE, rights, MapFlags::PRIVATE)
            .and_then(|address| munmap(address, SPARE))
    };
    if probe.is_err() {
        end();
    }
}

#[inline]
fn granted(block: *mut u8) -> *mut u8 {
    if block.is_null() { end() } else { block }
}

/// Allocates nothing, and takes no lock.
#[cold]
fn end() -> ! {
    const START: &str = "vmm: the host has no more memory for vmm";
    let mut line = io::Cursor::new([0; 256]);
    let _ = match LIMIT.get() {
        Some(limit) => writeln!(line, "{START}; {limit}"),
        None => writeln!(line, "{START}; free some, or lower --memory"),
    };
    host::end_at_once(&line.get_ref()[..line.position() as usize])
}
