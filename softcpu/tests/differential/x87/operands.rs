//! x87 state and memory operands that favour the edges.

use iced_x86::{MemorySize, Mnemonic as M};
use x86::Fpu;

use super::*;
use crate::case::Case;
use crate::values::Values;

/// Fills in `case.context.fpu`, and the memory at `case.operand`.
pub fn prepare(case: &mut Case, values: &mut Values) {
    let mut fpu = Fpu { ymm: case.context.fpu.ymm, ..state(values) };
    let top = physical(&fpu, 0);
    if case.instruction.fpu_stack_increment_info().increment() < 0 && !values.one_in(8) {
        fpu.tags &= !(1 << physical(&fpu, 7));
    }
    match case.instruction.mnemonic() {
        M::F2xm1 | M::Fyl2xp1 if !values.one_in(4) => {
            let exponent = BIAS - 1 - (values.rng.i32(0..80) >> values.rng.u32(..7));
            fpu.registers[top] = with_exponent(fpu.registers[top], exponent);
        }
        M::Fscale if values.one_in(2) => {
            // To where the normal range, the denormals and the unmasked responses end.
            let edge = values.pick(&[0, -63, -0x6000, MAX_EXPONENT, MAX_EXPONENT + 0x6000]);
            let power = edge - exponent(fpu.registers[top]) + values.rng.i32(-2..=2);
            fpu.registers[physical(&fpu, 1)] = whole(power.into());
        }
        M::Fprem | M::Fprem1 if values.one_in(2) => {
            let (far, near) = (values.rng.i32(0..70), values.rng.i32(-2..=2));
            let exponent = exponent(fpu.registers[physical(&fpu, 1)]) + values.pick(&[far, near]);
            fpu.registers[top] = with_exponent(fpu.registers[top], exponent);
        }
        M::Fbstp if values.one_in(4) => {
            fpu.registers[top] = whole(10_i64.pow(18)) - values.rng.u128(..32);
        }
        _ => {}
    }
    case.context.fpu = fpu;
    if let Some(linear) = case.operand {
        case.data.write(linear, &memory(case.instruction.memory_size(), values));
    }
}

/// A state that a processor can be in.
fn state(values: &mut Values) -> Fpu {
    let mut random = || values.rng.u16(..);
    let (control, some, others, status) = (random(), random(), random(), random());
    let masks = values.pick(&[EXCEPTIONS, EXCEPTIONS, some, some | others]);
    // The precision control's second value is reserved.
    let precision = values.pick(&[0, 2, 3, 3]) << 8;
    let control = control & 0x1C00 | precision | 0x40 | masks & EXCEPTIONS;
    let raised = if values.one_in(24) { EXCEPTIONS | SF } else { values.pick(&[0, 0, masks]) };
    let mut status = status & !(ES | BUSY) & (raised | !(EXCEPTIONS | SF));
    if status & EXCEPTIONS & !control != 0 {
        status |= ES | BUSY;
    }
    Fpu {
        ymm: [0; 16].map(|_| [values.rng.u128(..), 0]),
        registers: [0; 8].map(|_| extended(values)),
        control,
        status,
        tags: if values.one_in(6) { values.rng.u8(..) } else { u8::MAX },
        last_opcode: values.rng.u16(..0x800),
        last_ip: values.rng.u64(..1 << 47),
        last_dp: values.rng.u64(..1 << 47),
        mxcsr: values.rng.u32(..0x1_0000),
    }
}

fn whole(value: i64) -> u128 {
    let Some(top) = value.unsigned_abs().checked_ilog2() else { return 0 };
    let magnitude =
        with_exponent(u128::from(value.unsigned_abs()) << (63 - top), BIAS + top as i32);
    if value < 0 { magnitude | SIGN } else { magnitude }
}

/// With the integer bit that the exponent calls for.
fn with_exponent(value: u128, exponent: i32) -> u128 {
    let exponent = exponent.clamp(0, MAX_EXPONENT) as u128;
    value & (SIGN | (INTEGER_BIT - 1))
        | exponent << 64
        | if exponent == 0 { 0 } else { INTEGER_BIT }
}

fn extended(values: &mut Values) -> u128 {
    const PI: u64 = 0xC90F_DAA2_2168_C235;
    let mut source = values.source();
    let near = source.rng.i32(-2..=2);
    let exponent = match source.rng.u32(..20) {
        0..3 => 0,
        3 | 4 => MAX_EXPONENT,
        5 => near.abs(),
        6 => MAX_EXPONENT - 1 - near.abs(),
        // Where products leave the range, integers end, and singles and doubles end.
        7 => BIAS + source.pick(&[-BIAS / 2, BIAS / 2]) + near,
        8 | 9 => BIAS + source.pick(&[15, 31, 59, 63]) + near,
        10 | 11 => BIAS + source.pick(&[-1074, -1022, -149, -126, 127, 1023]) + near,
        12 => source.rng.i32(0..=MAX_EXPONENT),
        13..16 => BIAS + source.rng.i32(-66..=66),
        _ => BIAS + near,
    };
    let shift = source.rng.u32(..64);
    let shift = source.pick(&[shift, shift, 10, 39]);
    let fraction = match source.rng.u32(..12) {
        0..4 => 0,
        4 => u64::MAX << source.pick(&[0, shift]),
        5 => 1 << shift,
        6 | 7 => source.rng.u64(..) << shift,
        8 => PI.wrapping_add_signed(near.into()),
        _ => source.rng.u64(..),
    };
    let sign = if values.rng.bool() { SIGN } else { 0 };
    // The wrong integer bit makes a pseudo-denormal or an unsupported encoding.
    let wrong = values.one_in(if exponent == 0 { 6 } else { 32 });
    with_exponent(sign | u128::from(fraction), exponent) ^ if wrong { INTEGER_BIT } else { 0 }
}

fn memory(size: MemorySize, values: &mut Values) -> Vec<u8> {
    let mut bytes = match size {
        MemorySize::Float32 => values.float(8, 23).to_le_bytes().to_vec(),
        MemorySize::Float64 => values.float(11, 52).to_le_bytes().to_vec(),
        MemorySize::Float80 => extended(values).to_le_bytes().to_vec(),
        MemorySize::Bcd => {
            let digits = 0..values.rng.u32(..=18);
            let packed: u128 = digits.map(|i| values.rng.u128(..10) << (4 * i)).sum();
            (packed | values.rng.u128(..0x100) << 72).to_le_bytes().to_vec()
        }
        MemorySize::Fxsave_512Byte | MemorySize::Fxsave64_512Byte => {
            let mut fpu = state(values);
            (fpu.control, fpu.status) = (values.rng.u16(..), values.rng.u16(..));
            // Bit 17 is AMD's misaligned SSE mode.
            fpu.mxcsr |= values.pick(&[0, 0, 0, 0, 0, 0, 1 << 16, 1 << 31]);
            fpu.to_fxsave().to_vec()
        }
        MemorySize::Int16 | MemorySize::Int32 | MemorySize::Int64 => {
            values.integer().to_le_bytes().to_vec()
        }
        _ => (0..size.size()).map(|_| values.rng.u8(..)).collect(),
    };
    bytes.truncate(size.size());
    bytes
}
