//! The programs that vmm runs inside its guests, as executable images.
//!
//! Their sources are the `no_std` crates under `guest/`, which the build script compiles.
//!
//! This crate is a part of vmm, and its interface is not meant for other programs.

pub mod protocol;
pub mod trial;

/// The PMU self-test that a bare `vmm` runs: a Multiboot kernel in a 64-bit ELF file.
pub static SELF_TEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/self_test"));

/// The Multiboot kernel that runs the checks of [`trial`].
pub static TRIAL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trial"));

/// Process 1 in command mode: a static Linux executable that speaks [`protocol`].
pub static LINUX_INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// The kernel argument that makes the self-test allow for counters that overcount and skid.
pub const SELF_TEST_INEXACT: &str = "inexact";

/// The key of the kernel argument `skid=LEAST..MOST`, which tells the self-test where PMIs land.
pub const SELF_TEST_SKID: &str = "skid";
