//! Random instances of the forms that random bytes seldom or never hit.

use std::sync::LazyLock;

use fastrand::Rng;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, EncodingKind, MandatoryPrefix, OpCodeTableKind,
};

/// Those of the x87 and SSE, and of all that came after x86-64-v2.
pub static ALL: LazyLock<Vec<Code>> = LazyLock::new(|| {
    use CpuidFeature::*;
    let is_wanted = |code: &Code| {
        let features = code.cpuid_features();
        let is_sse = matches!(features, [SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2]);
        let is_x87 = matches!(features, [FPU | FPU387, ..]) && !code.op_code().fwait();
        let all_in = |set: x86::Features| features.iter().all(|&feature| set.decodes(feature));
        code.op_code().mode64()
            && all_in(softcpu::IMPLEMENTED)
            && (is_sse || is_x87 || !all_in(x86::Features::V2))
    };
    Code::values().filter(is_wanted).collect()
});

/// The 64-bit bytes of `code`, with any operands.
pub fn instance(code: Code, rng: &mut Rng) -> Vec<u8> {
    loop {
        let bytes = candidate(code, rng);
        let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
        if instruction.code() == code {
            return bytes[..instruction.len()].into();
        }
    }
}

pub fn any(rng: &mut Rng) -> Vec<u8> {
    instance(*rng.choice(&*ALL).unwrap(), rng)
}

/// The opcode of `code`, with all else left to chance.
fn candidate(code: Code, rng: &mut Rng) -> Vec<u8> {
    const VEX: u8 = 0xC4;
    const NO_VVVV: u8 = 0x78;
    let form = code.op_code();
    if matches!(code.cpuid_features(), [CpuidFeature::FPU | CpuidFeature::FPU387, ..]) {
        let size = (form.operand_size() == 16).then_some(0x66);
        let opcode = match (form.op_code() as u16).to_be_bytes() {
            [0, escape] => [escape, rng.u8(..)],
            [escape, modrm] => [escape, modrm & !7 | rng.u8(..8)],
        };
        let rex = rng.bool().then(|| rng.u8(0x40..0x50));
        let bytes = size.into_iter().chain(rex).chain(opcode);
        return bytes.chain([(); 6].map(|()| rng.u8(..))).collect();
    }
    let (prefix, pp): (&[u8], u8) = match form.mandatory_prefix() {
        MandatoryPrefix::P66 => (&[0x66], 1),
        MandatoryPrefix::PF3 => (&[0xF3], 2),
        MandatoryPrefix::PF2 => (&[0xF2], 3),
        _ => (&[], 0),
    };
    let (escape, map): (&[u8], u8) = match form.table() {
        OpCodeTableKind::T0F38 => (&[0x0F, 0x38], 2),
        OpCodeTableKind::T0F3A => (&[0x0F, 0x3A], 3),
        _ => (&[0x0F], 1),
    };
    let mut bytes = if form.encoding() == EncodingKind::VEX {
        let unused = if rng.bool() { NO_VVVV } else { 0 };
        vec![VEX, rng.u8(..8) << 5 | map, rng.u8(..) & !3 | unused | pp]
    } else {
        let size: &[u8] = if form.operand_size() == 16 { &[0x66] } else { &[] };
        [size, prefix, &[rng.u8(0x40..0x50)], escape].concat()
    };
    bytes.extend(&form.op_code().to_be_bytes()[4 - form.op_code_len() as usize..]);
    // Half of all operands are registers.
    bytes.push(rng.u8(..) | if rng.u8(..3) == 0 { 0xC0 } else { 0 });
    let mask = if rng.bool() { 0xE0 } else { 0xFF };
    bytes.extend([0; 8].map(|_| rng.u8(..) & mask));
    bytes
}
