//! Comparison and classification.

use std::cmp::Ordering;

use super::extended::{Class, Extended, Operand};
use super::transfer::source;
use super::words::{C0, C1, C2, C3, DE, IE, STACK_UNDERFLOW, when};
use super::{FloatUnit, pops};
use crate::core::Core;
use crate::fault::Result;
use crate::op::Op;
use crate::status::Status;

/// Whether a quiet NaN is an invalid operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordered,
    Unordered,
}

/// Compares ST(0) with `other`, raises exceptions and pops. Returns C0, C2 and C3.
fn compare(fpu: &mut FloatUnit, other: Option<Operand>, kind: Kind, pops: u8) -> u16 {
    const UNORDERED: u16 = C0 | C2 | C3;
    let allowed = |x: Operand| {
        x.value.is_number() || kind == Kind::Unordered && x.value.class() == Class::QuietNan
    };
    let (codes, flags) = match fpu.st(0).map(Operand::from).zip(other) {
        None => (UNORDERED, STACK_UNDERFLOW),
        Some((a, b)) => {
            let denormal = when(a.denormal || b.denormal, DE);
            match a.value.compare(b.value) {
                None => (UNORDERED, when(!(allowed(a) && allowed(b)), IE)),
                Some(Ordering::Less) => (C0, denormal),
                Some(Ordering::Equal) => (C3, denormal),
                Some(Ordering::Greater) => (0, denormal),
            }
        }
    };
    if fpu.raise(flags) {
        fpu.pop(pops);
    }
    codes
}

fn set_codes(fpu: &mut FloatUnit, codes: u16) {
    fpu.status = fpu.status & !(C0 | C1 | C2 | C3) | codes;
}

/// FCOM, FUCOM, FICOM and their popping forms.
pub fn to_codes(core: &mut Core, op: &Op, kind: Kind) -> Result {
    let other = source(core, op)?;
    let codes = compare(&mut core.arch.fpu, other, kind, pops(op));
    set_codes(&mut core.arch.fpu, codes);
    Ok(())
}

/// FCOMI, FUCOMI and their popping forms.
pub fn to_rflags(core: &mut Core, op: &Op, kind: Kind) -> Result {
    let other = source(core, op)?;
    let codes = compare(&mut core.arch.fpu, other, kind, pops(op));
    core.arch.status = Status::default()
        .with(Status::CF, codes & C0 != 0)
        .with(Status::PF, codes & C2 != 0)
        .with(Status::ZF, codes & C3 != 0);
    Ok(())
}

/// FTST.
pub fn test(core: &mut Core) -> Result {
    let codes = compare(&mut core.arch.fpu, Some(Extended::ZERO.into()), Kind::Ordered, 0);
    set_codes(&mut core.arch.fpu, codes);
    Ok(())
}

/// FXAM.
pub fn examine(core: &mut Core) -> Result {
    let codes = match core.arch.fpu.st(0).map(Extended::class) {
        Some(Class::Unsupported) => 0,
        Some(Class::QuietNan | Class::SignallingNan) => C0,
        Some(Class::Normal) => C2,
        Some(Class::Infinity) => C2 | C0,
        Some(Class::Zero) => C3,
        None => C3 | C0,
        Some(Class::Denormal) => C3 | C2,
    };
    let sign = when(core.arch.fpu.contents(0).is_negative(), C1);
    set_codes(&mut core.arch.fpu, codes | sign);
    Ok(())
}
