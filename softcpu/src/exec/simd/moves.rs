//! Moves of whole registers, quadwords and single lanes, and broadcasts.

use iced_x86::Mnemonic;

use super::form::is_mmx;
use super::vector::Vector;
use crate::op::{Handler, MEMORY, Op};

/// `lanes` with the one that `imm` selects replaced.
fn insert<T, const N: usize>(mut lanes: [T; N], imm: usize, value: T) -> [T; N] {
    lanes[imm % N] = value;
    lanes
}

fn extract<T: Copy + Into<u64>, const N: usize>(lanes: [T; N], imm: usize) -> Vector {
    Vector::from_low(lanes[imm % N].into())
}

/// A handler that gives the top bit of each lane, of `$size` bytes, in all halves.
macro_rules! signs {
    ($size:literal) => {
        handler!(|_, halves| {
            let signs = Vector::signs(halves.map(|half| half.b), $size);
            [Vector::from_low(signs.into())]
        })
    };
}

pub(super) fn decode<const HALVES: usize>(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    let copy: Handler = compute!(|_, b| b);
    Some(match mnemonic {
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Lddqu => copy,
        Movntps | Movntpd | Movntdq | Movntdqa | Movntq | Movd | Movq2dq | Movdq2q => copy,
        Vbroadcastf128 | Vbroadcasti128 => copy,
        Vpbroadcastb => compute!(|_, b| [b.bytes()[0]; 16]),
        Vpbroadcastw => compute!(|_, b| [b.words()[0]; 8]),
        Vpbroadcastd | Vbroadcastss => compute!(|_, b| [b.dwords()[0]; 4]),
        Vpbroadcastq | Vbroadcastsd => compute!(|_, b| [b.low(); 2]),
        Pmovmskb => signs!(1),
        Movmskps => signs!(4),
        Movmskpd => signs!(8),
        _ => return None,
    })
}

/// Those that have no 256-bit form.
pub(super) fn decode_narrow(mnemonic: Mnemonic, op: &Op) -> Option<Handler> {
    use Mnemonic::*;
    const HALVES: usize = 1;
    let low: Handler = compute!(|_, b| Vector::from_low(b.low()));
    Some(match mnemonic {
        Movq => low,
        Movss | Movsd if op.has_memory() => low,
        Movlps | Movlpd if op.dst == MEMORY => low,
        Movhps | Movhpd if op.dst == MEMORY => compute!(|_, b| extract(b.qwords(), 1)),
        Movss => compute!(|a, b| host!(movss, a, b)),
        Movsd | Movlps | Movlpd => compute!(|a, b| host!(movsd, a, b)),
        Movhps | Movhpd | Movlhps => compute!(|a, b| host!(movlhps, a, b)),
        Movhlps => compute!(|a, b| host!(movhlps, a, b)),
        Pinsrw if is_mmx(op) => compute!(|a, b, imm| insert(a.words(), imm % 4, b.low() as u16)),
        Pextrw if is_mmx(op) => compute!(|_, b, imm| extract(b.words(), imm % 4)),
        Pinsrb => compute!(|a, b, imm| insert(a.bytes(), imm, b.low() as u8)),
        Pinsrw => compute!(|a, b, imm| insert(a.words(), imm, b.low() as u16)),
        Pinsrd => compute!(|a, b, imm| insert(a.dwords(), imm, b.low() as u32)),
        Pinsrq => compute!(|a, b, imm| insert(a.qwords(), imm, b.low())),
        Pextrb => compute!(|_, b, imm| extract(b.bytes(), imm)),
        Pextrw => compute!(|_, b, imm| extract(b.words(), imm)),
        Pextrd | Extractps => compute!(|_, b, imm| extract(b.dwords(), imm)),
        Pextrq => compute!(|_, b, imm| extract(b.qwords(), imm)),
        Insertps if op.src == MEMORY => compute!(|a, b, imm| insertps(a, b.dwords()[0], imm)),
        Insertps => compute!(|a, b, imm| insertps(a, b.dwords()[imm >> 6], imm)),
        _ => return None,
    })
}

fn insertps(into: Vector, value: u32, imm: usize) -> [u32; 4] {
    let lanes = insert(into.dwords(), imm >> 4, value);
    std::array::from_fn(|i| if imm >> i & 1 == 0 { lanes[i] } else { 0 })
}
