//! What moves data between the halves of YMM registers, or clears them.

use std::array::from_fn;

use iced_x86::Mnemonic;

use super::operand::Inputs;
use super::shuffle::selector;
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, Op};

pub(super) fn decode(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    const HALVES: usize = 2;
    Some(match mnemonic {
        Vextractf128 | Vextracti128 => handler!(|_, halves| [halves[halves[0].imm % 2].b]),
        Vinsertf128 | Vinserti128 => handler!(|_, [low, high]| match low.imm % 2 {
            0 => [low.b, high.a],
            _ => [low.a, low.b],
        }),
        Vperm2f128 | Vperm2i128 => handler!(|_, halves| permute_halves(halves)),
        Vpermq | Vpermpd => handler!(|_, halves| permute_qwords(halves)),
        Vpermd | Vpermps => handler!(|_, halves| permute_dwords(halves)),
        _ => return None,
    })
}

fn permute_halves([low, high]: [Inputs; 2]) -> [Vector; 2] {
    const ZEROED: usize = 1 << 3;
    [low.imm, low.imm >> 4].map(|control| match control & ZEROED {
        0 => [low.a, high.a, low.b, high.b][control % 4],
        _ => Vector::from_low(0),
    })
}

fn permute_qwords(halves: [Inputs; 2]) -> [Vector; 2] {
    let source = halves.map(|half| half.b.qwords());
    let lane = |i| source.as_flattened()[selector(halves[0].imm, i)];
    from_fn(|half| [lane(2 * half), lane(2 * half + 1)].into())
}

fn permute_dwords(halves: [Inputs; 2]) -> [Vector; 2] {
    let source = halves.map(|half| half.b.dwords());
    halves.map(|half| half.a.dwords().map(|i| source.as_flattened()[i as usize % 8]).into())
}

/// Zeroes every register that the mode can name, from the half `FIRST` up.
pub(super) fn zero_from<const FIRST: usize>(core: &mut Core, _: &Op) -> Result {
    core.arch.require_avx()?;
    let count = if core.arch.bitness() == 64 { 16 } else { 8 };
    core.arch.fpu.ymm[..count].iter_mut().for_each(|halves| halves[FIRST..].fill(0));
    Ok(())
}
