//! An x86-64 system CPU in software that stops on an exact instruction.

mod core;
mod debug;
mod exec;
mod exit;
mod fault;
mod fpu;
mod memory;
mod op;
mod retired;
mod state;
mod status;
mod word;

pub use exit::{Exit, Limits, Reply, Request};
pub use fpu::Fpu;
pub use retired::{Access, AccessKind, Branch, BranchKind, Counts, Retired, Trace};
pub use state::{DescriptorTable, Segment, State, System, cr0, cr4, efer, gpr, rflags, sreg};
