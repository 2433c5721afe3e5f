//! Tests that run in guests of vmm.
