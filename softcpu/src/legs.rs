//! Near branches in brief: only what a reader who has the code cannot work out.

use crate::retired::{Branch, BranchKind};

/// Some conditional branches, and what follows them.
///
/// Translated code makes fewer legs than the interpreter. Their outcomes, and their ends but for
/// [`End::Open`], come in the same order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Leg {
    /// Meaningless unless the end says what it is.
    pub address: u64,
    /// So many of these low bits say whether each branch was taken. The lowest is the last.
    pub outcomes: u8,
    pub count: u8,
    pub end: End,
    /// Those in [`Retired`](crate::Retired) at the end, or 0 if that is open.
    pub cycles: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum End {
    /// Nothing: control has only gone forwards.
    #[default]
    Open,
    /// A jump backwards, which may be the last of the conditional branches.
    Loop,
    /// A call that will return to the address.
    Call,
    /// A return to the address.
    Return,
    /// An indirect jump to the address. An indirect call is a call and then this.
    Jump,
}

impl End {
    /// The ends that a near branch gives. `distance` is from it to its target, if that is direct.
    pub(crate) fn of(kind: BranchKind, length: u8, distance: i32) -> &'static [Self] {
        match kind {
            BranchKind::Conditional | BranchKind::Jump if distance <= 0 => &[Self::Loop],
            BranchKind::Conditional => &[Self::Open],
            // Code that calls the next instruction wants its own address, and never returns.
            BranchKind::Call if distance != length.into() => &[Self::Call],
            BranchKind::IndirectCall => &[Self::Call, Self::Jump],
            BranchKind::IndirectJump => &[Self::Jump],
            BranchKind::Return => &[Self::Return],
            _ => &[],
        }
    }
}

impl Leg {
    /// Those of a near branch, which `next` follows in the code.
    pub(crate) fn of(branch: Branch, next: u64, cycles: u64) -> impl Iterator<Item = Self> {
        let Branch { from, to, kind, taken, length, .. } = branch;
        let count = u8::from(kind == BranchKind::Conditional);
        End::of(kind, length, to.wrapping_sub(from) as i32).iter().map(move |&end| Self {
            address: if end == End::Call { next } else { to },
            outcomes: count & u8::from(taken),
            count,
            end,
            cycles: if end == End::Open { 0 } else { cycles as u32 },
        })
    }
}
