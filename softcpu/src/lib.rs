//! An x86-64 system CPU in software that stops on an exact instruction.
//!
//! It implements x86-64-v3 and some more, in real, protected, compatibility and 64-bit mode,
//! and can have SVM or VMX.
//! It knows nothing of devices, CPUID's answers or performance counters: [`Cpu::run`] returns
//! when it needs one, and reports what has retired.
//!
//! This crate is a part of vmm, and its interface is not meant for other programs.

mod arch;
mod arithmetic;
mod blocks;
mod core;
mod cpu;
mod debug;
mod decode;
mod descriptor;
mod exec;
mod exit;
mod fault;
mod inspect;
mod interrupt;
mod legs;
mod marks;
mod memory;
mod msr;
mod nested;
mod observe;
mod op;
mod privilege;
mod retired;
mod rewind;
mod run;
mod statistics;
mod status;
mod step;
mod translate;
mod traps;
mod virtual_8086;
mod word;

pub use arithmetic::{Arithmetic, Operation, Width};
pub use cpu::{Cpu, Unmapped};
pub use decode::IMPLEMENTED;
pub use decode::missing::MissingInstruction;
pub use exit::{Exit, Limits, Reply, Request};
pub use inspect::InvalidState;
pub use legs::{End, Leg};
pub use marks::{Mark, Packed};
pub use nested::{Crossing, Platform, Side};
pub use observe::{Class, Code, Footprint, Observer, Shape, Straight, Stretch, Trail};
pub use retired::{
    Access, AccessKind, Branch, BranchKind, Context, Counts, Effect, Retired, Trace,
};
pub use statistics::Statistics;
pub use translate::Translation;
pub use traps::{Stop, Traps, Watchpoint};
