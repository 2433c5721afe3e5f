//! The data prefetchers. They fetch nothing themselves: each says of a miss whether it would have
//! seen it coming.

use vpmu::modelled::{LINE_SHIFT, PAGE_SHIFT};

const STREAMS: usize = 32;
const STRIDES: usize = 256;
/// In lines. Intel's optimization manual gives 2 KiB for its prefetcher that goes by the IP.
const LONGEST_STRIDE: u64 = 32;

#[derive(Clone, Copy, Default)]
struct Stride {
    line: u64,
    step: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    No,
    Yes,
    /// The miss of the other half of its 128 bytes has asked for it too.
    WithItsPair,
}

pub struct Prefetchers {
    /// The last line that missed in each of some physical pages.
    streams: [u64; STREAMS],
    /// By the address of the instruction, in linear lines.
    strides: [Stride; STRIDES],
}

impl Prefetchers {
    pub fn new() -> Self {
        Self { streams: [0; _], strides: [Stride::default(); _] }
    }

    /// Learns of a first-level miss, and tells whether it was expected.
    pub fn expect(&mut self, ip: u64, linear: u64, physical: u64) -> Expected {
        let (line, page) = (physical >> LINE_SHIFT, physical >> PAGE_SHIFT);
        let stream = &mut self.streams[(page ^ page >> 5 ^ page >> 10) as usize % STREAMS];
        let before = std::mem::replace(stream, line);
        let (streams, is_paired) = (before.abs_diff(line) == 1, before ^ line == 1);

        let (line, stride) = (linear >> LINE_SHIFT, &mut self.strides[ip as usize % STRIDES]);
        let step = line.wrapping_sub(stride.line) as i64;
        let repeats = std::mem::replace(stride, Stride { line, step }).step == step;
        match streams || repeats && (1..=LONGEST_STRIDE).contains(&step.unsigned_abs()) {
            _ if is_paired => Expected::WithItsPair,
            true => Expected::Yes,
            false => Expected::No,
        }
    }
}
