//! One perf event of the host, on the thread that opens it.
//!
//! It is pinned, so the host either counts all the time or says that it cannot. Each overflow
//! sends SIGIO to the thread, which must have blocked that signal.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};

use super::quantity::Code;

/// Some hosts refuse a shorter period (`hsw_limit_period`), and with a period of 1 Linux traces
/// branches instead. rr allows conditional branches a skid of only 100.
const SHORTEST_PERIOD: u64 = 32;
const SHORTEST_INSTRUCTION_PERIOD: u64 = 128;
const INSTRUCTIONS: Code = (perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_INSTRUCTIONS as u64);
/// Hours of any event, and within every host's limit.
const LONGEST_PERIOD: u64 = 1 << 46;

const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `rings` is for ring 0 and then for the others. With `guest_only` they are the guest's, and
    /// nothing counts outside KVM's guest mode.
    Hardware { code: Code, rings: [bool; 2], guest_only: bool },
    /// Nanoseconds. Opening it takes the right to watch the kernel, without which the host would
    /// drop the overflows that fall inside KVM_RUN.
    TaskClock,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the host has no counter to spare")]
    Unpinned,
    #[error("the host ran the counter for only part of the time")]
    Multiplexed,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Event {
    file: File,
    kind: Kind,
    /// As last read.
    count: u64,
    /// The count at which the host will signal.
    signal_at: u64,
}

impl Event {
    /// Opens it stopped.
    pub fn open(kind: Kind) -> io::Result<Self> {
        let mut attr = perf::perf_event_attr {
            size: size_of::<perf::perf_event_attr>() as u32,
            read_format: (perf::PERF_FORMAT_TOTAL_TIME_ENABLED
                | perf::PERF_FORMAT_TOTAL_TIME_RUNNING)
                .into(),
            ..Default::default()
        };
        attr.__bindgen_anon_1.sample_period = LONGEST_PERIOD;
        attr.set_disabled(1);
        attr.set_pinned(1);
        match kind {
            Kind::Hardware { code, rings: [kernel, user], guest_only } => {
                (attr.type_, attr.config) = code;
                attr.set_exclude_kernel((!kernel).into());
                attr.set_exclude_user((!user).into());
                attr.set_exclude_host(guest_only.into());
            }
            Kind::TaskClock => {
                (attr.type_, attr.config) =
                    (perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_TASK_CLOCK.into());
            }
        }
        // SAFETY: `attr` is whole, and holds its own size.
        let fd = check(unsafe {
            perf_event_open(&mut attr, 0, -1, -1, perf::PERF_FLAG_FD_CLOEXEC.into())
        })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        // SAFETY: F_SETOWN_EX reads an `f_owner_ex`, which is these two ints.
        check(unsafe { libc::fcntl(fd, F_SETOWN_EX, &[F_OWNER_TID, libc::gettid()]) })?;
        // SAFETY: F_SETFL takes an int.
        check(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) })?;
        Ok(Self { file, kind, count: 0, signal_at: LONGEST_PERIOD })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Starts counting, and finds out at once whether the host has room for it.
    pub fn start(&mut self) -> Result<u64, Error> {
        // SAFETY: the ioctl takes an int.
        check(unsafe { ioctls::ENABLE(self.file.as_raw_fd(), 0) })?;
        self.read()
    }

    pub fn stop(&self) -> io::Result<()> {
        // SAFETY: the ioctl takes an int.
        check(unsafe { ioctls::DISABLE(self.file.as_raw_fd(), 0) }).map(drop)
    }

    /// The count since it was opened. After an error it is of no more use.
    pub fn read(&mut self) -> Result<u64, Error> {
        let mut words = [[0; 8]; 3];
        // A pinned event that the host could not schedule reads as the end of a file.
        if self.file.read(words.as_flattened_mut())? == 0 {
            return Err(Error::Unpinned);
        }
        let [count, enabled, running] = words.map(u64::from_ne_bytes);
        if running < enabled {
            return Err(Error::Multiplexed);
        }
        self.count = count;
        Ok(count)
    }

    /// Asks for a signal this many events after the last read.
    ///
    /// Setting the period also restarts an event that the host has throttled. That happens only at
    /// an overflow, after which this is called before the guest runs on, so no count is lost to it.
    pub fn signal_after(&mut self, events: u64) -> io::Result<()> {
        let shortest = match self.kind {
            Kind::Hardware { code: INSTRUCTIONS, .. } => SHORTEST_INSTRUCTION_PERIOD,
            _ => SHORTEST_PERIOD,
        };
        let period = events.clamp(shortest, LONGEST_PERIOD);
        let both_far = period == LONGEST_PERIOD && self.signal_at > self.count + LONGEST_PERIOD / 2;
        if self.count + period != self.signal_at && !both_far {
            // SAFETY: the ioctl reads one u64 at the address that it is given.
            check(unsafe { ioctls::PERIOD(self.file.as_raw_fd(), &raw const period as u64) })?;
            self.signal_at = self.count + period;
        }
        Ok(())
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
