//! Operands for the vector instructions, and what the manual leaves open in their results.

use iced_x86::{CpuidFeature, MemorySize, Mnemonic as M};
use x86::{Vector, mxcsr, x87};

use crate::case::{Case, Outcome};
use crate::faults::is_of_memory;
use crate::masked::{self, Lanes};
use crate::undefined::take;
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
    let is_text = matches!(mnemonic, M::Pcmpistri | M::Pcmpestri | M::Pcmpestri64)
        || matches!(mnemonic, M::Pcmpistrm | M::Pcmpestrm | M::Pcmpestrm64)
        || matches!(mnemonic, M::Vpcmpistri | M::Vpcmpestri | M::Vpcmpestri64)
        || matches!(mnemonic, M::Vpcmpistrm | M::Vpcmpestrm | M::Vpcmpestrm64);
    let element = match mnemonic {
        _ if values.one_in(8) => MemorySize::Unknown,
        M::Vcvtps2ph => MemorySize::Float32,
        _ => instruction.memory_size().element_type(),
    };
    let mut vector = || match mnemonic {
        _ if is_text && !values.one_in(4) => values.text(),
        M::Vcvtps2ph if values.rng.bool() => values.narrowable(),
        _ => values.vector(element),
    };
    let fpu = &mut case.context.fpu;
    for register in (0..instruction.op_count()).map(|i| instruction.op_register(i)) {
        if register.is_xmm() {
            fpu.ymm[register.number()][0] = vector();
        } else if register.is_ymm() {
            fpu.ymm[register.number()] = [vector(), vector()];
        } else if register.is_mm() {
            fpu.registers[register.number()] = vector() & ((1 << 80) - 1);
        }
    }
    if let Some(linear) = case.operand {
        case.data.write(linear, &vector().to_le_bytes());
        if instruction.memory_size().size() == 32 {
            case.data.write(linear + 16, &vector().to_le_bytes());
        }
        if matches!(mnemonic, M::Ldmxcsr | M::Vldmxcsr) {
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
    if instruction.is_vsib() || masked::is_move(&instruction) {
        masked::prepare(case, values);
    }
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let instruction = &case.instruction;
    if instruction.is_vsib() || masked::is_move(instruction) {
        return masked::reconcile(case, host, soft);
    }
    let misaligned = case.operand.is_some_and(|linear| !linear.is_multiple_of(16));
    let is_sha = instruction.cpuid_features() == [CpuidFeature::SHA];
    if is_sha && misaligned && soft.exception.vector == Vector::GP {
        // Intel's manual wants these aligned, and AMD's processors do not.
        *host = soft.clone();
    }
    let faulted = host.faulted(case);
    if faulted && soft.faulted(case) && instruction.mnemonic() == M::Vcvtps2ph {
        narrowing_faults(host, soft);
    }
    let (theirs, ours) = (&mut host.context.fpu, &soft.context.fpu);
    if faulted && (instruction.op0_register().is_mm() || instruction.op1_register().is_mm()) {
        // The switch to MMX state may come before a fault or after it.
        theirs.tags = ours.tags;
        theirs.status = theirs.status & !x87::TOP | ours.status & x87::TOP;
    }
    if faulted && matches!(instruction.mnemonic(), M::Dpps | M::Dppd | M::Vdpps | M::Vdppd) {
        // So may the later steps of a dot product.
        theirs.mxcsr = theirs.mxcsr & !mxcsr::FLAGS | ours.mxcsr & mxcsr::FLAGS;
    }
    let (size, agree): (usize, fn(u64, u64) -> bool) = match instruction.mnemonic() {
        M::Rcpps | M::Rcpss | M::Rsqrtps | M::Rsqrtss => (4, estimates_agree),
        M::Vrcpps | M::Vrcpss | M::Vrsqrtps | M::Vrsqrtss => (4, estimates_agree),
        // Which NaN a horizontal operation passes on depends on the implementation.
        M::Dpps | M::Haddps | M::Hsubps | M::Vdpps | M::Vhaddps | M::Vhsubps => {
            (4, |a, b| [a, b].iter().all(|&x| f32::from_bits(x as u32).is_nan()))
        }
        M::Dppd | M::Haddpd | M::Hsubpd | M::Vdppd | M::Vhaddpd | M::Vhsubpd => {
            (8, |a, b| [a, b].iter().all(|&x| f64::from_bits(x).is_nan()))
        }
        _ => return,
    };
    let result = Lanes(instruction.op0_register(), size);
    for lane in 0..result.count() {
        if agree(result.get(theirs, lane), result.get(ours, lane)) {
            result.set(theirs, lane, result.get(ours, lane));
        }
    }
}

fn narrowing_faults(host: &mut Outcome, soft: &Outcome) {
    let (theirs, ours) = (&mut host.context.fpu.mxcsr, soft.context.fpu.mxcsr);
    let vectors = [host.exception.vector, soft.exception.vector];
    if vectors.into_iter().any(is_of_memory) {
        // The store may be checked before the conversion or after it.
        take(theirs, ours, mxcsr::FLAGS);
        if vectors.contains(&Vector::XM) {
            host.exception = soft.exception;
        }
    } else if ours & mxcsr::DE != 0 {
        // A denormal that traps as an underflow is always inexact on Intel, and not on AMD.
        take(theirs, ours, mxcsr::PE);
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
