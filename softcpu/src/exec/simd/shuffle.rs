//! Rearrangements that an immediate controls. The host's instructions cannot take it at run time.

use std::array::from_fn;

use iced_x86::Mnemonic;

use super::operand::is_mmx;
use super::vector::Vector;
use crate::op::{Handler, Op};

pub(super) fn decode(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    Some(match mnemonic {
        Pshufd => compute!(|_, b, imm| shufps(b, b, imm)),
        Shufps => compute!(|a, b, imm| shufps(a, b, imm)),
        Shufpd => compute!(|a, b, imm| [a.qwords()[imm & 1], b.qwords()[imm >> 1 & 1]]),
        Pshufw | Pshuflw => compute!(|_, b, imm| shuffle_words(b, 0, imm)),
        Pshufhw => compute!(|_, b, imm| shuffle_words(b, 1, imm)),
        Pblendw => compute!(|a, b, imm| blend(a.words(), b.words(), imm)),
        Blendps => compute!(|a, b, imm| blend(a.dwords(), b.dwords(), imm)),
        Blendpd => compute!(|a, b, imm| blend(a.qwords(), b.qwords(), imm)),
        Pslldq => compute!(|a, _, imm| a.bits().unbounded_shl(8 * imm as u32)),
        Psrldq => compute!(|a, _, imm| drop_bytes(a, imm)),
        Palignr if is_mmx(op) => compute!(|a, b, imm| drop_bytes([b.low(), a.low()].into(), imm)),
        Palignr => compute!(|a, b, imm| palignr(a, b, imm)),
        Mpsadbw => compute!(|a, b, imm| mpsadbw(a, b, imm)),
        _ => return None,
    })
}

/// The two bits of `imm` that choose what lane `i` gets.
fn selector(imm: usize, i: usize) -> usize {
    imm >> (2 * i) & 3
}

fn shufps(a: Vector, b: Vector, imm: usize) -> [u32; 4] {
    from_fn(|i| if i < 2 { a } else { b }.dwords()[selector(imm, i)])
}

/// Shuffles the four words of one half, and copies the other half.
fn shuffle_words(vector: Vector, half: usize, imm: usize) -> [u16; 8] {
    from_fn(|i| vector.words()[if i / 4 == half { 4 * half + selector(imm, i % 4) } else { i }])
}

/// Lanes of `b` where `imm` has a bit set, and of `a` elsewhere.
pub(super) fn blend<T: Copy, const N: usize>(a: [T; N], b: [T; N], imm: usize) -> [T; N] {
    from_fn(|i| if imm >> i & 1 == 0 { a[i] } else { b[i] })
}

fn drop_bytes(vector: Vector, count: usize) -> u128 {
    vector.bits().unbounded_shr(8 * count as u32)
}

fn palignr(high: Vector, low: Vector, count: usize) -> u128 {
    match count.checked_sub(size_of::<Vector>()) {
        Some(rest) => drop_bytes(high, rest),
        None => drop_bytes(low, count) | high.bits().unbounded_shl(u128::BITS - 8 * count as u32),
    }
}

fn mpsadbw(a: Vector, b: Vector, imm: usize) -> [u16; 8] {
    let (window, block) = (&a.bytes()[imm & 4..], &b.bytes()[4 * (imm & 3)..]);
    from_fn(|i| (0..4).map(|j| u16::from(window[i + j].abs_diff(block[j]))).sum())
}
