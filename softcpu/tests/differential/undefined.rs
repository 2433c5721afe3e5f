//! What the manuals leave undefined, or leave to the vendor. Nothing else is excused.

use std::ops::{BitAnd, BitOr, Not};

use iced_x86::{Code, Mnemonic as M, OpKind, Register, RflagsBits};
use x86::Gpr::{RAX, RBP, RCX, RDI, RSI, RSP};
use x86::{Rflags, Sreg, Vector};

use crate::case::{Case, Outcome};
use crate::forms::{Family, family};
use crate::layout::DATA_16;
use crate::{faults, simd, x87, xsave};

const UPPER_HALF: u64 = !0xFFFF_FFFF;

/// Copies `bits` from our value to the host's.
pub fn take<T>(theirs: &mut T, ours: T, bits: T)
where
    T: Copy + BitAnd<Output = T> + BitOr<Output = T> + Not<Output = T>,
{
    *theirs = *theirs & !bits | ours & bits;
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    delivery(case, host, soft);
    faults::reconcile(case, host, soft);
    unnamed_vectors(case, host, soft);
    match family(case.instruction.code()) {
        Family::Integer if xsave::is_member(case.instruction.code()) => {
            xsave::reconcile(case, host, soft);
        }
        Family::Integer => integer(case, host, soft),
        Family::X87 => x87::reconcile(case, host, soft),
        Family::Vector => simd::reconcile(case, host, soft),
    }
}

/// What the way through the host's kernel blurs.
fn delivery(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let (theirs, ours) = (&mut host.context, &soft.context);
    take(&mut theirs.rflags, ours.rflags, Rflags::RF);
    for (theirs, &ours) in theirs.selectors.iter_mut().zip(&ours.selectors) {
        if *theirs | ours <= 3 {
            *theirs = ours;
        }
    }
    if case.bitness != 64
        || theirs.selectors[Sreg::CS as usize] != case.context.selectors[Sreg::CS as usize]
    {
        theirs
            .gpr
            .iter_mut()
            .zip(ours.gpr)
            .for_each(|(theirs, ours)| take(theirs, ours, UPPER_HALF));
    }
    if theirs.selectors[Sreg::SS as usize] == DATA_16 {
        take(&mut theirs.gpr[RSP], ours.gpr[RSP], !0xFFFF);
    }
    if family(case.instruction.code()) != Family::X87 {
        let (theirs, ours) = (&mut theirs.fpu, &ours.fpu);
        (theirs.last_opcode, theirs.last_ip, theirs.last_dp) =
            (ours.last_opcode, ours.last_ip, ours.last_dp);
    }

    if host.exception.vector == Vector::PF {
        // Linux maps pages lazily, so it cannot say whether one was present.
        take(&mut host.exception.error_code, soft.exception.error_code, 1);
    }
}

/// Outside 64-bit mode, a component is in its initial configuration once its first eight registers
/// are zero (SDM 1, 13.6), so the host's kernel may be told that the others are too.
fn unnamed_vectors(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let clears = matches!(case.instruction.mnemonic(), M::Vzeroupper | M::Vzeroall | M::Xrstor);
    if case.bitness != 64 && clears {
        let theirs = host.context.fpu.ymm[8..].as_flattened_mut();
        let pairs = theirs.iter_mut().zip(soft.context.fpu.ymm[8..].as_flattened());
        pairs.filter(|(theirs, _)| **theirs == 0).for_each(|(theirs, &ours)| *theirs = ours);
    }
}

fn integer(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let instruction = &case.instruction;
    let (theirs, ours) = (&mut host.context, &soft.context);
    take(&mut theirs.rflags, ours.rflags, undefined_flags(case));
    if case.repeat_counter() == Some(Register::ECX)
        && ours.get(Register::ECX) == case.context.get(Register::ECX)
    {
        // With no iteration done, the registers may or may not have been written.
        for number in [RCX, RSI, RDI] {
            take(&mut theirs.gpr[number], ours.gpr[number], UPPER_HALF);
        }
    }
    match instruction.code() {
        // Neither manual says what a 16-bit operand leaves in the rest of a 64-bit stack's pointers.
        Code::Iretw if case.bitness == 64 => take(&mut theirs.gpr[RSP], ours.gpr[RSP], !0xFFFF),
        Code::Enterw_imm16_imm8 if case.bitness == 64 => {
            take(&mut theirs.gpr[RBP], ours.gpr[RBP], !0xFFFF);
        }
        // The register that keeps its value may be written with it.
        Code::Cmpxchg_rm32_r32 if ours.rflags.has(Rflags::ZF) => {
            take(&mut theirs.gpr[RAX], ours.gpr[RAX], UPPER_HALF);
        }
        _ => {}
    }
    let kept = !ours.rflags.has(Rflags::ZF) && instruction.op0_register().is_gpr32();
    let undefined_bits = match instruction.mnemonic() {
        M::Cmpxchg | M::Lar | M::Lsl if kept => UPPER_HALF,
        M::Shld | M::Shrd if shift_count(case) > operand_bits(case) => 0xFFFF,
        M::Bswap if instruction.code() == Code::Bswap_r16 => 0xFFFF,
        M::Bsf | M::Bsr if ours.rflags.has(Rflags::ZF) && operand_bits(case) == 32 => UPPER_HALF,
        M::Lar => 0xF_0000,
        // A 32-bit push of a selector may write only 16 bits.
        M::Push
            if instruction.op0_register().is_segment_register()
                && instruction.stack_pointer_increment() == -4 =>
        {
            let top = case.segment_base(Sreg::SS) + (ours.gpr[RSP] & !UPPER_HALF);
            return host.data.write(top + 2, &soft.data.read(top + 2, 2));
        }
        _ => return,
    };
    match (instruction.op0_kind(), case.operand) {
        (OpKind::Memory, Some(linear)) => host.data.write(linear, &soft.data.read(linear, 2)),
        _ => {
            let number = instruction.op0_register().number();
            take(&mut theirs.gpr[number], ours.gpr[number], undefined_bits);
        }
    }
}

fn operand_bits(case: &Case) -> u64 {
    8 * case.instruction.memory_size().size() as u64
}

pub fn shift_count(case: &Case) -> u64 {
    let last = case.instruction.op_count() - 1;
    let count = case.instruction.try_immediate(last).unwrap_or(case.context.gpr[RCX]);
    count % operand_bits(case).max(32)
}

fn undefined_flags(case: &Case) -> Rflags {
    let mnemonic = case.instruction.mnemonic();
    let rotates = matches!(mnemonic, M::Rol | M::Ror | M::Rcl | M::Rcr);
    if rotates || matches!(mnemonic, M::Shl | M::Sal | M::Shr | M::Sar | M::Shld | M::Shrd) {
        let (count, bits) = (shift_count(case), operand_bits(case));
        let others = match mnemonic {
            _ if rotates || count == 0 => Rflags::NONE,
            M::Shld | M::Shrd if count > bits => Rflags::STATUS,
            M::Shl | M::Sal | M::Shr if count >= bits => Rflags::AF | Rflags::CF,
            _ => Rflags::AF,
        };
        return others | Rflags::OF.when(count > 1);
    }
    use RflagsBits as Bits;
    let flags = [
        (Bits::OF, Rflags::OF),
        (Bits::SF, Rflags::SF),
        (Bits::ZF, Rflags::ZF),
        (Bits::AF, Rflags::AF),
        (Bits::CF, Rflags::CF),
        (Bits::PF, Rflags::PF),
    ];
    let undefined = case.instruction.rflags_undefined();
    Rflags::all(&flags.map(|(bit, flag)| flag.when(undefined & bit != 0)))
}
