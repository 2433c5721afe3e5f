//! Floating-point arithmetic, comparisons and conversions.
//!
//! The reciprocal estimates are correctly rounded, which is well within the manual's bound.
//! Horizontal sums and dot products are built from plain ones, lower lane first, which settles
//! the NaN that they pass on.

use std::arch::asm;

use iced_x86::Mnemonic;
use x86::mxcsr::{FLAGS, MASKS, PE, RC_SHIFT};

use super::mxcsr::Range::{Product, Safe, Sum};
use super::mxcsr::{DOUBLE, Operation, SINGLE, evaluate};
use super::operand::{self, Place};
use super::shuffle::blend;
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, Op};
use crate::status::Status;

/// An [`Operation`] from host instructions. The destination is in XMM0, the source is in XMM1,
/// and RAX is free.
macro_rules! operation {
    ($name:ident $(, $imm:literal)?) => {
        operation!(concat!(stringify!($name), " xmm0, xmm1" $(, ", ", $imm)?))
    };
    ($code:expr) => {
        |mut a: Vector, b: Vector, mxcsr: &mut u32| {
            // SAFETY: every x86-64-v2 host has the instructions, and an operation's MXCSR is valid
            // and masks every exception. The default modes, which Rust needs, are put back.
            unsafe {
                asm!(
                    "ldmxcsr [{mxcsr}]",
                    $code,
                    "stmxcsr [{mxcsr}]",
                    "test {modes:e}, {modes:e}",
                    "jz 2f",
                    "ldmxcsr [{default}]",
                    "2:",
                    modes = in(reg) *mxcsr & !(FLAGS | MASKS),
                    mxcsr = in(reg) mxcsr,
                    default = in(reg) &MASKS,
                    inout("xmm0") a.0,
                    in("xmm1") b.0,
                    out("rax") _,
                    options(nostack),
                );
            }
            a
        }
    };
}

macro_rules! handler {
    ($range:expr, $operation:expr) => {
        |core, op| {
            let operands = operand::read(core, op)?;
            let result = evaluate(core, operands, $range, $operation)?;
            operand::write(core, op, result)
        }
    };
}

macro_rules! plain {
    ($name:ident, ($range:expr)) => {
        handler!($range, operation!($name))
    };
}

/// The immediate chooses the predicate.
macro_rules! compare {
    ($name:ident, ($op:expr)) => {
        match $op.imm % 8 {
            0 => handler!(Safe, operation!($name, 0)),
            1 => handler!(Safe, operation!($name, 1)),
            2 => handler!(Safe, operation!($name, 2)),
            3 => handler!(Safe, operation!($name, 3)),
            4 => handler!(Safe, operation!($name, 4)),
            5 => handler!(Safe, operation!($name, 5)),
            6 => handler!(Safe, operation!($name, 6)),
            _ => handler!(Safe, operation!($name, 7)),
        }
    };
}

macro_rules! compare_to_flags {
    ($name:ident, ()) => {
        |core, op| {
            let compare =
                operation!(concat!(stringify!($name), " xmm0, xmm1; lahf; movd xmm0, eax"));
            let operands = operand::read(core, op)?;
            let flags = evaluate(core, operands, Safe, compare)?.words()[0];
            core.arch.status = Status(flags & (Status::ZF | Status::PF | Status::CF));
            Ok(())
        }
    };
}

macro_rules! from_integer {
    ($name:ident, ($op:expr)) => {
        match operand::places($op)[1] {
            Place::Gpr64 | Place::Memory64 => from_integer!($name, "rax"),
            _ => from_integer!($name, "eax"),
        }
    };
    ($name:ident, $rax:literal) => {
        handler!(Safe, operation!(concat!("movq rax, xmm1;", stringify!($name), " xmm0,", $rax)))
    };
}

macro_rules! to_integer {
    ($name:ident, ($op:expr)) => {
        match operand::places($op)[0] {
            Place::Gpr64 => to_integer!($name, " rax"),
            _ => to_integer!($name, " eax"),
        }
    };
    ($name:ident, $rax:literal) => {
        handler!(Safe, operation!(concat!(stringify!($name), $rax, ", xmm1; movq xmm0, rax")))
    };
}

/// These need SSE to be enabled even when they name no XMM register.
macro_rules! to_mmx {
    ($code:literal) => {
        |core, op| {
            let convert: Handler = handler!(Safe, operation!($code));
            operand::require_sse(core).and_then(|()| convert(core, op))
        }
    };
}

/// An immediate of 4 makes the host round as MXCSR says.
macro_rules! round {
    ($name:ident, ()) => {
        |core, op| round(core, op, operation!($name, 4))
    };
}

macro_rules! horizontal {
    ($name:ident, $format:expr, $lanes:ident) => {
        |core, op| {
            let (a, b) = operand::read(core, op)?;
            let pairs = pairs(a.$lanes(), b.$lanes());
            let result = evaluate(core, pairs, Sum($format), operation!($name))?;
            operand::write(core, op, result)
        }
    };
}

pub(super) fn decode(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    return_any!(mnemonic, plain(Sum(SINGLE)): Addps Addss Subps Subss Addsubps);
    return_any!(mnemonic, plain(Sum(DOUBLE)): Addpd Addsd Subpd Subsd Addsubpd);
    return_any!(mnemonic, plain(Product(SINGLE)): Mulps Mulss Divps Divss);
    return_any!(mnemonic, plain(Product(DOUBLE)): Mulpd Mulsd Divpd Divsd Cvtpd2ps Cvtsd2ss);
    return_any!(mnemonic, plain(Safe):
        Sqrtps Sqrtss Sqrtpd Sqrtsd Minps Minss Minpd Minsd Maxps Maxss Maxpd Maxsd
        Cvtps2pd Cvtss2sd Cvtdq2ps Cvtdq2pd Cvtps2dq Cvtpd2dq Cvttps2dq Cvttpd2dq
    );
    return_any!(mnemonic, compare(op): Cmpps Cmpss Cmppd Cmpsd);
    return_any!(mnemonic, compare_to_flags(): Comiss Comisd Ucomiss Ucomisd);
    return_any!(mnemonic, from_integer(op): Cvtsi2ss Cvtsi2sd);
    return_any!(mnemonic, to_integer(op): Cvtss2si Cvtsd2si Cvttss2si Cvttsd2si);
    return_any!(mnemonic, round(): Roundps Roundss Roundpd Roundsd);
    Some(match mnemonic {
        Cvtpi2ps => handler!(Safe, |a, b, mxcsr: &mut u32| {
            host!(movsd, a, operation!(cvtdq2ps)(a, b, mxcsr))
        }),
        Cvtpi2pd => handler!(Safe, operation!(cvtdq2pd)),
        Cvtps2pi => to_mmx!("movq xmm0, xmm1; cvtps2dq xmm0, xmm0"),
        Cvttps2pi => to_mmx!("movq xmm0, xmm1; cvttps2dq xmm0, xmm0"),
        Cvtpd2pi => to_mmx!("cvtpd2dq xmm0, xmm1"),
        Cvttpd2pi => to_mmx!("cvttpd2dq xmm0, xmm1"),
        Haddps => horizontal!(addps, SINGLE, dwords),
        Haddpd => horizontal!(addpd, DOUBLE, qwords),
        Hsubps => horizontal!(subps, SINGLE, dwords),
        Hsubpd => horizontal!(subpd, DOUBLE, qwords),
        Dpps => dpps,
        Dppd => dppd,
        Rcpps => compute!(|_, b| b.dwords().map(reciprocal)),
        Rcpss => compute!(|a, b| blend(a.dwords(), [reciprocal(b.dwords()[0]); 4], 1)),
        Rsqrtps => compute!(|_, b| b.dwords().map(reciprocal_root)),
        Rsqrtss => compute!(|a, b| blend(a.dwords(), [reciprocal_root(b.dwords()[0]); 4], 1)),
        _ => return None,
    })
}

fn round(core: &mut Core, op: &Op, operation: impl Operation) -> Result {
    const MODE: u32 = 3;
    const MODE_FROM_MXCSR: u32 = 1 << 2;
    const NEVER_INEXACT: u32 = 1 << 3;
    let imm = op.imm as u32;
    let operands = operand::read(core, op)?;
    let result = evaluate(core, operands, Safe, |a, b, mxcsr: &mut u32| {
        let mut own = *mxcsr;
        if imm & MODE_FROM_MXCSR == 0 {
            own = own & !(MODE << RC_SHIFT) | (imm & MODE) << RC_SHIFT;
        }
        let result = operation(a, b, &mut own);
        *mxcsr |= own & if imm & NEVER_INEXACT == 0 { FLAGS } else { FLAGS & !PE };
        result
    })?;
    operand::write(core, op, result)
}

/// The even lanes of `a` and then `b`, and their odd lanes.
fn pairs<T: Copy, const N: usize>(a: [T; N], b: [T; N]) -> (Vector, Vector)
where
    Vector: From<[T; N]>,
{
    let both = [a, b];
    let every_other = |first| std::array::from_fn(|i| both.as_flattened()[2 * i + first]).into();
    (every_other(0), every_other(1))
}

fn dpps(core: &mut Core, op: &Op) -> Result {
    let (a, b) = operand::read(core, op)?;
    let imm = usize::from(op.imm as u8);
    let chosen = |vector: Vector| blend([0; 4], vector.dwords(), imm >> 4).into();
    let mut sum = evaluate(core, (chosen(a), chosen(b)), Product(SINGLE), operation!(mulps))?;
    for _ in 0..2 {
        sum = evaluate(core, pairs(sum.dwords(), sum.dwords()), Sum(SINGLE), operation!(addps))?;
    }
    operand::write(core, op, blend([0; 4], sum.dwords(), imm).into())
}

fn dppd(core: &mut Core, op: &Op) -> Result {
    let (a, b) = operand::read(core, op)?;
    let imm = usize::from(op.imm as u8);
    let chosen = |vector: Vector| blend([0; 2], vector.qwords(), imm >> 4).into();
    let terms = evaluate(core, (chosen(a), chosen(b)), Product(DOUBLE), operation!(mulpd))?;
    let terms = pairs(terms.qwords(), terms.qwords());
    let sum = evaluate(core, terms, Sum(DOUBLE), operation!(addpd))?;
    operand::write(core, op, blend([0; 2], sum.qwords(), imm).into())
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
