//! Moves of whole registers, halves and single lanes, and masked stores.

use iced_x86::{Instruction, Mnemonic};

use super::operand::{self, is_mmx};
use super::vector::Vector;
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, MEMORY, Op};
use crate::retired::AccessKind;

/// `lanes` with the one that `imm` selects replaced.
fn insert<T, const N: usize>(mut lanes: [T; N], imm: usize, value: T) -> [T; N] {
    lanes[imm % N] = value;
    lanes
}

fn extract<T: Copy + Into<u64>, const N: usize>(lanes: [T; N], imm: usize) -> Vector {
    Vector::from_low(lanes[imm % N].into())
}

/// The top bit of each lane.
fn signs<T: Copy + Into<u64>, const N: usize>(lanes: [T; N]) -> Vector {
    let sign = |i: usize| lanes[i].into() >> (8 * size_of::<T>() - 1) << i;
    Vector::from_low((0..N).map(sign).sum())
}

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let copy: Handler = compute!(|_, b| b);
    let mnemonic = instruction.mnemonic();
    if matches!(mnemonic, Pinsrw | Pextrw) && is_mmx(op) {
        op.imm &= 3;
    }
    Some(match mnemonic {
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Lddqu => copy,
        Movntps | Movntpd | Movntdq | Movntdqa | Movntq | Movd | Movq2dq | Movdq2q => copy,
        Movss | Movsd if op.has_memory() => copy,
        Movlps | Movlpd if op.dst == MEMORY => copy,
        Movhps | Movhpd if op.dst == MEMORY => compute!(|_, b| extract(b.qwords(), 1)),
        Movq => compute!(|_, b| Vector::from_low(b.low())),
        Movss => compute!(|a, b| host!(movss, a, b)),
        Movsd | Movlps | Movlpd => compute!(|a, b| host!(movsd, a, b)),
        Movhps | Movhpd | Movlhps => compute!(|a, b| host!(movlhps, a, b)),
        Movhlps => compute!(|a, b| host!(movhlps, a, b)),
        Pmovmskb => compute!(|_, b| byte_signs(b)),
        Movmskps => compute!(|_, b| signs(b.dwords())),
        Movmskpd => compute!(|_, b| signs(b.qwords())),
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
        Maskmovq | Maskmovdqu => {
            op.src = instruction.op1_register().number() as u8;
            op.imm = instruction.op2_register().number() as u64;
            masked_store
        }
        _ => return None,
    })
}

/// [`signs`] of bytes, which string functions lean on, in one instruction.
fn byte_signs(vector: Vector) -> Vector {
    // SAFETY: SSE2 is part of x86-64.
    Vector::from_low(unsafe { std::arch::x86_64::_mm_movemask_epi8(vector.0) } as u64)
}

fn insertps(into: Vector, value: u32, imm: usize) -> [u32; 4] {
    let lanes = insert(into.dwords(), imm >> 4, value);
    std::array::from_fn(|i| if imm >> i & 1 == 0 { lanes[i] } else { 0 })
}

/// The mask's register number is in `imm`. The whole operand must be writable, whatever the mask.
fn masked_store(core: &mut Core, op: &Op) -> Result {
    let (_, data) = operand::read(core, op)?;
    let mask = operand::register(core, operand::places(op)[1], op.imm as u8);
    let size = if is_mmx(op) { size_of::<u64>() } else { size_of::<Vector>() };
    let linear = core.address(op, size, true)?;
    core.probe_write(linear, size)?;
    let selected = byte_signs(mask).low();
    for i in (0..size).filter(|i| selected >> i & 1 != 0) {
        let at = linear + i as u64;
        core.write(
            if core.arch.bitness() == 64 { at } else { at.wrapped_to_32_bits() },
            data.bytes()[i],
        )?;
    }
    if selected == 0 {
        // It counts as a store all the same.
        let physical = core.data_address(linear, true, core.arch.privilege())?;
        core.trace_access(linear, physical, AccessKind::Store);
    }
    if is_mmx(op) {
        operand::enter_mmx(core);
    }
    Ok(())
}
