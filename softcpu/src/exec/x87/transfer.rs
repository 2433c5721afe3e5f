//! Loads, stores and moves between x87 registers.

use iced_x86::MemorySize;

use super::extended::{Class, Extended, Operand, Outcome};
use super::wide::Wide;
use super::words::{C1, DE, IE, Mode, OE, PE, STACK_UNDERFLOW, TOWARD_ZERO, UE, when};
use super::{host, pops};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{MEMORY, Op};

/// The formats of a memory operand, which [`Op::aux`] holds.
const SINGLE: u8 = 0;
const DOUBLE: u8 = 1;
const WORD: u8 = 2;
const DOUBLEWORD: u8 = 3;
const QUADWORD: u8 = 4;
const DECIMAL: u8 = 5;
const EXTENDED: u8 = 6;

pub fn format(size: MemorySize) -> u8 {
    match size {
        MemorySize::Float32 => SINGLE,
        MemorySize::Float64 => DOUBLE,
        MemorySize::Int16 => WORD,
        MemorySize::Int32 => DOUBLEWORD,
        MemorySize::Int64 => QUADWORD,
        MemorySize::Bcd => DECIMAL,
        _ => EXTENDED,
    }
}

/// The source operand, unless it is an empty register.
#[inline]
pub fn source(core: &mut Core, op: &Op) -> Result<Option<Operand>> {
    if op.src == MEMORY {
        read(core, op).map(Some)
    } else {
        Ok(core.arch.fpu.st(op.src).map(Into::into))
    }
}

fn read(core: &mut Core, op: &Op) -> Result<Operand> {
    Ok(match op.aux {
        SINGLE => Extended::from_binary(core.load::<u32>(op)?.into(), 8, 23),
        DOUBLE => Extended::from_binary(core.load(op)?, 11, 52),
        WORD => Extended::from_integer(core.load::<i16>(op)?.into()).into(),
        DOUBLEWORD => Extended::from_integer(core.load::<i32>(op)?.into()).into(),
        QUADWORD => Extended::from_integer(core.load(op)?).into(),
        DECIMAL => Extended::from_decimal(Extended::from_bytes(core.load(op)?)).into(),
        _ => Extended::from_bytes(core.load(op)?).into(),
    })
}

/// FLD, FILD and FBLD.
pub fn load(core: &mut Core, op: &Op) -> Result {
    let outcome = match source(core, op)? {
        None => Outcome::indefinite(STACK_UNDERFLOW),
        Some(Operand { value, .. }) if op.aux == EXTENDED => Outcome::exact(value),
        Some(Operand { mut value, denormal }) => {
            let signalling = value.class() == Class::SignallingNan;
            if signalling {
                value.significand |= Extended::QUIET_BIT;
            }
            Outcome { value, flags: when(signalling, IE) | when(denormal, DE) }
        }
    };
    core.arch.fpu.load(outcome);
    Ok(())
}

/// A constant is rounded, and yet not reported as inexact.
pub fn load_constant(core: &mut Core, constant: Wide) -> Result {
    core.arch.fpu.load(Outcome::exact(constant.round(core.arch.fpu.mode()).value));
    Ok(())
}

/// ST(0), or the masked response to its being empty.
fn top(core: &Core) -> Outcome {
    core.arch.fpu.st(0).map_or(Outcome::indefinite(STACK_UNDERFLOW), Outcome::exact)
}

/// FST, FIST and their popping forms, and FBSTP.
pub fn store(core: &mut Core, op: &Op) -> Result {
    if op.dst == MEMORY {
        return write(core, op, core.arch.fpu.mode());
    }
    core.arch.fpu.deliver(op.dst, top(core), pops(op));
    Ok(())
}

/// FISTTP.
pub fn store_truncated(core: &mut Core, op: &Op) -> Result {
    let mode = core.arch.fpu.mode();
    write(core, op, Mode { control: mode.control | TOWARD_ZERO, ..mode })
}

fn write(core: &mut Core, op: &Op, mode: Mode) -> Result {
    let top = top(core);
    let Outcome { value, flags } = match op.aux {
        SINGLE => host::to_single(top.value, mode),
        DOUBLE => host::to_double(top.value, mode),
        WORD => host::to_word(top.value, mode),
        DOUBLEWORD => host::to_doubleword(top.value, mode),
        QUADWORD => host::to_quadword(top.value, mode),
        DECIMAL => host::to_decimal(top.value, mode),
        _ => top,
    };
    let flags = flags | top.flags;
    let size = match op.aux {
        WORD => 2,
        SINGLE | DOUBLEWORD => 4,
        DOUBLE | QUADWORD => 8,
        _ => Extended::BYTES,
    };
    if mode.traps(flags & !PE) {
        core.suppressed_write(core.address(op, size, true)?, size)?;
        core.arch.fpu.raise(flags & !when(flags & (OE | UE) != 0, PE | C1));
        return Ok(());
    }
    match size {
        2 => core.store(op, value.significand as u16),
        4 => core.store(op, value.significand as u32),
        8 => core.store(op, value.significand),
        _ => core.store(op, value.to_bytes()),
    }?;
    core.arch.fpu.raise(flags);
    core.arch.fpu.pop(pops(op));
    Ok(())
}

/// The alias of FSTP ST(i) at D9 D8+i, which only pops if ST(0) is empty.
pub fn store_unchecked(core: &mut Core, op: &Op) -> Result {
    core.arch.fpu.status &= !C1;
    if let Some(value) = core.arch.fpu.st(0) {
        core.arch.fpu.set_st(op.dst, value);
    }
    core.arch.fpu.pop(1);
    Ok(())
}

/// FXCH.
pub fn exchange(core: &mut Core, op: &Op) -> Result {
    let fpu = &mut core.arch.fpu;
    let (top, other) = (fpu.st(0), fpu.st(op.src));
    if fpu.raise(when(top.and(other).is_none(), STACK_UNDERFLOW)) {
        fpu.set_st(0, other.unwrap_or(Extended::INDEFINITE));
        fpu.set_st(op.src, top.unwrap_or(Extended::INDEFINITE));
    }
    Ok(())
}

/// FCMOVcc, which moves if whether any of `flags` is set equals `wanted`. C1 is undefined, and
/// cleared.
pub fn move_if(core: &mut Core, op: &Op, flags: u16, wanted: bool) -> Result {
    match core.arch.fpu.st(0).and(core.arch.fpu.st(op.src)) {
        None => core.arch.fpu.deliver(0, Outcome::indefinite(STACK_UNDERFLOW), 0),
        Some(value) if core.arch.status.has(flags) == wanted => core.arch.fpu.set_st(0, value),
        Some(_) => {}
    }
    core.arch.fpu.status &= !C1;
    Ok(())
}

/// FFREE and FFREEP.
pub fn free(core: &mut Core, op: &Op) -> Result {
    core.arch.fpu.status &= !C1;
    core.arch.fpu.free(op.src);
    core.arch.fpu.pop(pops(op));
    Ok(())
}

/// FINCSTP and FDECSTP, which make ST(`i`) the top.
pub fn rotate(core: &mut Core, i: u8) -> Result {
    core.arch.fpu.status &= !C1;
    core.arch.fpu.rotate(i);
    Ok(())
}
