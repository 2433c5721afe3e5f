//! MXCSR, and floating-point exceptions.
//!
//! The host computes with the guest's rounding and denormal modes but with every exception masked,
//! so it never traps. What an unmasked exception would have done is worked out from the flags.

use x86::Cr4;
use x86::mxcsr::*;

use super::operand::require_sse;
use super::vector::Vector;
use crate::core::Core;
use crate::fault::{Fault, GP, Result, require};
use crate::op::Op;

/// The exceptions that are found in the operands, before anything is computed.
const PRE_COMPUTATION: u32 = IE | DE | ZE;

pub(super) fn ldmxcsr(core: &mut Core, op: &Op) -> Result {
    require_sse(core)?;
    let value = core.load::<u32>(op)?;
    require(value & !WRITABLE == 0, GP)?;
    core.arch.fpu.mxcsr = value;
    Ok(())
}

pub(super) fn stmxcsr(core: &mut Core, op: &Op) -> Result {
    require_sse(core)?;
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
}

/// Computes under an MXCSR value in which every exception is masked, and adds the flags raised.
pub(super) trait Operation: Fn(Vector, Vector, &mut u32) -> Vector {}
impl<T: Fn(Vector, Vector, &mut u32) -> Vector> Operation for T {}

/// Runs `operation` under the guest's MXCSR, and records or raises its exceptions.
#[inline(always)]
pub(super) fn evaluate(
    core: &mut Core,
    (a, b): (Vector, Vector),
    range: Range,
    operation: impl Operation,
) -> Result<Vector> {
    if core.arch.fpu.mxcsr & MASKS != MASKS {
        raise_unmasked(core, (a, b), range, &operation)?;
    }
    // The embedder can put anything in the state, and a reserved bit would fault on the host.
    let mut mxcsr = core.arch.fpu.mxcsr & WRITABLE | MASKS;
    let result = operation(a, b, &mut mxcsr);
    core.arch.fpu.mxcsr |= mxcsr & FLAGS;
    Ok(result)
}

#[cold]
fn raise_unmasked(
    core: &mut Core,
    (a, b): (Vector, Vector),
    range: Range,
    operation: &dyn Operation,
) -> Result {
    let unmasked = !core.arch.fpu.mxcsr >> MASKS_SHIFT & FLAGS;
    // An unmasked underflow needs only a tiny result, exact or not. So does flushing to zero.
    let flush = if unmasked & UE == 0 { 0 } else { FTZ };
    let mode = core.arch.fpu.mxcsr & WRITABLE & !FLAGS | MASKS | flush;
    let flags_of = |a, b| {
        let mut mxcsr = mode;
        operation(a, b, &mut mxcsr);
        mxcsr & FLAGS
    };
    let mut flags = flags_of(a, b);
    if flags & unmasked == 0 {
        return Ok(());
    }
    if flags & unmasked & PRE_COMPUTATION != 0 {
        flags &= PRE_COMPUTATION;
    } else if let Range::Sum(format) | Range::Product(format) = range {
        // A lane that traps out of range is inexact only if it would be with unbounded exponents.
        flags &= !PE;
        for lane in 0..u128::BITS / format.bits {
            let operands = [a, b].map(|vector| format.lane(vector, lane));
            let in_lane = |[x, y]: [u64; 2]| flags_of(format.alone(x, lane), format.alone(y, lane));
            let raised = in_lane(operands);
            flags |= PE
                & match (range, raised & unmasked & (OE | UE)) {
                    (_, 0) => raised,
                    (Range::Sum(_), UE) => 0,
                    (Range::Sum(_), _) => in_lane(operands.map(|x| format.halved(x))),
                    _ => in_lane(operands.map(|x| format.significand(x))),
                };
        }
    }
    core.arch.fpu.mxcsr |= flags;
    Err(if !core.arch.sys.cr4.has(Cr4::OSXMMEXCPT) { Fault::InvalidOpcode } else { Fault::Simd })
}
