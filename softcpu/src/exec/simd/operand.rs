//! Reading and writing an instruction's operands, once the system lets it use them.
//!
//! Every operand is read as a [`Vector`] for each half, so one handler serves all forms of an
//! instruction that have the same width.

use std::array::from_fn;

use x86::{Cr0, Cr4, Linear};

use super::form::Place::{self, *};
use super::form::{Form, are_both, is_mmx, places};
use super::vector::Vector;
use crate::core::Core;
use crate::exec::x87::require_no_exception;
use crate::exec::x87::words::TOP;
use crate::fault::{Fault, GP, Result, require};
use crate::op::Op;

/// Writing an MMX register sets the sign and exponent of the x87 register that holds it.
const MMX_EXPONENT: u128 = 0xFFFF << 64;

/// What one half of a result is computed from.
#[derive(Clone, Copy)]
pub(super) struct Inputs {
    /// The first source. Without VEX that is the destination.
    pub a: Vector,
    /// The source that may be in memory.
    pub b: Vector,
    /// The selector of a blend or the destination of an FMA. Without VEX it is XMM0.
    pub c: Vector,
    pub imm: usize,
}

#[inline(always)]
pub(super) fn require_sse(core: &Core) -> Result {
    let enabled = !core.arch.sys.cr0.has(Cr0::EM) && core.arch.sys.cr4.has(Cr4::OSFXSR);
    require(enabled, Fault::InvalidOpcode)?;
    require(!core.arch.sys.cr0.has(Cr0::TS), Fault::DeviceNotAvailable)
}

/// What an instruction that names an XMM register needs.
#[inline(always)]
pub(super) fn require_xmm(core: &Core, vex: bool) -> Result {
    if vex { core.arch.require_avx() } else { require_sse(core) }
}

fn require_mmx(core: &Core) -> Result {
    require(!core.arch.sys.cr0.has(Cr0::EM), Fault::InvalidOpcode)?;
    require(!core.arch.sys.cr0.has(Cr0::TS), Fault::DeviceNotAvailable)?;
    require_no_exception(core)
}

/// Every instruction that names an MMX register makes all x87 registers valid, with R0 on top.
pub(super) fn enter_mmx(core: &mut Core) {
    core.arch.fpu.status &= !TOP;
    core.arch.fpu.tags = u8::MAX;
}

pub(super) fn emms(core: &mut Core, _: &Op) -> Result {
    require_mmx(core)?;
    core.arch.fpu.status &= !TOP;
    core.arch.fpu.tags = 0;
    Ok(())
}

#[inline(always)]
pub(super) fn ymm(core: &Core, number: u8) -> [Vector; 2] {
    let [low, high] = core.arch.fpu.ymm[usize::from(number) % 16];
    [low.into(), high.into()]
}

#[inline(always)]
pub(super) fn set_ymm(core: &mut Core, number: u8, [low, high]: [Vector; 2]) {
    core.arch.fpu.ymm[usize::from(number) % 16] = [low.bits(), high.bits()];
}

/// A VEX instruction zeroes the upper half, and any other keeps it.
#[inline(always)]
pub(super) fn set_xmm(core: &mut Core, op: &Op, number: u8, value: Vector) {
    let [low, high] = &mut core.arch.fpu.ymm[usize::from(number) % 16];
    *low = value.bits();
    if Form::of(op).vex {
        *high = 0;
    }
}

/// An MMX register if `place` says so, and otherwise an XMM register.
#[inline(always)]
pub(super) fn register(core: &Core, place: Place, number: u8) -> Vector {
    match place {
        Mm => Vector::from_low(core.arch.fpu.registers[usize::from(number) % 8] as u64),
        _ => ymm(core, number)[0],
    }
}

/// The inputs of each half, once the instruction is allowed to run.
#[inline(always)]
pub(super) fn read<const HALVES: usize>(core: &mut Core, op: &Op) -> Result<[Inputs; HALVES]> {
    let form = Form::of(op);
    let in_registers = are_both(op, if HALVES == 1 { Xmm } else { Ymm });
    let b = match HALVES {
        _ if in_registers && require_xmm(core, form.vex).is_ok() => ymm(core, op.src),
        1 => [read_narrow_source(core, op)?; 2],
        _ => read_wide_source(core, op)?,
    };
    let a = match HALVES {
        1 => [register(core, places(op)[0], form.a); 2],
        _ => ymm(core, form.a),
    };
    let (c, imm) = (ymm(core, form.c), usize::from(op.imm as u8));
    let imm = [imm, imm >> form.imm_step];
    Ok(from_fn(|half| Inputs { a: a[half], b: b[half], c: c[half], imm: imm[half] }))
}

#[inline(never)]
fn read_narrow_source(core: &mut Core, op: &Op) -> Result<Vector> {
    if places(op).contains(&Xmm) || !is_mmx(op) {
        require_xmm(core, Form::of(op).vex)?;
    }
    if is_mmx(op) {
        require_mmx(core)?;
    }
    Ok(match places(op)[1] {
        place @ (Xmm | Mm) => register(core, place, op.src),
        Gpr32 => Vector::from_low(core.arch.gpr::<u32>(op.src)),
        Gpr64 => Vector::from_low(core.arch.gpr::<u64>(op.src)),
        Immediate => Vector::from_low((op.imm as u8).into()),
        Memory8 => Vector::from_low(core.load::<u8>(op)?.into()),
        Memory16 => Vector::from_low(core.load::<u16>(op)?.into()),
        Memory32 => Vector::from_low(core.load::<u32>(op)?.into()),
        Memory64 => Vector::from_low(core.load(op)?),
        Memory128 => core.load::<Vector>(op)?,
        Aligned128 => core.read::<Vector>(aligned::<Vector>(core, op, false)?)?,
        Ymm | Memory256 | Aligned256 => unreachable!("a wide form reads both halves"),
    })
}

#[inline(never)]
fn read_wide_source(core: &mut Core, op: &Op) -> Result<[Vector; 2]> {
    core.arch.require_avx()?;
    let halves: [u128; 2] = match places(op)[1] {
        Ymm => return Ok(ymm(core, op.src)),
        Memory256 => core.load(op)?,
        Aligned256 => core.read(aligned::<[u128; 2]>(core, op, false)?)?,
        _ => {
            let source = read_narrow_source(core, op)?.bits();
            [source, source >> (8 * Form::of(op).source_step)]
        }
    };
    Ok(halves.map(Vector::from))
}

/// The address of a memory operand that must lie on a multiple of its size.
#[inline(always)]
fn aligned<T>(core: &Core, op: &Op, write: bool) -> Result<Linear> {
    let linear = core.address(op, size_of::<T>(), write)?;
    require(linear.0.is_multiple_of(size_of::<T>() as u64), GP)?;
    Ok(linear)
}

/// Writes as much of one half as the destination holds, or two halves. Two that go to a narrow
/// destination have been narrowed, and give it their low quadwords.
#[inline(always)]
pub(super) fn write<const N: usize>(core: &mut Core, op: &Op, halves: [Vector; N]) -> Result {
    let (low, high) = (halves[0], halves[N - 1]);
    match (N, places(op)) {
        (1, [Xmm, source]) if source != Mm => set_xmm(core, op, op.dst, low),
        (1, _) => write_narrow(core, op, low)?,
        (_, [Ymm, _]) => set_ymm(core, op.dst, [low, high]),
        _ => write_wide(core, op, low, high)?,
    }
    Ok(())
}

#[inline(never)]
fn write_narrow(core: &mut Core, op: &Op, value: Vector) -> Result {
    let low = value.low();
    match places(op)[0] {
        Xmm => set_xmm(core, op, op.dst, value),
        Mm => core.arch.fpu.registers[usize::from(op.dst) % 8] = MMX_EXPONENT | u128::from(low),
        Gpr32 => core.arch.set_gpr::<u32>(op.dst, low),
        Gpr64 => core.arch.set_gpr::<u64>(op.dst, low),
        Immediate => unreachable!("no instruction writes to an immediate"),
        Memory8 => core.store(op, low as u8)?,
        Memory16 => core.store(op, low as u16)?,
        Memory32 => core.store(op, low as u32)?,
        Memory64 => core.store(op, low)?,
        Memory128 => core.store(op, value)?,
        Aligned128 => core.write(aligned::<Vector>(core, op, true)?, value)?,
        Ymm | Memory256 | Aligned256 => unreachable!("a wide form writes both halves"),
    }
    if is_mmx(op) {
        enter_mmx(core);
    }
    Ok(())
}

#[inline(never)]
fn write_wide(core: &mut Core, op: &Op, low: Vector, high: Vector) -> Result {
    let halves = [low.bits(), high.bits()];
    match places(op)[0] {
        Memory256 => core.store(op, halves),
        Aligned256 => core.write(aligned::<[u128; 2]>(core, op, true)?, halves),
        _ => write_narrow(core, op, [low.low(), high.low()].into()),
    }
}
