//! The ports through which a guest ends the run: ACPI power-off, a PC's resets and the exit port.

use crate::layout::port;
use crate::outcome::Outcome;

/// The sleep type that the DSDT gives to S5, soft off.
pub const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_TYPE_SHIFT: u8 = 2;
const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << SLEEP_TYPE_SHIFT | SLEEP_ENABLE;

/// The bit of the reset control register that resets the processor.
pub const RESET_CPU: u8 = 1 << 2;

/// The keyboard controller's command that pulses the reset line.
pub const PULSE_RESET: u8 = 0xFE;
/// An absent controller's all ones, but ready for a command. A probe gives up at once on an
/// output buffer that never drains, and a reboot does not wait.
pub const KEYBOARD_STATUS: u8 = !INPUT_BUFFER_FULL;
const INPUT_BUFFER_FULL: u8 = 1 << 1;

pub(super) fn outcome_of_write(port: u16, value: u32) -> Option<Outcome> {
    match (port, value as u8) {
        // A status has eight bits, and no failure may wrap round to success.
        (port::EXIT, _) => Some(Outcome::Exit(value.try_into().unwrap_or(u8::MAX))),
        (port::SLEEP, POWER_OFF) => Some(Outcome::PowerOff),
        (port::KEYBOARD_COMMAND, PULSE_RESET) => Some(Outcome::Reboot),
        (port::RESET_CONTROL, byte) if byte & RESET_CPU != 0 => Some(Outcome::Reboot),
        _ => None,
    }
}
