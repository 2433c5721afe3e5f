//! Output on the first serial port.

use core::fmt::{self, Write};

use crate::cpu;

pub const DATA_PORT: u16 = 0x3F8;
const LINE_STATUS_PORT: u16 = 0x3FD;
const TRANSMITTER_EMPTY: u8 = 1 << 5;

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            while cpu::read_port(LINE_STATUS_PORT) & TRANSMITTER_EMPTY == 0 {}
            cpu::write_port(DATA_PORT, byte);
        }
        Ok(())
    }
}

/// Prints `text` and a line break. Only ring 0 may print.
pub fn print_line(text: fmt::Arguments) {
    // The port cannot fail, and a `Display` that does has nowhere to complain.
    let _ = write!(Serial, "{text}\r\n");
}

#[macro_export]
macro_rules! println {
    ($($argument:tt)*) => { $crate::console::print_line(format_args!($($argument)*)) };
}
