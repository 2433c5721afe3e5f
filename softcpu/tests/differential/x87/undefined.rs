//! What the manuals leave open in the results of the x87 instructions.

use std::ops::Range;

use iced_x86::{MemorySize, Mnemonic as M, RflagsBits};
use x86::{Fpu, Rflags, Vector};

use super::*;
use crate::case::{Case, Outcome};
use crate::layout::PAGE;
use crate::undefined::take;

/// A processor's transcendental results are less than 2 ulps from the truth, and ours less than 1.
const TOLERANCE_ULPS: u128 = 2;
/// The end of the domain of FYL2XP1.
const ONE_LESS_HALF_ROOT_TWO: u128 = 0x3FFD_95F6_1998_0C43_36F7;

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    if soft.faulted(case) && !host.faulted(case) && access_is_optional(case, host) {
        *host = soft.clone();
    }
    pointers(case, &mut host.context.fpu, &soft.context.fpu);
    if host.faulted(case) {
        return partial_progress(case, host, soft);
    }
    images(case, host, soft);
    let (before, theirs, ours) = (&case.context.fpu, &mut host.context.fpu, &soft.context.fpu);
    take_status(theirs, ours, undefined_codes(case, ours));
    let top = before.registers[physical(before, 0)];
    match case.instruction.mnemonic() {
        M::Fcomi | M::Fcomip | M::Fucomi | M::Fucomip if ours.status & ES != 0 => {
            take(&mut host.context.rflags, soft.context.rflags, Rflags::STATUS);
        }
        // Passing a denormal through may or may not count as computing it.
        M::Fscale | M::Fprem | M::Fprem1 if exponent(top) == 0 => {
            if before.control & UE == 0 && ours.status & UE != 0 {
                *theirs = ours.clone();
            }
            take_close(theirs, ours, 0);
        }
        M::F2xm1 if lies_beyond(top, ONE) => *theirs = ours.clone(),
        M::Fyl2xp1 if lies_beyond(top, ONE_LESS_HALF_ROOT_TWO) => *theirs = ours.clone(),
        M::F2xm1 | M::Fyl2x if u128::from(top as u64).is_power_of_two() => {
            approximate(theirs, ours);
            // The result may be exact, and may be called so or not.
            take_status(theirs, ours, PE | UE | ES | BUSY);
        }
        M::Fsin | M::Fcos | M::Fsincos | M::Fptan => approximate(theirs, ours),
        M::Fpatan | M::F2xm1 | M::Fyl2x | M::Fyl2xp1 => approximate(theirs, ours),
        _ => {}
    }
}

fn take_status(theirs: &mut Fpu, ours: &Fpu, bits: u16) {
    theirs.status = theirs.status & !bits | ours.status & bits;
}

/// A processor need not touch the operand of a store that an unmasked exception suppresses, or the
/// end of an FXSAVE image.
fn access_is_optional(case: &Case, host: &Outcome) -> bool {
    const ALWAYS_USED: u64 = 288;
    let Some(linear) = case.operand else { return false };
    match case.instruction.mnemonic() {
        M::Fst | M::Fstp | M::Fist | M::Fistp | M::Fisttp | M::Fbstp => {
            host.context.fpu.status & ES != 0 && host.data == case.data
        }
        M::Fxsave | M::Fxsave64 | M::Fxrstor | M::Fxrstor64 => {
            (ALWAYS_USED..512).contains(&(PAGE - linear % PAGE))
        }
        _ => false,
    }
}

/// What an instruction may have done before a fault in its memory operand.
fn partial_progress(case: &Case, host: &mut Outcome, soft: &Outcome) {
    match case.instruction.mnemonic() {
        _ if host.exception.vector == Vector::MF => {}
        M::Fldenv | M::Frstor | M::Fxrstor | M::Fxrstor64 => {
            host.context.fpu = case.context.fpu.clone();
        }
        _ => take_status(&mut host.context.fpu, &soft.context.fpu, C1),
    }
}

fn undefined_codes(case: &Case, ours: &Fpu) -> u16 {
    let codes =
        [(RflagsBits::C0, C0), (RflagsBits::C1, C1), (RflagsBits::C2, C2), (RflagsBits::C3, C3)];
    let undefined = case.instruction.rflags_undefined();
    let listed: u16 =
        codes.iter().filter(|(bit, _)| undefined & bit != 0).map(|(_, code)| code).sum();
    let before = &case.context.fpu;
    let holds = |i| before.tags >> physical(before, i) & 1 != 0;
    let (trapped, stack_fault) = (ours.status & ES != 0, ours.status & SF != 0);
    let moves = || holds(0) && holds(case.instruction.op1_register().number());
    let no_number = exponent(ours.registers[physical(ours, 0)]) == MAX_EXPONENT;
    listed
        | match case.instruction.mnemonic() {
            // Intel's manual has these clear C1, and AMD's processors keep it.
            M::Fcomi | M::Fcomip | M::Fucomi | M::Fucomip => C1,
            M::Fcmovb | M::Fcmove | M::Fcmovbe | M::Fcmovu if moves() => C1,
            M::Fcmovnb | M::Fcmovne | M::Fcmovnbe | M::Fcmovnu if moves() => C1,
            // The stack overflows and underflows at once.
            M::Fld if case.operand.is_none() && stack_fault && holds(7) => C1,
            M::Fxtract | M::Fsincos | M::Fptan if !holds(0) && holds(7) => C1 | C2,
            M::Fscale if trapped && no_number => C1,
            // There is no result to describe.
            M::Fcom | M::Fcomp | M::Fcompp | M::Ficom | M::Ficomp if trapped => C0 | C2 | C3,
            M::Fucom | M::Fucomp | M::Fucompp | M::Ftst if trapped => C0 | C2 | C3,
            M::Fprem | M::Fprem1 if trapped || no_number => C0 | C2 | C3,
            M::Fsin | M::Fcos | M::Fsincos | M::Fptan if trapped || no_number => C2,
            _ => 0,
        }
}

/// The last opcode and pointers are there for exception handlers, and at other times some
/// processors do not update them or do not save them.
fn pointers(case: &Case, theirs: &mut Fpu, ours: &Fpu) {
    let pending = theirs.status & ours.status & ES != 0;
    let size = case.instruction.memory_size();
    if !pending {
        theirs.last_ip = ours.last_ip;
    }
    if !pending || matches!(size, MemorySize::FpuEnv14 | MemorySize::FpuState94) {
        theirs.last_opcode = ours.last_opcode;
    }
    let based = case.bitness == 64 && case.instruction.has_segment_prefix();
    if !pending || case.operand.is_none() || based {
        theirs.last_dp = ours.last_dp;
    }
}

/// The same for saved images, which also have selectors and a mask that depend on the processor.
fn images(case: &Case, host: &mut Outcome, soft: &Outcome) {
    use MemorySize::*;
    let (pointers, selectors): (Range<u64>, &[u64]) = match case.instruction.memory_size() {
        FpuEnv14 | FpuState94 => (6..14, &[8, 12]),
        FpuEnv28 | FpuState108 => (12..26, &[16, 24]),
        Fxsave_512Byte => (6..24, &[12, 20, 30]),
        Fxsave64_512Byte => (6..24, &[30]),
        _ => return,
    };
    let linear = case.operand.expect("an image is in memory");
    let pointers = pointers.step_by(2).filter(|_| case.context.fpu.status & ES == 0);
    for word in pointers.chain(selectors.iter().copied()).map(|offset| linear + offset) {
        host.data.write(word, &soft.data.read(word, 2));
    }
}

/// How many values lie between a finite one and zero.
fn ordinal(value: u128) -> u128 {
    (exponent(value).max(1) as u128 - 1) * INTEGER_BIT + u128::from(value as u64)
}

fn take_close(theirs: &mut Fpu, ours: &Fpu, ulps: u128) {
    for (theirs, ours) in theirs.registers.iter_mut().zip(ours.registers) {
        if ordinal(*theirs).abs_diff(ordinal(ours)) <= ulps && (*theirs ^ ours) & SIGN == 0 {
            *theirs = ours;
        }
    }
}

fn approximate(theirs: &mut Fpu, ours: &Fpu) {
    let results = [0, 1].map(|i| ours.registers[physical(ours, i)]);
    if ours.status & PE == 0 || exponent(results[0]) == MAX_EXPONENT && ours.status & OE == 0 {
        return;
    }
    // The error decides whether a result at the end of the range underflows, and the unmasked
    // response to that moves it far away.
    let at_end = |value: &u128| ordinal(*value).abs_diff(INTEGER_BIT) <= TOLERANCE_ULPS;
    let borderline = results.iter().any(at_end);
    if ours.control & UE == 0 && (theirs.status ^ ours.status) & UE != 0 {
        *theirs = ours.clone();
    }
    take_status(theirs, ours, if borderline { C1 | UE } else { C1 });
    take_close(theirs, ours, TOLERANCE_ULPS);
}

/// Whether `value` is a number of greater magnitude than `limit`.
fn lies_beyond(value: u128, limit: u128) -> bool {
    const INFINITY: u128 = (MAX_EXPONENT as u128) << 64 | INTEGER_BIT;
    value & INTEGER_BIT != 0 && (limit + 1..=INFINITY).contains(&(value & !SIGN))
}
