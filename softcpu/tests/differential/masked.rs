//! Operands for gathers and masked moves, and what the manuals leave open when they fault.

use iced_x86::{Instruction, Mnemonic as M, Register};
use x86::Fpu;

use crate::case::{Case, Outcome};
use crate::faults::is_of_memory;
use crate::layout::*;
use crate::values::Values;

pub fn is_move(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq)
}

/// A register as lanes of some number of bytes.
#[derive(Clone, Copy)]
pub struct Lanes(pub Register, pub usize);

impl Lanes {
    pub fn count(self) -> usize {
        self.0.size() / self.1
    }

    /// The half, shift and mask of a lane.
    fn field(self, lane: usize) -> (usize, usize, u128) {
        (lane * self.1 / 16, 8 * (lane * self.1 % 16), u128::MAX >> (128 - 8 * self.1))
    }

    pub fn get(self, fpu: &Fpu, lane: usize) -> u64 {
        let (half, shift, mask) = self.field(lane);
        (fpu.ymm[self.0.number()][half] >> shift & mask) as u64
    }

    pub fn set(self, fpu: &mut Fpu, lane: usize, value: u64) {
        let (half, shift, mask) = self.field(lane);
        let bits = &mut fpu.ymm[self.0.number()][half];
        *bits = *bits & !(mask << shift) | (u128::from(value) & mask) << shift;
    }

    fn selects(self, fpu: &Fpu, lane: usize) -> bool {
        self.get(fpu, lane) >> (8 * self.1 - 1) != 0
    }
}

fn mask(instruction: &Instruction) -> Lanes {
    let operand = if instruction.is_vsib() { 2 } else { 1 };
    Lanes(instruction.op_register(operand), instruction.memory_size().element_size())
}

fn indexes(instruction: &Instruction) -> Lanes {
    Lanes(instruction.memory_index(), if instruction.is_vsib64() { 8 } else { 4 })
}

pub fn prepare(case: &mut Case, values: &mut Values) {
    let (instruction, fpu) = (&case.instruction, &mut case.context.fpu);
    let mask = mask(instruction);
    let (first_few, any) = ((1 << values.rng.usize(..=mask.count())) - 1, values.rng.u32(..));
    let selected = values.pick(&[0, u32::MAX, first_few, !first_few, any, any, any, any]);
    for lane in 0..mask.count() {
        let sign = 1 << (8 * mask.1 - 1);
        let rest = values.integer() & (sign - 1);
        mask.set(fpu, lane, if selected >> lane & 1 == 0 { rest } else { sign | rest });
    }
    if !instruction.is_vsib() {
        return;
    }
    // The operand is where an index of zero leads, and may be non-canonical.
    let operand = case.operand.expect("a gather has one");
    let window = operand & !(WINDOW_SIZE - 1);
    let indexes = indexes(instruction);
    let far = indexes.1 == 8 && instruction.memory_base().is_gpr64();
    for lane in 0..indexes.count() {
        let window = if far && values.one_in(8) { HIGH_WINDOW } else { window };
        let offset = match values.rng.u32(..32) {
            0 => values.rng.u64(DATA.start - PAGE / 2..DATA.end + PAGE / 2),
            1 => values.pick(&[DATA.start, MIDDLE, DATA.end]) - values.rng.u64(..8),
            _ => values.rng.u64(DATA.start + 8..DATA.end - 16),
        };
        let distance = (window + offset).wrapping_sub(operand) as i64;
        let index = distance / i64::from(instruction.memory_index_scale());
        let is_used = lane < mask.count() && selected >> lane & 1 != 0;
        indexes.set(fpu, lane, if is_used { index as u64 } else { values.integer() });
    }
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let (instruction, before) = (&case.instruction, &case.context.fpu);
    if !(host.faulted(case) && is_of_memory(host.exception.vector)) {
        return;
    }
    let mask = mask(instruction);
    if !instruction.is_vsib() {
        // AMD's manual lets an element that is not selected fault.
        if !soft.faulted(case) && (0..mask.count()).any(|lane| !mask.selects(before, lane)) {
            *host = soft.clone();
        }
        return;
    }
    // The elements below the fault are done. Those above it may be, and the rest of both registers
    // may have been normalized or cleared.
    let data = Lanes(instruction.op0_register(), mask.1);
    let mut expected = before.clone();
    let theirs = &mut host.context.fpu;
    for lane in (0..mask.count().min(indexes(instruction).count()))
        .filter(|&lane| mask.selects(before, lane))
        .take_while(|&lane| !mask.selects(theirs, lane))
    {
        data.set(&mut expected, lane, data.get(theirs, lane));
        mask.set(&mut expected, lane, mask.get(theirs, lane));
    }
    for number in [data.0.number(), mask.0.number()] {
        theirs.ymm[number] = expected.ymm[number];
    }
}
