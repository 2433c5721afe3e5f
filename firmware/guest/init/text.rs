//! Paths and numbers, with no allocator.

use core::ffi::CStr;

/// Room for a file's name and a suffix.
const ROOM: usize = 320;

/// A string that is built from short pieces.
pub struct Text {
    bytes: [u8; ROOM],
    length: usize,
}

impl Text {
    pub fn new(start: &[u8]) -> Self {
        Self { bytes: [0; ROOM], length: 0 }.and(start)
    }

    pub fn and(mut self, more: &[u8]) -> Self {
        self.bytes[self.length..][..more.len()].copy_from_slice(more);
        self.length += more.len();
        self
    }

    pub fn and_number(self, number: u64) -> Self {
        let head = if number < 10 { self } else { self.and_number(number / 10) };
        head.and(&[b'0' + (number % 10) as u8])
    }

    pub fn get(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

/// The decimal number with which `text` starts, or 0.
pub fn number(text: &[u8]) -> u64 {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))
}
