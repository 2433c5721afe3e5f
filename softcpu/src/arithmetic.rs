//! The floating-point arithmetic that performance events count.
//!
//! The instructions are those in Intel's descriptions of FP_ARITH_INST_RETIRED. Comparisons,
//! conversions, rounding, logic, moves and x87 are not among them.

use iced_x86::{CpuidFeature, Instruction, MemorySize, Mnemonic};

use crate::core::Core;
use crate::cpu::Cpu;
use crate::op::Op;
use crate::privilege::Privilege;

/// What an instruction does to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Also subtraction, and the horizontal and alternating forms.
    Add,
    Multiply,
    /// Also the square root.
    Divide,
    MultiplyAdd,
    DotProduct,
    /// MIN, MAX, RCP and RSQRT.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Scalar,
    Packed128,
    Packed256,
}

/// A class of SSE and AVX instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    pub operation: Operation,
    pub width: Width,
    pub double: bool,
}

const OPERATIONS: [Operation; 6] = {
    use Operation::*;
    [Add, Multiply, Divide, MultiplyAdd, DotProduct, Other]
};
const WIDTHS: [Width; 3] = [Width::Scalar, Width::Packed128, Width::Packed256];
const CLASSES: usize = 2 * WIDTHS.len() * OPERATIONS.len();

impl Arithmetic {
    pub(crate) fn of(instruction: &Instruction) -> Option<Self> {
        use MemorySize::*;
        let operation = operation(instruction)?;
        // A form has this size whether or not its operand is in memory.
        let (width, double) = match instruction.memory_size() {
            Float32 => (Width::Scalar, false),
            Float64 => (Width::Scalar, true),
            Packed128_Float32 => (Width::Packed128, false),
            Packed128_Float64 => (Width::Packed128, true),
            Packed256_Float32 => (Width::Packed256, false),
            Packed256_Float64 => (Width::Packed256, true),
            _ => return None,
        };
        Some(Self { operation, width, double })
    }

    pub(crate) fn number(self) -> u8 {
        2 * (WIDTHS.len() as u8 * self.operation as u8 + self.width as u8) + u8::from(self.double)
    }

    fn with_number(number: usize) -> Self {
        let (operation, width) = (number / 2 / WIDTHS.len(), number / 2 % WIDTHS.len());
        Self { operation: OPERATIONS[operation], width: WIDTHS[width], double: number % 2 == 1 }
    }
}

#[rustfmt::skip]
fn operation(instruction: &Instruction) -> Option<Operation> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        Addss | Addsd | Addps | Addpd | Vaddss | Vaddsd | Vaddps | Vaddpd
        | Subss | Subsd | Subps | Subpd | Vsubss | Vsubsd | Vsubps | Vsubpd
        | Haddps | Haddpd | Hsubps | Hsubpd | Vhaddps | Vhaddpd | Vhsubps | Vhsubpd
        | Addsubps | Addsubpd | Vaddsubps | Vaddsubpd => Operation::Add,
        Mulss | Mulsd | Mulps | Mulpd | Vmulss | Vmulsd | Vmulps | Vmulpd => Operation::Multiply,
        Divss | Divsd | Divps | Divpd | Vdivss | Vdivsd | Vdivps | Vdivpd
        | Sqrtss | Sqrtsd | Sqrtps | Sqrtpd
        | Vsqrtss | Vsqrtsd | Vsqrtps | Vsqrtpd => Operation::Divide,
        Dpps | Dppd | Vdpps | Vdppd => Operation::DotProduct,
        Minss | Minsd | Minps | Minpd | Vminss | Vminsd | Vminps | Vminpd
        | Maxss | Maxsd | Maxps | Maxpd | Vmaxss | Vmaxsd | Vmaxps | Vmaxpd
        | Rcpss | Rcpps | Vrcpss | Vrcpps
        | Rsqrtss | Rsqrtps | Vrsqrtss | Vrsqrtps => Operation::Other,
        _ if instruction.cpuid_features() == [CpuidFeature::FMA] => Operation::MultiplyAdd,
        _ => return None,
    })
}

/// How many instructions of each class have retired in ring 0, and in the outer rings.
#[derive(Clone)]
#[repr(transparent)]
pub(crate) struct Totals([[u64; CLASSES]; 2]);

impl Default for Totals {
    fn default() -> Self {
        Self([[0; CLASSES]; 2])
    }
}

impl Totals {
    /// Where one total lies, for translated code.
    pub const fn offset(user: bool, class: u8) -> usize {
        assert!((class as usize) < CLASSES);
        size_of::<u64>() * (CLASSES * user as usize + class as usize)
    }
}

impl Core {
    /// These have just retired.
    #[inline(always)]
    pub fn count_arithmetic(&mut self, ops: &[Op], privilege: Privilege) {
        if self.run.limits.count_arithmetic {
            let totals = &mut self.records.arithmetic.0[privilege];
            ops.iter().filter_map(Op::arithmetic).for_each(|class| totals[usize::from(class)] += 1);
        }
    }
}

impl Cpu {
    /// What [`Limits::count_arithmetic`](crate::Limits::count_arithmetic) has counted: each class
    /// that has retired, whether in an outer ring, and how often.
    pub fn arithmetic(&self) -> impl Iterator<Item = (Arithmetic, bool, u64)> {
        let rings = if self.core.run.limits.count_arithmetic { 2 } else { 0 };
        let totals = self.core.records.arithmetic.0[..rings].as_flattened().iter().enumerate();
        totals.filter(|&(_, &total)| total != 0).map(|(index, &total)| {
            (Arithmetic::with_number(index % CLASSES), index >= CLASSES, total)
        })
    }

    /// Starts those counts afresh. Call it after each run that has counted.
    #[inline]
    pub fn clear_arithmetic(&mut self) {
        if self.core.run.limits.count_arithmetic {
            self.core.records.arithmetic = Totals::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::Code;

    use super::*;

    #[test]
    fn each_form_has_the_class_that_its_name_spells() {
        let is_offered = |code: &Code| {
            code.cpuid_features().iter().all(|&feature| crate::IMPLEMENTED.decodes(feature))
        };
        let mut forms = 0;
        for code in Code::values().filter(is_offered) {
            let mut instruction = Instruction::default();
            instruction.set_code(code);
            let Some(operation) = operation(&instruction) else { continue };
            let name = format!("{:?}", code.mnemonic());
            let width = match format!("{code:?}").contains("ymm") {
                _ if name.ends_with("ss") || name.ends_with("sd") => Width::Scalar,
                true => Width::Packed256,
                false => Width::Packed128,
            };
            let class = Arithmetic { operation, width, double: name.ends_with('d') };
            assert_eq!(Arithmetic::of(&instruction), Some(class), "{code:?}");
            assert_eq!(Arithmetic::with_number(class.number().into()), class);
            forms += 1;
        }
        // Seven plain operations, three horizontal or alternating, DPP, two estimates, and FMA.
        assert_eq!(forms, 7 * 10 + 3 * 6 + 5 + 2 * 5 + 96);
    }
}
