//! Near branches in the brief form that Processor Trace needs, which is far cheaper to make.
//!
//! **None of this is released.** It changes with vmm's CPU, and other programs must not use it.

/// Some conditional branches, and what follows them.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    /// As the end says.
    pub address: u64,
    /// So many of these low bits say whether each branch was taken. The lowest is the last.
    pub outcomes: u8,
    /// At most 8.
    pub count: u8,
    /// What follows.
    pub end: End,
    /// Those of the run up to the end, or 0 if that is open.
    pub cycles: u32,
}

/// How a leg ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Control has only gone forwards.
    Open,
    /// With a jump backwards.
    Loop,
    /// With a call that will return to the address.
    Call,
    /// With a return to the address.
    Return,
    /// With an indirect jump to the address. An indirect call is a call and then this.
    Jump,
}
