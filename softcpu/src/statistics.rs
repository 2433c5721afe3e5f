//! How the CPU has run its guest. None of it shows in the guest.

/// Totals over all processors, since the CPU was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Instructions that retired outside translated code.
    pub interpreted: u64,
    /// Instructions that retired within it, also those for which it called the interpreter.
    pub translated: u64,
    /// Regions that were translated.
    pub regions: u64,
    /// Times that translated code stopped and left an instruction to the interpreter.
    pub bailouts: u64,
    /// Times that a region was cut short at an instruction that failed the translator's check.
    pub refusals: u64,
    /// Times that the caches of decoded and translated code were full, and started afresh.
    pub flushes: u64,
}
