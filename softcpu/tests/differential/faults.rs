//! What a processor may choose when an instruction faults.

use iced_x86::{Code, Mnemonic as M, OpKind};
use x86::Gpr::RSP;
use x86::{Rflags, Sreg, Vector};

use crate::case::{Case, Outcome};
use crate::layout::{DATA, PAGE, window_offset};
use crate::undefined::{shift_count, take};

pub fn is_of_memory(vector: Vector) -> bool {
    matches!(vector, Vector::SS | Vector::GP | Vector::PF | Vector::AC)
}

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let vectors = [host.exception.vector, soft.exception.vector];
    if has_optional_access(case) && vectors.into_iter().any(is_of_memory) {
        *host = soft.clone();
    }
    if releases_far(case) {
        host.context.gpr[RSP] = soft.context.gpr[RSP];
        if host.faulted(case) && is_of_memory(vectors[0]) {
            *host = soft.clone();
        }
    }
    let unfinished = |outcome: &Outcome| outcome.context.rip == case.context.rip;
    if case.repeat_counter().is_some() && unfinished(host) && unfinished(soft) {
        // At a fault or a trap, Intel has the flags from before the instruction, and AMD those of
        // the last iteration.
        take(&mut host.context.rflags, soft.context.rflags, Rflags::STATUS);
    }
    if !(host.faulted(case) && soft.faulted(case)) {
        return;
    }
    // Faults in executing one instruction have no fixed priority.
    let pending = vectors.contains(&Vector::MF) && vectors.into_iter().any(is_of_memory);
    let both_of_memory = vectors.into_iter().all(is_of_memory);
    // Intel's BOUND tests the lower bound before it reads the upper, and a selector may likewise
    // be refused before the rest of its far pointer is read.
    let read_in_part = has_several_parts(case) && straddles(case) && is_of_memory(vectors[1]);
    if pending || read_in_part || is_far(case) || both_of_memory && may_fault_twice(case, vectors) {
        host.exception = soft.exception;
    }
    if has_several_parts(case) {
        (host.data, host.exception.address) = (soft.data.clone(), soft.exception.address);
    }
    // A store that runs off the read-only page faults in two pages, and either may be named.
    let past_read_only = window_offset(host.exception.address) == Some(DATA.end);
    if past_read_only && straddles(case) && Some(soft.exception.address) == case.operand {
        host.exception.address = soft.exception.address;
    }
    if matches!(case.instruction.mnemonic(), M::Popa | M::Popad) {
        host.context.gpr = soft.context.gpr;
    }
    if let Some(counter) = case.repeat_counter() {
        // Fast strings move and compare in large pieces, and may report the start of one.
        let behind = host.context.get(counter) > soft.context.get(counter);
        if behind && vectors[0] == vectors[1] {
            *host = soft.clone();
        }
    }
}

/// Whether processors differ on how much the instruction accesses, or on whether it writes.
fn has_optional_access(case: &Case) -> bool {
    let instruction = &case.instruction;
    match instruction.mnemonic() {
        M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu | M::Arpl => true,
        M::Movsxd => instruction.code() == Code::Movsxd_r16_rm16,
        M::Rol | M::Ror | M::Shl | M::Sal | M::Shr | M::Sar | M::Shld | M::Shrd => {
            shift_count(case) == 0
        }
        M::Rcl | M::Rcr => {
            shift_count(case).is_multiple_of(8 * instruction.memory_size().size() as u64 + 1)
        }
        // Only 16 bits of the stack slot matter.
        M::Push | M::Pop if instruction.op0_register().is_segment_register() => {
            let slot = instruction.stack_pointer_increment().unsigned_abs();
            !case.context.gpr[RSP].is_multiple_of(slot.into())
        }
        // It probes the bottom of its frame, with a size that the manual does not give.
        M::Enter => {
            !(case.context.gpr[RSP] | u64::from(instruction.immediate16())).is_multiple_of(8)
        }
        _ => false,
    }
}

/// Whether the memory operand lies across the end of a page, where two segments also end.
fn straddles(case: &Case) -> bool {
    let size = case.instruction.memory_size().size() as u64;
    case.operand.is_some_and(|linear| linear % PAGE + size > PAGE)
}

/// Whether this is a RETF whose parameters, and the outer stack's address that could follow them,
/// are not plainly on the stack. Both manuals just add their size to the stack pointer, and AMD's
/// processors do so, but Intel's depart from that.
fn releases_far(case: &Case) -> bool {
    let instruction = &case.instruction;
    if instruction.mnemonic() != M::Retf || instruction.op_count() == 0 {
        return false;
    }
    let top = case.segment_base(Sreg::SS).wrapping_add(case.context.gpr[RSP]);
    let released = u64::from(instruction.immediate16());
    let misaligned = case.context.rflags.has(Rflags::AC) && !released.is_multiple_of(8);
    top % PAGE + released + 4 * 8 > PAGE || misaligned
}

/// The instruction uses both the stack and a code segment's descriptor.
fn is_far(case: &Case) -> bool {
    let code = case.instruction.code();
    code.is_call_far()
        || code.is_call_far_indirect()
        || matches!(code.mnemonic(), M::Retf | M::Iret | M::Iretd | M::Iretq)
}

fn may_fault_twice(case: &Case, vectors: [Vector; 2]) -> bool {
    let instruction = &case.instruction;
    let two_strings = instruction.is_string_instruction()
        && instruction.op_kinds().all(|kind| kind != OpKind::Register);
    let two_places = two_strings
        || instruction.is_stack_instruction() && case.operand.is_some()
        || instruction.mnemonic() == M::Call;
    // In 64-bit mode, a prefix may or may not decide between #SS and #GP.
    let overridden = case.bitness == 64 && instruction.has_segment_prefix();
    two_places
        || has_several_parts(case) && vectors[0] != vectors[1]
        || vectors.contains(&Vector::AC)
        || overridden && !vectors.contains(&Vector::PF)
}

/// Whether a processor may split the instruction's accesses, and order them as it likes.
fn has_several_parts(case: &Case) -> bool {
    let instruction = &case.instruction;
    instruction.memory_size().size() > 8
        || is_far(case)
        || instruction.code().is_jmp_far_indirect()
        || matches!(instruction.mnemonic(), M::Pusha | M::Pushad | M::Popa | M::Popad)
        || matches!(instruction.mnemonic(), M::Call | M::Enter | M::Bound)
        || matches!(instruction.mnemonic(), M::Lds | M::Les | M::Lfs | M::Lgs | M::Lss)
}
