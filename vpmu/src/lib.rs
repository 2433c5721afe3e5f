//! An x86 performance monitoring unit as a plain state machine.
