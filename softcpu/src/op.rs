//! A decoded instruction, in the form that the interpreter runs.

use x86::Sreg;

use crate::arithmetic::Arithmetic;
use crate::core::Core;
use crate::fault::Result;
use crate::retired::{BranchKind, Counts};

/// Runs one instruction. RIP already points past it.
pub(crate) type Handler = fn(&mut Core, &Op) -> Result;

/// In [`Op::dst`] or [`Op::src`]: the operand is in memory.
pub(crate) const MEMORY: u8 = 0xFF;
/// Likewise: the operand is [`Op::imm`].
pub(crate) const IMMEDIATE: u8 = 0xFE;
/// Added to the numbers of RAX to RBX to name AH to BH.
pub(crate) const HIGH_BYTE: u8 = 0x20;

/// Nothing in an `Op` depends on its address, so every mapping of a page shares it.
#[derive(Clone, Copy)]
pub(crate) struct Op {
    pub handler: Handler,
    /// The immediate, sign-extended as the instruction does, or a branch's displacement. A VEX
    /// instruction's is one byte, above which lie [`Self::third`] and its fourth operand.
    pub imm: u64,
    pub displacement: i32,
    /// Indexes of `Arch::regs`, where RIP and a zero follow the general registers.
    pub base: u8,
    pub index: u8,
    /// The index is shifted left by this much.
    pub scale: u8,
    pub segment: Sreg,
    /// In bytes.
    pub address_size: u8,
    /// The register numbers of the first and second operands, each in its own register file.
    pub dst: u8,
    pub src: u8,
    /// For the handler's own use.
    pub aux: u8,
    pub length: u8,
    pub cycles: u8,
    pub traits: u8,
    pub branch: Option<BranchKind>,
}

impl Op {
    /// The memory operand has a 64-bit address and no segment base.
    pub const FLAT: u8 = 1 << 0;
    pub const LOADS: u8 = 1 << 1;
    pub const STORES: u8 = 1 << 2;
    /// The instruction may change the mode, unblock an event, read the time or need a reply, so
    /// it is a block of its own.
    pub const ALONE: u8 = 1 << 3;
    /// It cannot fail, and sets every status flag without reading one.
    pub const REPLACES_FLAGS: u8 = 1 << 4;
    /// It cannot fail, and has nothing to do with the status flags.
    pub const PASSES_FLAGS: u8 = 1 << 5;
    /// It loads, stores or flushes, whether or not that counts.
    pub const REACHES_MEMORY: u8 = 1 << 6;
    /// The top byte of [`Self::imm`] is the number of its [`Arithmetic`].
    const ARITHMETIC: u8 = 1 << 7;

    #[inline(always)]
    pub fn is(&self, traits: u8) -> bool {
        self.traits & traits != 0
    }

    /// Whether the first or second operand is in memory.
    #[inline(always)]
    pub fn has_memory(&self) -> bool {
        self.dst == MEMORY || self.src == MEMORY
    }

    /// The third operand of a VEX instruction, in the terms of [`Self::src`].
    #[inline(always)]
    pub fn third(&self) -> u8 {
        (self.imm >> 8) as u8
    }

    pub fn set_arithmetic(&mut self, class: Arithmetic) {
        self.traits |= Self::ARITHMETIC;
        self.imm |= u64::from(class.number()) << 56;
    }

    /// The number of its [`Arithmetic`], if it has one.
    #[inline(always)]
    pub fn arithmetic(&self) -> Option<u8> {
        self.is(Self::ARITHMETIC).then_some((self.imm >> 56) as u8)
    }

    /// For translated code, which keeps an `Op` among its constants.
    pub fn to_bytes(self) -> [u8; size_of::<Self>()] {
        const fn size<T>(_: fn(Op) -> T) -> usize {
            size_of::<T>()
        }
        macro_rules! size_of_fields {
            ($($field:ident)*) => { 0 $(+ size(|op| op.$field))* };
        }
        const FIELDS: usize = size_of_fields!(
            handler imm displacement base index scale segment address_size dst src aux length
            cycles traits branch
        );
        const { assert!(FIELDS == size_of::<Self>(), "an Op has no padding") };
        // SAFETY: there is no padding between the fields, and none within a scalar or `branch`.
        unsafe { std::mem::transmute::<Self, [u8; size_of::<Self>()]>(self) }
    }

    /// What retiring this instruction adds.
    #[inline(always)]
    pub fn counts(&self) -> Counts {
        Counts {
            cycles: self.cycles.into(),
            instructions: 1,
            branches: self.branch.is_some().into(),
            conditional_branches: (self.branch == Some(BranchKind::Conditional)).into(),
            loads: self.is(Self::LOADS).into(),
            stores: self.is(Self::STORES).into(),
        }
    }
}

/// How many ops [`flags_are_dead`] looks at.
pub(crate) const FLAGS_HORIZON: usize = 7;

/// Whether every status flag is replaced before anything can read one or fault.
pub(crate) fn flags_are_dead<'a>(ops: impl IntoIterator<Item = &'a Op>) -> bool {
    let next = ops.into_iter().take(FLAGS_HORIZON).find(|op| !op.is(Op::PASSES_FLAGS));
    next.is_some_and(|op| op.is(Op::REPLACES_FLAGS))
}
