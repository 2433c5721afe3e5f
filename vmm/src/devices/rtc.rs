//! An MC146818 real-time clock and its RAM.
//!
//! It tells the date in BCD and 24 hours, and is never in the middle of an update. It cannot be
//! set, and has no alarm or interrupt.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

const SECONDS: u8 = 0x00;
const MINUTES: u8 = 0x02;
const HOURS: u8 = 0x04;
const WEEKDAY: u8 = 0x06;
const DAY: u8 = 0x07;
const MONTH: u8 = 0x08;
const YEAR: u8 = 0x09;
const STATUS_A: u8 = 0x0A;
const STATUS_B: u8 = 0x0B;
const STATUS_C: u8 = 0x0C;
const STATUS_D: u8 = 0x0D;
const CENTURY: u8 = 0x32;
const REGISTERS: u8 = 128;

/// The 32 kHz time base and a 1024 Hz rate.
const DEFAULT_RATES: u8 = 0x26;
const HOURS_24: u8 = 1 << 1;
const VALID_TIME: u8 = 1 << 7;

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
/// 1 January 1970 was a Thursday, four days after a Sunday, which the clock numbers 1.
const EPOCH_DAYS_AFTER_SUNDAY: u64 = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Rtc {
    start: SystemTime,
    clock_hz: u64,
    index: u8,
    ram: Vec<u8>,
}

impl Rtc {
    pub fn new(start: SystemTime, clock_hz: u64) -> Self {
        Self { start, clock_hz, index: 0, ram: vec![0; REGISTERS.into()] }
    }

    pub fn select(&mut self, value: u8) {
        self.index = value % REGISTERS;
    }

    pub fn write(&mut self, value: u8) {
        self.ram[usize::from(self.index)] = value;
    }

    pub fn read(&self, now: u64) -> u8 {
        let date = self.start + Duration::from_secs(now / self.clock_hz);
        let text = humantime::format_rfc3339_seconds(date).to_string().into_bytes();
        // Two digits of "2030-01-01T00:00:00Z" are one register in BCD.
        let digits = |at: usize| (text[at] - b'0') << 4 | (text[at + 1] - b'0');
        match self.index {
            CENTURY => digits(0),
            YEAR => digits(2),
            MONTH => digits(5),
            DAY => digits(8),
            HOURS => digits(11),
            MINUTES => digits(14),
            SECONDS => digits(17),
            WEEKDAY => {
                let since_epoch = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                ((since_epoch.as_secs() / SECONDS_PER_DAY + EPOCH_DAYS_AFTER_SUNDAY) % 7 + 1) as u8
            }
            STATUS_A => DEFAULT_RATES,
            STATUS_B => HOURS_24,
            STATUS_C => 0,
            STATUS_D => VALID_TIME,
            index => self.ram[usize::from(index)],
        }
    }
}
