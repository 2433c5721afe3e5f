//! AES, PCLMULQDQ and SHA, none of which needs the host to have it. The names are those of
//! FIPS 197 and FIPS 180-4.

use std::array::from_fn;

use aes::Block;
use aes::hazmat::{cipher_round, equiv_inv_cipher_round, inv_mix_columns, mix_columns};
use iced_x86::Mnemonic;

use super::vector::Vector;
use crate::op::Handler;

pub(super) fn decode(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    const HALVES: usize = 1;
    Some(match mnemonic {
        Aesenc => compute!(|a, key| on_block(a, encrypt) ^ key.bits()),
        Aesenclast => compute!(|a, key| on_block(a, encrypt_last) ^ key.bits()),
        Aesdec => compute!(|a, key| on_block(a, decrypt) ^ key.bits()),
        Aesdeclast => compute!(|a, key| on_block(a, decrypt_last) ^ key.bits()),
        Aesimc => compute!(|_, b| on_block(b, inv_mix_columns)),
        Aeskeygenassist => compute!(|_, b, imm| key_words(b.dwords(), imm as u32)),
        Pclmulqdq => compute!(|a, b, imm| carryless(a.qwords()[imm % 2], b.qwords()[imm / 16 % 2])),
        Sha1rnds4 => compute!(|a, b, imm| sha1_rounds(a.dwords(), b.dwords(), imm % 4)),
        Sha1nexte => compute!(|a, b| sha1_next_e(a.dwords(), b.dwords())),
        Sha1msg1 => compute!(|a, b| a.bits() ^ (a.bits() << 64 | b.bits() >> 64)),
        Sha1msg2 => compute!(|a, b| sha1_finish_words(a.dwords(), b.dwords())),
        Sha256rnds2 => compute!(|a, b, _, c| sha256_rounds(a.dwords(), b.dwords(), c.dwords())),
        Sha256msg1 => compute!(|a, b| sha256_begin_words(a.dwords(), b.dwords())),
        Sha256msg2 => compute!(|a, b| sha256_finish_words(a.dwords(), b.dwords())),
        _ => return None,
    })
}

fn on_block(state: Vector, steps: impl Fn(&mut Block)) -> u128 {
    let mut block = Block::from(state.bytes());
    steps(&mut block);
    u128::from_le_bytes(block.into())
}

/// A round but for AddRoundKey.
fn encrypt(block: &mut Block) {
    cipher_round(block, &Block::default());
}

fn decrypt(block: &mut Block) {
    equiv_inv_cipher_round(block, &Block::default());
}

/// The crate has no round without MixColumns, so that is undone.
fn encrypt_last(block: &mut Block) {
    encrypt(block);
    inv_mix_columns(block);
}

fn decrypt_last(block: &mut Block) {
    decrypt(block);
    mix_columns(block);
}

fn key_words([_, low, _, high]: [u32; 4], rcon: u32) -> [u32; 4] {
    // With four equal columns, ShiftRows changes nothing, which leaves SubWord.
    let [low, high] = [low, high].map(|word| on_block([word; 4].into(), encrypt_last) as u32);
    [low, low.rotate_right(8) ^ rcon, high, high.rotate_right(8) ^ rcon]
}

fn carryless(a: u64, b: u64) -> u128 {
    let term = |bit: u32| u128::from(a * (b >> bit & 1)) << bit;
    (0..u64::BITS).fold(0, |product, bit| product ^ term(bit))
}

fn sum<const N: usize>(terms: [u32; N]) -> u32 {
    terms.into_iter().fold(0, u32::wrapping_add)
}

fn choice(x: u32, y: u32, z: u32) -> u32 {
    (x & y) ^ (!x & z)
}

fn majority(x: u32, y: u32, z: u32) -> u32 {
    (x & y) ^ (x & z) ^ (y & z)
}

/// SHA-1 has its earliest word in the highest lane. That one already includes `e`.
fn sha1_rounds([mut d, mut c, mut b, mut a]: [u32; 4], words: [u32; 4], stage: usize) -> [u32; 4] {
    const K: [u32; 4] = [0x5A82_7999, 0x6ED9_EBA1, 0x8F1B_BCDC, 0xCA62_C1D6];
    let mut e = 0;
    for word in words.into_iter().rev() {
        let f = match stage {
            0 => choice(b, c, d),
            2 => majority(b, c, d),
            _ => b ^ c ^ d,
        };
        (a, b, c, d, e) =
            (sum([a.rotate_left(5), f, e, K[stage], word]), a, b.rotate_left(30), c, d);
    }
    [d, c, b, a]
}

fn sha1_next_e([.., a]: [u32; 4], [w3, w2, w1, w0]: [u32; 4]) -> [u32; 4] {
    [w3, w2, w1, w0.wrapping_add(a.rotate_left(30))]
}

fn sha1_finish_words(partial: [u32; 4], [w15, w14, w13, _]: [u32; 4]) -> [u32; 4] {
    let word = |lane: usize, earlier: u32| (partial[lane] ^ earlier).rotate_left(1);
    let w16 = word(3, w13);
    [word(0, w16), word(1, w15), word(2, w14), w16]
}

/// Two rounds, whose words already include their constants.
fn sha256_rounds(
    [mut h, mut g, mut d, mut c]: [u32; 4],
    [mut f, mut e, mut b, mut a]: [u32; 4],
    words: [u32; 4],
) -> [u32; 4] {
    let sigma =
        |x: u32, [i, j, k]: [u32; 3]| x.rotate_right(i) ^ x.rotate_right(j) ^ x.rotate_right(k);
    for &word in &words[..2] {
        let t1 = sum([h, sigma(e, [6, 11, 25]), choice(e, f, g), word]);
        let t2 = sum([sigma(a, [2, 13, 22]), majority(a, b, c)]);
        (a, b, c, d, e, f, g, h) = (sum([t1, t2]), a, b, c, sum([d, t1]), e, f, g);
    }
    [f, e, b, a]
}

fn sha256_begin_words([w0, w1, w2, w3]: [u32; 4], [w4, ..]: [u32; 4]) -> [u32; 4] {
    let words = [w0, w1, w2, w3, w4];
    let sigma0 = |x: u32| x.rotate_right(7) ^ x.rotate_right(18) ^ (x >> 3);
    from_fn(|i| words[i].wrapping_add(sigma0(words[i + 1])))
}

fn sha256_finish_words(partial: [u32; 4], [.., w14, w15]: [u32; 4]) -> [u32; 4] {
    let sigma1 = |x: u32| x.rotate_right(17) ^ x.rotate_right(19) ^ (x >> 10);
    let word = |lane: usize, earlier: u32| partial[lane].wrapping_add(sigma1(earlier));
    let (w16, w17) = (word(0, w14), word(1, w15));
    [w16, w17, word(2, w16), word(3, w17)]
}
