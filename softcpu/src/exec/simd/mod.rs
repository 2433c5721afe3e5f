//! MMX and SSE to 4.2: every instruction that touches an MMX or XMM register, or MXCSR.
//!
//! Where the manual fixes a result, the host's own instruction computes it. What vendors choose
//! for themselves is computed here, so that every host gives the same bits. Non-temporal hints
//! are ignored.

/// A handler that replaces the destination, `$a`, with a function of it and the source, `$b`.
macro_rules! compute {
    (|$a:pat_param, $b:pat_param| $result:expr) => {
        compute!(|$a, $b, _| $result)
    };
    (|$a:pat_param, $b:pat_param, $imm:pat_param| $result:expr) => {
        |core, op| {
            let ($a, $b) = super::operand::read(core, op)?;
            let $imm = usize::from(op.imm as u8);
            super::operand::write(core, op, super::vector::Vector::from($result))
        }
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

/// Returns the handler `$make!(name, ...)` if `$mnemonic` is one of the names.
macro_rules! return_any {
    ($mnemonic:expr, $make:ident $arguments:tt: $($name:ident)*) => {
        match $mnemonic {
            $(iced_x86::Mnemonic::$name => return Some($make!($name, $arguments)),)*
            _ => {}
        }
    };
}

mod float;
mod moves;
mod mxcsr;
mod operand;
mod packed;
mod shuffle;
mod text;
mod vector;

use iced_x86::{Instruction, Mnemonic};

use crate::op::{Handler, Op};

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    match instruction.mnemonic() {
        Mnemonic::Emms => Some(operand::emms),
        Mnemonic::Ldmxcsr => Some(mxcsr::ldmxcsr),
        Mnemonic::Stmxcsr => Some(mxcsr::stmxcsr),
        mnemonic => {
            operand::decode(instruction, op)?;
            moves::decode(instruction, op)
                .or_else(|| packed::decode(mnemonic, op))
                .or_else(|| shuffle::decode(mnemonic, op))
                .or_else(|| float::decode(mnemonic, op))
                .or_else(|| text::decode(mnemonic))
        }
    }
}
