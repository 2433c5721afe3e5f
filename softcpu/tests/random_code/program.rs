//! Random bytes, sifted so that most are instructions and short loops are common.

use fastrand::Rng;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};

use super::forms;

const PREFIXES: [u8; 11] = [0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF0, 0xF2, 0xF3];
/// Descriptor tables, control and debug registers, MSRs and fast system calls, after 0F.
const SYSTEM_OPCODES: [u8; 14] =
    [0x00, 0x01, 0x02, 0x03, 0x05, 0x07, 0x20, 0x21, 0x22, 0x23, 0x30, 0x32, 0x34, 0x35];
const JNE: u8 = 0x75;
const LOOP: u8 = 0xE2;

pub fn candidate(bitness: u32, rng: &mut Rng) -> Vec<u8> {
    if rng.u8(..8) == 0 {
        return forms::any(rng);
    }
    let mut bytes = Vec::new();
    while rng.u8(..5) == 0 {
        bytes.extend(rng.choice(PREFIXES));
    }
    if bitness == 64 && rng.bool() {
        bytes.push(rng.u8(0x40..0x50));
    }
    match rng.u8(..32) {
        0 | 1 => bytes.extend([0x0F, rng.choice(SYSTEM_OPCODES).unwrap()]),
        2..10 => bytes.push(0x0F),
        10 => bytes.extend([0x66, 0x0F, if rng.bool() { 0x38 } else { 0x3A }]),
        _ => {}
    }
    bytes.extend([rng.u8(..), rng.u8(..), rng.u8(..)]);
    // Small displacements keep accesses and branches within RAM.
    let zeroes = rng.u8(..4) != 0;
    bytes.extend([0; 12].map(|_| if zeroes { 0 } else { rng.u8(..) }));
    bytes
}

/// One in this many candidates like `instruction` is kept.
fn rarity(instruction: &Instruction) -> u8 {
    let is_offered = |&feature| softcpu::IMPLEMENTED.decodes(feature);
    let foreign = !instruction.cpuid_features().iter().all(is_offered);
    match instruction.flow_control() {
        _ if foreign => 32,
        FlowControl::Exception => 32,
        FlowControl::Next if !instruction.is_privileged() => 1,
        _ => 3,
    }
}

pub fn instruction(bitness: u32, rng: &mut Rng) -> Vec<u8> {
    loop {
        let candidate = candidate(bitness, rng);
        let instruction = Decoder::new(bitness, &candidate, DecoderOptions::NONE).decode();
        if rng.u8(..rarity(&instruction)) == 0 {
            return candidate[..instruction.len()].into();
        }
    }
}

pub fn fill(code: &mut [u8], bitness: u32, rng: &mut Rng) {
    let (mut bytes, mut starts) = (Vec::new(), vec![0]);
    while bytes.len() < code.len() {
        bytes.extend(instruction(bitness, rng));
        if rng.u8(..16) == 0 {
            let target = starts[starts.len().saturating_sub(rng.usize(1..6))];
            let distance = target as isize - (bytes.len() + 2) as isize;
            bytes.extend([if rng.bool() { JNE } else { LOOP }, distance as u8]);
        }
        starts.push(bytes.len());
    }
    code.copy_from_slice(&bytes[..code.len()]);
}
