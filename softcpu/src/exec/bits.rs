//! Bit tests, scans and counts, CRC32, and ADX.

use iced_x86::{Instruction, Mnemonic};

use super::operand_size;
use super::place::{Dst, First, Second, Source, Target};
use crate::core::Core;
use crate::fault::Result;
use crate::op::{Handler, IMMEDIATE, MEMORY, Op};
use crate::status::Status;
use crate::word::{Word, mask, sized};

const TEST: u8 = 0;
const SET: u8 = 1;
const RESET: u8 = 2;
const COMPLEMENT: u8 = 3;

pub(super) fn decode(instruction: &Instruction, _: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let size = || operand_size(instruction, 0);
    Some(match instruction.mnemonic() {
        Bt => sized!(size(), bit_test, TEST),
        Bts => sized!(size(), bit_test, SET),
        Btr => sized!(size(), bit_test, RESET),
        Btc => sized!(size(), bit_test, COMPLEMENT),
        Bsf => sized!(size(), bit_scan, true),
        Bsr => sized!(size(), bit_scan, false),
        Tzcnt => sized!(size(), count_zeros, true),
        Lzcnt => sized!(size(), count_zeros, false),
        Adcx => sized!(size(), add_through, { Status::CF }),
        Adox => sized!(size(), add_through, { Status::OF }),
        Popcnt => sized!(size(), popcnt),
        Crc32 => sized!(operand_size(instruction, 1), crc32),
        _ => return None,
    })
}

fn bit_test<T: Word, const OPERATION: u8>(core: &mut Core, op: &Op) -> Result {
    let position = if op.src == IMMEDIATE { op.imm } else { core.arch.gpr::<T>(op.src) };
    let bit = 1 << (position % u64::from(T::BITS));
    let changed = |value: u64| match OPERATION {
        SET => value | bit,
        RESET => value & !bit,
        _ => value ^ bit,
    };
    let writes = OPERATION != TEST;
    let value = if op.dst == MEMORY && op.src != IMMEDIATE {
        // A register's bit offset is signed, and reaches beyond the operand.
        let words = T::signed(position) >> T::BITS.ilog2();
        let offset = core.offset(op).wrapping_add_signed(words * T::BYTES as i64);
        let offset = offset & mask(op.address_size);
        let linear = core.segmented(op.segment, offset, T::BYTES, writes)?;
        let value = if writes { core.read_for_write::<T>(linear) } else { core.read(linear) };
        let value = value?.zero_extend();
        if writes {
            core.write(linear, T::truncate(changed(value)))?;
        }
        value
    } else if writes {
        let value = First::read_for_write::<T>(core, op)?;
        First::write::<T>(core, op, changed(value))?;
        value
    } else {
        First::read::<T>(core, op)?
    };
    core.arch.status = Status(core.arch.status.0 & Status::ZF).with(Status::CF, value & bit != 0);
    Ok(())
}

/// A zero source leaves the destination alone, as software has come to rely on.
fn bit_scan<T: Word, const FORWARD: bool>(core: &mut Core, op: &Op) -> Result {
    let value = Second::read::<T>(core, op)?;
    if value != 0 {
        let position = if FORWARD { value.trailing_zeros() } else { value.ilog2() };
        core.arch.set_gpr::<T>(op.dst, position.into());
    }
    core.arch.status = Status(0).with(Status::ZF, value == 0);
    Ok(())
}

fn count_zeros<T: Word, const TRAILING: bool>(core: &mut Core, op: &Op) -> Result {
    let value = Second::read::<T>(core, op)?;
    let count = if TRAILING {
        value.trailing_zeros().min(T::BITS)
    } else {
        value.leading_zeros() - (u64::BITS - T::BITS)
    };
    core.arch.status = Status(0).with(Status::CF, value == 0).with(Status::ZF, count == 0);
    Dst::write::<T>(core, op, count.into())
}

/// Adds with `FLAG` as the carry, and changes no other flag.
fn add_through<T: Word, const FLAG: u16>(core: &mut Core, op: &Op) -> Result {
    let sum = u128::from(Second::read::<T>(core, op)?)
        + u128::from(core.arch.gpr::<T>(op.dst))
        + u128::from(core.arch.status.has(FLAG));
    core.arch.status = core.arch.status.with(FLAG, sum >> T::BITS != 0);
    Dst::write::<T>(core, op, sum as u64)
}

fn popcnt<T: Word>(core: &mut Core, op: &Op) -> Result {
    let value = Second::read::<T>(core, op)?;
    core.arch.status = Status(0).with(Status::ZF, value == 0);
    Dst::write::<T>(core, op, value.count_ones().into())
}

fn crc32<T: Word>(core: &mut Core, op: &Op) -> Result {
    /// Castagnoli's polynomial, bit-reflected.
    const POLYNOMIAL: u64 = 0x82F6_3B78;
    let mut crc = Second::read::<T>(core, op)? ^ core.arch.gpr::<u32>(op.dst);
    for _ in 0..T::BITS {
        crc = crc >> 1 ^ ((crc & 1) * POLYNOMIAL);
    }
    Dst::write::<u32>(core, op, crc)
}
