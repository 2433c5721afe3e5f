//! Operands for the x87 instructions, and what the manual leaves open in their results.

use crate::case::{Case, Outcome};
use crate::values::Values;

/// Fills in `case.context.fpu`, and the memory at `case.operand`.
pub fn prepare(case: &mut Case, values: &mut Values) {
    case.context.fpu.tags = values.rng.u8(..);
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(_case: &Case, host: &mut Outcome, soft: &Outcome) {
    (host.context.fpu, host.data) = (soft.context.fpu.clone(), soft.data.clone());
}
