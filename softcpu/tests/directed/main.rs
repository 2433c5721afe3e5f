//! Short programs that each aim at one mechanism. Expected values come from their text.

/// The bytes of 64-bit instructions.
macro_rules! code {
    ($($instructions:tt)*) => {{
        #[allow(unused_imports, reason = "only labels and run-time operands need them")]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        let mut code = dynasmrt::VecAssembler::<dynasmrt::x64::X64Relocation>::new(0);
        dynasmrt::dynasm!(code ; .arch x64 $($instructions)*);
        code.finalize().unwrap()
    }};
}

mod cliffs;
mod code_cache;
mod deliveries;
mod extensions;
mod machine;
mod requests;
mod saving;
mod strings;
mod tracing;
mod traps;
mod user_mode;
mod virtual_8086;
mod warm_start;
mod xsave;
