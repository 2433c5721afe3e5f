//! Integer arithmetic, logic and fixed rearrangements, all run by the host's own instruction.

use std::arch::asm;

use iced_x86::Mnemonic;

use super::operand::{self, Place, is_mmx};
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, Op};
use crate::status::Status;

macro_rules! xmm {
    ($name:ident, ()) => {
        compute!(|a, b| host!($name, a, b))
    };
}

macro_rules! mm {
    ($name:ident) => {
        compute!(|mut a, b| {
            // SAFETY: every x86-64-v2 host has the instruction. The clobbers cover the x87 and MMX
            // registers, and EMMS leaves the x87 stack empty again.
            unsafe {
                asm!(
                    "movdq2q mm0, xmm0",
                    "movdq2q mm1, xmm1",
                    concat!(stringify!($name), " mm0, mm1"),
                    "movq2dq xmm0, mm0",
                    "emms",
                    inout("xmm0") a.0,
                    in("xmm1") b.0,
                    clobber_abi("C"),
                    options(nomem, nostack),
                );
            }
            a
        })
    };
}

macro_rules! mm_or_xmm {
    ($name:ident, ($op:expr)) => {
        if is_mmx($op) { mm!($name) } else { xmm!($name, ()) }
    };
}

/// XMM0 selects the lanes.
macro_rules! blend {
    ($name:ident, ()) => {
        |core, op| {
            let (mut a, b) = operand::read(core, op)?;
            // SAFETY: every x86-64-v2 host has the instruction, and it changes only its destination.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {}, {}, xmm0"),
                    inout(xmm_reg) a.0,
                    in(xmm_reg) b.0,
                    in("xmm0") operand::register(core, Place::Xmm, 0).0,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            operand::write(core, op, a)
        }
    };
}

pub(super) fn decode(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    return_any!(mnemonic, mm_or_xmm(op):
        Paddb Paddw Paddd Paddq Paddsb Paddsw Paddusb Paddusw Phaddw Phaddd Phaddsw
        Psubb Psubw Psubd Psubq Psubsb Psubsw Psubusb Psubusw Phsubw Phsubd Phsubsw
        Pmullw Pmulhw Pmulhuw Pmulhrsw Pmuludq Pmaddwd Pmaddubsw Psadbw
        Pavgb Pavgw Pminub Pminsw Pmaxub Pmaxsw Pabsb Pabsw Pabsd Psignb Psignw Psignd
        Pcmpeqb Pcmpeqw Pcmpeqd Pcmpgtb Pcmpgtw Pcmpgtd Pand Pandn Por Pxor
        Psllw Pslld Psllq Psrlw Psrld Psrlq Psraw Psrad
        Packsswb Packssdw Packuswb Pshufb
        Punpcklbw Punpcklwd Punpckldq Punpckhbw Punpckhwd Punpckhdq
    );
    return_any!(mnemonic, xmm():
        Pmulld Pmuldq Pminsb Pminsd Pminuw Pminud Pmaxsb Pmaxsd Pmaxuw Pmaxud Phminposuw
        Pcmpeqq Pcmpgtq Andps Andpd Andnps Andnpd Orps Orpd Xorps Xorpd
        Packusdw Punpcklqdq Punpckhqdq Unpcklps Unpcklpd Unpckhps Unpckhpd
        Pmovsxbw Pmovsxbd Pmovsxbq Pmovsxwd Pmovsxwq Pmovsxdq
        Pmovzxbw Pmovzxbd Pmovzxbq Pmovzxwd Pmovzxwq Pmovzxdq
        Movsldup Movshdup Movddup
    );
    return_any!(mnemonic, blend(): Pblendvb Blendvps Blendvpd);
    (mnemonic == Mnemonic::Ptest).then_some(ptest)
}

fn ptest(core: &mut Core, op: &Op) -> Result {
    let (a, b) = operand::read(core, op)?;
    let (a, b) = (a.bits(), b.bits());
    core.arch.status = Status(0).with(Status::ZF, a & b == 0).with(Status::CF, !a & b == 0);
    Ok(())
}
