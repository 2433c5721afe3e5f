//! The operations whose results IEEE 754 and the manual fix, run on the host's own x87.

use std::arch::asm;

use super::extended::{Extended, Outcome};
use super::words::{C1, DE, ES, EXCEPTIONS, IE, Mode, PE, ZE};

/// Defines functions that run some instructions under the guest's control word, with the operands
/// in memory at `{a}` and `{b}`. The first list ends with the instruction whose flags are wanted.
/// The second empties the stack. The result is whatever is then at `{a}`.
macro_rules! on_host {
    ($($name:ident($($b:ident)?): [$($run:literal),+], [$($finish:literal),*];)*) => {$(
        pub fn $name(mut a: Extended, $($b: Extended,)? mode: Mode) -> Outcome {
            // Only overflow and underflow have unmasked responses that change a result.
            let control = mode.control | IE | DE | ZE | PE;
            // FNCLEX takes several times as long as all the rest, so an old PE may stay where
            // reporting it again changes nothing.
            let harmless = mode.status & mode.control & PE;
            let mut saved = 0_u16;
            let status: u16;
            // SAFETY: the pointers are to locals of at least the size accessed. The block restores
            // the control word and leaves the stack empty. No instruction that waits runs with an
            // unmasked flag set: old flags are cleared first, and new ones at once.
            unsafe {
                asm!(
                    "fnstsw ax",
                    "test ax, {stale:x}",
                    "jz 2f",
                    "fnclex",
                    "2: fnstcw word ptr [{saved}]",
                    "fldcw word ptr [{control}]",
                    $($run,)+
                    "fnstsw ax",
                    "test al, {ES}",
                    "jz 3f",
                    "fnclex",
                    "3:",
                    $($finish,)*
                    "fldcw word ptr [{saved}]",
                    a = in(reg) &raw mut a,
                    $(b = in(reg) &raw const $b,)?
                    stale = in(reg) EXCEPTIONS & !harmless,
                    control = in(reg) &raw const control,
                    saved = in(reg) &raw mut saved,
                    ES = const ES,
                    out("ax") status,
                    out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                    out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                    options(nostack),
                );
            }
            Outcome { value: a, flags: status & (EXCEPTIONS | C1) }
        }
    )*};
}

macro_rules! binary {
    ($($name:ident: $run:literal;)*) => {
        on_host! {$(
            $name(b): ["fld tbyte ptr [{b}]", "fld tbyte ptr [{a}]", $run],
                ["fstp tbyte ptr [{a}]", "fstp st(0)"];
        )*}
    };
}

binary! {
    add: "fadd st, st(1)";
    subtract: "fsub st, st(1)";
    subtract_reversed: "fsubr st, st(1)";
    multiply: "fmul st, st(1)";
    divide: "fdiv st, st(1)";
    divide_reversed: "fdivr st, st(1)";
}

on_host! {
    square_root(): ["fld tbyte ptr [{a}]", "fsqrt"], ["fstp tbyte ptr [{a}]"];
    round_to_integer(): ["fld tbyte ptr [{a}]", "frndint"], ["fstp tbyte ptr [{a}]"];
}

// These leave the bytes to be stored at the start of the value. A store that overflows or
// underflows may not pop, so those pop afterwards.
on_host! {
    to_single(): ["fld tbyte ptr [{a}]", "fst dword ptr [{a}]"], ["fstp st(0)"];
    to_double(): ["fld tbyte ptr [{a}]", "fst qword ptr [{a}]"], ["fstp st(0)"];
    to_word(): ["fld tbyte ptr [{a}]", "fistp word ptr [{a}]"], [];
    to_doubleword(): ["fld tbyte ptr [{a}]", "fistp dword ptr [{a}]"], [];
    to_quadword(): ["fld tbyte ptr [{a}]", "fistp qword ptr [{a}]"], [];
    to_decimal(): ["fld tbyte ptr [{a}]", "fbstp tbyte ptr [{a}]"], [];
}
