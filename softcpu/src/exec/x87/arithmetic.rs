//! What the computing instructions share: their operands, and the order of exceptions. That is a
//! stack fault, a NaN or unsupported operand, the function's own IE or ZE, a denormal operand, and
//! last whatever rounding brings.

use super::extended::{Extended, Operand, Outcome};
use super::transfer::source;
use super::words::{C0, C2, C3, DE, IE, Mode, STACK_OVERFLOW, STACK_UNDERFLOW, ZE, when};
use super::{host, pops};
use crate::core::Core;
use crate::fault::Result;
use crate::op::Op;

type Unary = fn(Extended, Mode) -> Outcome;
/// Takes the destination first.
type Binary = fn(Extended, Extended, Mode) -> Outcome;
/// Gives what replaces ST(0), and what is then pushed.
type Splitting = fn(Extended, Mode) -> (Outcome, Extended);

/// Calls `function` only if both operands are numbers.
#[inline]
fn evaluate(
    operands: Option<(Operand, Operand)>,
    mode: Mode,
    function: impl FnOnce(Extended, Extended, Mode) -> Outcome,
) -> Outcome {
    let Some((a, b)) = operands else { return Outcome::indefinite(STACK_UNDERFLOW) };
    if !(a.value.is_number() && b.value.is_number()) {
        // Every operation propagates NaNs as addition does.
        return host::add(a.value, b.value, mode);
    }
    let Outcome { value, flags } = function(a.value, b.value, mode);
    let denormal = (a.denormal || b.denormal) && flags & (IE | ZE) == 0;
    Outcome { value, flags: flags | when(denormal, DE) }
}

/// ST(0) as both operands.
fn top_twice(core: &Core) -> Option<(Operand, Operand)> {
    core.arch.fpu.st(0).map(|value| (value.into(), value.into()))
}

pub fn binary(core: &mut Core, op: &Op, function: Binary) -> Result {
    let operands = core.arch.fpu.st(op.dst).map(Operand::from).zip(source(core, op)?);
    let outcome = evaluate(operands, core.arch.fpu.mode(), function);
    core.arch.fpu.deliver(op.dst, outcome, pops(op));
    Ok(())
}

pub fn unary(core: &mut Core, function: Unary) -> Result {
    let outcome = evaluate(top_twice(core), core.arch.fpu.mode(), |x, _, mode| function(x, mode));
    core.arch.fpu.deliver(0, outcome, 0);
    Ok(())
}

/// FABS and FCHS, which take any bits for an operand.
pub fn set_sign(core: &mut Core, negative: fn(Extended) -> bool) -> Result {
    let outcome = core.arch.fpu.st(0).map(|value| Outcome::exact(value.signed(negative(value))));
    core.arch.fpu.deliver(0, outcome.unwrap_or(Outcome::indefinite(STACK_UNDERFLOW)), 0);
    Ok(())
}

/// FPREM and FPREM1. C0 and C3 change only if there is a quotient.
pub fn remainder(core: &mut Core, function: Binary) -> Result {
    let fpu = &mut core.arch.fpu;
    let operands = fpu.st(0).map(Operand::from).zip(fpu.st(1).map(Operand::from));
    let outcome = evaluate(operands, fpu.mode(), function);
    let divided = outcome.value.is_number() && !fpu.mode().traps(outcome.flags & DE);
    fpu.status &= !(C2 | when(divided, C0 | C3));
    fpu.deliver(0, outcome, 0);
    Ok(())
}

/// FXTRACT, FSINCOS and FPTAN. A function that sets C2 pushes nothing.
pub fn split(core: &mut Core, function: Splitting) -> Result {
    let mut pushed = None;
    let outcome = match top_twice(core) {
        Some(_) if core.arch.fpu.is_full() => Outcome::indefinite(STACK_OVERFLOW),
        operands => evaluate(operands, core.arch.fpu.mode(), |x, _, mode| {
            let (outcome, second) = function(x, mode);
            pushed = Some(second);
            outcome
        }),
    };
    if core.arch.fpu.raise(outcome.flags) && outcome.flags & C2 == 0 {
        core.arch.fpu.set_st(0, outcome.value);
        core.arch.fpu.push(pushed.unwrap_or(outcome.value));
    }
    Ok(())
}

/// For the circular functions, which set C2 again if the operand is out of range.
pub fn clear_c2(core: &mut Core) -> &mut Core {
    core.arch.fpu.status &= !C2;
    core
}
