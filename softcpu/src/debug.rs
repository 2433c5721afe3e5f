//! The debug registers' breakpoints. There are no I/O breakpoints.

use x86::{Condition, Cr0, Dr6, Dr7, Linear, Rflags};

use crate::core::Core;

impl Core {
    pub fn checks_alignment(&self) -> bool {
        self.arch.rflags.has(Rflags::AC) && self.arch.sys.cr0.has(Cr0::AM) && self.arch.cpl() == 3
    }

    /// The enabled breakpoints that overlap these bytes and are `wanted`.
    fn breakpoints(&self, linear: Linear, size: usize, wanted: impl Fn(Condition) -> bool) -> Dr6 {
        if !self.arch.sys.dr7.has_any(Dr7::ENABLES) {
            return Dr6::NONE;
        }
        let hits = |number| {
            self.arch.sys.dr7.breakpoint(number).is_some_and(|(condition, length)| {
                let start = Linear(self.arch.sys.dr[number] & !(length - 1));
                wanted(condition) && (linear - start < length || start - linear < size as u64)
            })
        };
        (0..4).fold(Dr6::NONE, |all, number| all | Dr6::breakpoint(number).when(hits(number)))
    }

    pub fn instruction_breakpoints(&self) -> Dr6 {
        self.breakpoints(self.arch.linear_ip(), 1, |condition| condition == Condition::Execute)
    }

    pub fn match_watchpoints(&mut self, linear: Linear, size: usize, write: bool) {
        let hits = self.breakpoints(linear, size, |condition| {
            condition == Condition::ReadOrWrite || write && condition == Condition::Write
        });
        self.arch.sys.pending_debug |= hits;
    }
}
