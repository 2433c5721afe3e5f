//! Operands that are branch targets, selectors or images of RFLAGS.
//!
//! A branch must land on an INT3 or fault, never inside its own bytes or in the test's code.

use iced_x86::{Mnemonic as M, OpKind, Register};
use x86::{Rflags, Sreg};

use crate::aim::{Aim, NON_CANONICAL};
use crate::case::Case;
use crate::layout::*;
use crate::values::Values;

const CODE_SELECTORS: [u16; 5] = [USER_CODE, FLAT_CODE_32, CODE_32, CODE_16, EXECUTE_ONLY];
const STACK_SELECTORS: [u16; 4] = [USER_DATA, DATA_32, SHORT_DATA, EXPAND_DOWN];
/// With the null selector, and one past the end of each table.
const OTHER_SELECTORS: [u16; 8] =
    [READ_ONLY_DATA, ABSENT_DATA, ABSENT_CODE, KERNEL_CODE, KERNEL_DATA, 0, 0xFFFB, 0xFFFF];

/// Mostly one of `usual`, and otherwise any selector, now and then with another RPL.
fn selector(usual: &[u16], values: &mut Values) -> u64 {
    let group =
        values.pick(&[usual, usual, usual, &CODE_SELECTORS, &STACK_SELECTORS, &OTHER_SELECTORS]);
    let rpl = if values.one_in(8) { values.rng.u16(..4) } else { 0 };
    (values.pick(group) ^ rpl).into()
}

/// An offset in the code segment that `cs` names.
fn target(case: &Case, cs: u64, values: &mut Values) -> u64 {
    let own = case.code_offset()..case.code_offset() + case.bytes.len() as u64;
    let offset = match values.rng.u32(..16) {
        0 => values.pick(&[CODE.start - 1, CODE.end, DATA.start, READ_ONLY]),
        _ => Some(values.rng.u64(CODE)).filter(|offset| !own.contains(offset)).unwrap_or(own.end),
    };
    let is_far = cs != u64::from(case.context.selectors[Sreg::CS as usize]);
    let window = match values.rng.u32(..32) {
        _ if case.bitness != 64 || is_far => LOW_WINDOW,
        0 => NON_CANONICAL + LOW_WINDOW,
        1..16 => HIGH_WINDOW,
        _ => LOW_WINDOW,
    };
    window + offset - segment(cs as u16).base
}

fn near_target(case: &Case, values: &mut Values) -> u64 {
    target(case, case.context.selectors[Sreg::CS as usize].into(), values)
}

fn far_target(case: &Case, values: &mut Values) -> [u64; 2] {
    let mut cs = selector(&CODE_SELECTORS, values);
    // On AMD, a far call addresses the stack as the code that it calls would.
    if case.instruction.mnemonic() == M::Call
        && (cs | 3 == u64::from(USER_CODE)) != (case.bitness == 64)
    {
        cs = case.context.selectors[Sreg::CS as usize].into();
    }
    [target(case, cs, values), cs]
}

/// Which operand is a selector.
fn selector_operand(case: &Case) -> Option<u32> {
    match case.instruction.mnemonic() {
        M::Verr | M::Verw => Some(0),
        M::Lar | M::Lsl => Some(1),
        M::Mov if case.instruction.op0_register().is_segment_register() => Some(1),
        _ => None,
    }
}

/// Chooses what is in registers or in the instruction itself.
pub fn choose_registers(case: &mut Case, aim: &mut Aim, values: &mut Values) {
    let instruction = case.instruction;
    let code = instruction.code();
    match instruction.op0_kind() {
        OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => {
            let own = -(instruction.len() as i64)..0;
            let short = Some(values.rng.i8(..).into()).filter(|distance| !own.contains(distance));
            // The low bits alone keep to this window.
            let long = near_target(case, values).wrapping_sub(instruction.next_ip()) as i16;
            let distance =
                if case.immediate_size() == 1 { short.unwrap_or(0) } else { long.into() };
            case.set_immediate(distance as u64);
        }
        OpKind::FarBranch16 | OpKind::FarBranch32 => {
            let [offset, cs] = far_target(case, values);
            let at = case.bytes.len() - 2;
            case.bytes[at..].copy_from_slice(&cs.to_le_bytes()[..2]);
            case.set_immediate(offset);
        }
        OpKind::Register if code.is_call_near_indirect() || code.is_jmp_near_indirect() => {
            let target = near_target(case, values);
            aim.pin(case, instruction.op0_register(), target);
        }
        _ => {}
    }
    let register = selector_operand(case).map(|operand| instruction.op_register(operand));
    if let Some(register) = register.filter(|register| register.is_gpr()) {
        let low_word = Register::AX + register.number() as u32;
        aim.pin(case, low_word, selector(&STACK_SELECTORS, values));
    }
}

/// Chooses what is in the memory operand, or else at `top`, the top of the stack.
pub fn choose_memory(case: &mut Case, top: Option<u64>, values: &mut Values) {
    let instruction = case.instruction;
    let code = instruction.code();
    let Some(linear) = case.operand.or(top) else { return };
    let size = instruction.memory_size().size();
    let released =
        if instruction.op0_kind() == OpKind::Immediate16 { instruction.immediate16() } else { 0 };
    let popped = (instruction.stack_pointer_increment() - i32::from(released)).max(0) as usize;
    // With TF set, the INT3 that follows would be stepped.
    let mut flags = Rflags(values.rng.u64(..)) & !Rflags::TF;
    // Intel's 64-bit IRET can pop RSP and SS under the new AC. Linux and KVM take an #AC with the
    // old AC clear for a split lock, and retry it for ever (`vmx_guest_inject_ac`).
    let pops_stack = case.bitness == 64 && matches!(code.mnemonic(), M::Iretd | M::Iretq);
    if pops_stack && !linear.is_multiple_of(8) {
        flags &= !Rflags::AC;
    }
    let (fields, width) = match instruction.mnemonic() {
        M::Ret => (vec![near_target(case, values)], popped),
        M::Retf => (far_target(case, values).to_vec(), popped / 2),
        M::Iret | M::Iretd | M::Iretq => {
            let [rip, cs] = far_target(case, values);
            // What becomes of the upper half of RSP outside 64-bit mode is undefined.
            let (rsp, ss) = (values.integer() & 0xFFFF_FFFF, selector(&STACK_SELECTORS, values));
            (vec![rip, cs, flags.0, rsp, ss], popped / if case.bitness == 64 { 5 } else { 3 })
        }
        M::Popf | M::Popfd | M::Popfq => (vec![flags.0], popped),
        M::Pop if instruction.op0_register().is_segment_register() => {
            (vec![selector(&STACK_SELECTORS, values)], 2)
        }
        M::Lds | M::Les | M::Lfs | M::Lgs | M::Lss => {
            (vec![values.integer(), selector(&STACK_SELECTORS, values)], size - 2)
        }
        _ if case.operand.is_none() => return,
        _ if selector_operand(case).is_some() => (vec![selector(&STACK_SELECTORS, values)], 2),
        _ if code.is_call_far_indirect() || code.is_jmp_far_indirect() => {
            (far_target(case, values).to_vec(), size - 2)
        }
        M::Call | M::Jmp => (vec![near_target(case, values)], size),
        _ => return,
    };
    let bytes: Vec<_> =
        fields.iter().flat_map(|field| field.to_le_bytes().into_iter().take(width)).collect();
    case.data.write(linear, &bytes);
}
