//! Fused multiply-add, run by the host's own instruction. Both vendors pass on the NaN of the
//! multiplicand first, then the multiplier's, then the addend's (SDM 1, table 14-17).

use iced_x86::Mnemonic;

use super::mxcsr::Addend::{A, B, C};
use super::mxcsr::Range::Fused;
use super::mxcsr::{DOUBLE, SINGLE};
use crate::op::Handler;

macro_rules! fused {
    ($name:ident, ($format:expr, $addend:expr)) => {
        evaluate!(
            Fused($format, $addend),
            operation!(
                concat!(stringify!($name), " xmm2, xmm0, xmm1; vmovaps xmm0, xmm2"); c in "xmm2"
            )
        )
    };
}

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic) -> Option<Handler> {
    return_any!(mnemonic, fused(SINGLE, A):
        Vfmadd132ps Vfmsub132ps Vfnmadd132ps Vfnmsub132ps Vfmaddsub132ps Vfmsubadd132ps
        Vfmadd132ss Vfmsub132ss Vfnmadd132ss Vfnmsub132ss
    );
    return_any!(mnemonic, fused(SINGLE, B):
        Vfmadd213ps Vfmsub213ps Vfnmadd213ps Vfnmsub213ps Vfmaddsub213ps Vfmsubadd213ps
        Vfmadd213ss Vfmsub213ss Vfnmadd213ss Vfnmsub213ss
    );
    return_any!(mnemonic, fused(SINGLE, C):
        Vfmadd231ps Vfmsub231ps Vfnmadd231ps Vfnmsub231ps Vfmaddsub231ps Vfmsubadd231ps
        Vfmadd231ss Vfmsub231ss Vfnmadd231ss Vfnmsub231ss
    );
    return_any!(mnemonic, fused(DOUBLE, A):
        Vfmadd132pd Vfmsub132pd Vfnmadd132pd Vfnmsub132pd Vfmaddsub132pd Vfmsubadd132pd
        Vfmadd132sd Vfmsub132sd Vfnmadd132sd Vfnmsub132sd
    );
    return_any!(mnemonic, fused(DOUBLE, B):
        Vfmadd213pd Vfmsub213pd Vfnmadd213pd Vfnmsub213pd Vfmaddsub213pd Vfmsubadd213pd
        Vfmadd213sd Vfmsub213sd Vfnmadd213sd Vfnmsub213sd
    );
    return_any!(mnemonic, fused(DOUBLE, C):
        Vfmadd231pd Vfmsub231pd Vfnmadd231pd Vfnmsub231pd Vfmaddsub231pd Vfmsubadd231pd
        Vfmadd231sd Vfmsub231sd Vfnmadd231sd Vfnmsub231sd
    );
    None
}
