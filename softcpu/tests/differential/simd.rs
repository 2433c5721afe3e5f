//! Operands for MMX and SSE, and what the manual leaves open in their results.

use iced_x86::{MemorySize, Mnemonic as M};
use x86::{mxcsr, x87};

use crate::case::{Case, Outcome};
use crate::values::Values;

const MXCSR_MODES: u32 = mxcsr::RC | mxcsr::FTZ | mxcsr::DAZ;
/// In the x87 status word: an invalid operation, with the error summary and busy bits.
pub const X87_PENDING: u16 = x87::IE | x87::ES | x87::BUSY;

fn mxcsr(values: &mut Values) -> u32 {
    let [modes, flags, masks] = [0; 3].map(|_| values.rng.u32(..));
    let one_unmasked = mxcsr::MASKS & !(0x80 << values.rng.u32(..6));
    values.pick(&[0, modes & MXCSR_MODES])
        | values.pick(&[0, 0, flags & mxcsr::FLAGS])
        | values.pick(&[mxcsr::MASKS, mxcsr::MASKS, one_unmasked, masks & mxcsr::MASKS])
}

pub fn prepare(case: &mut Case, values: &mut Values) {
    let instruction = case.instruction;
    let mnemonic = instruction.mnemonic();
    let is_text = matches!(
        mnemonic,
        M::Pcmpistri | M::Pcmpistrm | M::Pcmpestri | M::Pcmpestrm | M::Pcmpestri64 | M::Pcmpestrm64
    );
    let element = if values.one_in(8) {
        MemorySize::Unknown
    } else {
        instruction.memory_size().element_type()
    };
    let mut vector =
        || if is_text && !values.one_in(4) { values.text() } else { values.vector(element) };
    let fpu = &mut case.context.fpu;
    for register in (0..instruction.op_count()).map(|i| instruction.op_register(i)) {
        if register.is_xmm() {
            fpu.ymm[register.number()][0] = vector();
        } else if register.is_mm() {
            fpu.registers[register.number()] = vector() & ((1 << 80) - 1);
        }
    }
    if let Some(linear) = case.operand {
        case.data.write(linear, &vector().to_le_bytes());
        if mnemonic == M::Ldmxcsr {
            // AMD has a use for bit 17.
            let reserved = values.pick(&[0, 0, 0, 1 << 16, 1 << 18, 1 << 31]);
            case.data.write(linear, &(mxcsr(values) | reserved).to_le_bytes());
        }
    }
    fpu.mxcsr = mxcsr(values);
    fpu.tags = values.rng.u8(..);
    fpu.status = values.rng.u16(..) & x87::TOP;
    if values.one_in(32) {
        fpu.control &= !x87::IE;
        fpu.status |= X87_PENDING;
    }
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let instruction = &case.instruction;
    let faulted = host.faulted(case);
    let (theirs, ours) = (&mut host.context.fpu, &soft.context.fpu);
    if faulted && (instruction.op0_register().is_mm() || instruction.op1_register().is_mm()) {
        // The switch to MMX state may come before a fault or after it.
        theirs.tags = ours.tags;
        theirs.status = theirs.status & !x87::TOP | ours.status & x87::TOP;
    }
    if faulted && matches!(instruction.mnemonic(), M::Dpps | M::Dppd) {
        // So may the later steps of a dot product.
        theirs.mxcsr = theirs.mxcsr & !mxcsr::FLAGS | ours.mxcsr & mxcsr::FLAGS;
    }
    let (bits, agree): (u32, fn(u64, u64) -> bool) = match instruction.mnemonic() {
        M::Rcpps | M::Rcpss | M::Rsqrtps | M::Rsqrtss => (32, estimates_agree),
        // Which NaN a horizontal operation passes on depends on the implementation.
        M::Dpps | M::Haddps | M::Hsubps => {
            (32, |a, b| [a, b].iter().all(|&x| f32::from_bits(x as u32).is_nan()))
        }
        M::Dppd | M::Haddpd | M::Hsubpd => {
            (64, |a, b| [a, b].iter().all(|&x| f64::from_bits(x).is_nan()))
        }
        _ => return,
    };
    let number = instruction.op0_register().number();
    let (theirs, ours) = (&mut theirs.ymm[number][0], ours.ymm[number][0]);
    for shift in (0..128).step_by(bits as usize) {
        let lane = u128::MAX >> (128 - bits) << shift;
        if agree(((*theirs & lane) >> shift) as u64, ((ours & lane) >> shift) as u64) {
            *theirs = *theirs & !lane | ours & lane;
        }
    }
}

/// The manual allows a relative error of 1.5 * 2^-12, and zero for a result that near to tiny.
fn estimates_agree(host: u64, soft: u64) -> bool {
    const ERROR: f64 = 1.5 / 4096.0 + f32::EPSILON as f64;
    let [host, soft] = [host, soft].map(|bits| f64::from(f32::from_bits(bits as u32)));
    let nearly_tiny = |x: f64| x.abs() <= f64::from(f32::MIN_POSITIVE) * (1.0 + 2.0 * ERROR);
    (host / soft - 1.0).abs() <= ERROR
        || nearly_tiny(host) && nearly_tiny(soft) && host.signum() == soft.signum()
}
