//! Floating-point arithmetic, comparisons and conversions.
//!
//! The reciprocal estimates are correctly rounded, which is well within the manual's bound.
//! Horizontal sums and dot products are built from plain ones, lower lane first, which settles
//! the NaN that they pass on.

use iced_x86::Mnemonic;
use x86::mxcsr::{FLAGS, PE, RC, RC_SHIFT};

use super::form::{Form, Place, places};
use super::mxcsr::Range::{Half, Product, Safe, Sum};
use super::mxcsr::{DOUBLE, Operation, SINGLE, evaluate};
use super::operand::{self, Inputs};
use super::shuffle::blend;
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, Op};
use crate::status::Status;

/// In the immediate of a rounding.
const MODE: usize = 3;
const MODE_FROM_MXCSR: usize = 1 << 2;
const NEVER_INEXACT: usize = 1 << 3;

macro_rules! plain {
    ($name:ident, ($range:expr)) => {
        evaluate!($range, operation!($name))
    };
}

/// The immediate chooses the predicate. Only VEX forms have more than eight.
macro_rules! compare {
    ($name:ident, ()) => {
        |core, op| {
            let mut halves = operand::read::<HALVES>(core, op)?;
            let predicates = if Form::of(op).vex { 32 } else { 8 };
            halves.iter_mut().for_each(|half| half.imm %= predicates);
            let results = evaluate(core, halves, Safe, compare!($name:
                0 1 2 3 4 5 6 7,
                8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
            ))?;
            operand::write(core, op, results)
        }
    };
    ($name:ident: $($sse:literal)*, $($vex:literal)*) => {
        |inputs: Inputs, mxcsr: &mut u32| match inputs.imm {
            $($sse => operation!($name, $sse)(inputs, mxcsr),)*
            $($vex => {
                let compare = operation!(concat!("v", stringify!($name), " xmm0, xmm0, xmm1,", $vex));
                compare(inputs, mxcsr)
            })*
            _ => unreachable!("there are 32 predicates"),
        }
    };
}

macro_rules! compare_to_flags {
    ($name:ident, ()) => {
        |core, op| {
            let compare =
                operation!(concat!(stringify!($name), " xmm0, xmm1; lahf; movd xmm0, eax"));
            let inputs = operand::read(core, op)?;
            let [flags] = evaluate(core, inputs, Safe, compare)?;
            core.arch.status = Status(flags.words()[0] & (Status::ZF | Status::PF | Status::CF));
            Ok(())
        }
    };
}

macro_rules! from_integer {
    ($name:ident, ($op:expr)) => {
        match places($op)[1] {
            Place::Gpr64 | Place::Memory64 => from_integer!($name, "rax"),
            _ => from_integer!($name, "eax"),
        }
    };
    ($name:ident, $rax:literal) => {
        evaluate!(Safe, operation!(concat!("movq rax, xmm1;", stringify!($name), " xmm0,", $rax)))
    };
}

macro_rules! to_integer {
    ($name:ident, ($op:expr)) => {
        match places($op)[0] {
            Place::Gpr64 => to_integer!($name, " rax"),
            _ => to_integer!($name, " eax"),
        }
    };
    ($name:ident, $rax:literal) => {
        evaluate!(Safe, operation!(concat!(stringify!($name), $rax, ", xmm1; movq xmm0, rax")))
    };
}

/// These need SSE to be enabled even when they name no XMM register.
macro_rules! to_mmx {
    ($code:literal) => {
        |core, op| {
            let convert: Handler = evaluate!(Safe, operation!($code));
            operand::require_sse(core).and_then(|()| convert(core, op))
        }
    };
}

/// An immediate of 4 makes the host round as MXCSR says.
macro_rules! round {
    ($name:ident, ()) => {
        evaluate!(Safe, rounded(operation!($name, 4)))
    };
}

macro_rules! horizontal {
    ($name:ident, $format:expr, $lanes:ident) => {
        handler!(|core, halves| {
            let pairs = halves.map(|half| pairs(half, half.a.$lanes(), half.b.$lanes()));
            evaluate(core, pairs, Sum($format), operation!($name))?
        })
    };
}

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    return_any!(mnemonic, plain(Sum(SINGLE)): Addps Subps Addsubps);
    return_any!(mnemonic, plain(Sum(DOUBLE)): Addpd Subpd Addsubpd);
    return_any!(mnemonic, plain(Product(SINGLE)): Mulps Divps);
    return_any!(mnemonic, plain(Product(DOUBLE)): Mulpd Divpd Cvtpd2ps);
    return_any!(mnemonic, plain(Safe):
        Sqrtps Sqrtpd Minps Minpd Maxps Maxpd
        Cvtps2pd Cvtdq2ps Cvtdq2pd Cvtps2dq Cvtpd2dq Cvttps2dq Cvttpd2dq Vcvtph2ps
    );
    return_any!(mnemonic, compare(): Cmpps Cmppd);
    return_any!(mnemonic, round(): Roundps Roundpd);
    Some(match mnemonic {
        Haddps => horizontal!(addps, SINGLE, dwords),
        Haddpd => horizontal!(addpd, DOUBLE, qwords),
        Hsubps => horizontal!(subps, SINGLE, dwords),
        Hsubpd => horizontal!(subpd, DOUBLE, qwords),
        Dpps => handler!(|core, halves| dpps(core, halves)?),
        Rcpps => compute!(|_, b| b.dwords().map(reciprocal)),
        Rsqrtps => compute!(|_, b| b.dwords().map(reciprocal_root)),
        Vcvtps2ph => vcvtps2ph::<HALVES>,
        _ => return None,
    })
}

/// Those that have no 256-bit form.
pub(super) fn decode_narrow(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    const HALVES: usize = 1;
    return_any!(mnemonic, plain(Sum(SINGLE)): Addss Subss);
    return_any!(mnemonic, plain(Sum(DOUBLE)): Addsd Subsd);
    return_any!(mnemonic, plain(Product(SINGLE)): Mulss Divss);
    return_any!(mnemonic, plain(Product(DOUBLE)): Mulsd Divsd Cvtsd2ss);
    return_any!(mnemonic, plain(Safe): Sqrtss Sqrtsd Minss Minsd Maxss Maxsd Cvtss2sd);
    return_any!(mnemonic, compare(): Cmpss Cmpsd);
    return_any!(mnemonic, compare_to_flags(): Comiss Comisd Ucomiss Ucomisd);
    return_any!(mnemonic, from_integer(op): Cvtsi2ss Cvtsi2sd);
    return_any!(mnemonic, to_integer(op): Cvtss2si Cvtsd2si Cvttss2si Cvttsd2si);
    return_any!(mnemonic, round(): Roundss Roundsd);
    Some(match mnemonic {
        Cvtpi2ps => evaluate!(Safe, |inputs: Inputs, mxcsr: &mut u32| {
            host!(movsd, inputs.a, operation!(cvtdq2ps)(inputs, mxcsr))
        }),
        Cvtpi2pd => evaluate!(Safe, operation!(cvtdq2pd)),
        Cvtps2pi => to_mmx!("movq xmm0, xmm1; cvtps2dq xmm0, xmm0"),
        Cvttps2pi => to_mmx!("movq xmm0, xmm1; cvttps2dq xmm0, xmm0"),
        Cvtpd2pi => to_mmx!("cvtpd2dq xmm0, xmm1"),
        Cvttpd2pi => to_mmx!("cvttpd2dq xmm0, xmm1"),
        Dppd => handler!(|core, [inputs]| [dppd(core, inputs)?]),
        Rcpss => compute!(|a, b| blend(a.dwords(), [reciprocal(b.dwords()[0]); 4], 1)),
        Rsqrtss => compute!(|a, b| blend(a.dwords(), [reciprocal_root(b.dwords()[0]); 4], 1)),
        _ => return None,
    })
}

/// `operation`, under the control of the immediate.
fn rounded(operation: impl Operation) -> impl Operation {
    move |inputs: Inputs, mxcsr: &mut u32| {
        let mut own = *mxcsr;
        if inputs.imm & MODE_FROM_MXCSR == 0 {
            own = own & !RC | ((inputs.imm & MODE) as u32) << RC_SHIFT;
        }
        let result = operation(inputs, &mut own);
        *mxcsr |= own & if inputs.imm & NEVER_INEXACT == 0 { FLAGS } else { FLAGS & !PE };
        result
    }
}

fn vcvtps2ph<const HALVES: usize>(core: &mut Core, op: &Op) -> Result {
    let mut halves = operand::read::<HALVES>(core, op)?;
    halves.iter_mut().for_each(|half| half.imm &= !NEVER_INEXACT);
    let before = core.arch.fpu.mxcsr;
    let results = evaluate(core, halves, Half, rounded(operation!(vcvtps2ph, 4)))?;
    // No other operation stores its result, and so can fault after it has raised flags.
    operand::write(core, op, results).inspect_err(|_| core.arch.fpu.mxcsr = before)
}

/// `inputs` with the even lanes of `a` and then `b` for its first source, and their odd lanes for
/// its second.
fn pairs<T: Copy, const N: usize>(inputs: Inputs, a: [T; N], b: [T; N]) -> Inputs
where
    Vector: From<[T; N]>,
{
    let both = [a, b];
    let every_other = |first| std::array::from_fn(|i| both.as_flattened()[2 * i + first]).into();
    Inputs { a: every_other(0), b: every_other(1), ..inputs }
}

fn dpps<const HALVES: usize>(
    core: &mut Core,
    halves: [Inputs; HALVES],
) -> Result<[Vector; HALVES]> {
    let imm = halves[0].imm;
    let chosen = |vector: Vector| blend([0; 4], vector.dwords(), imm >> 4).into();
    let factors = halves.map(|half| Inputs { a: chosen(half.a), b: chosen(half.b), ..half });
    let mut sums = evaluate(core, factors, Product(SINGLE), operation!(mulps))?;
    for _ in 0..2 {
        let terms = sums.map(|sum| pairs(halves[0], sum.dwords(), sum.dwords()));
        sums = evaluate(core, terms, Sum(SINGLE), operation!(addps))?;
    }
    Ok(sums.map(|sum| blend([0; 4], sum.dwords(), imm).into()))
}

fn dppd(core: &mut Core, inputs: Inputs) -> Result<Vector> {
    let chosen = |vector: Vector| blend([0; 2], vector.qwords(), inputs.imm >> 4).into();
    let factors = Inputs { a: chosen(inputs.a), b: chosen(inputs.b), ..inputs };
    let [products] = evaluate(core, [factors], Product(DOUBLE), operation!(mulpd))?;
    let terms = pairs(inputs, products.qwords(), products.qwords());
    let [sum] = evaluate(core, [terms], Sum(DOUBLE), operation!(addpd))?;
    Ok(blend([0; 2], sum.qwords(), inputs.imm).into())
}

/// An estimate ignores MXCSR, raises nothing, and takes and gives zero for a denormal.
fn estimate(bits: u32, function: fn(f64) -> f64) -> u32 {
    const QUIET: u32 = 1 << 22;
    const INDEFINITE: u32 = 0xFFC0_0000;
    let flushed = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    let x = flushed(f32::from_bits(bits));
    match flushed(function(x.into()) as f32) {
        _ if x.is_nan() => bits | QUIET,
        result if result.is_nan() => INDEFINITE,
        result => result.to_bits(),
    }
}

fn reciprocal(bits: u32) -> u32 {
    estimate(bits, f64::recip)
}

fn reciprocal_root(bits: u32) -> u32 {
    estimate(bits, |x| x.sqrt().recip())
}
