//! A virtual machine monitor whose guest gets a whole x86 PMU on any host.
//!
//! This crate is the program vmm. Its interface serves vmm's own tests and fuzz targets, and is not
//! meant for other programs: any release may change it.

pub mod boot;
mod cache;
mod cli;
pub mod command;
pub mod devices;
pub mod dma;
mod engine;
mod exhaustion;
pub mod fuse;
mod gdb;
pub mod host;
pub mod layout;
mod machine;
pub mod memory;
pub mod outcome;
mod profile;
mod program;
mod run;
mod sandbox;
mod seed;
mod stat;
mod survey;
mod trace;

pub use exhaustion::Allocator;
pub use program::main;
