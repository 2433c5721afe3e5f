//! MMX, SSE to 4.2, AVX, AVX2, FMA, F16C, AES, PCLMULQDQ and SHA: every instruction that touches
//! an MMX, XMM or YMM register, or MXCSR.
//!
//! An operation is defined once, on 128 bits, under its SSE mnemonic. A 256-bit form applies it to
//! each half, so the families' `decode` functions take the number of `HALVES`.
//!
//! Where the manual fixes a result, the host's own instruction computes it. What vendors choose
//! for themselves is computed here, so that every host gives the same bits. Non-temporal hints
//! are ignored.

/// A handler whose results are a function of the core and the inputs of all halves.
macro_rules! handler {
    (|$core:pat_param, $halves:pat_param| $results:expr) => {
        |core, op| {
            let $halves = super::operand::read::<HALVES>(core, op)?;
            let results = {
                let $core = &mut *core;
                $results
            };
            super::operand::write(core, op, results)
        }
    };
}

/// A handler that gives each half a function of its own [`Inputs`](operand::Inputs).
macro_rules! compute {
    (|$a:pat_param, $b:pat_param| $result:expr) => {
        compute!(|$a, $b, _, _| $result)
    };
    (|$a:pat_param, $b:pat_param, $imm:pat_param| $result:expr) => {
        compute!(|$a, $b, $imm, _| $result)
    };
    (|$a:pat_param, $b:pat_param, $imm:pat_param, $c:pat_param| $result:expr) => {
        handler!(|_, halves| halves.map(|inputs| {
            let super::operand::Inputs { a: $a, b: $b, c: $c, imm: $imm } = inputs;
            super::vector::Vector::from($result)
        }))
    };
}

/// What the host's instruction `$name $a, $b` leaves in `$a`. It must not depend on MXCSR.
macro_rules! host {
    ($name:ident, $a:expr, $b:expr) => {{
        let (mut a, b): (Vector, Vector) = ($a, $b);
        // SAFETY: every x86-64-v2 host has the instruction, and it changes only its destination.
        unsafe {
            std::arch::asm!(
                concat!(stringify!($name), " {}, {}"),
                inout(xmm_reg) a.0,
                in(xmm_reg) b.0,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        a
    }};
}

/// An [`Operation`](mxcsr::Operation) from host instructions. They find `a` in XMM0 and `b` in
/// XMM1, and leave the result in XMM0. RAX is free.
macro_rules! operation {
    ($name:ident $(, $imm:literal)?) => {
        operation!(concat!(stringify!($name), " xmm0, xmm1" $(, ", ", $imm)?))
    };
    ($code:expr $(; $c:ident in $register:tt)?) => {
        |inputs: super::operand::Inputs, mxcsr: &mut u32| {
            use x86::mxcsr::{FLAGS, MASKS};
            let mut result = inputs.a;
            // SAFETY: every x86-64-v2 host has SSE, and VEX forms are offered on x86-64-v3 hosts
            // only. An operation's MXCSR is valid and masks every exception. The default modes,
            // which Rust needs, are put back.
            unsafe {
                std::arch::asm!(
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
                    inout("xmm0") result.0,
                    in("xmm1") inputs.b.0,
                    $(inout($register) inputs.$c.0 => _,)?
                    out("rax") _,
                    options(nostack),
                );
            }
            result
        }
    };
}

/// A handler that runs a floating-point operation under MXCSR.
macro_rules! evaluate {
    ($range:expr, $operation:expr) => {
        handler!(|core, halves| super::mxcsr::evaluate(core, halves, $range, $operation)?)
    };
}

/// Returns the handler `$make!(name, ...)` if `$mnemonic` is one of the names.
macro_rules! return_any {
    ($mnemonic:expr, $make:ident $arguments:tt: $($name:ident)*) => {
        match $mnemonic {
            $(iced_x86::Mnemonic::$name => return Some($make!($name, $arguments)),)*
            _ => {}
        }
    };
}

mod crypto;
mod float;
mod form;
mod fused;
mod gather;
mod masked;
mod moves;
mod mxcsr;
mod operand;
mod packed;
mod shuffle;
mod text;
mod vector;
mod wide;

use iced_x86::{Instruction, Mnemonic};

use crate::op::{Handler, Op};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    let mnemonic = form::sse_mnemonic(instruction);
    match mnemonic {
        Mnemonic::Emms => Some(operand::emms),
        Mnemonic::Ldmxcsr | Mnemonic::Stmxcsr => Some(mxcsr::decode(instruction)),
        Mnemonic::Vzeroupper => Some(wide::zero_from::<1>),
        Mnemonic::Vzeroall => Some(wide::zero_from::<0>),
        _ if instruction.is_vsib() => Some(gather::decode(instruction, op)),
        _ => form::decode(instruction, mnemonic, op).and_then(|()| with_operands(mnemonic, op)),
    }
}

fn with_operands(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    if form::is_wide(op) {
        wide::decode(mnemonic).or_else(|| by_halves::<2>(mnemonic, op))
    } else {
        moves::decode_narrow(mnemonic, op)
            .or_else(|| packed::decode_mmx(mnemonic, op))
            .or_else(|| by_halves::<1>(mnemonic, op))
            .or_else(|| float::decode_narrow(mnemonic, op))
            .or_else(|| text::decode(mnemonic))
            .or_else(|| crypto::decode(mnemonic))
    }
}

fn by_halves<const HALVES: usize>(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    moves::decode::<HALVES>(mnemonic)
        .or_else(|| packed::decode::<HALVES>(mnemonic))
        .or_else(|| shuffle::decode::<HALVES>(mnemonic, op))
        .or_else(|| float::decode::<HALVES>(mnemonic))
        .or_else(|| fused::decode::<HALVES>(mnemonic))
        .or_else(|| masked::decode::<HALVES>(mnemonic, op))
}
