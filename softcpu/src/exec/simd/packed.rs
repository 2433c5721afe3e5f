//! Integer arithmetic, logic and fixed rearrangements, mostly run by the host's own instruction.

use std::arch::asm;
use std::array::from_fn;

use iced_x86::Mnemonic;

use super::form::is_mmx;
use super::operand;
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
    ($name:ident, ()) => {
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

/// Returns `$make`'s handler for an instruction that MMX and SSE both have.
macro_rules! return_shared {
    ($mnemonic:expr, $make:ident) => {
        return_any!($mnemonic, $make():
            Paddb Paddw Paddd Paddq Paddsb Paddsw Paddusb Paddusw Phaddw Phaddd Phaddsw
            Psubb Psubw Psubd Psubq Psubsb Psubsw Psubusb Psubusw Phsubw Phsubd Phsubsw
            Pmullw Pmulhw Pmulhuw Pmulhrsw Pmuludq Pmaddwd Pmaddubsw Psadbw
            Pavgb Pavgw Pminub Pminsw Pmaxub Pmaxsw Pabsb Pabsw Pabsd Psignb Psignw Psignd
            Pcmpeqb Pcmpeqw Pcmpeqd Pcmpgtb Pcmpgtw Pcmpgtd Pand Pandn Por Pxor
            Psllw Pslld Psllq Psrlw Psrld Psrlq Psraw Psrad
            Packsswb Packssdw Packuswb Pshufb
            Punpcklbw Punpcklwd Punpckldq Punpckhbw Punpckhwd Punpckhdq
        )
    };
}

macro_rules! blend {
    ($name:ident, ()) => {
        compute!(|mut a, b, _, selector| {
            // SAFETY: every x86-64-v2 host has the instruction, and it changes only its destination.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {}, {}, xmm0"),
                    inout(xmm_reg) a.0,
                    in(xmm_reg) b.0,
                    in("xmm0") selector.0,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            a
        })
    };
}

pub(super) fn decode_mmx(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    const HALVES: usize = 1;
    if is_mmx(op) {
        return_shared!(mnemonic, mm);
    }
    None
}

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    return_shared!(mnemonic, xmm);
    return_any!(mnemonic, xmm():
        Pmulld Pmuldq Pminsb Pminsd Pminuw Pminud Pmaxsb Pmaxsd Pmaxuw Pmaxud Phminposuw
        Pcmpeqq Pcmpgtq Andps Andpd Andnps Andnpd Orps Orpd Xorps Xorpd
        Packusdw Punpcklqdq Punpckhqdq Unpcklps Unpcklpd Unpckhps Unpckhpd
        Pmovsxbw Pmovsxbd Pmovsxbq Pmovsxwd Pmovsxwq Pmovsxdq
        Pmovzxbw Pmovzxbd Pmovzxbq Pmovzxwd Pmovzxwq Pmovzxdq
        Movsldup Movshdup Movddup
    );
    return_any!(mnemonic, blend(): Pblendvb Blendvps Blendvpd);
    Some(match mnemonic {
        Vpsllvd => compute!(|a, b| shift(a.dwords(), b.dwords(), u32::unbounded_shl)),
        Vpsllvq => compute!(|a, b| shift(a.qwords(), b.qwords(), u64::unbounded_shl)),
        Vpsrlvd => compute!(|a, b| shift(a.dwords(), b.dwords(), u32::unbounded_shr)),
        Vpsrlvq => compute!(|a, b| shift(a.qwords(), b.qwords(), u64::unbounded_shr)),
        Vpsravd => compute!(|a, b| {
            shift(a.dwords(), b.dwords(), |lane, count| (lane as i32).unbounded_shr(count) as u32)
        }),
        Ptest => |core, op| test::<HALVES>(core, op, u128::MAX.into()),
        Vtestps => |core, op| test::<HALVES>(core, op, [1u32 << 31; 4].into()),
        Vtestpd => |core, op| test::<HALVES>(core, op, [1u64 << 63; 2].into()),
        _ => return None,
    })
}

/// Shifts each lane by its own count.
fn shift<T: Copy + TryInto<u32>, const N: usize>(
    lanes: [T; N],
    counts: [T; N],
    by: impl Fn(T, u32) -> T,
) -> [T; N] {
    from_fn(|i| by(lanes[i], counts[i].try_into().unwrap_or(u32::MAX)))
}

fn test<const HALVES: usize>(core: &mut Core, op: &Op, tested: Vector) -> Result {
    let halves = operand::read::<HALVES>(core, op)?;
    let none = |flip: u128| {
        halves.iter().all(|half| (half.a.bits() ^ flip) & half.b.bits() & tested.bits() == 0)
    };
    core.arch.status = Status(0).with(Status::ZF, none(0)).with(Status::CF, none(u128::MAX));
    Ok(())
}
