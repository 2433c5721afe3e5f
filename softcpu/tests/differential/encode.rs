//! Random encodings of a form: bytes are drawn around its opcode until they decode to it, which
//! reaches every register, addressing form and redundant prefix.

use iced_x86::{
    Code, ConstantOffsets, Decoder, DecoderOptions, Instruction, MandatoryPrefix, Mnemonic,
    OpCodeOperandKind, OpCodeTableKind,
};

use crate::forms::{is_comparable, is_vex};
use crate::values::Values;

const SEGMENT_OVERRIDES: [u8; 6] = [0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65];
const OPERAND_SIZE: u8 = 0x66;
const ADDRESS_SIZE: u8 = 0x67;
const LOCK: u8 = 0xF0;
const REPNE: u8 = 0xF2;
const REP: u8 = 0xF3;
const REX: u8 = 0x40;
const REX_W: u8 = 1 << 3;
const VEX_3: u8 = 0xC4;
const VEX_2: u8 = 0xC5;

/// Decodes a misplaced LOCK too, and what makes a VEX form invalid.
pub fn decode(bytes: &[u8], bitness: u32, ip: u64) -> (Instruction, ConstantOffsets) {
    let mut decoder = Decoder::with_ip(bitness, bytes, ip, DecoderOptions::NO_INVALID_CHECK);
    let instruction = decoder.decode();
    (instruction, decoder.get_constant_offsets(&instruction))
}

pub fn is_valid(bytes: &[u8], bitness: u32) -> bool {
    !Decoder::new(bitness, bytes, DecoderOptions::NONE).decode().is_invalid()
}

/// One attempt, which fails if the bytes are another form, or mean something else on AMD.
pub fn encode(code: Code, bitness: u32, values: &mut Values) -> Option<Vec<u8>> {
    let prefixes = if is_vex(code) { vex_prefixes } else { prefixes };
    let mut bytes = prefixes(code, bitness, values);
    push_opcode(&mut bytes, code, values);
    bytes.extend(values.rng.u128(..).to_le_bytes());
    let (instruction, _) = decode(&bytes, bitness, 0);
    bytes.truncate(instruction.len());
    (instruction.code() == code && !vendors_differ(&instruction, &bytes, bitness)).then_some(bytes)
}

fn vendors_differ(instruction: &Instruction, bytes: &[u8], bitness: u32) -> bool {
    let code = instruction.code();
    let options = DecoderOptions::NO_INVALID_CHECK | DecoderOptions::AMD;
    match code.mnemonic() {
        _ if !is_comparable(code, bitness) => false,
        _ if Decoder::new(bitness, bytes, options).decode().code() != code => true,
        // With REX.B, AMD exchanges RAX and R8.
        Mnemonic::Pause => bytes.iter().any(|&byte| byte & 0xF1 == REX | 1),
        // Some processors have a use for these.
        Mnemonic::Verw | Mnemonic::Reservednop => instruction.has_lock_prefix(),
        _ => false,
    }
}

fn prefixes(code: Code, bitness: u32, values: &mut Values) -> Vec<u8> {
    let info = code.op_code();
    let mandatory = info.mandatory_prefix();
    let operand_size = match (info.operand_size(), mandatory) {
        (_, MandatoryPrefix::P66) => true,
        (0 | 64, MandatoryPrefix::None) => values.one_in(8),
        (0 | 64, _) => false,
        (size, _) => (size == 16) != (bitness == 16),
    };
    let address_size = match info.address_size() {
        0 => values.one_in(5),
        size => size != bitness,
    };
    let repeat = match mandatory {
        MandatoryPrefix::PF2 => Some(REPNE),
        MandatoryPrefix::PF3 => Some(REP),
        _ if info.can_use_rep_prefix() || info.can_use_bnd_prefix() => {
            values.pick(&[None, None, Some(REP), Some(REP), Some(REPNE)])
        }
        _ => None,
    };
    let lock = values.one_in(if info.can_use_lock_prefix() { 5 } else { 100 });
    let segment = values.one_in(4).then(|| values.pick(&SEGMENT_OVERRIDES));
    let sizes = [operand_size.then_some(OPERAND_SIZE), address_size.then_some(ADDRESS_SIZE)];
    let mut bytes: Vec<_> =
        [segment, repeat, lock.then_some(LOCK)].into_iter().chain(sizes).flatten().collect();
    values.rng.shuffle(&mut bytes);
    let wide = info.operand_size() == 64 && !info.default_op_size64();
    if bitness == 64 && (wide || values.one_in(2)) {
        let w = if wide || values.one_in(4) { REX_W } else { 0 };
        bytes.push(REX | w | values.rng.u8(..8));
    }
    bytes
}

/// Now and then with a prefix or a VEX.vvvv that makes the instruction invalid.
fn vex_prefixes(code: Code, bitness: u32, values: &mut Values) -> Vec<u8> {
    use OpCodeOperandKind::{r32_vvvv, r64_vvvv, xmm_vvvv, ymm_vvvv};
    let info = code.op_code();
    let address_size = values.one_in(5).then_some(ADDRESS_SIZE);
    let segment = values.one_in(4).then(|| values.pick(&SEGMENT_OVERRIDES));
    let mut bytes: Vec<_> = [segment, address_size].into_iter().flatten().collect();
    values.rng.shuffle(&mut bytes);
    if values.one_in(100) {
        bytes.push(values.pick(&[
            LOCK,
            OPERAND_SIZE,
            REP,
            if bitness == 64 { REX } else { REPNE },
        ]));
    }
    // R, X, B and vvvv are inverted. Outside 64-bit mode, R and X tell VEX from LES and LDS.
    let rxb = values.rng.u8(..8) | if bitness == 64 { 0 } else { 0b110 };
    let named = [r32_vvvv, r64_vvvv, xmm_vvvv, ymm_vvvv];
    let vvvv = match info.op_kinds().iter().any(|kind| named.contains(kind)) {
        true => values.rng.u8(..16),
        false if values.one_in(100) => values.rng.u8(8..16),
        false => 0b1111,
    };
    // Editions of Intel's manual differ on whether W makes these two invalid in 32-bit code.
    let disputed = matches!(code.mnemonic(), Mnemonic::Vpextrd | Mnemonic::Vpinsrd);
    let ignores_w = info.is_wig() || info.is_wig32() && bitness != 64 && !disputed;
    let w = if ignores_w { values.rng.u8(..2) } else { info.w() as u8 };
    let l = if info.is_lig() { values.rng.u8(..2) } else { info.l() as u8 };
    let pp = match info.mandatory_prefix() {
        MandatoryPrefix::P66 => 1,
        MandatoryPrefix::PF3 => 2,
        MandatoryPrefix::PF2 => 3,
        _ => 0,
    };
    let map = match info.table() {
        OpCodeTableKind::T0F => 1,
        OpCodeTableKind::T0F38 => 2,
        _ => 3,
    };
    let last = vvvv << 3 | l << 2 | pp;
    if (map, w) == (1, 0) && values.one_in(3) {
        bytes.extend([VEX_2, rxb >> 2 << 7 | last]);
    } else {
        bytes.extend([VEX_3, rxb << 5 | map, w << 7 | last]);
    }
    bytes
}

/// Also pushes what is the ModRM byte, if the form has one.
fn push_opcode(bytes: &mut Vec<u8>, code: Code, values: &mut Values) {
    use OpCodeOperandKind::*;
    let info = code.op_code();
    bytes.extend_from_slice(match info.table() {
        _ if is_vex(code) => &[],
        OpCodeTableKind::T0F => &[0x0F],
        OpCodeTableKind::T0F38 => &[0x0F, 0x38],
        OpCodeTableKind::T0F3A => &[0x0F, 0x3A],
        _ => &[],
    });
    let in_opcode = [r8_opcode, r16_opcode, r32_opcode, r64_opcode, sti_opcode];
    let has_register = info.op_kinds().iter().any(|kind| in_opcode.contains(kind));
    let opcode = info.op_code() + if has_register { values.rng.u32(..8) } else { 0 };
    bytes.extend_from_slice(&opcode.to_be_bytes()[4 - info.op_code_len() as usize..]);

    let mode = values.pick(&[0, 0, 1, 2, 3, 3, 3]);
    let reg = if info.is_group() { info.group_index() as u8 } else { values.rng.u8(..8) };
    // A SIB byte, and the forms with no base, deserve more than their share.
    let rm = values.pick(&[0, 1, 2, 3, 4, 4, 4, 5, 5, 6, 7]);
    bytes.push(mode << 6 | reg << 3 | rm);
}
