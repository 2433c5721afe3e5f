//! What a processor may choose when an instruction faults.

use iced_x86::{Code, Mnemonic as M, OpKind};
use softcpu::gpr::RSP;
use softcpu::rflags;

use crate::case::{Case, Outcome, vector};
use crate::undefined::{shift_count, take};

/// Copies from `soft` to `host` whatever a processor may choose.
pub fn reconcile(case: &Case, host: &mut Outcome, soft: &Outcome) {
    let vectors = [host.exception.vector, soft.exception.vector];
    let of_memory = |vector| matches!(vector, vector::SS | vector::GP | vector::PF | vector::AC);
    if has_optional_access(case) && vectors.into_iter().any(of_memory) {
        *host = soft.clone();
    }
    if !(host.faulted(case) && soft.faulted(case)) {
        return;
    }
    // Faults in executing one instruction have no fixed priority.
    let pending = vectors.contains(&vector::MF) && vectors.into_iter().any(of_memory);
    let both_of_memory = vectors.into_iter().all(of_memory);
    if pending || is_far(case) || both_of_memory && may_fault_twice(case, vectors) {
        host.exception = soft.exception;
    }
    if has_several_parts(case) {
        (host.data, host.exception.address) = (soft.data.clone(), soft.exception.address);
    }
    if matches!(case.instruction.mnemonic(), M::Popa | M::Popad) {
        host.context.gpr = soft.context.gpr;
    }
    if let Some(counter) = case.repeat_counter() {
        take(&mut host.context.rflags, soft.context.rflags, rflags::STATUS);
        // Fast strings move in large pieces, and may report the start of one.
        let behind = host.context.get(counter) > soft.context.get(counter);
        if behind && vectors[0] == vectors[1] && case.instruction.rflags_written() == 0 {
            *host = soft.clone();
        }
    }
}

/// Whether processors differ on how much the instruction accesses, or on whether it writes.
fn has_optional_access(case: &Case) -> bool {
    let instruction = &case.instruction;
    match instruction.mnemonic() {
        M::Maskmovq | M::Maskmovdqu | M::Arpl => true,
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

/// The instruction uses both the stack and a code segment's descriptor.
fn is_far(case: &Case) -> bool {
    let code = case.instruction.code();
    code.is_call_far()
        || code.is_call_far_indirect()
        || matches!(code.mnemonic(), M::Retf | M::Iret | M::Iretd | M::Iretq)
}

fn may_fault_twice(case: &Case, vectors: [u8; 2]) -> bool {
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
        || vectors.contains(&vector::AC)
        || overridden && !vectors.contains(&vector::PF)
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
