//! An x86 performance monitoring unit as a plain state machine.
//!
//! A [`Pmu`] is the PMU of one logical processor: its counters, debug store (BTS and PEBS), last
//! branch records, Processor Trace and instruction-based sampling (IBS), as far as its [`Model`] has
//! them. It runs no code and does no I/O. The embedder passes it the guest's register accesses and
//! drives it in a loop:
//!
//! 1. [`Pmu::demand`] says how far the CPU may run, and whether to trace branches or accesses.
//! 2. The CPU runs. Traced records go to [`Pmu::branches`] and [`Pmu::accesses`], and its
//!    floating-point instructions to [`Pmu::arithmetic`] if [`Pmu::counts_arithmetic`].
//! 3. [`Pmu::retire`] takes the run's totals, and writes any records to guest memory.
//! 4. [`Pmu::take_pmi`] says whether to raise the local APIC's LVTPC interrupt.
//!
//! Processor Trace and IBS ask more of it: see [`Config::with_trace`] and [`Config::with_ibs`].
//!
//! A CPU that can undo a run may also make some on trial: see [`Pmu::demand_on_trial`].
//!
//! A VMM that counts with the host's counters uses [`Pmu::armed`] and [`Pmu::add`] in place of
//! the first three steps. `examples/embed.rs` shows the whole loop.
//!
//! ```
//! use vpmu::{Config, CounterId, Model, Pmu};
//!
//! let mut pmu = Pmu::new(&Config::new(Model::Skylake));
//! pmu.write_msr(0xC1, -100_i64 as u64)?; // IA32_PMC0
//! pmu.write_msr(0x186, 0x53_00C0)?; // Instructions in all rings, with an interrupt.
//! pmu.add(CounterId::General(0), 150);
//! assert!(pmu.take_pmi());
//! assert_eq!(pmu.rdpmc(0)?, 50);
//! # Ok::<(), vpmu::MsrError>(())
//! ```
//!
//! Left out: SMT, uncore counters and TSX.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod activity;
mod arithmetic;
mod config;
mod counter;
mod cpu;
mod decode;
mod ds;
mod events;
mod ibs;
mod lbr;
#[doc(hidden)]
pub mod legs;
mod model;
#[doc(hidden)]
pub mod modelled;
mod msr;
mod notice;
mod pmu;
mod registers;
mod reserved;
#[doc(hidden)]
mod signal;
mod skid;
mod topdown;
mod trace;
#[doc(hidden)]
mod uarch;

pub use activity::{Activity, Records};
pub use arithmetic::{Arithmetic, Operation, Precision, Width};
pub use config::{Config, ConfigError};
pub use counter::CounterId;
pub use cpu::{
    Access, AccessKind, Branch, BranchKind, Context, Counts, Demand, Effect, Guest, Registers,
    Unmapped,
};
pub use decode::Decoded;
pub use events::{Class, Event};
pub use model::{CacheGeometry, Caches, Model, UnknownModel, Vendor};
pub use msr::{MSR_RANGES, MsrError};
pub use notice::Notice;
pub use pmu::{Armed, InstructionKind, Meaning, Pmu};
