//! The debug registers' breakpoints. There are no I/O breakpoints.
//!
//! Other code keeps its speed. A page with a data breakpoint is kept off the fast path, and an
//! instruction with a breakpoint is made a block of its own, to be stepped.

use x86::{Condition, Cr0, Dr6, Dr7, Linear, Rflags};

use crate::core::Core;

impl Core {
    pub fn checks_alignment(&self) -> bool {
        self.arch.rflags.has(Rflags::AC) && self.arch.sys.cr0.has(Cr0::AM) && self.arch.cpl() == 3
    }

    /// The enabled breakpoints that overlap these bytes and are `wanted`.
    fn breakpoints(&self, linear: Linear, size: u64, wanted: impl Fn(Condition) -> bool) -> Dr6 {
        if !self.arch.sys.dr7.has_any(Dr7::ENABLES) {
            return Dr6::NONE;
        }
        let hits = |number| {
            self.arch.sys.dr7.breakpoint(number).is_some_and(|(condition, length)| {
                let start = Linear(self.arch.sys.dr[number] & !(length - 1));
                wanted(condition) && (linear - start < length || start - linear < size)
            })
        };
        (0..4).fold(Dr6::NONE, |all, number| all | Dr6::breakpoint(number).when(hits(number)))
    }

    pub fn instruction_breakpoints(&self) -> Dr6 {
        self.breakpoints(self.arch.linear_ip(), 1, |condition| condition == Condition::Execute)
    }

    pub fn data_breakpoints(&self, linear: Linear, size: u64, write: bool) -> Dr6 {
        self.breakpoints(linear, size, |condition| {
            condition == Condition::ReadOrWrite || write && condition == Condition::Write
        })
    }

    /// Whether a debug register or the debugger watches any of these bytes for such an access.
    #[inline]
    pub fn is_watched(&self, linear: Linear, size: u64, write: bool) -> bool {
        self.data_breakpoints(linear, size, write) != Dr6::NONE
            || self.run.debugger.watchpoint(linear, size, write).is_some()
    }

    /// The bytes that the enabled instruction breakpoints cover.
    pub fn breakpoint_addresses(&self) -> impl Iterator<Item = Linear> + use<> {
        let (dr7, dr) = (self.arch.sys.dr7, self.arch.sys.dr);
        (0..4).flat_map(move |number| {
            let breakpoint = dr7.breakpoint(number).filter(|&(on, _)| on == Condition::Execute);
            let length = breakpoint.map_or(0, |(_, length)| length);
            (0..length).map(move |byte| Linear(dr[number] & !(length - 1)) + byte)
        })
    }

    /// Call after changing a debug register.
    pub fn breakpoints_changed(&mut self) {
        for number in (0..4).filter(|&number| self.arch.sys.dr7.breakpoint(number).is_some()) {
            let address = Linear(self.arch.sys.dr[number]);
            self.tlb.untag(address, 1);
            self.tlb.unbind_address(address);
        }
    }
}
