//! The programs that vmm runs inside its guests, as executable images.
//!
//! Their sources are the `no_std` crates under `guest/`, which the build script compiles.

/// The PMU self-test that a bare `vmm` runs: a Multiboot kernel in a 64-bit ELF file.
pub static SELF_TEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/self_test"));
