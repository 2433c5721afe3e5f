//! Retired floating-point arithmetic, and what each vendor's event makes of it.

use crate::signal::{Signal, Tally};

/// What an SSE or AVX instruction does to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// ADD, SUB, HADD, HSUB and ADDSUB.
    Add,
    /// MUL.
    Multiply,
    /// DIV and SQRT.
    Divide,
    /// Every FMA instruction.
    MultiplyAdd,
    /// DPPS and DPPD.
    DotProduct,
    /// MIN, MAX, RCP and RSQRT.
    Other,
}

/// How much of a register it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Width {
    /// One element.
    Scalar,
    /// An XMM register.
    Packed128,
    /// A YMM register.
    Packed256,
}

/// The size of its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits.
    Single,
    /// 64 bits.
    Double,
}

/// So many retired instructions of one kind, for [`Pmu::arithmetic`](crate::Pmu::arithmetic).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// What they do.
    pub operation: Operation,
    /// To how much of a register.
    pub width: Width,
    /// To elements of which size.
    pub precision: Precision,
    /// Whether they ran in an outer ring.
    pub user: bool,
    /// How many there were.
    pub instructions: u64,
}

/// The most that one instruction adds to Intel's event: FMA and DPP count twice.
pub(crate) const MOST_COUNTS: u64 = 2;
/// And to AMD's: two operations on each of eight elements.
pub(crate) const MOST_FLOPS: u64 = 16;

impl Arithmetic {
    pub(crate) fn add_to(self, tally: &mut Tally) {
        use Signal::*;
        let (kind, elements) = match (self.width, self.precision) {
            (Width::Scalar, Precision::Double) => (ScalarDouble, 1),
            (Width::Scalar, Precision::Single) => (ScalarSingle, 1),
            (Width::Packed128, Precision::Double) => (Double128, 2),
            (Width::Packed128, Precision::Single) => (Single128, 4),
            (Width::Packed256, Precision::Double) => (Double256, 4),
            (Width::Packed256, Precision::Single) => (Single256, 8),
        };
        let (counts, flops): (u64, &[Signal]) = match self.operation {
            Operation::Add => (1, &[AddFlop]),
            Operation::Multiply => (1, &[MultiplyFlop]),
            Operation::Divide => (1, &[DivideFlop]),
            Operation::MultiplyAdd => (2, &[MultiplyAddFlop; 2]),
            Operation::DotProduct => (2, &[MultiplyFlop, AddFlop]),
            Operation::Other => (1, &[]),
        };
        tally.add(kind, counts * self.instructions);
        flops.iter().for_each(|&flop| tally.add(flop, elements * self.instructions));
    }
}
