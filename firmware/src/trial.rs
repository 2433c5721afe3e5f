//! What vmm asks of the guest that tries KVM out. Both are compiled from this file.
//!
//! Each kernel argument is the number of a [`Check`]. The guest runs them in that order, and sends
//! [`PASSED`] to the serial port after each. It ends at the first that fails.

pub const PASSED: u8 = 0x06;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    OneShotTimer,
    PeriodicTimer,
    TscDeadlineTimer,
    Nmi,
    Rdpmc,
    Move,
    /// From reference cycles in all rings, which a clock can count.
    ClockPmi,
    /// From instructions in ring 3.
    InstructionPmi,
}

impl Check {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = [
        Self::OneShotTimer,
        Self::PeriodicTimer,
        Self::TscDeadlineTimer,
        Self::Nmi,
        Self::Rdpmc,
        Self::Move,
        Self::ClockPmi,
        Self::InstructionPmi,
    ];
}
