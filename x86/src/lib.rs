//! The x86 architecture's registers, bits, numbers and CPUID features, each defined once.
//!
//! Names are those of Intel's Software Developer's Manual (SDM), or of AMD's Architecture
//! Programmer's Manual (APM) for what only AMD has. The PMU's own registers are in `vpmu`.
//!
//! This crate is a part of vmm, and its interface is not meant for other programs.
#![no_std]
#![forbid(unsafe_code)]

mod address;
pub mod apic;
mod bits;
pub mod cpuid;
mod debug;
mod feature;
mod fpu;
mod interrupt;
pub mod msr;
pub mod nested;
mod paging;
mod register;
mod segment;
mod state;
pub mod svm;
pub mod vmx;
pub mod xsave;

pub use address::{LINEAR_BITS, Linear, PAGE_OFFSET, PAGE_SIZE, PHYSICAL_BITS, Physical};
pub use debug::{Condition, Dr6, Dr7};
pub use feature::{Feature, Features};
pub use fpu::{Fpu, Xcr0, mxcsr, x87};
pub use interrupt::{Gate, SelectorError, Vector};
pub use msr::Msr;
pub use paging::{PageEntry, PageFault};
pub use register::{Cr0, Cr4, Efer, Gpr, Rflags};
pub use segment::{Attributes, DescriptorTable, Kind, Segment, Sreg, selector, tss};
pub use state::{Shadow, State, System};

/// In bytes, prefixes included.
pub const MAX_INSTRUCTION_LENGTH: usize = 15;
