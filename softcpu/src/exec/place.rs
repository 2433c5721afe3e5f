//! Where an integer operand lives, as a type, so that a handler is compiled for each form.

use crate::core::Core;
use crate::fault::Result;
use crate::op::{MEMORY, Op};
use crate::word::Word;

pub(super) trait Source {
    /// The operand, zero-extended.
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64>;
}

pub(super) trait Target: Source {
    fn write<T: Word>(core: &mut Core, op: &Op, value: u64) -> Result;

    #[inline(always)]
    fn read_for_write<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        Self::read::<T>(core, op)
    }
}

/// The register that is the first operand.
pub(super) struct Dst;
/// The register that is the second operand.
pub(super) struct Src;
pub(super) struct Mem;
pub(super) struct Imm;
/// The first operand, in a register or in memory, for instructions too rare to specialise.
pub(super) struct First;
/// Likewise the second operand.
pub(super) struct Second;

impl Source for Dst {
    #[inline(always)]
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        Ok(core.arch.gpr::<T>(op.dst))
    }
}

impl Target for Dst {
    #[inline(always)]
    fn write<T: Word>(core: &mut Core, op: &Op, value: u64) -> Result {
        core.arch.set_gpr::<T>(op.dst, value);
        Ok(())
    }
}

impl Source for Src {
    #[inline(always)]
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        Ok(core.arch.gpr::<T>(op.src))
    }
}

impl Source for Imm {
    #[inline(always)]
    fn read<T: Word>(_: &mut Core, op: &Op) -> Result<u64> {
        Ok(op.imm & T::MASK)
    }
}

impl Source for Mem {
    #[inline(always)]
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        core.load::<T>(op).map(T::zero_extend)
    }
}

impl Target for Mem {
    #[inline(always)]
    fn write<T: Word>(core: &mut Core, op: &Op, value: u64) -> Result {
        core.store(op, T::truncate(value))
    }

    #[inline(always)]
    fn read_for_write<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        core.read_for_write::<T>(core.address(op, T::BYTES, true)?).map(T::zero_extend)
    }
}

impl Source for First {
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        if op.dst == MEMORY { Mem::read::<T>(core, op) } else { Dst::read::<T>(core, op) }
    }
}

impl Target for First {
    fn write<T: Word>(core: &mut Core, op: &Op, value: u64) -> Result {
        if op.dst == MEMORY {
            Mem::write::<T>(core, op, value)
        } else {
            Dst::write::<T>(core, op, value)
        }
    }

    fn read_for_write<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        if op.dst == MEMORY { Mem::read_for_write::<T>(core, op) } else { Dst::read::<T>(core, op) }
    }
}

impl Source for Second {
    fn read<T: Word>(core: &mut Core, op: &Op) -> Result<u64> {
        if op.src == MEMORY { Mem::read::<T>(core, op) } else { Src::read::<T>(core, op) }
    }
}

/// The handler `$name::<T, Target, Source, ...>` for a two-operand instruction's form.
macro_rules! two_operands {
    ($op:expr, $bytes:expr, $name:ident $(, $argument:tt)*) => {{
        use $crate::exec::place::{Dst, Imm, Mem, Src};
        use $crate::op::{IMMEDIATE, MEMORY};
        match ($op.dst, $op.src) {
            (MEMORY, IMMEDIATE) => sized!($bytes, $name, Mem, Imm $(, $argument)*),
            (MEMORY, _) => sized!($bytes, $name, Mem, Src $(, $argument)*),
            (_, IMMEDIATE) => sized!($bytes, $name, Dst, Imm $(, $argument)*),
            (_, MEMORY) => sized!($bytes, $name, Dst, Mem $(, $argument)*),
            _ => sized!($bytes, $name, Dst, Src $(, $argument)*),
        }
    }};
}
pub(super) use two_operands;
