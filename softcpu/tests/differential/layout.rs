//! The addresses and segments that a case sees, which are the same on the host and on softcpu.

use std::ops::Range;

use x86::Segment;

pub const PAGE: u64 = 4096;

/// Cases live in a window of this size, with as much again unmapped on either side.
pub const WINDOW_SIZE: u64 = 0x2_0000;
/// The window is mapped twice, so that an address cut to 32 bits goes astray.
pub const LOW_WINDOW: u64 = 0x2000_0000;
pub const HIGH_WINDOW: u64 = 0x7A_4000_0000;

/// Offsets in the window. Around the one instruction of a case, the code pages are all INT3.
pub const CODE: Range<u64> = 0x1000..0x3000;
pub const DATA: Range<u64> = 0x6000..0x9000;
/// The last page of [`DATA`].
pub const READ_ONLY: u64 = 0x8000;
/// The boundary between the two writable pages, where two segments have their limit.
pub const MIDDLE: u64 = 0x7000;
pub const INT3: u8 = 0xCC;

/// In 64-bit mode. One is off a 16-byte boundary, which alignment checks must notice.
pub const FS_BASE: u64 = LOW_WINDOW;
pub const GS_BASE: u64 = LOW_WINDOW + 0x808;

pub const KERNEL_CODE: u16 = 0x10;
pub const KERNEL_DATA: u16 = 0x18;
pub const USER_DATA: u16 = 0x2B;
pub const USER_CODE: u16 = 0x33;

/// The entries of Linux's GDT that cases name.
pub const GDT: [u64; 7] = [
    0,
    0,
    descriptor(0, 0xF_FFFF, 0xA09B),
    descriptor(0, 0xF_FFFF, 0xC093),
    0,
    descriptor(0, 0xF_FFFF, 0xC0F3),
    descriptor(0, 0xF_FFFF, 0xA0FB),
];

pub const FLAT_CODE_32: u16 = local(0);
pub const CODE_32: u16 = local(1);
pub const CODE_16: u16 = local(2);
pub const EXECUTE_ONLY: u16 = local(3);
pub const DATA_32: u16 = local(4);
pub const DATA_16: u16 = local(5);
pub const SHORT_DATA: u16 = local(6);
pub const EXPAND_DOWN: u16 = local(7);
pub const READ_ONLY_DATA: u16 = local(8);
pub const ABSENT_DATA: u16 = local(9);
pub const ABSENT_CODE: u16 = local(10);

pub const LDT: [u64; 11] = [
    descriptor(0, 0xF_FFFF, 0xC0FB),
    descriptor(LOW_WINDOW, 0x7FFF, 0x40FB),
    descriptor(LOW_WINDOW, 0xFFFF, 0x00FB),
    descriptor(LOW_WINDOW, 0xFFFF, 0x40F9),
    descriptor(LOW_WINDOW, 0xF_FFFF, 0xC0F3),
    descriptor(LOW_WINDOW, 0xFFFF, 0x00F3),
    descriptor(LOW_WINDOW + 8, MIDDLE - 9, 0x40F3),
    descriptor(LOW_WINDOW, MIDDLE - 1, 0x40F7),
    descriptor(LOW_WINDOW, 0xFFFF, 0x40F1),
    descriptor(LOW_WINDOW, 0xFFFF, 0x4073),
    descriptor(LOW_WINDOW, 0xFFFF, 0x407B),
];

/// The ring-3 selector of an LDT entry.
const fn local(index: u16) -> u16 {
    index << 3 | x86::selector::TI | 3
}

const fn descriptor(base: u64, limit: u64, attributes: u64) -> u64 {
    limit & 0xFFFF
        | (base & 0xFF_FFFF) << 16
        | attributes << 40
        | limit >> 16 << 48
        | base >> 24 << 56
}

/// What loading `selector` gives, or a null segment.
pub fn segment(selector: u16) -> Segment {
    let table: &[u64] = if selector & x86::selector::TI == 0 { &GDT } else { &LDT };
    Segment::from_descriptor(selector, *table.get(usize::from(selector >> 3)).unwrap_or(&0))
}

/// The offset of `linear` in either window.
pub fn window_offset(linear: u64) -> Option<u64> {
    let offsets = [LOW_WINDOW, HIGH_WINDOW].map(|window| linear.wrapping_sub(window));
    offsets.into_iter().find(|&offset| offset < WINDOW_SIZE)
}

/// The contents of [`DATA`].
#[derive(Clone, PartialEq, Eq)]
pub struct Data(pub Vec<u8>);

impl Data {
    pub const SIZE: usize = (DATA.end - DATA.start) as usize;

    fn index(linear: u64) -> Option<usize> {
        let offset = window_offset(linear).filter(|offset| DATA.contains(offset))?;
        Some((offset - DATA.start) as usize)
    }

    /// Bytes outside the data pages read as zero.
    pub fn read(&self, linear: u64, size: usize) -> Vec<u8> {
        let byte = |i| Self::index(linear.wrapping_add(i)).map_or(0, |index| self.0[index]);
        (0..size as u64).map(byte).collect()
    }

    /// Bytes outside the data pages are dropped.
    pub fn write(&mut self, linear: u64, bytes: &[u8]) {
        for (i, &byte) in (0..).zip(bytes) {
            if let Some(index) = Self::index(linear.wrapping_add(i)) {
                self.0[index] = byte;
            }
        }
    }
}
