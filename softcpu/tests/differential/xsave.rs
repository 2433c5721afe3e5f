//! Operands for the XSAVE family, and what the manuals leave open in their results.
//!
//! A host has more components than softcpu, so cases ask only for softcpu's. None of those is in
//! its initial configuration, which a processor need not notice.

use iced_x86::{Code, Mnemonic as M, Register};
use x86::xsave::{COMPACTED, HEADER, SIZE};
use x86::{Feature, Fpu, Xcr0, mxcsr};

use crate::aim::Aim;
use crate::case::{Case, Outcome};
use crate::faults::is_of_memory;
use crate::host;
use crate::layout::{DATA, PAGE, READ_ONLY, window_offset};
use crate::values::Values;

pub const COMPONENTS: Xcr0 = Xcr0::all(&[Xcr0::X87, Xcr0::SSE, Xcr0::AVX]);

pub fn is_member(code: Code) -> bool {
    restores(code)
        || matches!(code.mnemonic(), M::Xsave | M::Xsaveopt | M::Xsavec)
        || matches!(code.mnemonic(), M::Xsave64 | M::Xsaveopt64 | M::Xsavec64)
}

fn restores(code: Code) -> bool {
    matches!(code.mnemonic(), M::Xrstor | M::Xrstor64)
}

fn some_components(values: &mut Values) -> u64 {
    COMPONENTS.0 & if values.one_in(3) { u64::MAX } else { values.rng.u64(..) }
}

pub fn choose_registers(case: &mut Case, aim: &mut Aim, values: &mut Values) {
    aim.pin(case, Register::EAX, some_components(values));
    aim.pin(case, Register::EDX, 0);
}

fn state(values: &mut Values) -> Fpu {
    Fpu {
        ymm: [0; 16].map(|_| [0; 2].map(|_| values.rng.u128(..))),
        registers: [0; 8].map(|_| values.rng.u128(..1 << 80)),
        tags: values.rng.u8(1..),
        status: values.rng.u16(..) & x86::x87::TOP,
        mxcsr: values.rng.u32(..) & mxcsr::WRITABLE,
        ..Fpu::default()
    }
}

pub fn prepare(case: &mut Case, values: &mut Values) {
    const UNKNOWN: u64 = 1 << 61;
    case.context.fpu = state(values);
    if !restores(case.instruction.code()) {
        return;
    }
    let mut fpu = state(values);
    fpu.mxcsr |= if values.one_in(16) { 1 << 31 } else { 0 };
    let mut header = [0; 8];
    header[0] = some_components(values);
    if host::FEATURES.has(Feature::XSAVEC) && values.rng.bool() {
        header[1] = COMPACTED | some_components(values) | values.pick(&[0, header[0], header[0]]);
    }
    if values.one_in(8) {
        header[values.rng.usize(..3)] |= UNKNOWN;
    }
    let mut area = fpu.to_xsave(Xcr0::NONE);
    area[HEADER].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
    case.data.write(case.operand.expect("the area is in memory"), &area);
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    /// The x87 opcode and pointers, and the upper half of MXCSR_MASK.
    const OF_THE_PROCESSOR: [(u64, usize); 2] = [(6, 18), (30, 2)];
    let linear = case.operand.expect("the area is in memory");
    // A processor may touch parts that it does not need, and in any order.
    let in_one_writable_page = linear % PAGE + SIZE as u64 <= PAGE
        && window_offset(linear).is_some_and(|offset| (DATA.start..READ_ONLY).contains(&offset));
    let faults =
        |outcome: &Outcome| outcome.faulted(case) && is_of_memory(outcome.exception.vector);
    if !in_one_writable_page && (faults(host) || faults(soft)) {
        *host = soft.clone();
    } else if faults(host) && faults(soft) {
        // A misaligned area may also be outside its segment, and a restore may have begun.
        (host.exception, host.context.fpu) = (soft.exception, case.context.fpu.clone());
    }
    for (offset, size) in OF_THE_PROCESSOR {
        host.data.write(linear + offset, &soft.data.read(linear + offset, size));
    }
}
