//! vmm as a Unix process: its standard streams, terminal, signals and time limit.
//!
//! One thread waits for all of these and reports through [`Control`]. It never touches the
//! machine, so nothing reaches a guest except at a point that the engine chooses.

mod control;
mod events;
mod signals;
mod stdio;
mod terminal;

use std::io::Write;

use crate::outcome::FAILED;
pub use control::Control;
pub use events::{ENGINE_GRACE, Error, start};
pub use stdio::{Input, Output};
pub use terminal::{
    CookedMode, ERASE_LINE, RawMode, restore as restore_terminal, tell, window_size,
};

/// Ends vmm as having failed, from anywhere: it allocates nothing, and takes no lock.
pub fn end_at_once(message: &[u8]) -> ! {
    restore_terminal();
    _ = Output::stderr().write_all(message);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(FAILED.into()) }
}

/// The far end of the guest's serial port.
pub trait Console: Send {
    /// Takes a byte from the guest. An answer to it is ready for `receive` on return.
    fn transmit(&mut self, byte: u8);

    /// The next byte for the guest. Cheap when there is none.
    fn receive(&mut self) -> Option<u8>;

    /// Whether vmm's init has announced itself. Until then the guest has been sent nothing.
    fn is_ready(&self) -> bool {
        false
    }

    /// Says that PMIs keep a CPU from taking its interrupts. `receive` may then have something.
    fn notice_pmi_storm(&mut self) {}
}
