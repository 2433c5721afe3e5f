//! Where an instruction's two operands are, and whether the system lets it use them.
//!
//! Every operand is read as a [`Vector`], so one handler serves all forms of an instruction.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::vector::Vector;
use crate::core::Core;
use crate::exec::x87::require_no_exception;
use crate::exec::x87::words::TOP;
use crate::fault::{Fault, Result, require};
use crate::op::Op;

/// Writing an MMX register sets the sign and exponent of the x87 register that holds it.
const MMX_EXPONENT: u128 = 0xFFFF << 64;

/// [`Op::aux`] holds the source's place in its low four bits, and the destination's above them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Xmm,
    Mm,
    Gpr32,
    Gpr64,
    Immediate,
    Memory8,
    Memory16,
    Memory32,
    Memory64,
    Memory128,
    Aligned128,
}
use Place::*;
use x86::{Cr0, Cr4};

const BOTH_XMM: u8 = (Xmm as u8) << 4 | Xmm as u8;

impl Place {
    fn of(instruction: &Instruction, operand: u32) -> Self {
        use Mnemonic::*;
        let register = instruction.op_register(operand);
        match instruction.op_kind(operand) {
            OpKind::Register if register.is_xmm() => Xmm,
            OpKind::Register if register.is_mm() => Mm,
            OpKind::Register if register.is_gpr64() => Gpr64,
            OpKind::Register => Gpr32,
            OpKind::Immediate8 => Immediate,
            _ => match (instruction.memory_size().size(), instruction.mnemonic()) {
                (1, _) => Memory8,
                (2, _) => Memory16,
                (4, _) => Memory32,
                (8, _) => Memory64,
                (_, Movups | Movupd | Movdqu | Lddqu | Maskmovdqu) => Memory128,
                (_, Pcmpistri | Pcmpestri | Pcmpestri64) => Memory128,
                (_, Pcmpistrm | Pcmpestrm | Pcmpestrm64) => Memory128,
                _ => Aligned128,
            },
        }
    }

    #[inline(always)]
    fn from_number(number: u8) -> Self {
        match number {
            0 => Xmm,
            1 => Mm,
            2 => Gpr32,
            3 => Gpr64,
            4 => Immediate,
            5 => Memory8,
            6 => Memory16,
            7 => Memory32,
            8 => Memory64,
            9 => Memory128,
            _ => Aligned128,
        }
    }
}

/// The places of the destination and the source.
#[inline(always)]
pub(super) fn places(op: &Op) -> [Place; 2] {
    [op.aux >> 4, op.aux & 0xF].map(Place::from_number)
}

#[inline(always)]
pub(super) fn is_mmx(op: &Op) -> bool {
    places(op).contains(&Mm)
}

/// Notes the places in `op`, if this is a vector instruction with operands.
pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<()> {
    use Mnemonic::{Cvtsd2si, Cvtss2si, Cvttsd2si, Cvttss2si};
    let registers = [instruction.op0_register(), instruction.op1_register()];
    let is_vector = registers.iter().any(|register| register.is_xmm() || register.is_mm())
        || matches!(instruction.mnemonic(), Cvtss2si | Cvtsd2si | Cvttss2si | Cvttsd2si);
    is_vector.then(|| {
        op.aux = (Place::of(instruction, 0) as u8) << 4 | Place::of(instruction, 1) as u8;
    })
}

#[inline(always)]
pub(super) fn require_sse(core: &Core) -> Result {
    let enabled = !core.arch.sys.cr0.has(Cr0::EM) && core.arch.sys.cr4.has(Cr4::OSFXSR);
    require(enabled, Fault::InvalidOpcode)?;
    require(!core.arch.sys.cr0.has(Cr0::TS), Fault::DeviceNotAvailable)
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

/// An MMX or XMM register. Any other place gives zero.
#[inline(always)]
pub(super) fn register(core: &Core, place: Place, number: u8) -> Vector {
    match place {
        Xmm => core.arch.fpu.ymm[usize::from(number) % 16][0].into(),
        Mm => Vector::from_low(core.arch.fpu.registers[usize::from(number) % 8] as u64),
        _ => Vector::from_low(0),
    }
}

/// The destination and the source, once the instruction is allowed to run.
#[inline(always)]
pub(super) fn read(core: &mut Core, op: &Op) -> Result<(Vector, Vector)> {
    let source = if op.aux == BOTH_XMM && require_sse(core).is_ok() {
        register(core, Xmm, op.src)
    } else {
        read_any_source(core, op)?
    };
    Ok((register(core, places(op)[0], op.dst), source))
}

#[inline(never)]
fn read_any_source(core: &mut Core, op: &Op) -> Result<Vector> {
    if places(op).contains(&Xmm) || !is_mmx(op) {
        require_sse(core)?;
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
        Aligned128 => {
            core.read::<Vector>(core.aligned_address(op, size_of::<Vector>(), false)?)?
        }
    })
}

/// Writes as much of `value` as the destination holds.
#[inline(always)]
pub(super) fn write(core: &mut Core, op: &Op, value: Vector) -> Result {
    if matches!(places(op), [Xmm, source] if source != Mm) {
        core.arch.fpu.ymm[usize::from(op.dst) % 16][0] = value.bits();
        return Ok(());
    }
    write_any(core, op, value)
}

#[inline(never)]
fn write_any(core: &mut Core, op: &Op, value: Vector) -> Result {
    let (number, low) = (usize::from(op.dst), value.low());
    match places(op)[0] {
        Xmm => core.arch.fpu.ymm[number % 16][0] = value.bits(),
        Mm => core.arch.fpu.registers[number % 8] = MMX_EXPONENT | u128::from(low),
        Gpr32 => core.arch.set_gpr::<u32>(op.dst, low),
        Gpr64 => core.arch.set_gpr::<u64>(op.dst, low),
        Immediate => unreachable!("no instruction writes to an immediate"),
        Memory8 => core.store(op, low as u8)?,
        Memory16 => core.store(op, low as u16)?,
        Memory32 => core.store(op, low as u32)?,
        Memory64 => core.store(op, low)?,
        Memory128 => core.store(op, value)?,
        Aligned128 => core.write(core.aligned_address(op, size_of::<Vector>(), true)?, value)?,
    }
    if is_mmx(op) {
        enter_mmx(core);
    }
    Ok(())
}
