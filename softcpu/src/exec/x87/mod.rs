//! The x87 instructions, WAIT, FXSAVE and FXRSTOR, with the same results on every host.
//!
//! Where the manual leaves a choice, an undefined C0, C2 or C3 keeps its value, and the last opcode
//! and data pointer are recorded only at an unmasked exception, as on recent Intel CPUs. There is
//! no FERR# pin: an exception is reported as #MF whatever CR0.NE says.

mod arithmetic;
mod compare;
mod control;
mod extended;
mod host;
mod scaling;
mod stack;
mod transcendental;
mod transfer;
mod wide;
pub(super) mod words;

use iced_x86::{Instruction, Mnemonic as M, OpKind};
use x86::{Cr0, Linear};

use self::arithmetic::{binary, clear_c2, remainder, set_sign, split, unary};
use self::compare::Kind::{Ordered, Unordered};
pub(super) use self::control::{narrow_pointers, vector_count};
pub(crate) use self::stack::FloatUnit;
use self::transfer::{load_constant, move_if};
use self::wide::Wide;
use self::words::ES;
use crate::arch::RIP;
use crate::core::Core;
use crate::fault::{Fault, Result, require};
use crate::op::{Handler, MEMORY, Op};
use crate::status::Status;

fn require_available(core: &Core) -> Result {
    require(!core.arch.sys.cr0.has_any(Cr0::EM | Cr0::TS), Fault::DeviceNotAvailable)
}

pub(super) fn require_no_exception(core: &Core) -> Result {
    require(core.arch.fpu.status & ES == 0, Fault::X87)
}

/// What an instruction that waits checks first.
fn require_ready(core: &Core) -> Result {
    require_available(core)?;
    require_no_exception(core)
}

/// How many registers the instruction pops, which [`Op::imm`] holds.
fn pops(op: &Op) -> u8 {
    op.imm as u8
}

/// Runs any instruction but a control instruction, and records it as the last one.
#[inline(never)]
fn run_numeric(core: &mut Core, op: &Op, body: Handler) -> Result {
    require_ready(core)?;
    body(core, op)?;
    // Real mode's images hold linear addresses, and the others offsets.
    let next =
        if core.arch.protected_mode() { core.arch.regs[RIP] } else { core.arch.linear_ip().0 };
    let last = Linear(next.wrapping_sub(op.length.into()));
    core.arch.fpu.last_ip =
        if core.arch.bitness() == 64 { last } else { last.wrapped_to_32_bits() }.0;
    if core.arch.fpu.status & ES != 0 {
        record_exception(core, op);
    }
    Ok(())
}

#[cold]
fn record_exception(core: &mut Core, op: &Op) {
    if op.has_memory() {
        let base =
            if core.arch.protected_mode() { 0 } else { core.arch.sys.segments[op.segment].base };
        core.arch.fpu.last_dp = base.wrapping_add(core.offset(op));
    }
    // An `Op` has no room for the opcode, so find it again: no prefix looks like an escape.
    let next = core.arch.linear_ip().0;
    core.arch.fpu.last_opcode = (2..=op.length)
        .rev()
        .find_map(|back| {
            match core.read_system::<[u8; 2]>(Linear(next.wrapping_sub(back.into()))) {
                Ok([escape @ 0xD8..=0xDF, modrm]) => Some(u16::from_be_bytes([escape & 7, modrm])),
                _ => None,
            }
        })
        .unwrap_or(0);
}

/// A match whose arms give handlers for [`run_numeric`] to run.
macro_rules! numeric {
    (match $value:expr; $($pattern:pat => $body:expr,)*) => {
        match $value {
            $($pattern => Some(|core, op| run_numeric(core, op, $body)),)*
            _ => None,
        }
    };
}

fn numeric_handler(instruction: &Instruction) -> Option<Handler> {
    numeric! {
        match instruction.mnemonic();
        M::Fld | M::Fild | M::Fbld => transfer::load,
        M::Fst | M::Fstp | M::Fist | M::Fistp | M::Fbstp => transfer::store,
        M::Fisttp => transfer::store_truncated,
        M::Fstpnce => transfer::store_unchecked,
        M::Fxch => transfer::exchange,
        M::Ffree | M::Ffreep => transfer::free,
        M::Fincstp => |core, _| transfer::rotate(core, 1),
        M::Fdecstp => |core, _| transfer::rotate(core, 7),
        M::Fnop => |_, _| Ok(()),

        M::Fcmovb => |core, op| move_if(core, op, Status::CF, true),
        M::Fcmovnb => |core, op| move_if(core, op, Status::CF, false),
        M::Fcmove => |core, op| move_if(core, op, Status::ZF, true),
        M::Fcmovne => |core, op| move_if(core, op, Status::ZF, false),
        M::Fcmovbe => |core, op| move_if(core, op, Status::CF | Status::ZF, true),
        M::Fcmovnbe => |core, op| move_if(core, op, Status::CF | Status::ZF, false),
        M::Fcmovu => |core, op| move_if(core, op, Status::PF, true),
        M::Fcmovnu => |core, op| move_if(core, op, Status::PF, false),

        M::Fldz => |core, _| load_constant(core, Wide::integer(0)),
        M::Fld1 => |core, _| load_constant(core, Wide::ONE),
        M::Fldpi => |core, _| load_constant(core, Wide::PI),
        M::Fldl2t => |core, _| load_constant(core, Wide::LOG2_10),
        M::Fldl2e => |core, _| load_constant(core, Wide::LOG2_E),
        M::Fldlg2 => |core, _| load_constant(core, Wide::LOG10_2),
        M::Fldln2 => |core, _| load_constant(core, Wide::LN_2),

        M::Fadd | M::Faddp | M::Fiadd => |core, op| binary(core, op, host::add),
        M::Fsub | M::Fsubp | M::Fisub => |core, op| binary(core, op, host::subtract),
        M::Fsubr | M::Fsubrp | M::Fisubr => |core, op| binary(core, op, host::subtract_reversed),
        M::Fmul | M::Fmulp | M::Fimul => |core, op| binary(core, op, host::multiply),
        M::Fdiv | M::Fdivp | M::Fidiv => |core, op| binary(core, op, host::divide),
        M::Fdivr | M::Fdivrp | M::Fidivr => |core, op| binary(core, op, host::divide_reversed),
        M::Fsqrt => |core, _| unary(core, host::square_root),
        M::Frndint => |core, _| unary(core, host::round_to_integer),
        M::Fabs => |core, _| set_sign(core, |_| false),
        M::Fchs => |core, _| set_sign(core, |value| !value.is_negative()),
        M::Fscale => |core, op| binary(core, op, scaling::scale),
        M::Fxtract => |core, _| split(core, scaling::extract),
        M::Fprem => |core, _| remainder(core, scaling::remainder::<false>),
        M::Fprem1 => |core, _| remainder(core, scaling::remainder::<true>),

        M::Fsin => |core, _| unary(clear_c2(core), transcendental::sine),
        M::Fcos => |core, _| unary(clear_c2(core), transcendental::cosine),
        M::Fsincos => |core, _| split(clear_c2(core), transcendental::sine_and_cosine),
        M::Fptan => |core, _| split(clear_c2(core), transcendental::tangent_and_one),
        M::Fpatan => |core, op| binary(core, op, transcendental::angle),
        M::F2xm1 => |core, _| unary(core, transcendental::power_of_two_minus_one),
        M::Fyl2x => |core, op| binary(core, op, transcendental::y_log2),
        M::Fyl2xp1 => |core, op| binary(core, op, transcendental::y_log2_one_plus),

        M::Fcom | M::Fcomp | M::Fcompp | M::Ficom | M::Ficomp => {
            |core, op| compare::to_codes(core, op, Ordered)
        },
        M::Fucom | M::Fucomp | M::Fucompp => |core, op| compare::to_codes(core, op, Unordered),
        M::Fcomi | M::Fcomip => |core, op| compare::to_rflags(core, op, Ordered),
        M::Fucomi | M::Fucomip => |core, op| compare::to_rflags(core, op, Unordered),
        M::Ftst => |core, _| compare::test(core),
        M::Fxam => |core, _| compare::examine(core),
    }
}

fn control_handler(instruction: &Instruction) -> Option<Handler> {
    Some(match instruction.mnemonic() {
        M::Wait => control::wait,
        M::Fneni | M::Fndisi | M::Fnsetpm => control::obsolete,
        M::Fninit => control::initialize,
        M::Fnclex => control::clear_exceptions,
        M::Fldcw => control::load_control,
        M::Fnstcw => control::store_control,
        M::Fnstsw => control::store_status,
        M::Fnstenv | M::Fnsave => control::save,
        M::Fldenv | M::Frstor => control::restore,
        M::Fxsave => control::fxsave::<false>,
        M::Fxsave64 => control::fxsave::<true>,
        M::Fxrstor => control::fxrstor::<false>,
        M::Fxrstor64 => control::fxrstor::<true>,
        _ => return None,
    })
}

/// The destination and the source, implied ones included.
fn operands(instruction: &Instruction) -> (u8, u8) {
    let operand = |i| match instruction.op_kind(i) {
        OpKind::Memory => MEMORY,
        _ => instruction.op_register(i).number() as u8,
    };
    match (instruction.mnemonic(), instruction.op_count()) {
        (M::Fst | M::Fstp | M::Fstpnce | M::Fist | M::Fistp | M::Fisttp | M::Fbstp, _) => {
            (operand(0), 0)
        }
        (M::Fpatan | M::Fyl2x | M::Fyl2xp1, _) => (1, 0),
        (_, 0) => (0, 1),
        (_, 1) => (0, operand(0)),
        _ => (operand(0), operand(1)),
    }
}

pub(super) fn decode(instruction: &Instruction, op: &mut Op) -> Option<Handler> {
    if let Some(handler) = control_handler(instruction) {
        op.aux = instruction.memory_size().size() as u8;
        return Some(handler);
    }
    let handler = numeric_handler(instruction)?;
    (op.dst, op.src) = operands(instruction);
    op.aux = transfer::format(instruction.memory_size());
    op.imm = instruction.fpu_stack_increment_info().increment().max(0) as u64;
    Some(handler)
}
