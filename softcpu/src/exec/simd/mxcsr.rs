//! MXCSR, and floating-point exceptions.
//!
//! The host computes with the guest's rounding and denormal modes but with every exception masked,
//! so it never traps. What an unmasked exception would have done is worked out from the flags.

use iced_x86::{Instruction, Mnemonic};
use x86::Cr4;
use x86::mxcsr::*;

use super::operand::{Inputs, require_xmm};
use super::vector::Vector;
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::{Handler, Op};

/// The exceptions that are found in the operands, before anything is computed.
const PRE_COMPUTATION: u32 = IE | DE | ZE;

pub(super) fn decode(instruction: &Instruction) -> Handler {
    match instruction.mnemonic() {
        Mnemonic::Ldmxcsr => ldmxcsr::<false>,
        Mnemonic::Vldmxcsr => ldmxcsr::<true>,
        Mnemonic::Stmxcsr => stmxcsr::<false>,
        _ => stmxcsr::<true>,
    }
}

fn ldmxcsr<const VEX: bool>(core: &mut Core, op: &Op) -> Result {
    require_xmm(core, VEX)?;
    let value = core.load::<u32>(op)?;
    require(value & !WRITABLE == 0, GP)?;
    core.arch.fpu.mxcsr = value;
    Ok(())
}

fn stmxcsr<const VEX: bool>(core: &mut Core, op: &Op) -> Result {
    require_xmm(core, VEX)?;
    core.store(op, core.arch.fpu.mxcsr)
}

/// How an operation can leave the range of its format.
#[derive(Clone, Copy)]
pub(super) enum Range {
    /// It neither overflows nor underflows.
    Safe,
    Sum(Format),
    /// Also a quotient or a narrowing: its exactness does not depend on the exponents.
    Product(Format),
    Fused(Format, Addend),
    /// A narrowing to half precision, which never flushes to zero.
    Half,
}

impl Range {
    /// That of the operands, if it matters.
    fn format(self) -> Option<Format> {
        match self {
            Self::Safe => None,
            Self::Sum(format) | Self::Product(format) | Self::Fused(format, _) => Some(format),
            Self::Half => Some(SINGLE),
        }
    }
}

/// Which of its [`Inputs`] a fused operation adds to the product of the others.
#[derive(Clone, Copy)]
pub(super) enum Addend {
    A,
    B,
    C,
}

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub(super) struct Format {
    bits: u32,
    fraction_bits: u32,
}

pub(super) const SINGLE: Format = Format { bits: u32::BITS, fraction_bits: 23 };
pub(super) const DOUBLE: Format = Format { bits: u64::BITS, fraction_bits: 52 };

impl Format {
    fn sign(self) -> u64 {
        1 << (self.bits - 1)
    }

    /// The smallest normal number, which is also the lowest bit of the exponent.
    fn least_normal(self) -> u64 {
        1 << self.fraction_bits
    }

    fn one(self) -> u64 {
        self.sign() / 2 - self.least_normal()
    }

    fn lane(self, vector: Vector, lane: u32) -> u64 {
        (vector.bits() >> (lane * self.bits)) as u64 & u64::MAX >> (u64::BITS - self.bits)
    }

    /// `value` in one lane, and 1.0, which raises nothing, in the others.
    fn alone(self, value: u64, lane: u32) -> Vector {
        let place = |i| u128::from(if i == lane { value } else { self.one() }) << (i * self.bits);
        (0..u128::BITS / self.bits).map(place).sum::<u128>().into()
    }

    /// The significand of a finite, non-zero `value`, as a number from 1 to 2.
    fn significand(self, value: u64) -> u64 {
        let magnitude = value & !self.sign();
        let shift = self.fraction_bits.saturating_sub(magnitude.max(1).ilog2());
        self.one() | magnitude << shift & (self.least_normal() - 1)
    }

    /// Half of `value`, unless it is too small for that to matter beside an overflow.
    fn halved(self, value: u64) -> u64 {
        if value & !self.sign() < self.one() { value } else { value - self.least_normal() }
    }

    /// The unbiased exponent of a finite `value`, unless it is zero.
    fn exponent(self, value: u64) -> Option<i64> {
        let magnitude = value & !self.sign();
        let shift = self.fraction_bits.saturating_sub(magnitude.checked_ilog2()?);
        let [biased, bias] = [magnitude, self.one()].map(|x| (x >> self.fraction_bits) as i64);
        Some(biased.max(1) - bias - i64::from(shift))
    }

    fn with_exponent(self, value: u64, exponent: i64) -> u64 {
        let magnitude = self.significand(value).wrapping_add_signed(exponent << self.fraction_bits);
        value & self.sign() | magnitude
    }

    /// Operands near 1 whose fused result is exact just when that of `operands` would be with
    /// unbounded exponents.
    fn rescaled(
        self,
        mut operands: [u64; 3],
        addend: Addend,
        denormals_are_zero: bool,
    ) -> [u64; 3] {
        operands.swap(addend as usize, 2);
        let [x, y, z] = operands;
        let (Some(x_exponent), Some(y_exponent)) = (self.exponent(x), self.exponent(y)) else {
            return [0; 3];
        };
        // Terms that are further apart than this share no bit.
        let apart = 2 * i64::from(self.fraction_bits) + 8;
        let z = match self.exponent(z) {
            Some(_) if denormals_are_zero && z & !self.sign() < self.least_normal() => 0,
            Some(own) => {
                self.with_exponent(z, (own - x_exponent - y_exponent).clamp(-apart, apart))
            }
            None => 0,
        };
        operands = [self.with_exponent(x, 0), self.with_exponent(y, 0), z];
        operands.swap(addend as usize, 2);
        operands
    }
}

/// Computes under an MXCSR value in which every exception is masked, and adds the flags raised.
pub(super) trait Operation: Fn(Inputs, &mut u32) -> Vector {}
impl<T: Fn(Inputs, &mut u32) -> Vector> Operation for T {}

/// Runs `operation` on each half under the guest's MXCSR, and records or raises the exceptions of
/// all halves together.
#[inline(always)]
pub(super) fn evaluate<const HALVES: usize>(
    core: &mut Core,
    halves: [Inputs; HALVES],
    range: Range,
    operation: impl Operation,
) -> Result<[Vector; HALVES]> {
    if core.arch.fpu.mxcsr & MASKS != MASKS {
        // A copy, so that the usual path need not keep the inputs in memory.
        raise_unmasked(core, &{ halves }, range, &operation)?;
    }
    // The embedder can put anything in the state, and a reserved bit would fault on the host.
    let mut mxcsr = core.arch.fpu.mxcsr & WRITABLE | MASKS;
    let results = halves.map(|inputs| operation(inputs, &mut mxcsr));
    core.arch.fpu.mxcsr |= mxcsr & FLAGS;
    Ok(results)
}

#[cold]
fn raise_unmasked(
    core: &mut Core,
    halves: &[Inputs],
    range: Range,
    operation: &dyn Operation,
) -> Result {
    let unmasked = !core.arch.fpu.mxcsr >> MASKS_SHIFT & FLAGS;
    // An unmasked underflow needs only a tiny result, exact or not. So does flushing to zero.
    let flush = if unmasked & UE == 0 { 0 } else { FTZ };
    let mode = core.arch.fpu.mxcsr & WRITABLE & !FLAGS | MASKS | flush;
    let flags_of = |inputs| {
        let mut mxcsr = mode;
        let result = operation(inputs, &mut mxcsr);
        let tiny = matches!(range, Range::Half) && result.words().into_iter().any(is_denormal_half);
        mxcsr & FLAGS | if tiny { unmasked & UE } else { 0 }
    };
    let mut flags = halves.iter().fold(0, |flags, &inputs| flags | flags_of(inputs));
    if flags & unmasked == 0 {
        return Ok(());
    }
    if flags & unmasked & PRE_COMPUTATION != 0 {
        flags &= PRE_COMPUTATION;
    } else if let Some(format) = range.format() {
        // A lane that traps out of range is inexact only if it would be with unbounded exponents.
        flags &= !PE;
        for &Inputs { a, b, c, imm } in halves {
            for lane in 0..u128::BITS / format.bits {
                let in_lane = |operands: [u64; 3]| {
                    let [a, b, c] = operands.map(|operand| format.alone(operand, lane));
                    flags_of(Inputs { a, b, c, imm })
                };
                let operands = [a, b, c].map(|vector| format.lane(vector, lane));
                let raised = in_lane(operands);
                let unbounded = match (range, raised & unmasked & (OE | UE)) {
                    (_, 0) => raised,
                    // SDM 2, VCVTPS2PH: a denormal source is always inexact.
                    (Range::Half, _) if raised & DE != 0 => raised,
                    (Range::Sum(_), UE) => 0,
                    (Range::Sum(_), _) => in_lane(operands.map(|x| format.halved(x))),
                    (Range::Fused(_, addend), _) => {
                        in_lane(format.rescaled(operands, addend, mode & DAZ != 0))
                    }
                    _ => in_lane(operands.map(|x| format.significand(x))),
                };
                flags |= unbounded & PE;
            }
        }
    }
    core.arch.fpu.mxcsr |= flags;
    Err(if !core.arch.sys.cr4.has(Cr4::OSXMMEXCPT) { Fault::InvalidOpcode } else { Fault::Simd })
}

fn is_denormal_half(bits: u16) -> bool {
    const LEAST_NORMAL: u16 = 1 << 10;
    (1..LEAST_NORMAL).contains(&(bits & !(1 << 15)))
}
