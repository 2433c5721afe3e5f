//! Rearrangements within 128 bits. The host's instructions cannot take an immediate at run time.

use std::array::from_fn;

use iced_x86::Mnemonic;

use super::form::is_mmx;
use super::vector::Vector;
use crate::op::{Handler, IMMEDIATE, Op};

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    let by_vector = op.third() != IMMEDIATE;
    Some(match mnemonic {
        Vpermilps if by_vector => compute!(|a, b| b.dwords().map(|i| a.dwords()[i as usize % 4])),
        Vpermilpd if by_vector => {
            compute!(|a, b| b.qwords().map(|i| a.qwords()[i as usize / 2 % 2]))
        }
        Pshufd | Vpermilps => compute!(|_, b, imm| shufps(b, b, imm)),
        Vpermilpd => compute!(|_, b, imm| shufpd(b, b, imm)),
        Shufps => compute!(|a, b, imm| shufps(a, b, imm)),
        Shufpd => compute!(|a, b, imm| shufpd(a, b, imm)),
        Pshufw | Pshuflw => compute!(|_, b, imm| shuffle_words(b, 0, imm)),
        Pshufhw => compute!(|_, b, imm| shuffle_words(b, 1, imm)),
        Pblendw => compute!(|a, b, imm| blend(a.words(), b.words(), imm)),
        Blendps | Vpblendd => compute!(|a, b, imm| blend(a.dwords(), b.dwords(), imm)),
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
pub(super) fn selector(imm: usize, i: usize) -> usize {
    imm >> (2 * i) & 3
}

fn shufps(a: Vector, b: Vector, imm: usize) -> [u32; 4] {
    from_fn(|i| if i < 2 { a } else { b }.dwords()[selector(imm, i)])
}

fn shufpd(a: Vector, b: Vector, imm: usize) -> [u64; 2] {
    [a.qwords()[imm & 1], b.qwords()[imm >> 1 & 1]]
}

/// Shuffles the four words of one quadword, and copies the other.
fn shuffle_words(vector: Vector, qword: usize, imm: usize) -> [u16; 8] {
    from_fn(|i| vector.words()[if i / 4 == qword { 4 * qword + selector(imm, i % 4) } else { i }])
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
