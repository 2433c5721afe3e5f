//! The kernel's settings under /proc/sys, and the one change that init makes while a command runs.

use core::ffi::CStr;
use core::time::Duration;

use crate::linux::{self, Fd, O_RDONLY, O_WRONLY};
use crate::protocol::SAMPLE_RATE;
use crate::text::number;

const RATE: &CStr = c"/proc/sys/kernel/perf_event_max_sample_rate";
const TIME_LIMIT: &CStr = c"/proc/sys/kernel/perf_cpu_time_max_percent";
/// Linux's own value.
const USUAL_TIME_LIMIT: &[u8] = b"25";

/// A setting's first number.
pub fn read(path: &CStr) -> linux::Result<u64> {
    let mut text = [0; 16];
    Fd::open(path, O_RDONLY)?.read(&mut text)?;
    Ok(number(&text))
}

pub fn write(path: &CStr, text: &[u8]) -> linux::Result<()> {
    Fd::open(path, O_WRONLY)?.write(text).map(drop)
}

/// Lets the kernel throttle PMIs, as it does on hardware, for as long as a storm of them lasts.
///
/// No fixed rate would do. A storm's PMIs come no faster than those of a short period in user mode,
/// which must all be taken, and a limit is lifted at each tick and whenever the task is switched in.
#[derive(Default)]
pub struct Throttle {
    is_on: bool,
}

impl Throttle {
    /// How long sampling must pause for a storm to be over.
    const CALM: Duration = Duration::from_millis(100);

    /// Settings that the command has chosen are left alone, here and later.
    pub fn start(&mut self) {
        if read(TIME_LIMIT) == Ok(0) && is_at_full_rate() {
            self.is_on = write(TIME_LIMIT, USUAL_TIME_LIMIT).is_ok();
        }
    }

    /// How soon to call `review`.
    pub fn patience(&self) -> Option<Duration> {
        self.is_on.then_some(Self::CALM)
    }

    /// Any PMI lowers the rate (`perf_sample_event_took`), so one that has stood shows calm.
    pub fn review(&mut self) {
        self.is_on = read(TIME_LIMIT) == Ok(number(USUAL_TIME_LIMIT))
            && !(is_at_full_rate() && write(TIME_LIMIT, b"0").is_ok() && is_at_full_rate());
        if self.is_on {
            let _ = write(TIME_LIMIT, USUAL_TIME_LIMIT);
            let _ = write(RATE, SAMPLE_RATE.as_bytes());
        }
    }
}

fn is_at_full_rate() -> bool {
    read(RATE) == Ok(number(SAMPLE_RATE.as_bytes()))
}
